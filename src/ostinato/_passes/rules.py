"""The rewrites of a graph. Each rule gives a value's replacement, or the value itself."""

from __future__ import annotations

from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.graph import Attributes, Graph, HostCall, is_held
from ostinato._ir.primitives import Concatenation
from ostinato._ir.tensor import Constant, Map, Tensor, Value
from ostinato._passes.attention import recognise_attention


def make_strings_on_host(value: Value) -> Value:
    """Constant strings are no weights: the Plan itself has them."""
    if isinstance(value, Constant) and value.dtype is DType.string:
        attributes = Attributes({"strings": tuple(value.data.array.flat), "shape": value.shape})
        return HostCall((), (), ((value.dtype, value.shape),), "strings", attributes).results[0]
    if isinstance(value, Tensor) and is_held(value) and value.is_constant:
        raise Unsupported(f"a constant of type {value.dtype} is not supported")
    return value


def spell_out_concatenation(value: Value, is_stored: bool) -> Value:
    """A concatenation stays one if it has to be stored, and at most one of its parts has to be copied there."""
    if not isinstance(value, Concatenation):
        return value
    written = {part for part in value.parts if part.operands and not _is_view(part)}
    written |= {part for part in value.parts if _is_view(part) and part.operands[0].operands}
    return value if is_stored and len(value.parts) - len(written) <= 1 else value.decomposed()


def simplify(graph: Graph) -> Graph:
    """Goes over the graph once, operands first."""
    operands = (value.operands if _is_view(value) else value.whole_operands for value in graph.values)
    stored = set(graph.results).union(*operands)

    def apply_rules(value: Value, original: Value) -> Value:
        return recognise_attention(make_strings_on_host(spell_out_concatenation(value, original in stored)))

    return graph.rewritten(apply_rules)


def _is_view(value: Value) -> bool:
    return isinstance(value, Map) and value.is_view
