"""Scatters whose updates may meet, in parallel. This schedule rewrites the Graph, so that its parts are fused.

Without a reduction, each place learns the number of its last update by an atomic maximum, and only that one is made.

With one, the updates are sorted by their places, once for all the scatters that have the same indices. Each element of
the result then reduces its own run of them, in order. A long run is taken in pieces, which are reduced first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import pairwise

from ostinato._codegen.backend import Hardware
from ostinato._compiler.context import Context
from ostinato._compiler.schedule.sorting import Element, index_of, key_of, least_items
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._heuristics import RUN_LEVELS, RUN_PIECE, SORT_LAUNCHES, STEPS_IN_FLIGHT, WINNER_LAUNCHES
from ostinato._ir.arithmetic import equal, greater, lesser, where
from ostinato._ir.graph import Graph
from ostinato._ir.operators import Op, identity
from ostinato._ir.primitives import Scatter, Write, unwritten
from ostinato._ir.scalar import Checked, Computed, Expr, holds, position, scalar, within
from ostinato._ir.tensor import Tensor, Value, full, reduce_over, tabulate
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Axis, Dim, Shape, bounds, ceil_divide, less_than, maximum, minimum, product
from ostinato._symbolic.index import at, axes_of, extents, loops, ravel, unravel, volume
from ostinato._symbolic.term import transform

_INT = DType.int32


def schedule_scatters(graph: Graph, context: Context) -> Graph:
    firsts: dict[Shape, Shape] = {}

    def with_shared_index(scatter: Scatter) -> Scatter:
        """Equal indices differ in the node that their faults name. The first one's would be raised anyway."""
        (write,) = scatter.writes
        unnamed = transform(write.index, lambda term: replace(term, message="") if isinstance(term, Checked) else term)
        return replace(scatter, writes=(replace(write, index=firsts.setdefault(unnamed, write.index)),))

    def scheduled(value: Value, original: Value) -> Value:
        if not isinstance(value, Scatter) or not context.hardware.parallel_scatters:
            return value
        steps = bounds(volume(loops([value.points[axis] for axis in value.ordered])))[1]
        is_short = steps <= (WINNER_LAUNCHES if value.op is None else SORT_LAUNCHES)
        if is_short or value.size == 0 or volume(loops(value.points)) == 0:
            return value
        updates = _Updates(with_shared_index(value))
        return _last_wins(updates) if value.op is None else _by_runs(updates, context.hardware)

    return graph.rewritten(scheduled)


@dataclass(frozen=True)
class _Updates:
    """A scatter's points, as numbered updates. Each goes to a key: its place among the axes that are looked up."""

    scatter: Scatter

    @property
    def write(self) -> Write:
        (write,) = self.scatter.writes
        assert not write.mask
        return write

    @cached_property
    def carried(self) -> dict[int, Axis]:
        """The axes of the result that an axis of the points runs along."""
        ordered = [self.scatter.points[axis] for axis in self.scatter.ordered]
        return {k: i for k, i in enumerate(self.write.index) if isinstance(i, Axis) and i not in ordered}

    @cached_property
    def steps(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in loops(self.scatter.points) if axis not in self.carried.values())

    @cached_property
    def batch(self) -> tuple[Axis, ...]:
        """The carried axes that the key depends on. Indices that are broadcast along the others are sorted once."""
        return tuple(axis for axis in self.carried.values() if axis in loops([self.key(self.write.index)]))

    @property
    def keys(self) -> Dim:
        return product(self._looked_up(self.scatter.shape))

    def key(self, index: Shape) -> Dim:
        return ravel(self._looked_up(index), self._looked_up(self.scatter.shape))

    def numbered(self, number: Dim) -> Shape:
        return unravel(number, extents(self.steps))

    def row(self, carried: Shape) -> Shape:
        return at(self.batch, tuple(self.carried.values()), carried)

    def _looked_up(self, index: Shape) -> Shape:
        return tuple(i for axis, i in enumerate(index) if axis not in self.carried)


def _last_wins(updates: _Updates) -> Tensor:
    """Only the entries of the table that are used are cleared, so updating a large cache in place stays cheap."""
    points, index = (*updates.batch, *updates.steps), (*updates.batch, updates.key(updates.write.index))
    shape, has_keys = (*extents(updates.batch), updates.keys), (updates.keys - 1,)
    number = scalar(ravel(updates.steps, extents(updates.steps)), _INT)
    clear = Write(index, scalar(0, _INT), has_keys)
    cleared = Scatter(_INT, shape, unwritten(_INT, len(shape)), points, (), (clear,), None)
    winners = Scatter(_INT, shape, cleared, points, (), (Write(index, number, has_keys),), Op.MAX, is_atomic=True)
    write = replace(updates.write, mask=(_condition(equal(winners[index], number)),))
    return replace(updates.scatter, ordered=(), writes=(write,))


