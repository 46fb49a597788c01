"""Turns a concatenation into maps that select among its parts, so that it can be fused like any other map.

It stays a concatenation if it has to be stored anyway, and the kernels of its parts can write them in place. So
does one that appends to a shared input, which is in place already.
"""

from __future__ import annotations

from ostinato._compiler.context import Context
from ostinato._ir.graph import Graph
from ostinato._ir.primitives import Concatenation
from ostinato._ir.tensor import Map, Parameter, Value


def decompose_concatenations(graph: Graph, context: Context) -> Graph:
    operands = (value.operands if _is_view(value) else value.whole_operands for value in graph.values)
    stored = set(graph.results).union(*operands)

    def decomposed(value: Value, original: Value) -> Value:
        if not isinstance(value, Concatenation) or (original in stored and _copied_parts(value) <= 1):
            return value
        first = value.parts[0]
        is_append = original in graph.results and isinstance(first, Parameter) and first.name in context.shared
        return value if is_append else value.decomposed()

    return graph.rewritten(decomposed)


def _copied_parts(whole: Concatenation) -> int:
    """How many of its parts would have to be copied, because no kernel computes them in place."""
    written = {part for part in whole.parts if (part.operands[0] if _is_view(part) else part).operands}
    return len(whole.parts) - len(written)


def _is_view(value: Value) -> bool:
    return isinstance(value, Map) and value.is_view
