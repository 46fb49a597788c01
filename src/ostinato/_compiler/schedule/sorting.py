"""Sorting and top k, as maps, reductions and scatters. This schedule rewrites the Graph, so that its parts are fused.

An item is an int64 with a key in its high word and its index in its low word. No two are equal, so an item's place in
the result is the number of items that are less, which it counts by itself: in the first round among all of a block,
and in each later one by a binary search in each other sorted run of the merge.

When few are wanted, a row is first dealt into chunks. The k least items all lie in the k chunks with the least minima.

Ranking does more work than a sequential sort, so a device that is the host's own processor leaves long sorts to NumPy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ostinato._codegen.backend import Hardware
from ostinato._compiler.context import Context
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._heuristics import (
    HOST_CALL_ITEMS,
    MAX_PLANNED_SORT,
    MERGE_FANS,
    MIN_HOST_SORT,
    PROBE_COST,
    PROBES_PER_LAUNCH,
    SELECTION_CHUNKS,
    SORT_BLOCKS,
    UNBOUNDED_SELECTION,
    UNBOUNDED_SORT,
    typical,
)
from ostinato._ir.arithmetic import greater, is_nan, lesser, remainder, where
from ostinato._ir.graph import Attributes, Graph, HostCall, Result
from ostinato._ir.operators import Op
from ostinato._ir.primitives import ArgSort, Scatter, Write, unwritten
from ostinato._ir.scalar import Computed, Expr, position, scalar, within
from ostinato._ir.tensor import Tensor, Value, full, reduce_over, tabulate
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Dim,
    Shape,
    at_most,
    bounds,
    ceil_divide,
    indicator,
    less_than,
    maximum,
    minimum,
    product,
)
from ostinato._symbolic.index import axes_of

# The element of a row at an index.
Element = Callable[[Shape, Dim], Expr]

_LAST_ITEM = 2**63 - 1
# Blocks are whole vectors, and whole tiles.
_BLOCK_GRAIN = 32


def schedule_sorts(graph: Graph, context: Context) -> Graph:
    def scheduled(value: Value, original: Value) -> Value:
        return _order(value, context.hardware) if isinstance(value, ArgSort) else value

    return graph.rewritten(scheduled)


def least_items(key: Element, shape: Shape, count: Dim, hardware: Hardware) -> Tensor:
    """The first `count` items of each row, in order, for int32 keys."""

    def item(row: Shape, i: Dim) -> Expr:
        return key(row, i).astype(DType.int64) << 32 | scalar(i, DType.int64)

    is_hosted = hardware.shares_host and min(typical(count), bounds(shape[-1])[1]) >= MIN_HOST_SORT
    sorter = (_HostSorter if is_hosted else _Sorter)(
        shape[:-1], count, _Costs(hardware.launch_operations, hardware.wide_comparison)
    )
    # Each member of a chunk is a stream of its own, and so is the result.
    lengths = tuple(chunk for chunk in SELECTION_CHUNKS if chunk < (hardware.streams or MAX_SIZE))
    return sorter.selected(item, shape[-1], index_of, sorter.chunks(shape[-1], lengths))


def key_of(item: Expr) -> Expr:
    return (item >> 32).astype(DType.int32)


def index_of(item: Expr) -> Expr:
    return (item & MAX_SIZE).astype(DType.int32)


def _order(sort: ArgSort, hardware: Hardware) -> Tensor:
    """A key of two words is sorted by its low word, and then stably by its high one."""
    x, size, count = sort.input, sort.input.shape[-1], sort.shape[-1]
    if 0 in sort.shape or size == 0:
        return full(DType.int32, sort.shape, 0)

    def key(row: Shape, i: Dim) -> Expr:
        return _key(x[(*row, i)], sort.descending)

    if x.dtype.compute.itemsize <= 4:
        items = least_items(key, x.shape, count, hardware)
        return tabulate(DType.int32, sort.shape, lambda *index: index_of(items[index]))
    by_low = least_items(lambda row, i: key(row, i).astype(DType.int32) ^ ~MAX_SIZE, x.shape, size, hardware)

    def source(row: Shape, i: Dim) -> Expr:
        return index_of(by_low[(*row, i)])

    items = least_items(lambda row, i: key_of(key(row, position(source(row, i), size))), x.shape, count, hardware)
    return tabulate(DType.int32, sort.shape, lambda *i: source(i[:-1], position(index_of(items[i]), size)))


def _key(value: Expr, descending: bool) -> Expr:
    """A signed integer that is less for a value that comes earlier."""
    dtype = DType.int64 if value.dtype.itemsize == 8 else DType.int32
    greatest = 2 ** (8 * dtype.itemsize - 1) - 1
    if value.dtype.is_float:
        bits = value.bitcast(dtype)
        value = where(is_nan(value), greatest, where(bits < 0, -(bits & greatest), bits))
    elif value.dtype is not dtype:
        value = value.astype(dtype) ^ ~greatest
    return ~value if descending else value


class _Costs(NamedTuple):
    """In simple operations."""

    launch: int
    comparison: int


class _Choice(NamedTuple):
    """The sizes of a schedule's steps, with its cost in simple operations."""

    cost: int
    steps: tuple[int, ...]


