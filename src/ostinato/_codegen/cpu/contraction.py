"""Matrix products and convolutions: the order of their tiles, and what is fetched ahead of each.

A tile's sums pass through local memory to the kernel's stores, which are then compiled once, for one row.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator

from ostinato._codegen.cpu import costs
from ostinato._codegen.cpu.emitter import Emitter, read
from ostinato._codegen.cpu.folds import folded, with_own_axes
from ostinato._codegen.cpu.loops import Code, Instruction
from ostinato._codegen.cpu.nests import merged, shared, spread, sweep, vectors
from ostinato._codegen.cpu.panels import Panels
from ostinato._codegen.cpu.tile import Tile, tallest
from ostinato._codegen.cpu.widening import WidePanel
from ostinato._ir.dim import Axis, Dim, at_most, ceil_divide, known_factor, less_than, never
from ostinato._ir.index import extents, loops, ravel, stride, volume
from ostinato._ir.kernel import Buffer, Contraction, Read, Store
from ostinato._ir.scalar import Accumulator, Computed
from ostinato._ir.term import find, substitute, walk

_LINE = 64
# Weights up to this size stay in the second-level cache while all the rows pass by.
_RESIDENT_BYTES = 192 << 10
# Larger ones are read once for each block of rows of this size.
_BLOCK_BYTES = 256 << 10


def with_fewest_batches(kernel: Contraction) -> Contraction:
    """A batch axis that the right operand does not use is one more axis of rows."""
    used = loops([kernel.right.offset])
    batch = tuple(axis for axis in kernel.batch if axis in used)
    rows = tuple(axis for axis in kernel.batch if axis not in used) + kernel.rows
    return dataclasses.replace(kernel, batch=batch, rows=rows)


def lower(code: Emitter, kernel: Contraction, panels: Panels, packed: Buffer) -> Dim:
    return _Tiling(code, kernel, panels, packed).lower()


class _Tiling:
    def __init__(self, code: Emitter, kernel: Contraction, panels: Panels, packed: Buffer) -> None:
        self.code, self.panels, self.dtype = code, panels, kernel.left.dtype
        self.packed = code.view(code.element(packed, 0), panels.dtype)
        self.is_small = packed.is_small
        self.rows, self.columns, self.depth = volume(kernel.rows), volume(panels.columns), volume(panels.depth)
        self.left_rows, self.left = merged(kernel.rows, panels.left_of(kernel))
        self.store_rows, stores = merged(kernel.rows, with_own_axes(kernel.stores))
        self.store_columns, self.stores = merged(panels.columns, stores)
        self.lanes = min(code.machine.lanes(self.dtype), panels.width)
        self.step_bytes = panels.width * panels.dtype.itemsize
        self.streams = (
            costs.usual(self.depth * panels.count * volume(panels.groups + panels.batch)) * self.step_bytes
            > _RESIDENT_BYTES
        )
        self.heights = self._heights()
        self.height = self.heights[0]
        self.sums = code.local(self.height * panels.width, self.dtype)
        self.wide = WidePanel.of(code, panels.dtype, self.depth * panels.width)

    def lower(self) -> Dim:
        code, panels = self.code, self.panels
        tiles, outer_axes = ceil_divide(self.rows, self.height), panels.batch + panels.groups
        blocks, block_tiles = self._blocks(tiles)
        shape = *extents(panels.batch), blocks, *extents(panels.groups), panels.count, block_tiles
        with shared(code, shape) as (*outer, panel, tile):
            number = outer.pop(len(panels.batch)) * block_tiles + tile
            place = ravel([*outer, panel], [*extents(outer_axes), panels.count])
            weights = code.element(self.packed, place * self.depth * panels.width)
            with code.when(less_than(number, tiles)):
                prefetch = self._next_panel(weights, tile, block_tiles)
                source = code.view(weights, panels.dtype)
                source = self.wide.holding(source, place) if self.wide else source
                self._tile(dict(zip(outer_axes, outer)), code.named(number, tiles), panel, source, prefetch)
        units, work = volume(outer_axes) * panels.count * tiles, self.depth + costs.cycles(self.stores)
        return costs.parts(units, units * work * (self.height * panels.width // self.lanes))

    def _tile(
        self, index: dict[Axis, Dim], number: Dim, panel: Dim, source: Buffer, prefetch: Callable[[Dim], None]
    ) -> None:
        code, panels = self.code, self.panels
        left, stores = substitute((self.left, self.stores), index)
        row = number * self.height
        is_full = known_factor(self.rows) % self.height == 0 or (isinstance(self.rows, int) and len(self.heights) > 1)
        self._prefetch_stores(stores, row, panel * panels.width)
        for count in self._kinds_of_panel(panel):
            covered = count + -count % self.lanes if isinstance(count, int) else panels.width
            columns = vectors(0, covered, self.lanes)
            operands = left, self.left_rows, panels.depth, source, self.sums
            tile = Tile(code, *operands, panels.width, columns, panels.bundle, self.is_small, prefetch)
            for height in self._fitting_heights(row):
                tile.multiply(row, height, is_full)
            self._store(stores, row, panel * panels.width, count)

    def _heights(self) -> list[int]:
        """The heights of tile to compile, tallest first. The others are for the last rows."""
        # A product of integers holds up to two values on its way to a sum, which then needs fewer rows to hide it.
        spare = self.panels.bundle // 2
        most = tallest(self.code.machine.registers - spare, self.panels.width // self.lanes)
        most -= most % 2 if spare else 0
        if isinstance(self.rows, int):
            height = math.ceil(self.rows / math.ceil(self.rows / most)) if self.rows else 1
            rest = self.rows % height
            return [height, rest] if rest and self.rows < 16 * height else [height]
        # An image has too many rows for the last tile to matter. Only large weights make a single row common.
        if len([axis for axis in self.left_rows if not isinstance(axis.extent, int)]) > 2:
            return [most]
        return sorted({most, 2 * most // 3, *([most // 3, 1] if self.streams else [])}, reverse=True)

    def _blocks(self, tiles: Dim) -> tuple[Dim, Dim]:
        """How many blocks of rows there are, and how many tiles each has."""
        if not (self.streams or self.wide):
            return tiles, 1
        # The windows of neighbouring rows overlap, so only the last axis of depth counts.
        channels = self.panels.depth[-1].extent if self.panels.depth else 1
        most = max(_BLOCK_BYTES // (costs.usual(channels) * self.dtype.itemsize * self.height), 8)
        blocks = ceil_divide(tiles, most)
        return blocks, self.code.named(ceil_divide(tiles, blocks), most + 1)

    def _next_panel(self, weights: Instruction, tile: Dim, block_tiles: Dim) -> Callable[[Dim], None]:
        """The tiles of a block fetch the next panel between them, evenly, while they work on this one."""
        code = self.code
        if not self.streams:
            return lambda step: None
        pace = code.named(ceil_divide(self.step_bytes, block_tiles), self.step_bytes + 1)
        start = code.address(weights, (self.step_bytes + tile * pace) * self.depth, 1)

        def prefetch(step: Dim) -> None:
            for line in range(0, pace if isinstance(pace, int) else self.step_bytes, _LINE):
                code.ordered(Code.PREFETCH, code.address(start, step * pace + line, 1), detail=2)

        return prefetch

    def _prefetch_stores(self, stores: tuple[Store, ...], first_row: Dim, first_column: Dim) -> None:
        """Asks for the lines that the stores will read and write, which then arrive during the products."""
        if len(self.store_rows) != 1 or len(self.store_columns) != 1:
            return
        code, (rows,), (columns,) = self.code, self.store_rows, self.store_columns
        for access in walk(stores):
            if not isinstance(access, Read | Store) or access.mask or find(access.offset, Computed):
                continue
            if stride(access.offset, columns) == 1 and set(loops([access.offset])) == {rows, columns}:
                for row in range(self.height):
                    for column in range(0, self.panels.width, _LINE // access.buffer.dtype.itemsize):
                        offset = substitute(access.offset, {rows: first_row + row, columns: first_column + column})
                        code.ordered(Code.PREFETCH, code.element(access.buffer, offset), detail=1)

    def _kinds_of_panel(self, panel: Dim) -> Iterator[Dim]:
        """Yields the panel's number of columns: a constant in each of two branches, where it can be one."""
        width = self.panels.width
        if not isinstance(self.columns, int):
            yield self.code.remaining(self.columns, panel * width, width)
            return
        whole, rest = divmod(self.columns, width)
        for columns, condition in (width, less_than(panel, whole)), (rest, at_most(whole, panel)):
            if columns and not never(condition):
                with self.code.when(condition):
                    yield columns

    def _fitting_heights(self, row: Dim) -> Iterator[int]:
        remaining = self.rows - row
        for height, lower in zip(self.heights, [*self.heights[1:], 0]):
            conditions = [less_than(lower, remaining)] if lower else []
            conditions += [at_most(remaining, height)] if height < self.height else []
            if not any(map(never, conditions)):
                with self.code.when(*conditions):
                    yield height

    def _store(self, stores: tuple[Store, ...], first_row: Dim, first_column: Dim, columns: Dim) -> None:
        code, width = self.code, self.panels.width
        with code.span(0, code.remaining(self.rows, first_row, self.height), self.height) as row:
            stores = substitute(stores, spread(first_row + row, self.store_rows))
            for group in sweep(code, columns, self.lanes, width // self.lanes if isinstance(columns, int) else 1):
                points = (
                    {Accumulator(self.dtype): read(self.sums, row * width + each.places)}
                    | spread(first_column + each.places, self.store_columns)
                    for each in group
                )
                code.store(*folded(code, tuple(store for point in points for store in substitute(stores, point))))
