"""Typical values of sizes, for the choices that affect speed alone."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from ostinato._ir.dim import Axis, Dim, Position, Symbol, evaluate
from ostinato._ir.term import find, substitute

_TYPICAL_SIZE = 256


@lru_cache(maxsize=1 << 12)
def typical(size: Dim) -> int:
    return evaluate(
        size, {symbol.name: max(symbol.low, min(_TYPICAL_SIZE, symbol.high)) for symbol in find(size, Symbol)}
    )


def typical_stride(offset: Dim, axis: Axis) -> float:
    """How far an offset moves at an axis's first step or, if that is not at all, on average."""

    def place(step: int) -> int:
        index: Mapping[Position, int] = dict.fromkeys(find(offset, Position), 0) | {axis: step}
        return typical(substitute(offset, index))

    start, last = place(0), max(typical(axis.extent) - 1, 1)
    return abs(place(1) - start) or abs(place(last) - start) / last
