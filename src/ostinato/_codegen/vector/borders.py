"""Index-set splitting: in the interior of an axis, padding and clamping have no effect, and accesses are plain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.nests import Vector, sweep, vector
from ostinato._heuristics import typical
from ostinato._ir.kernel import Read, Reduction, Store
from ostinato._ir.scalar import Computed, Holds
from ostinato._symbolic.dim import Axis, Dim, Extremum, at_most, ceil_divide, indicator, less_than, maximum, minimum
from ostinato._symbolic.index import loops, stride
from ostinato._symbolic.term import Term, find, substitute, transform

Stores = tuple[Store, ...]

# A shorter axis is mostly border.
_FEWEST_VECTORS = 4


class Interior(NamedTuple):
    """The stores as they are from `low` up to `high` on an axis."""

    stores: Stores
    low: Dim
    high: Dim


def updates(stores: Stores) -> bool:
    """Whether they read what they store, and so must each be made once and in order."""
    return bool({store.buffer for store in stores} & {read.buffer for read in find(stores, Read)})


def interior(stores: Stores, axis: Axis, width: int) -> Interior:
    """Assumes the conditions on this axis alone that hold in its middle half, at all the taps of any window."""
    lows: list[Dim] = [0]
    highs = [axis.extent]
    taps = {tap for reduction in find(stores, Reduction) for tap in reduction.axes}

    def assumed(condition: Dim) -> bool:
        steps = {each: step for each in loops([condition]) if isinstance(step := stride(condition, each), int)}
        if steps.keys() - taps != {axis} or len(steps) < len(loops([condition])) or find(condition, Computed):
            return False
        step = steps.pop(axis)
        rest = substitute(condition, {axis: 0} | {tap: (tap.extent - 1) * (steps[tap] < 0) for tap in steps})
        if any(typical(rest + step * (quarters * axis.extent // 4)) < 0 for quarters in (1, 3)):
            return False
        (lows if step > 0 else highs).append(-(rest // step) if step > 0 else rest // -step + 1)
        return True

    def plain(term: Term) -> object:
        match term:
            case Extremum(greatest, first, second):
                for low, high in (first, second), (second, first):
                    if assumed(at_most(low, high)):
                        return high if greatest else low
            case Read(mask=mask) | Holds(mask=mask) if mask:
                return term.simplified(term.dtype, tuple(each for each in mask if not assumed(each)), *term.fields[2:])
            case Store(mask=mask) if mask:
                return replace(term, mask=tuple(each for each in mask if not assumed(each)))
        return term

    may_split = width > 1 and typical(axis.extent) >= _FEWEST_VECTORS * width and not updates(stores)
    return Interior(transform(stores, plain) if may_split else stores, maximum(*lows), minimum(*highs))


def sweep_split(
    code: Emitter, stores: Stores, axis: Axis, start: Dim, count: Dim, width: int, unroll: int
) -> Iterator[tuple[Stores, list[Vector]]]:
    """As `sweep`, from `start`, with one loop for the interior and one for both borders.

    The last vector may shift back to fit, and so store some results a second time.
    """
    plain, low, high = interior(stores, axis, width)
    if plain == stores:
        for vectors in sweep(code, count, width, unroll):
            yield stores, [Vector(start + each.start, each.lane) for each in vectors]
        return
    total = ceil_divide(count, width)
    before = code.named(minimum(maximum(ceil_divide(low - start, width), 0), total), total + 1)
    inside = code.named(maximum(minimum(high - start, count) // width - before, 0), total + 1)
    with code.loop(inside) as number:
        yield plain, [vector(start + (before + number) * width, width, width)]
    with code.loop(code.named(total - inside, total + 1)) as number:
        first = start + code.named(number + inside * indicator(less_than(before - 1, number)), total) * width
        if isinstance(last := axis.extent - width, int):
            yield stores, [vector(code.named(Extremum(False, first, last), last + 1), width, width)]
        else:
            yield stores, [vector(first, code.remaining(axis.extent, first, width), width)]
