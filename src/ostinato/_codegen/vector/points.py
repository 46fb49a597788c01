"""A kernel's independent points, and the parts that their axes can play in its loops."""

from __future__ import annotations

import itertools

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.borders import Stores, interior, updates
from ostinato._codegen.vector.nests import merged
from ostinato._codegen.vector.reductions import is_window, with_own_axes
from ostinato._codegen.vector.shuffles import is_short
from ostinato._codegen.vector.transposition import transposable_reads
from ostinato._dataclasses import dataclass
from ostinato._ir.kernel import Axes, Read, Reduction, Store, free_axes
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Computed
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import (
    Axis,
    Dim,
    Extremum,
    bounds,
    evaluate,
)
from ostinato._symbolic.index import loops, stride
from ostinato._symbolic.term import find, substitute

# Code that is longer than this is not unrolled.
MOST_UNROLLED_CYCLES = 64
_BITWISE = frozenset({Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SELECT})


@dataclass(frozen=True)
class Points:
    """Makes `stores` at each of `steps`, in order, at each point of `axes`."""

    stores: Stores
    axes: Axes
    steps: Axes = ()

    @cached_property
    def updates(self) -> bool:
        return updates(self.stores)

    @cached_property
    def cycles(self) -> int:
        """The typical cost of one step at one point."""
        return costs.size_hint(costs.cycles(self.stores))

    def simplified(self) -> Points:
        axes, stores = merged(self.axes, with_own_axes(self.stores))
        steps, stores = merged(self.steps, stores)
        return Points(stores, axes, steps)

    def cheapest_axis(self, lanes: int) -> Axis | None:
        """The axis to vectorise, if any."""
        options: list[tuple[Axis | None, float]] = [(None, self.cycles)]
        for axis in self.axes:
            stores = interior(self.stores, axis, lanes).stores if find(self.stores, Extremum) else self.stores
            options.append((axis, costs.cycles_along(stores, axis, lanes, self.transposed_offsets(axis, lanes))))
        return min(reversed(options), key=lambda option: option[1])[0]

    def gathering_axis(self, along: Axis) -> Axis | None:
        """Another axis, along which the indices that each lane looks up stay the same, as an image's channels do."""
        used = loops(find(self.stores, Computed))
        if along not in used or self.steps or self.updates or find(self.stores, Reduction):
            return None
        others = (axis for axis in reversed(self.axes) if axis not in used)
        return next((axis for axis in others if costs.size_hint(axis.extent) > 1), None)

    def interleaving(self, lanes: int) -> tuple[Axis, Axis] | None:
        """An axis for vectors, and a short one whose elements lie between its own, as a pixel's colours do."""
        if self.steps or self.updates or self.cycles > MOST_UNROLLED_CYCLES:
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

    def packing(self, along: Axis) -> int:
        """How many vectors fit one register, if it only moves narrow elements or combines their bits."""
        accesses: list[Store | Read] = [*self.stores, *find(self.stores, Read)]
        is_dense = all(stride(each.offset, along) in (0, 1) and along not in loops(each.mask) for each in accesses)
        is_bitwise = all(each.op in _BITWISE for each in find(self.stores, Apply) if along in free_axes(each))
        if not (is_dense and is_bitwise) or self.steps or self.updates or find(self.stores, Reduction):
            return 1
        # No offset of an empty tensor need use the axis.
        sizes = (each.buffer.dtype.itemsize for each in accesses if along in loops([each.offset]))
        return max(4 // max(sizes, default=4), 1)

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
        if self.steps or self.updates or lanes == 1 or self.cycles > MOST_UNROLLED_CYCLES:
            return None
        others = (axis for axis in self.axes if axis is not along and bounds(axis.extent)[1] >= lanes)
        return next((axis for axis in others if transposable_reads(self.stores, along, axis)), None)

    def transposed_offsets(self, along: Axis, lanes: int) -> list[Dim]:
        across = self.transposition_axis(along, lanes)
        return [] if across is None else [read.offset for read in transposable_reads(self.stores, along, across)]

    def sliding_axis(self, along: Axis) -> Axis | None:
        """Another axis, which a window slides along: neighbours on it read the same elements."""
        others = [axis for axis in self.axes if axis is not along]
        for reduction in find(self.stores, Reduction) if others and not self.updates else ():
            tap = reduction.axes[-1]
            for read in find(reduction, Read) if is_window(tap, reduction.body) else ():
                step, gap = stride(read.offset, others[-1]), stride(read.offset, tap)
                is_chunk = gap is not None and step == gap * tap.extent
                if {others[-1], tap} <= set(loops([read.offset])) and step is not None and not is_chunk:
                    return others[-1]
        return None
