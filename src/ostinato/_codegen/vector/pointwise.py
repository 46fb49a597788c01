"""Kernels whose points are independent, with a point in each lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.borders import Stores, interior, sweep_split, updates
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.nests import merged, nest, shared, sweep
from ostinato._codegen.vector.reductions import emit_reductions, is_window, with_own_axes
from ostinato._codegen.vector.shuffles import is_short
from ostinato._codegen.vector.transposition import transposable_reads, with_transposed_reads
from ostinato._ir.kernel import Axes, Read, Reduction, Store, free_axes
from ostinato._ir.scalar import Computed
from ostinato._records import dataclass
from ostinato._symbolic.dim import (
    Axis,
    Dim,
    Extremum,
    at_most,
    bounds,
    ceil_divide,
    evaluate,
    less_than,
    never,
    product,
)
from ostinato._symbolic.index import extents, loops, stride, volume
from ostinato._symbolic.term import find, substitute

# Work that makes the bookkeeping for one unit negligible.
_UNIT_CYCLES = 2048
_BLOCK_SPAN = 1024
# More rows than a set of the cache has ways may evict one another.
_GATHERED_ROWS = 8
_MOST_STREAMS = 4
# Code that is longer than this is not unrolled.
_MOST_UNROLLED_CYCLES = 64


@dataclass(frozen=True)
class Points:
    """Makes `stores` at each of `steps`, in order, at each point of `axes`."""

    stores: Stores
    axes: Axes
    steps: Axes = ()

    @property
    def updates(self) -> bool:
        return updates(self.stores)

    def simplified(self) -> Points:
        axes, stores = merged(self.axes, with_own_axes(self.stores))
        steps, stores = merged(self.steps, stores)
        return Points(stores, axes, steps)

    def cheapest_axis(self, lanes: int) -> tuple[Axis | None, float]:
        """The axis to vectorise, if any, and the cost for each element."""
        options: list[tuple[Axis | None, float]] = [(None, costs.size_hint(costs.cycles(self.stores)))]
        for axis in self.axes:
            stores = interior(self.stores, axis, lanes).stores if find(self.stores, Extremum) else self.stores
            options.append((axis, costs.cycles_along(stores, axis, lanes, self.transposed_offsets(axis, lanes))))
        return min(reversed(options), key=lambda option: option[1])

    def gathering_axis(self, along: Axis) -> Axis | None:
        """Another axis, along which the indices that each lane looks up stay the same, as an image's channels do."""
        used = loops(find(self.stores, Computed))
        if along not in used or self.steps or self.updates or find(self.stores, Reduction):
            return None
        others = (axis for axis in reversed(self.axes) if axis not in used)
        return next((axis for axis in others if costs.size_hint(axis.extent) > 1), None)

    def interleaving(self, lanes: int) -> tuple[Axis, Axis] | None:
        """An axis for vectors, and a short one whose elements lie between its own, as a pixel's colours do."""
        if self.steps or self.updates or costs.size_hint(costs.cycles(self.stores)) > _MOST_UNROLLED_CYCLES:
            return None
        accesses: list[Store | Read] = [*self.stores, *find(self.stores, Read)]
        whole = [access.offset for access in accesses if len(loops([access.offset])) == len(self.axes)]
        for short, along in itertools.permutations(self.axes, 2):
            is_candidate = is_short(short.extent) and costs.size_hint(along.extent) >= lanes
            if is_candidate and any((stride(each, along), stride(each, short)) == (short.extent, 1) for each in whole):
                transposed = self.transposed_offsets(along, lanes)
                offsets = (each.offset for each in accesses if isinstance(each, Store) or each.offset not in transposed)
                steps = {(stride(offset, along), stride(offset, short)) for offset in offsets}
                if all(step in (0, 1) or (is_short(step) and other in (0, 1)) for step, other in steps):
                    return along, short
        return None

    def unrolled(self, axis: Axis) -> Points:
        places = range(evaluate(axis.extent, {}))
        stores = tuple(substitute(store, {axis: place}) for store in self.stores for place in places)
        return Points(stores, tuple(each for each in self.axes if each is not axis))

    def walks_rows(self, along: Axis) -> bool:
        """Whether each step of a scatter takes a row that is contiguous along an axis."""
        is_scatter = bool(self.steps) and any(find(store.offset, Computed) for store in self.stores)
        return is_scatter and any(stride(read.offset, along) == 1 for read in find(self.stores, Read))

    def transposition_axis(self, along: Axis, lanes: int) -> Axis | None:
        """Another axis, along which some of the reads are dense."""
        if (
            self.steps
            or self.updates
            or lanes == 1
            or costs.size_hint(costs.cycles(self.stores)) > _MOST_UNROLLED_CYCLES
        ):
            return None
        others = (axis for axis in self.axes if axis is not along and bounds(axis.extent)[1] >= lanes)
        return next((axis for axis in others if transposable_reads(self.stores, along, axis)), None)

    def transposed_offsets(self, along: Axis, lanes: int) -> list[Dim]:
        across = self.transposition_axis(along, lanes)
        return [] if across is None else [read.offset for read in transposable_reads(self.stores, along, across)]


