"""Makes a step's variants: one for each tile that some range of sizes calls for, and one with 64-bit indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
from ostinato._ir.kernel import Kernel, Size
from ostinato._ir.term import find
from ostinato._plan.plan import Variant

Tile = TypeVar("Tile")
Limits = tuple[tuple[Dim, int], ...]
# For each range of sizes, its tiles with the likeliest first.
Contenders = Sequence[tuple[Limits, Sequence[Tile]]]

# Half of int32's range, which leaves room for the lanes of a tile that hang over an edge.
_NARROW = 2**30


def power_of_two(size: int) -> int:
    """The least that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def rungs_of(size: Dim, rungs: Sequence[int]) -> list[tuple[Limits, int]]:
    """Each rung that a size can reach, with its limit. The last stands for all greater sizes too."""
    low, high = bounds(size)
    reached: list[tuple[Limits, int]] = [(((size, rung),), rung) for rung in rungs[:-1] if low <= rung < high]
    return [*reached, ((), max(1, low, min(high, rungs[-1])))]


def ladder(size: Dim, rungs: Sequence[int], choose: Callable[[int], Iterable[Tile]], chip: Chip) -> Contenders[Tile]:
    """The first of the tiles that `choose` ranks for each rung. Neighbouring rungs that agree are one."""
    chosen: list[tuple[Limits, Sequence[Tile]]] = []
    for limits, rung in reversed(rungs_of(size, rungs)):
        tiles = list(dict.fromkeys(choose(rung)))[: chip.contenders]
        if not chosen or tiles != chosen[0][1]:
            chosen.insert(0, (limits, tiles))
    return chosen


def variants(
    kernel: Kernel, name: str, chip: Chip, tiles: Contenders[Tile], write: Callable[[Body, Tile], Variant]
) -> tuple[Variant, ...]:
    largest = _largest_index(kernel)
    low, high = bounds(largest)
    fits: Limits = ((largest, _NARROW),) if low <= _NARROW < high else ()
    made = [
        replace(write(Body(kernel, name, chip, low > _NARROW), tile), limits=limits + fits)
        for limits, rivals in tiles
        for tile in rivals
    ]
    last = tiles[-1:] if fits else []
    return *made, *(replace(write(Body(kernel, name, chip, True), rivals[0]), limits=limits) for limits, rivals in last)


def _largest_index(kernel: Kernel) -> Dim:
    """A bound on every integer that the kernel's index arithmetic makes."""
    groups = [group for group in kernel.fields if isinstance(group, tuple) and group and isinstance(group[0], Axis)]
    # An entry of the table fits by itself. Counting a loop's counter would give each class of it a record.
    computed = (dim for dim in find(kernel, Symbolic) if not isinstance(dim, Size))
    dims = [*computed, *(buffer.size for buffer in kernel.buffers), *map(volume, groups)]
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
