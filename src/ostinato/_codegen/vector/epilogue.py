"""A contraction's stores, made for one tile from the sums that it left in local memory."""

from __future__ import annotations

from collections.abc import Iterator

from ostinato._codegen.vector.costs import size_hint
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.loops import Code
from ostinato._codegen.vector.nests import merged, sweep
from ostinato._codegen.vector.panels import Panels
from ostinato._codegen.vector.reductions import emit_reductions, with_own_axes
from ostinato._codegen.vector.shuffles import is_short
from ostinato._codegen.vector.transposition import copy_transposed
from ostinato._ir.kernel import Buffer, Contraction, Read, Store
from ostinato._ir.scalar import Accumulator, Computed
from ostinato._symbolic.dim import Dim, at_most, ceil_divide, less_than, maximum, minimum, never
from ostinato._symbolic.index import loops, point_at, stride, volume
from ostinato._symbolic.term import find, substitute, walk

_LINE = 64
_FEWEST_TRANSPOSED_ROWS = 64


class Epilogue:
    """For tiles of `height` rows. Its methods take its `stores`, at one point of the batch and the groups."""

    def __init__(self, code: Emitter, kernel: Contraction, panels: Panels, height: int) -> None:
        self.code, self.width, self.height, self.dtype = code, panels.width, height, kernel.left.dtype
        self.lanes = min(code.machine.lanes(self.dtype), panels.width)
        self.rows, self.columns = volume(kernel.rows), volume(panels.columns)
        self.store_rows, stores = merged(kernel.rows, with_own_axes(kernel.stores))
        self.store_columns, self.stores = merged(panels.columns, stores)

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in memory are many rows of one column, as in an image that has its channels first."""
        if not (self.store_rows and self.store_columns) or size_hint(self.rows) < _FEWEST_TRANSPOSED_ROWS:
            return False
        row, column = self.store_rows[-1], self.store_columns[-1]
        steps = [(stride(store.offset, row), stride(store.offset, column)) for store in self.stores]
        return size_hint(row.extent) >= self.lanes and all(is_short(down) and across != 1 for down, across in steps)

    def kinds_of_panel(self, panel: Dim) -> Iterator[Dim]:
        """Yields the panel's number of columns: a constant in each of two branches, where it can be one."""
        width = self.width
        if not isinstance(self.columns, int):
            yield self.code.remaining(self.columns, panel * width, width)
            return
        whole, rest = divmod(self.columns, width)
        for columns, condition in (width, less_than(panel, whole)), (rest, at_most(whole, panel)):
            if columns and not never(condition):
                with self.code.when(condition):
                    yield columns

    def prefetch(self, stores: tuple[Store, ...], first_row: Dim, first_column: Dim) -> None:
        """Prefetches the lines that the stores will read and write, which then arrive during the products."""
        if len(self.store_rows) != 1 or len(self.store_columns) != 1:
            return
        code, (rows,), (columns,) = self.code, self.store_rows, self.store_columns
        for access in walk(stores):
            if not isinstance(access, Read | Store) or access.mask or find(access.offset, Computed):
                continue
            if stride(access.offset, columns) == 1 and set(loops([access.offset])) == {rows, columns}:
                for row in range(self.height):
                    for column in range(0, self.width, _LINE // access.buffer.dtype.itemsize):
                        offset = substitute(access.offset, {rows: first_row + row, columns: first_column + column})
                        code.ordered(Code.PREFETCH, code.element(access.buffer, offset), detail=1)

    def store(self, stores: tuple[Store, ...], sums: Buffer, first_row: Dim, first_column: Dim, columns: Dim) -> None:
        code, width = self.code, self.width
        with code.span(0, code.remaining(self.rows, first_row, self.height), self.height) as row:
            stores = substitute(stores, point_at(first_row + row, self.store_rows))
            for group in sweep(code, columns, self.lanes, width // self.lanes if isinstance(columns, int) else 1):
                points = (
                    {Accumulator(self.dtype): read(sums, row * width + each.places)}
                    | point_at(first_column + each.places, self.store_columns)
                    for each in group
                )
                code.store(
                    *emit_reductions(code, tuple(store for point in points for store in substitute(stores, point)))
                )

    def store_transposed(
        self, stores: tuple[Store, ...], sums: Buffer, first_row: Dim, first_column: Dim, height: int
    ) -> None:
        """For a block of `height` rows, a multiple of the lanes. It has vectors along them, and goes by columns."""
        code, (*outer, inner) = self.code, self.store_rows
        columns = code.local(self.width * height, self.dtype)
        copy_transposed(code, lambda i, j: read(sums, i * self.width + j), height, self.width, columns, self.lanes)
        end = first_row + code.remaining(self.rows, first_row, height)
        with code.span(first_row // inner.extent, ceil_divide(end, inner.extent), volume(outer)) as run:
            start = code.named(maximum(first_row - run * inner.extent, 0), inner.extent)
            count = code.named(minimum(end - run * inner.extent, inner.extent) - start, height + 1)
            with code.span(0, code.remaining(self.columns, first_column, self.width), self.width) as column:
                stores = substitute(stores, point_at(run, outer) | point_at(first_column + column, self.store_columns))
                held = column * height + run * inner.extent + start - first_row
                for (each,) in sweep(code, count, code.machine.lanes(self.dtype), 1):
                    point = {inner: start + each.places, Accumulator(self.dtype): read(columns, held + each.places)}
                    code.store(*emit_reductions(code, substitute(stores, point)))
                    # There are too many columns for the processor to follow, so the next block's lines are asked for.
                    for store in stores:
                        ahead = substitute(store.offset, {inner: start + each.start + height})
                        code.ordered(Code.PREFETCH, code.element(store.buffer, ahead), detail=2)