def _by_runs(updates: _Updates, hardware: Hardware) -> Tensor:
    """An entry of level n + 1 reduces `RUN_PIECE` entries of level n, as far as they are in the first one's run."""
    scatter, carried, count = updates.scatter, tuple(updates.carried.values()), volume(updates.steps)
    op, dtype = scatter.op, scatter.dtype
    assert op is not None

    def key(row: Shape, number: Dim) -> Expr:
        point = (*row, *updates.numbered(number))
        return scalar(at(updates.key(updates.write.index), updates.batch + updates.steps, point), _INT)

    items = least_items(key, (*extents(updates.batch), count), count, hardware)
    limits = _run_limits(items, updates.keys)

    def update(lane: Shape, i: Dim) -> Expr:
        number = position(index_of(items[(*updates.row(lane), i)]), count)
        return at(updates.write.value, carried + updates.steps, (*lane, *updates.numbered(number)))

    def pieces(below: _Level) -> _Level:
        def piece(index: Shape, offset: Shape) -> Expr:
            number, lane = index[0], index[1:]
            first = items[(*updates.row(lane), number * RUN_PIECE * below.span)]
            stop = below.entry(limits[(*updates.row(lane), position(key_of(first), updates.keys), 1)])
            return _ragged(op, dtype, lane, offset[0], [(below, scalar(number * RUN_PIECE, _INT), stop)])

        size = ceil_divide(below.size, RUN_PIECE)
        reduced = reduce_over(op, dtype, (size, *extents(carried)), [minimum(below.size, RUN_PIECE)], piece)
        return _Level(lambda lane, i: reduced[(i, *lane)], size, below.span * RUN_PIECE)

    levels = [_Level(update, count, 1)]
    while len(levels) < RUN_LEVELS and bounds(levels[-1].size)[1] > 2 * RUN_PIECE:
        levels.append(pieces(levels[-1]))

    def element(index: Shape, offset: Shape) -> Expr:
        # The updates may cover only a corner of the carried axes.
        inside = [less_than(index[axis], own.extent) for axis, own in updates.carried.items()]
        lane = tuple(maximum(minimum(index[axis], own.extent - 1), 0) for axis, own in updates.carried.items())
        start, stop = (within(inside, limits[(*updates.row(lane), updates.key(index), end)], 0) for end in range(2))
        ends = [lesser(level.entry(stop), above.entry(start) * RUN_PIECE) for level, above in pairwise(levels)]
        stretches = zip(levels, [level.entry(start) for level in levels], [*ends, levels[-1].entry(stop)])
        return _ragged(op, dtype, lane, offset[0], list(stretches))

    rounds = ceil_divide(maximum(minimum(count, RUN_PIECE), levels[-1].size), STEPS_IN_FLIGHT)
    longest = minimum(volume(carried), 1) * rounds * STEPS_IN_FLIGHT
    runs = reduce_over(op, dtype, scatter.shape, [longest], element)
    return tabulate(dtype, scatter.shape, lambda *index: Expr.apply(op, scatter.base[index], runs[index]))


@dataclass(frozen=True)
class _Level:
    """Has `size` entries. Entry i starts at sorted update `i * span`, and is part of that update's run."""

    element: Element
    size: Dim
    span: int

    def entry(self, update: Expr) -> Expr:
        """The first entry that starts at or after an update."""
        return update + (self.span - 1) >> self.span.bit_length() - 1 if self.span > 1 else update


def _ragged(op: Op, dtype: DType, lane: Shape, step: Dim, stretches: Sequence[tuple[_Level, Expr, Expr]]) -> Expr:
    """A step of a reduction over some levels' entries at once, each from a start to a stop."""
    neutral, parts = identity(op, dtype), []
    for level, start, stop in stretches:
        place = start + scalar(step, _INT)
        entry = level.element(lane, Computed.simplified(level.size, where(place < stop, place, 0)))
        parts.append(where(place < stop, entry, neutral))
    length = reduce(greater, (stop - start for _, start, stop in stretches), scalar(0, _INT))
    inside = less_than(step, Computed.simplified(stretches[0][0].size + 1, length))
    return where(holds([inside]), reduce(partial(Expr.apply, op), parts), neutral)


def _run_limits(items: Tensor, keys: Dim) -> Tensor:
    """Where each key's run of sorted items starts and stops."""
    *row, i = points = axes_of(items.shape, "p")
    key, shape = key_of(items[points]), (*items.shape[:-1], keys, 2)

    def limit(end: int, neighbour: Dim, exists: Dim) -> Write:
        differs = ~equal(within([exists], key_of(items[(*row, neighbour)]), -1), key)
        return Write((*row, position(key, keys), end), scalar(i + end, _INT), (_condition(differs), keys - 1))

    writes = limit(0, i - 1, i - 1), limit(1, i + 1, less_than(i + 1, items.shape[-1]))
    return Scatter(_INT, shape, full(_INT, shape, 0), points, (), writes, None)


def _condition(test: Expr) -> Dim:
    return Computed.simplified(2, test.astype(_INT)) - 1
