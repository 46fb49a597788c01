"""Reductions and normalisations give each unit whole rows. A few long rows are split, or most units would be idle.

A split row is cut into chunks. Each dependency level of its reductions takes two kernels: one reduces the chunks, and
one combines their results in a fixed order. Either way, lanes follow the axis that is contiguous in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ostinato._codegen.backend import Bucket, Hardware
from ostinato._compiler.schedule.buckets import Scheduler, columns_bucket, least_positive, up_to, within
from ostinato._dataclasses import dataclass
from ostinato._heuristics import (
    FEW_ROWS_PER_UNIT,
    INTERLEAVED_ROWS,
    LONG_ROW_LAUNCHES,
    SHORT_STRETCH,
    STREAMED_SIZE,
    typical,
    typical_stride,
)
from ostinato._ir import scalar
from ostinato._ir.kernel import Axes, Buffer, Contraction, Pointwise, Read, Reduction, Rowwise, Store, dependency_levels
from ostinato._ir.loops import simplify_loops
from ostinato._ir.operators import identity
from ostinato._ir.scalar import Computed, Expr
from ostinato._ir.schedule import Case, Launch
from ostinato._symbolic.dim import MAX_SIZE, Axis, Dim, bounds, ceil_divide, less_than
from ostinato._symbolic.index import extents, loops, ravel, stride, volume
from ostinato._symbolic.term import Term, find, substitute, transform


@dataclass(frozen=True)
class Splitting:
    """Fewer than `few` rows, of more than a few chunks each, are split. A unit takes a chunk in a launch's time."""

    rows: Dim
    columns: Dim
    few: int
    chunk: int

    @staticmethod
    def of(rows: Dim, columns: Dim, has_adjacent_rows: bool, hardware: Hardware) -> Splitting:
        at_once = min(hardware.adjacent_rows, max(bounds(rows)[1], 1)) if has_adjacent_rows else 1
        few = FEW_ROWS_PER_UNIT * hardware.units * at_once if hardware.units > 1 else 0
        return Splitting(rows, columns, few, hardware.unit_elements // at_once)

    @property
    def long(self) -> int:
        return LONG_ROW_LAUNCHES * self.chunk

    @property
    def is_reachable(self) -> bool:
        return least_positive(self.rows) < self.few and bounds(self.columns)[1] > self.long

    def cases(self, unsplit: list[Case], launches: Iterable[Launch]) -> list[Case]:
        *short, whole = unsplit
        split = Case(tuple(launches), up_to(self.rows, self.few - 1))
        medium = within(up_to(self.columns, self.long), [whole]) if least_positive(self.columns) <= self.long else []
        return [*short, *medium, split, *([whole] if split.limits else [])]


def schedule_reduction(kernel: Rowwise, scheduler: Scheduler) -> list[Case]:
    hardware, kernel = scheduler.hardware, _in_memory_order(kernel)
    unsplit, kept = scheduler.unsplit(kernel, {"columns": volume(kernel.columns)}), _interleaved(kernel)
    cut = volume([axis for axis in kernel.columns if axis not in kept])
    splitting = Splitting.of(volume(kernel.rows + kept), cut, kernel.has_adjacent_rows, hardware)
    # These two are split for the sake of their accesses, however many rows they have.
    if kept:
        splitting = replace(splitting, few=MAX_SIZE + 1, chunk=hardware.unit_elements // INTERLEAVED_ROWS)
    elif hardware.streams and _walks_down_columns(kernel):
        lines = hardware.unit_elements // max(int(typical_stride(_main_offset(kernel), kernel.columns[-1])), 1)
        # Lines that are a power of two apart compete for one set of a cache, which has half as many ways.
        splitting = replace(splitting, few=MAX_SIZE + 1, chunk=max(lines, hardware.streams) // 2)
    dtypes = {reduction.dtype for reduction in find(kernel, Reduction)}
    if not splitting.is_reachable or not 0 < len(dtypes) <= hardware.spare_bindings(kernel):
        return unsplit
    return splitting.cases(unsplit, _split(kernel, kept, splitting.chunk, scheduler))


def as_column_sums(product: Contraction, hardware: Hardware) -> Rowwise | None:
    """One row by a large matrix that is not packed ahead, if a prefetcher could not follow that down its columns."""
    if not hardware.streams or product.right.buffer.constant or volume(product.rows) != 1 or not product.depth:
        return None
    plain = product.decomposed()
    sums = Rowwise(plain.stores, plain.axes, product.depth, False)
    return sums if not find(product.stores, Reduction) and _walks_down_columns(sums) else None


def _main_offset(kernel: Rowwise) -> Dim:
    """Of the read that has the most elements."""
    offsets = (read.offset for reduction in find(kernel, Reduction)[:1] for read in find(reduction, Read))
    return max(offsets, key=lambda offset: typical(volume(loops([offset]))), default=0)


def _in_memory_order(kernel: Rowwise) -> Rowwise:
    if len(kernel.columns) < 2:
        return kernel
    offset = _main_offset(kernel)
    columns = tuple(sorted(kernel.columns, key=lambda axis: -typical_stride(offset, axis)))

    def reordered(term: Term) -> Term:
        return replace(term, axes=columns) if isinstance(term, Reduction) else term

    stores = transform(kernel.stores, reordered)
    return kernel if columns == kernel.columns else simplify_loops(replace(kernel, stores=stores, columns=columns))


def _interleaved(kernel: Rowwise) -> Axes:
    """A short last axis of the columns that the next row continues, as a group's channels are when they lie last."""
    if len(kernel.columns) < 2:
        return ()
    offset, last = _main_offset(kernel), kernel.columns[-1]
    is_short = stride(offset, last) == 1 and bounds(last.extent)[1] <= SHORT_STRETCH
    return (last,) if is_short and any(stride(offset, axis) == last.extent for axis in kernel.rows) else ()


def _walks_down_columns(kernel: Rowwise) -> bool:
    """Whether it strides through a tensor that is too large for a cache. In chunks, a prefetcher can follow it."""
    is_large = least_positive(volume(kernel.rows + kernel.columns)) >= STREAMED_SIZE
    return is_large and kernel.has_adjacent_rows and not kernel.per_element and not find(kernel, Computed)


def _split(kernel: Rowwise, kept: Axes, chunk: int, scheduler: Scheduler) -> Iterator[Launch]:
    """Scratch memory has, for each reduction, the result of each chunk and then each row's total.

    The chunks take the `kept` axes of the columns as rows, and leave them to be reduced with the parts.
    """
    reduced = [axis for axis in kernel.columns if axis not in kept]
    cut = max(reduced, key=lambda axis: typical(axis.extent))
    others = volume([axis for axis in reduced if axis is not cut])
    step = Axis(1 << max(chunk // max(typical(others), 1), 1).bit_length() - 1, "step")
    part, reductions = Axis(ceil_divide(cut.extent, step.extent), "part"), find(kernel, Reduction)
    place = part * step.extent + step
    inside = less_than(place, cut.extent)
    columns = tuple(step if axis is cut else axis for axis in reduced)
    rows = (part, *kernel.rows, *kept) if kept or kernel.has_adjacent_rows else (*kernel.rows, part)
    pitch = volume(rows) + volume(kernel.rows)
    scratch: dict[Reduction, tuple[Buffer, Dim]] = {}
    for dtype in dict.fromkeys(reduction.dtype for reduction in reductions):
        alike = [reduction for reduction in reductions if reduction.dtype is dtype]
        buffer, scheduler = scheduler.with_scratch(dtype, len(alike) * pitch)
        scratch |= {reduction: (buffer, number * pitch) for number, reduction in enumerate(alike)}

    def entry(reduction: Reduction, is_total: bool) -> Read:
        buffer, start = scratch[reduction]
        offset = volume(rows) + ravel(kernel.rows, extents(kernel.rows)) if is_total else ravel(rows, extents(rows))
        return Read(reduction.dtype, (), buffer, start + offset)

    def of_chunk(reduction: Reduction) -> Store:
        body = substitute(substitute(reduction.body, totals), {cut: place})
        masked = scalar.within([inside], body, identity(reduction.op, reduction.dtype))
        return _stored(entry(reduction, False), replace(reduction, axes=columns, body=masked))

    totals: dict[Reduction, Expr] = {}
    for number, level in enumerate(levels := dependency_levels(reductions)):
        chunks = simplify_loops(Rowwise(tuple(map(of_chunk, level)), rows, columns, False))
        yield from scheduler.tiled(chunks, columns_bucket(volume(columns)), "chunks" if number else "")
        combined = {each: replace(each, axes=(part, *kept), body=entry(each, False)) for each in level}
        if level is levels[-1] and not kernel.per_element:
            stores = substitute(kernel.stores, totals | combined)
        else:
            stores = tuple(_stored(entry(reduction, True), total) for reduction, total in combined.items())
            totals |= {reduction: entry(reduction, True) for reduction in level}
        combine = Rowwise(stores, kernel.rows, (part, *kept), False)
        yield from scheduler.tiled(combine, columns_bucket(volume(combine.columns)), "combine")
    if kernel.per_element:
        hardware = scheduler.hardware
        points = Bucket(points=hardware.unit_elements * hardware.units)
        yield from scheduler.tiled(_elements(kernel, totals), points, "finish")


def _stored(entry: Read, value: Expr) -> Store:
    return Store(entry.buffer, entry.offset, value)


def _elements(kernel: Rowwise, totals: dict[Reduction, Expr]) -> Pointwise:
    """The stores of a normalisation, in the order of memory."""
    axes = sorted(kernel.rows + kernel.columns, key=lambda axis: -typical_stride(kernel.stores[0].offset, axis))
    return simplify_loops(Pointwise(substitute(kernel.stores, totals), tuple(axes)))
