"""Typical values of sizes, for the choices that affect speed alone."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from ostinato._ir.dim import Axis, Dim, Position, Symbol, evaluate
from ostinato._ir.index import loops
from ostinato._ir.term import find, substitute

_TYPICAL_SIZE = 256


@lru_cache(maxsize=1 << 12)
def typical(size: Dim) -> int:
    return evaluate(
        size, {symbol.name: max(symbol.low, min(_TYPICAL_SIZE, symbol.high)) for symbol in find(size, Symbol)}
    )


def typical_stride(offset: Dim, axis: Axis) -> float:
    """How far an offset moves at an axis's first step or, if that is not at all, on average.

    An index that is looked up is taken to keep pace with the axes that it is looked up by.
    """

    def place(step: int) -> int:
        index: Mapping[Position, int] = {each: step * (axis in loops([each])) for each in find(offset, Position)}
        return typical(substitute(offset, index))

    start, last = place(0), max(typical(axis.extent) - 1, 1)
    return abs(place(1) - start) or abs(place(last) - start) / last