def lower(code: Emitter, points: Points) -> Dim:
    """Returns the number of parts that are worth making, as all lowerings do."""
    points = points.simplified()
    along, _ = points.cheapest_axis(code.machine.lanes())
    if interleaving := points.interleaving(code.machine.lanes()):
        along, points = interleaving[0], points.unrolled(interleaving[1])
    width = 1 if along is None else code.machine.lanes()
    if along is None:
        along = points.axes[-1] if points.axes else Axis(1, "point")
    others = tuple(axis for axis in points.axes if axis is not along)
    cost = costs.cycles(points.stores) * volume(points.steps)
    if (across := _sliding_axis(points.stores, () if points.updates else others)) is not None:
        units = _blocks(code, points, along, width, across, _block_size(points, across.extent, code.machine.registers))
    elif (across := points.transposition_axis(along, width)) is not None:
        units = _blocks(code, points, along, width, across, width)
    elif width > 1 and (across := points.gathering_axis(along)) is not None:
        units = _gathers(code, points, along, width, across)
    elif width > 1 and points.walks_rows(along):
        units = _step_by_step(code, points, along, width)
    else:
        units = _spans(code, points, along, width, cost)
    return costs.parts(units, volume(others) * ceil_divide(along.extent, width) * cost)


def _spans(code: Emitter, points: Points, along: Axis, width: int, cost: Dim) -> Dim:
    """A unit of work is a span of the vector axis."""
    others = tuple(axis for axis in points.axes if axis is not along)
    unroll = _unroll(points, along, width)
    group = width * unroll
    fissioned = _fissioned(points)
    span = group * max(_UNIT_CYCLES * len(fissioned) // (unroll * costs.size_hint(cost)), 1)
    is_whole = bounds(along.extent)[1] <= span * (1 if volume(others) == 1 else 4)
    shape = *extents(others), 1 if is_whole else ceil_divide(along.extent, span)
    with shared(code, shape) as (*index, piece):
        count = along.extent if is_whole else code.remaining(along.extent, piece * span, span)
        for some in fissioned:
            for stores, vectors in sweep_split(code, some, along, piece * span, count, width, unroll):
                stores = substitute(stores, dict(zip(others, index)))
                _make(code, [substitute(stores, {along: each.places}) for each in vectors], points.steps)
    return product(shape)


def _fissioned(points: Points) -> list[Stores]:
    """Many stores that share no read, as the parts of a concatenation, get a loop for each few."""
    stores = points.stores
    if len(stores) <= 2 * _MOST_STREAMS or points.steps or points.updates:
        return [stores]
    if sum(len(find(store, Read)) for store in stores) > len(find(stores, Read)):
        return [stores]
    return [stores[first : first + _MOST_STREAMS] for first in range(0, len(stores), _MOST_STREAMS)]


def _step_by_step(code: Emitter, points: Points, along: Axis, width: int) -> Dim:
    """A unit of work makes each step for a whole span of the vector axis, which then lies in one piece of memory."""
    others = tuple(axis for axis in points.axes if axis is not along)
    shape = *extents(others), ceil_divide(along.extent, _BLOCK_SPAN)
    with shared(code, shape) as (*index, piece):
        count = code.remaining(along.extent, piece * _BLOCK_SPAN, _BLOCK_SPAN)
        with nest(code, points.steps) as step:
            stores = substitute(points.stores, dict(zip(others, index)) | step)
            # What is looked up for the whole step is read before the first store.
            looked_up = (each for each in find(stores, Computed) if not free_axes(each))
            stores = substitute(stores, {each: code.named(each, each.extent) for each in looked_up})
            for (each,) in sweep(code, count, width, 1):
                _make(code, [substitute(stores, {along: piece * _BLOCK_SPAN + each.places})], ())
    return product(shape)


def _unroll(points: Points, along: Axis, width: int) -> int:
    """Enough vectors at a time to hide the latency of a long chain, and no more, since each is compiled."""
    if width == 1 or along in loops(find(points.stores, Computed)):
        return 1
    if find(points.stores, Reduction):
        return 1 if find(points.stores, Computed) else 4
    return 2 if 8 < costs.size_hint(costs.cycles(points.stores)) < _MOST_UNROLLED_CYCLES else 1


def _sliding_axis(stores: Stores, axes: Axes) -> Axis | None:
    """The axis that a window slides along: neighbours on it read the same elements."""
    for reduction in find(stores, Reduction):
        for read in find(reduction, Read) if is_window(reduction.axes[-1]) and axes else ():
            used = loops([read.offset])
            if axes[-1] in used and reduction.axes[-1] in used and stride(read.offset, axes[-1]) is not None:
                return axes[-1]
    return None


def _blocks(code: Emitter, points: Points, along: Axis, width: int, across: Axis, size: int) -> Dim:
    """A unit of work is a block of neighbours on a second axis, which share what they read."""
    others = tuple(axis for axis in points.axes if axis not in (along, across))
    span = max(_BLOCK_SPAN // width, 1) * width
    shape = *extents(others), ceil_divide(along.extent, span), ceil_divide(across.extent, size)
    with shared(code, shape) as (*index, piece, block):
        for rows in _block(code, across.extent, block, size):
            count = code.remaining(along.extent, piece * span, span)
            for stores, (places,) in sweep_split(code, points.stores, along, piece * span, count, width, 1):
                stores = substitute(stores, dict(zip(others, index)))
                _make(code, with_transposed_reads(code, stores, along, places, across, rows), points.steps)
    return product(shape)


def _gathers(code: Emitter, points: Points, along: Axis, width: int, across: Axis) -> Dim:
    """The innermost loop is over a block of a second axis, so that the lookups are hoisted out of it."""
    others = tuple(axis for axis in points.axes if axis not in (along, across))
    shape = ceil_divide(across.extent, _GATHERED_ROWS), *extents(others), ceil_divide(along.extent, _BLOCK_SPAN)
    with shared(code, shape) as (block, *index, piece):
        stores, first = substitute(points.stores, dict(zip(others, index))), block * _GATHERED_ROWS
        rows = code.remaining(across.extent, first, _GATHERED_ROWS)
        for (each,) in sweep(code, code.remaining(along.extent, piece * _BLOCK_SPAN, _BLOCK_SPAN), width, 1):
            with code.span(0, rows, _GATHERED_ROWS) as row:
                code.store(*substitute(stores, {along: piece * _BLOCK_SPAN + each.places, across: first + row}))
    return product(shape)


def _block_size(points: Points, extent: Dim, registers: int) -> int:
    """Each neighbour is a chain of its own. Only long chains need more than a few, to hide their latency."""
    is_long = costs.size_hint(costs.cycles(points.stores)) > 2 * _MOST_UNROLLED_CYCLES
    most = max(registers // 4, 6 if is_long and registers >= 16 else 0)
    return math.ceil(extent / math.ceil(extent / most)) if isinstance(extent, int) and extent else most


def _block(code: Emitter, extent: Dim, block: Dim, size: int) -> Iterator[list[Dim]]:
    """The last block shifts back to fit, and so stores some results a second time."""
    if not never(at_most(size, extent)):
        with code.when(at_most(size, extent)):
            first = code.named(Extremum(False, block * size, extent - size), extent - size + 1) if extent != size else 0
            yield [first + i for i in range(size)]
    if not never(less_than(extent, size)):
        with code.when(less_than(extent, size)), code.loop(extent) as place:
            yield [place]


def _make(code: Emitter, points: Sequence[Stores], steps: Axes) -> None:
    stores = tuple(store for point in points for store in point)
    if not updates(stores):
        stores = emit_reductions(code, stores)
    with nest(code, steps) as index:
        code.store(*emit_reductions(code, substitute(stores, index)))
