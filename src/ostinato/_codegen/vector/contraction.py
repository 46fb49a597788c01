"""Matrix products and convolutions: the order of their tiles, and what is prefetched for each.

A tile's sums pass through local memory to the kernel's stores, which are then compiled once, for one row. A deep panel
is split into depth blocks, each of which stays in the cache for a whole block of tiles.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.blocking import Blocking
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.epilogue import Epilogue
from ostinato._codegen.vector.local_panels import MOST_BYTES, LocalPanel
from ostinato._codegen.vector.loops import Code, Instruction, Machine
from ostinato._codegen.vector.nests import merged, shared, vectors
from ostinato._codegen.vector.panels import Panels
from ostinato._codegen.vector.tile import Prefetch, Tile
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer, Contraction
from ostinato._symbolic.dim import Axis, Dim, at_most, bounds, ceil_divide, evaluate, known_factor, less_than, never
from ostinato._symbolic.index import extents, loops, ravel, stride, volume
from ostinato._symbolic.term import substitute

_LINE = 64
# In lanes. So many tiles have whole vectors of rows, whatever their height.
_WIDEST_VECTOR = 16
# A last panel that is at most one part in this many of the columns is compiled once, for any rows.
_MINOR_SHARE = 6


def with_fewest_batches(kernel: Contraction) -> Contraction:
    """A batch axis that the right operand does not use is one more axis of rows."""
    used = loops([kernel.right.offset])
    batch = tuple(axis for axis in kernel.batch if axis in used)
    rows = tuple(axis for axis in kernel.batch if axis not in used) + kernel.rows
    return dataclasses.replace(kernel, batch=batch, rows=rows)


def packs_locally(kernel: Contraction, panels: Panels, machine: Machine) -> bool:
    """Whether to pack each panel as it is needed. That saves a trip to memory, but every block of rows repeats it."""
    if len(kernel.depth) != 1 or len(kernel.columns) != 1:
        return False
    blocking = Blocking(machine, panels, kernel.rows, kernel.left.dtype)
    is_contiguous = 1 in (stride(kernel.right.offset, axis) for axis in kernel.depth + kernel.columns)
    has_few_rows = costs.size_hint(volume(kernel.rows)) <= 2 * blocking.most_tiles * blocking.heights[0]
    return is_contiguous and has_few_rows and _fits_locally(blocking)


def _fits_locally(blocking: Blocking) -> bool:
    depth = volume(blocking.steps)
    return isinstance(depth, int) and 0 < depth * blocking.panels.width * blocking.dtype.itemsize <= MOST_BYTES


def lower(code: Emitter, kernel: Contraction, panels: Panels, packed: Buffer | None) -> Dim:
    """Without a `packed` right operand, it packs locally."""
    return _Tiling(code, kernel, panels, packed).lower()


class _Tiling:
    def __init__(self, code: Emitter, kernel: Contraction, panels: Panels, packed: Buffer | None) -> None:
        self.code, self.panels, self.dtype = code, panels, kernel.left.dtype
        self.packed = packed and code.view(code.element(packed, 0), panels.dtype)
        self.rows = volume(kernel.rows)
        self.left_rows, left = merged(kernel.rows, panels.left_of(kernel))
        self.blocking = blocking = Blocking(code.machine, panels, self.left_rows, self.dtype)
        self.lanes, self.heights, self.height = blocking.lanes, blocking.heights, blocking.heights[0]
        self.epilogue = Epilogue(code, kernel, panels, self.height)
        self.is_transposed = self.epilogue.is_transposed
        self.depth_block, self.depth = Axis(blocking.depth_blocks, "depth_block"), volume(blocking.steps)
        self.left, self.right = substitute((left, kernel.right), blocking.position(self.depth_block))
        # Without an instruction for it, widening a vector of float16 takes a dozen.
        widens = panels.dtype is DType.bfloat16 or (panels.dtype is DType.float16 and not code.machine.has_float16)
        is_local = packed is None or (widens and _fits_locally(blocking))
        self.local = LocalPanel(code, evaluate(self.depth, {}), panels.width, self.dtype) if is_local else None

    def lower(self) -> Dim:
        code, panels = self.code, self.panels
        tiles, outer_axes = ceil_divide(self.rows, self.height), panels.batch + panels.groups
        blocks, block_tiles = self._blocks(tiles)
        # A block of rows whose sums wait, for further depth blocks or to be transposed, stays with one thread.
        waits = self.blocking.depth_blocks > 1 or self.is_transposed
        apart, together = (1, block_tiles) if waits else (block_tiles, 1)
        tile_size = self.height * panels.width
        partial_sums = code.local(bounds(together)[1] * tile_size, self.dtype)
        shape = *extents(panels.batch), blocks, *extents(panels.groups), panels.count, apart
        with shared(code, shape) as (*outer, panel, first):
            block = outer.pop(len(panels.batch))
            index = dict(zip(outer_axes, outer))
            matrix, group = substitute((panels.matrix, ravel(panels.groups, extents(panels.groups))), index)
            with code.loop(self.blocking.depth_blocks) as depth_block, code.loop(together) as later:
                tile, index[self.depth_block] = first + later, depth_block
                place = ravel([matrix, group, panel, depth_block], [*panels.shape[:3], self.blocking.depth_blocks])
                sums = code.view(code.element(partial_sums, later * tile_size), self.dtype, is_written=True)
                with code.when(less_than(number := block * block_tiles + tile, tiles)):
                    source, prefetch = self._panel(index, place, panel, tile, block_tiles)
                    self._tile(index, code.named(number, tiles), panel, source, sums, prefetch)
            if self.is_transposed:
                stores, rows = substitute(self.epilogue.stores, index), bounds(together)[1] * self.height
                self.epilogue.store_transposed(stores, partial_sums, block * rows, panel * panels.width, rows)
        count, work = volume(outer_axes) * panels.count, volume(panels.depth) + costs.cycles(self.epilogue.stores)
        units = count * (blocks if waits else tiles)
        return costs.parts(units, count * tiles * work * (tile_size // self.lanes))

    def _panel(
        self, index: dict[Axis, Dim], place: Dim, panel: Dim, tile: Dim, block_tiles: Dim
    ) -> tuple[Buffer, Prefetch]:
        """What a tile reads its columns from, and what it prefetches meanwhile."""
        code, panels, local = self.code, self.panels, self.local
        if self.packed is None:
            assert local
            (step,), (column,) = self.blocking.steps, panels.columns
            local.pack(place, substitute(self.right, index), step, column, panel * panels.width)
            return local.buffer, lambda step: None
        weights = code.element(self.packed, place * self.depth * panels.width)
        source, prefetch = code.view(weights, panels.dtype), self._next_panel(weights, tile, block_tiles)
        if local:
            local.widen(place, source)
        return local.buffer if local else source, prefetch

    def _tile(
        self, index: dict[Axis, Dim], number: Dim, panel: Dim, source: Buffer, sums: Buffer, prefetch: Prefetch
    ) -> None:
        code, panels = self.code, self.panels
        left, stores = substitute((self.left, self.epilogue.stores), index)
        row = number * self.height
        is_even = known_factor(self.rows) % self.height == 0
        is_full = is_even or (isinstance(self.rows, int) and len(self.heights) > 1)
        depth_block = index[self.depth_block]
        is_last = at_most(self.blocking.depth_blocks - 1, depth_block)
        if not self.is_transposed:
            with code.when(is_last):
                self.epilogue.prefetch(stores, row, panel * panels.width)
        for count in self.epilogue.kinds_of_panel(panel):
            covered = count + -count % self.lanes if isinstance(count, int) else panels.width
            columns = vectors(0, covered, self.lanes)
            operands = left, self.left_rows, self.blocking.steps, source, sums, less_than(0, depth_block)
            tile = Tile(code, *operands, panels.width, columns, panels.bundle, prefetch)
            if (
                isinstance(count, int)
                and count < panels.width
                and covered * _MINOR_SHARE <= bounds(self.epilogue.columns)[0]
            ):
                tile.multiply(row, self.height, is_even, is_remainder=True)
            else:
                for height in self._fitting_heights(row):
                    tile.multiply(row, height, is_full, is_remainder=height < self.height)
            if not self.is_transposed:
                with code.when(is_last):
                    self.epilogue.store(stores, sums, row, panel * panels.width, count)

    def _blocks(self, tiles: Dim) -> tuple[Dim, Dim]:
        """How many blocks of rows there are, and how many tiles each has."""
        if self.is_transposed:
            block_tiles = _WIDEST_VECTOR * (2 if self.height <= 4 else 1)
            return ceil_divide(tiles, block_tiles), block_tiles
        if tiles == 0 or not (self.blocking.streams or self.local):
            return tiles, 1
        blocks = ceil_divide(tiles, self.blocking.most_tiles)
        return blocks, self.code.named(ceil_divide(tiles, blocks), self.blocking.most_tiles + 1)

    def _next_panel(self, weights: Instruction, tile: Dim, block_tiles: Dim) -> Prefetch:
        """The tiles of a block each prefetch an equal share of the next panel, while they work on this one."""
        code = self.code
        if not self.blocking.streams:
            return lambda step: None
        pace = code.named(ceil_divide(self.blocking.step_bytes, block_tiles), self.blocking.step_bytes + 1)
        start = code.address(weights, (self.blocking.step_bytes + tile * pace) * self.depth, 1)

        def prefetch(step: Dim) -> None:
            for line in range(0, pace if isinstance(pace, int) else self.blocking.step_bytes, _LINE):
                code.ordered(Code.PREFETCH, code.address(start, step * pace + line, 1), detail=2)

        return prefetch

    def _fitting_heights(self, row: Dim) -> Iterator[int]:
        remaining = self.rows - row
        for height, lower in zip(self.heights, [*self.heights[1:], 0]):
            conditions = [less_than(lower, remaining)] if lower else []
            conditions += [at_most(remaining, height)] if height < self.height else []
            if not any(map(never, conditions)):
                with self.code.when(*conditions):
                    yield height