@dataclass(frozen=True)
class _Sorter:
    """Finds the `count` least items of each row."""

    batch: Shape
    count: Dim
    costs: _Costs

    def chunks(self, size: Dim, lengths: tuple[int, ...]) -> tuple[int, ...]:
        """The length of a chunk at each level of selection."""
        if not isinstance(self.count, int):
            return ()
        if (most := _planned(size)) is None:
            return tuple(min(chunk, max(lengths)) for chunk in UNBOUNDED_SELECTION)
        return _best_chunks(most, self.count, self._rows, self.costs, lengths).steps

    def selected(self, item: Element, size: Dim, place: Callable[[Expr], Expr], chunks: tuple[int, ...]) -> Tensor:
        """`place` gives an item's index among these. Neighbours are dealt to different chunks, so lanes read them."""
        if not chunks:
            return self.sorted(item, size)
        chunk, number = chunks[0], maximum(ceil_divide(size, chunks[0]), self.count)

        def member(row: Shape, first: Dim, i: Dim, padding: Expr | int) -> Expr:
            return within([less_than(i * number + first, size)], item(row, i * number + first), padding)

        def chunk_of(each: Expr) -> Expr:
            return remainder(place(each), scalar(number, DType.int32))

        shape = (*self.batch, number)
        minima = reduce_over(Op.MIN, DType.int64, shape, [chunk], lambda i, j: member(i[:-1], i[-1], j[0], _LAST_ITEM))
        best = self.selected(lambda row, i: minima[(*row, i)], number, chunk_of, chunks[1:])

        def candidate(row: Shape, i: Dim) -> Expr:
            first = Computed.simplified(number, chunk_of(best[(*row, minimum(i // chunk, self.count - 1))]))
            return member(row, first, i % chunk, _LAST_ITEM - scalar(i, DType.int64))

        return self.sorted(candidate, self.count * chunk)

    def sorted(self, item: Element, size: Dim) -> Tensor:
        most = _planned(size)
        kept = most if most is None else min(bounds(self.count)[1], most)
        block, *fans = UNBOUNDED_SORT if most is None else _best_rounds(most, kept, self._rows, self.costs).steps

        def padded(*index: Dim) -> Expr:
            return within([less_than(index[-1], size)], item(index[:-1], index[-1]), _LAST_ITEM)

        width = block if bounds(size)[0] > _BLOCK_GRAIN else minimum(size, block)
        # A row is stored flat, or its layout would follow that of its source and might interleave the blocks.
        row = tabulate(DType.int64, (*self.batch, ceil_divide(size, block) * width), padded)
        blocks = row.reshape((*self.batch, ceil_divide(size, block), width))
        runs = _Runs(blocks, size, block, self.count).each_sorted()
        for fan in fans:
            runs = runs.merged(fan)
        if bounds(runs.number)[1] > 1:
            runs = runs.merged(None)
        return tabulate(DType.int64, (*self.batch, self.count), lambda *i: runs.items[(*i[:-1], 0, i[-1])])

    @property
    def _rows(self) -> int:
        return max(typical(product(self.batch)), 1)


class _HostSorter(_Sorter):
    """Kernels still find the minima of chunks, which is quicker than any selection."""

    def chunks(self, size: Dim, lengths: tuple[int, ...]) -> tuple[int, ...]:
        chunk, length = max(lengths), typical(size)
        is_worth = length >= 4 * chunk * typical(self.count) and length * self._rows >= HOST_CALL_ITEMS
        return (chunk, *self.chunks(length // chunk, lengths)) if is_worth else ()

    def sorted(self, item: Element, size: Dim) -> Tensor:
        items = tabulate(DType.int64, (*self.batch, size), lambda *index: item(index[:-1], index[-1]))
        kind = DType.int64, (*self.batch, self.count)
        if isinstance(self.count, int):
            call = HostCall((items,), (), (kind,), "least", Attributes({"count": self.count}))
        else:
            call = HostCall((items, full(DType.int64, (), self.count)), (), (kind,), "least_by_input", Attributes({}))
        return Result(*kind, call, 0)


@dataclass(frozen=True)
class _Runs:
    """`items[..., run, slot]` holds each stretch of `span` among `size` items. Only the least `count` of one matter."""

    items: Tensor
    size: Dim
    span: int
    count: Dim

    @property
    def number(self) -> Dim:
        return self.items.shape[-2]

    @property
    def width(self) -> Dim:
        return self.items.shape[-1]

    def each_sorted(self) -> _Runs:
        def is_less(index: Shape, other: Shape) -> Expr:
            return (self.items[(*index[:-1], *other)] < self.items[index]).astype(DType.int32)

        return self._placed(reduce_over(Op.ADD, DType.int32, self.items.shape, [self.width], is_less), 1)

    def merged(self, fan: int | None) -> _Runs:
        """Merges each `fan` neighbours, or all."""

        group = minimum(fan, self.number) if fan else self.number

        def less(index: Shape, offset: Shape) -> Expr:
            run = index[-2]
            first = run // fan * fan if fan else 0
            other = first + offset[0] + indicator(at_most(run - first, offset[0]))
            return self._count_less(index, other)

        others = reduce_over(Op.ADD, DType.int32, self.items.shape, [maximum(group - 1, 0)], less)
        return self._placed(tabulate(DType.int32, others.shape, lambda *index: others[index] + index[-1]), fan)

    def _count_less(self, index: Shape, run: Dim) -> Expr:
        """A binary search. A run past the last is empty."""
        length = greater(lesser(scalar(self.size - run * self.span, DType.int32), self.width), 0)
        count, run = scalar(0, DType.int32), minimum(run, self.number - 1)
        for bit in reversed(range(min(bounds(self.width)[1], self.span).bit_length())):
            more = lesser(count + (1 << bit), length)
            last = self.items[(*index[:-2], run, Computed.simplified(self.width, greater(more - 1, 0)))]
            count = where(last < self.items[index], more, count)
        return count

    def _placed(self, ranks: Tensor, fan: int | None) -> _Runs:
        number, span = (ceil_divide(self.number, fan), self.span * fan) if fan else (1, MAX_SIZE)
        shape = (*self.items.shape[:-2], number, minimum(span, self.count) if fan else self.count)
        *row, run, slot = points = axes_of(self.items.shape, "p")
        rank = position(ranks[points], self.size)
        mask = less_than(run * self.span + slot, self.size), less_than(rank, shape[-1])
        write = Write((*row, run // fan if fan else 0, rank), self.items[points], mask)
        items = Scatter(DType.int64, shape, unwritten(DType.int64, len(shape)), points, (), (write,), None)
        return replace(self, items=items, span=span)


def _planned(size: Dim) -> int | None:
    """The size that a schedule is chosen for, unless it has to serve any."""
    most = bounds(size)[1]
    return max(most, 1) if isinstance(size, int) or most <= MAX_PLANNED_SORT else None


@cache
def _best_chunks(size: int, count: int, rows: int, costs: _Costs, lengths: tuple[int, ...]) -> _Choice:
    def with_chunk(chunk: int) -> _Choice:
        rest = _best_chunks(-(-size // chunk), count, rows, costs, lengths)
        own = (
            costs.launch
            + rows * (size + size // chunk * PROBE_COST)
            + _best_rounds(count * chunk, count, rows, costs)[0]
        )
        return _Choice(own + rest.cost, (chunk, *rest.steps))

    direct = _Choice(_best_rounds(size, count, rows, costs).cost, ())
    return min([direct, *(with_chunk(chunk) for chunk in lengths if chunk * count < size)])


@cache
def _best_rounds(size: int, count: int, rows: int, costs: _Costs) -> _Choice:
    """The length of a block, and then the fan of each merge."""

    def rounds(block: int, fan: int) -> Iterator[tuple[int, int]]:
        """Each one's block or fan, and its cost."""
        runs, grain = -(-size // block), min(block, _BLOCK_GRAIN)
        span = -(-size // (runs * grain)) * grain
        yield span, 3 * costs.launch + rows * size * (min(span, size) * costs.comparison + PROBE_COST)
        while runs > 1:
            width, fan = min(span, count), min(fan, runs)
            latency = width.bit_length() * costs.launch // PROBES_PER_LAUNCH
            work = rows * runs * width * PROBE_COST * ((fan - 1) * width.bit_length() + 1)
            # With one other run, an item's rank is no reduction, and so joins the kernel that places it.
            yield fan, (1 if fan == 2 else 2) * costs.launch + latency + work
            runs, span = -(-runs // fan), span * fan

    plans = (tuple(zip(*rounds(*each))) for each in itertools.product(SORT_BLOCKS, MERGE_FANS))
    return min(_Choice(sum(each), steps) for steps, each in plans)
