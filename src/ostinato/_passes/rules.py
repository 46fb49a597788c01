"""The rewrites of a graph. Each rule gives a value's replacement, or the value itself."""

from __future__ import annotations

from collections import Counter

from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.graph import Attributes, Graph, HostCall, is_held
from ostinato._ir.primitives import Concatenation
from ostinato._ir.tensor import Constant, Map, Reduce, Tensor, Value
from ostinato._passes.attention import recognise_attention


def make_strings_on_host(value: Value) -> Value:
    """Constant strings are no weights: the Plan itself has them."""
    if isinstance(value, Constant) and value.dtype is DType.string:
        attributes = Attributes({"strings": tuple(value.data.array.flat), "shape": value.shape})
        return HostCall((), (), ((value.dtype, value.shape),), "strings", attributes).results[0]
    if isinstance(value, Tensor) and is_held(value) and value.is_constant:
        raise Unsupported(f"a constant of type {value.dtype} is not supported")
    return value


def spell_out_concatenation(value: Value, stored: bool) -> Value:
    """A concatenation stays one if it has to be stored and its parts' kernels can do that, or all but one of them."""
    if not isinstance(value, Concatenation):
        return value
    uncomputed = [
        part
        for part in value.parts
        if not part.operands or (isinstance(part, Map) and part.is_view and not part.operands[0].operands)
    ]
    return value if stored and len(uncomputed) <= 1 else value.decomposed()


def simplify(graph: Graph) -> Graph:
    """Goes over the graph once, operands first."""
    users = Counter(operand for value in graph.values for operand in value.operands)
    fusing = (
        value for value in graph.values if isinstance(value, Map | Reduce) and not getattr(value, "is_view", False)
    )
    fusible = {operand for value in fusing for operand in value.operands if users[operand] == 1} - {*graph.results}

    def apply_rules(value: Value, original: Value) -> Value:
        value = spell_out_concatenation(value, original not in fusible)
        return recognise_attention(make_strings_on_host(value))

    return graph.rewritten(apply_rules)
