"""The rewrites of a graph. Each rule gives a value's replacement, or the value itself."""

from __future__ import annotations

from collections.abc import Callable

from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.graph import Attributes, Graph, HostCall, is_held
from ostinato._ir.tensor import Constant, Tensor, Value
from ostinato._passes.attention import recognise_attention


def make_strings_on_host(value: Value) -> Value:
    """Constant strings are no weights: the Plan itself has them."""
    if isinstance(value, Constant) and value.dtype is DType.string:
        attributes = Attributes({"strings": tuple(value.data.array.flat), "shape": value.shape})
        return HostCall((), (), ((value.dtype, value.shape),), "strings", attributes).results[0]
    if isinstance(value, Tensor) and is_held(value) and value.is_constant:
        raise Unsupported(f"a constant of type {value.dtype} is not supported")
    return value


_RULES: tuple[Callable[[Value], Value], ...] = (make_strings_on_host, recognise_attention)


def simplify(graph: Graph) -> Graph:
    def first_that_applies(value: Value) -> Value:
        return next((new for rule in _RULES if (new := rule(value)) is not value), value)

    return graph.rewritten(first_that_applies)
