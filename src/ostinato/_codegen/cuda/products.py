"""Matrix products of two tiles."""

from __future__ import annotations

from ostinato._codegen.cuda.body import Body
from ostinato._codegen.cuda.operators import type_name
from ostinato._codegen.cuda.source import Span, Value, shape_of
from ostinato._dtypes import DType
from ostinato._ir.kernel import Read

ROUND_TF32 = True


def operand(body: Body, name: str, read: Read, *spans: Span) -> Value:
    """A whole tile in its storage type, with zeros past the edges."""
    loaded = body.load(read, name, padded=True)
    if loaded.spans == set(spans):
        return loaded
    text = f"tl.broadcast_to({loaded}, {shape_of(spans)})"
    for span in spans:
        text = f"tl.where({span.inside}, {text}, 0)" if span.inside and span not in loaded.spans else text
    return body.assign(name, Value(text, frozenset(spans)))


def converted(body: Body, tile: Value, source: DType, target: DType) -> str:
    """An operand in the type that it is multiplied in."""
    text = tile.text if source is target else f"{tile}.to({type_name(target)})"
    return f"round_tf32({text})" if source is target is DType.float32 and body.chip.tf32 and ROUND_TF32 else text


def dot(body: Body, left: str, right: str, dtype: DType, addend: Value | None = None) -> str:
    precision = f', input_precision="{"tf32" if body.chip.tf32 else "ieee"}"' * (dtype is DType.float32)
    return f"tl.dot({left}, {right}{f', {addend}' if addend else ''}{precision})"
