"""Index-set splitting: in the interior of an axis, padding and clamping have no effect, and accesses are plain."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.nests import Vector, sweep, vector
from ostinato._heuristics import LARGE_SIZE, typical
from ostinato._ir.kernel import Read, Reduction, Store, in_symbols
from ostinato._ir.scalar import Computed, Holds
from ostinato._symbolic.dim import (
    Axis,
    Dim,
    Extremum,
    Symbol,
    at_most,
    bounds,
    ceil_divide,
    evaluate,
    indicator,
    less_than,
    maximum,
    minimum,
)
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
        if any(_when_large(rest + step * (quarters * axis.extent // 4)) < 0 for quarters in (1, 3)):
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

    vectors = _FEWEST_VECTORS // 2 if _has_slow_borders(stores, axis) else _FEWEST_VECTORS
    may_split = width > 1 and typical(axis.extent) >= vectors * width and not updates(stores)
    return Interior(transform(stores, plain) if may_split else stores, maximum(*lows), minimum(*highs))


def _when_large(dim: Dim) -> int:
    """Its value for large inputs. Sizes that follow from one another, as a pool's do, keep their ratio."""
    dim = in_symbols(dim)
    return evaluate(dim, {symbol.name: min(symbol.range[1], LARGE_SIZE) for symbol in find(dim, Symbol)})


def sweep_split(
    code: Emitter, stores: Stores, axis: Axis, start: Dim, count: Dim, width: int, unroll: int
) -> Iterator[tuple[Stores, list[Vector]]]:
    """As `sweep`, from `start`, with one loop for the interior and one for both borders.

    The last vector may shift back to fit, and so store some results a second time.
    """
    inner = interior(stores, axis, width)
    if inner.stores == stores:
        for vectors in sweep(code, count, width, unroll):
            yield stores, [Vector(start + each.start, each.lane) for each in vectors]
    elif _has_slow_borders(stores, axis) and _when_large(inner.low + axis.extent - inner.high) <= 2 * width:
        yield from _with_scalar_borders(code, stores, inner, start, count, width)
    else:
        yield from _with_vector_borders(code, stores, inner, axis, start, count, width)


def _has_slow_borders(stores: Stores, axis: Axis) -> bool:
    """Only contiguous words can be loaded under a mask, and a clamped index takes a gather."""
    padded = (read for read in find(stores, Read) if axis in loops((*read.mask, *find(read.offset, Extremum))))
    return any(read.buffer.dtype.itemsize < 4 or stride(read.offset, axis) != 1 for read in padded)


def _with_scalar_borders(
    code: Emitter, stores: Stores, inner: Interior, start: Dim, count: Dim, width: int
) -> Iterator[tuple[Stores, list[Vector]]]:
    most = bounds(count)[1] + 1
    before = code.named(minimum(maximum(inner.low - start, 0), count), most)
    room = code.named(maximum(minimum(inner.high - start, count) - before, 0), most)
    inside = code.named(room * indicator(at_most(width, room)), most)
    with code.loop(ceil_divide(inside, width)) as number:
        first = code.named(before + Extremum(False, number * width, inside - width), most)
        yield inner.stores, [vector(start + first, width, width)]
    with code.loop(code.named(count - inside, most)) as number:
        yield stores, [Vector(start + code.named(number + inside * indicator(at_most(before, number)), count), None)]


def _with_vector_borders(
    code: Emitter, stores: Stores, inner: Interior, axis: Axis, start: Dim, count: Dim, width: int
) -> Iterator[tuple[Stores, list[Vector]]]:
    total = ceil_divide(count, width)
    before = code.named(minimum(maximum(ceil_divide(inner.low - start, width), 0), total), total + 1)
    inside = code.named(maximum(minimum(inner.high - start, count) // width - before, 0), total + 1)
    with code.loop(inside) as number:
        yield inner.stores, [vector(start + (before + number) * width, width, width)]
    with code.loop(code.named(total - inside, total + 1)) as number:
        first = start + code.named(number + inside * indicator(less_than(before - 1, number)), total) * width
        if isinstance(last := axis.extent - width, int):
            yield stores, [vector(code.named(Extremum(False, first, last), last + 1), width, width)]
        else:
            yield stores, [vector(first, code.remaining(axis.extent, first, width), width)]
