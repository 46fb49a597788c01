"""Makes a step's variants: one for each tile that some range of sizes calls for, and one with 64-bit indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from ostinato._codegen.cuda.body import Body
from ostinato._codegen.cuda.chip import Chip
from ostinato._ir.dim import (
    Axis,
    Dim,
    Extremum,
    Monomial,
    Position,
    Quotient,
    Symbolic,
    bounds,
    maximum,
    product,
    terms,
    total,
)
from ostinato._ir.index import volume
from ostinato._ir.kernel import Kernel
from ostinato._ir.term import find
from ostinato._plan.plan import Variant

Tile = TypeVar("Tile")
Limits = tuple[tuple[Dim, int], ...]

# Half of int32's range, which leaves room for the lanes of a tile that hang over an edge.
_NARROW = 2**30


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def ladder(size: Dim, rungs: Sequence[int], choose: Callable[[int], Tile]) -> list[tuple[Limits, Tile]]:
    """The tile for each rung that a size can reach, with its limit. The last tile serves all greater sizes too."""
    low, high = bounds(size)
    reached = [rung for rung in rungs[:-1] if low <= rung < high]
    chosen: list[tuple[Limits, Tile]] = [((), choose(max(1, low, min(high, rungs[-1]))))]
    for rung in reversed(reached):
        if (tile := choose(rung)) != chosen[0][1]:
            chosen.insert(0, (((size, rung),), tile))
    return chosen


def variants(
    kernel: Kernel, name: str, chip: Chip, tiles: Sequence[tuple[Limits, Tile]], write: Callable[[Body, Tile], Variant]
) -> tuple[Variant, ...]:
    largest = _largest_index(kernel)
    low, high = bounds(largest)
    fits: Limits = ((largest, _NARROW),) if high > _NARROW else ()
    if low > _NARROW:
        return tuple(replace(write(Body(kernel, name, chip, True), tile), limits=limits) for limits, tile in tiles)
    made = [replace(write(Body(kernel, name, chip, False), tile), limits=limits + fits) for limits, tile in tiles]
    return (*made, write(Body(kernel, name, chip, True), tiles[-1][1])) if fits else tuple(made)


def _largest_index(kernel: Kernel) -> Dim:
    """A bound on every integer that the kernel's index arithmetic makes."""
    groups = [group for group in kernel.fields if isinstance(group, tuple) and group and isinstance(group[0], Axis)]
    dims = [*find(kernel, Symbolic), *(buffer.size for buffer in kernel.buffers), *map(volume, groups)]
    greatest: dict[Monomial, int] = {}
    for dim in dims:
        for factors, coefficient in terms(_magnitude(dim)):
            greatest[factors] = max(greatest.get(factors, 0), coefficient)
    return total(product(factors) * coefficient for factors, coefficient in greatest.items())


@lru_cache(maxsize=1 << 12)
def _magnitude(dim: Dim) -> Dim:
    """A bound on the absolute value of a Dim, in terms of sizes alone."""
    match dim:
        case Position(extent=inner) | Quotient(dividend=inner):
            return _magnitude(inner)
        case Extremum(first=first, second=second):
            return _magnitude(first) + _magnitude(second)
    if terms(dim) == (((dim,), 1),):
        return maximum(dim, -dim)
    return total(product(map(_magnitude, factors)) * abs(coefficient) for factors, coefficient in terms(dim))
