"""Kernels whose points are independent, with a point in each lane."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ostinato._codegen.vector import costs, nests
from ostinato._codegen.vector.borders import Stores, sweep_split, updates
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.nests import nest, shared, sweep, vector
from ostinato._codegen.vector.points import MOST_UNROLLED_CYCLES, Points
from ostinato._codegen.vector.reductions import emit_reductions
from ostinato._codegen.vector.transposition import with_transposed_reads
from ostinato._ir.kernel import Axes, Read, Reduction, free_axes
from ostinato._ir.scalar import Computed
from ostinato._symbolic.dim import (
    Axis,
    Dim,
    Extremum,
    at_most,
    bounds,
    ceil_divide,
    less_than,
    never,
    product,
)
from ostinato._symbolic.index import extents, loops, volume
from ostinato._symbolic.term import find, substitute

# Work that makes the bookkeeping for one unit negligible.
_UNIT_CYCLES = 2048
_BLOCK_SPAN = 1024
# More rows than a set of the cache has ways may evict one another.
_GATHERED_ROWS = 8
# A loop makes up to twice this many independent stores. More would be as many streams for the prefetcher.
_MOST_STREAMS = 4


def lower(code: Emitter, points: Points) -> Dim:
    """Returns the number of parts that are worth making, as all lowerings do."""
    points = points.simplified()
    along = points.cheapest_axis(code.machine.lanes())
    if interleaving := points.interleaving(code.machine.lanes()):
        along, points = interleaving[0], points.unrolled(interleaving[1])
    width = 1 if along is None else code.machine.lanes()
    if along is None:
        along = points.axes[-1] if points.axes else Axis(1, "point")
    others = tuple(axis for axis in points.axes if axis is not along)
    cost = costs.cycles(points.stores) * volume(points.steps)
    if (across := points.sliding_axis(along)) is not None:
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
    packing = points.packing(along) if width > 1 else 1
    unroll = packing if packing > 1 else _unroll(points, along, width)
    group = width * unroll
    fissioned = _fissioned(points)
    span = group * max(_UNIT_CYCLES * len(fissioned) // (unroll * costs.size_hint(cost)), 1)
    is_whole = bounds(along.extent)[1] <= span * (1 if volume(others) == 1 else 4)
    shape = [*extents(others)]
    # A free row mostly is one piece, and it takes divisions to step any but the last of a shape's axes.
    place = len(shape) if isinstance(along.extent, int) else max(len(shape) - 1, 0)
    shape.insert(place, 1 if is_whole else ceil_divide(along.extent, span))
    with shared(code, shape) as index:
        piece = index.pop(place)
        count = along.extent if is_whole else code.remaining(along.extent, piece * span, span)
        for some in fissioned:
            for stores, vectors in sweep_split(code, some, along, piece * span, count, width, unroll):
                stores = substitute(stores, dict(zip(others, index)))
                is_packed = packing > 1 and vectors == nests.vectors(vectors[0].start, group, width)
                places = [vector(vectors[0].start, group, group)] if is_packed else vectors
                _make(code, [substitute(stores, {along: each.places}) for each in places], points.steps)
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
    return 2 if 8 < points.cycles < MOST_UNROLLED_CYCLES else 1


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
    is_long = points.cycles > 2 * MOST_UNROLLED_CYCLES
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
