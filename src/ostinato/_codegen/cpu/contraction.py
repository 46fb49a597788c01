"""Matrix products and convolutions, in tiles whose sums stay in registers.

A tile is a few rows by a panel of columns. For each step of depth it loads the panel's vectors and broadcasts one
element of each row, straight from the left operand. Its sums then pass through local memory to the kernel's stores,
which are compiled once, for one row.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from ostinato._codegen.cpu import costs
from ostinato._codegen.cpu.emitter import Emitter, Running, read
from ostinato._codegen.cpu.folds import folded, with_own_axes
from ostinato._codegen.cpu.indices import Counter
from ostinato._codegen.cpu.loops import Code, Instruction
from ostinato._codegen.cpu.nests import Vector, merged, nest, shared, spread, sweep, vector, vectors
from ostinato._codegen.cpu.panels import Panels
from ostinato._ir.dim import (
    Axis,
    Dim,
    Extremum,
    at_most,
    bounds,
    ceil_divide,
    known_factor,
    less_than,
    never,
)
from ostinato._ir.index import extents, loops, ravel, stride, volume
from ostinato._ir.kernel import Axes, Buffer, Contraction, Read, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator, Expr, scalar
from ostinato._ir.term import substitute

_TALLEST = 8
_LINE = 64
# Weights up to this size stay in the second-level cache while all the rows pass by.
_RESIDENT_BYTES = 192 << 10
# Larger ones are read once for each block of rows of this size.
_BLOCK_BYTES = 256 << 10
_MOST_ZEROS = 1 << 16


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
        self.code, self.panels, self.packed, self.dtype = code, panels, packed, kernel.left.dtype
        self.rows, self.columns, self.depth = volume(kernel.rows), volume(panels.columns), volume(kernel.depth)
        self.left_rows, left = merged(kernel.rows, kernel.left)
        steps, self.left = merged(kernel.depth, left)
        self.taps, self.inner = steps[:-1], steps[-1] if steps else Axis(1, "step")
        self.store_rows, stores = merged(kernel.rows, with_own_axes(kernel.stores))
        self.store_columns, self.stores = merged(panels.columns, stores)
        self.lanes = min(code.machine.lanes(self.dtype), panels.width)
        self.heights = self._heights()
        self.height = self.heights[0]
        self.sums = code.local(self.height * panels.width, self.dtype)
        self.panel_bytes = self.depth * panels.width * packed.dtype.itemsize
        self.streams = costs.usual(self.panel_bytes * panels.count * volume(panels.groups)) > _RESIDENT_BYTES

    def lower(self) -> Dim:
        code, panels = self.code, self.panels
        tiles = ceil_divide(self.rows, self.height)
        blocks, block_tiles = self._blocks(tiles)
        shape = *extents(panels.batch), blocks, *extents(panels.groups), panels.count, block_tiles
        with shared(code, shape) as (*outer, panel, tile):
            block = outer.pop(len(panels.batch))
            index = dict(zip(panels.batch + panels.groups, outer))
            place = ravel([*outer, panel], [*extents(panels.batch + panels.groups), panels.count])
            number = block * block_tiles + tile
            with code.when(less_than(number, tiles)):
                row = code.named(number, tiles) * self.height
                weights = code.element(self.packed, place * self.depth * panels.width)
                ahead = self._ahead(weights, tile, block_tiles) if self.streams else None
                for columns in self._kinds_of_panel(panel):
                    width = columns if isinstance(columns, int) else panels.width
                    for height in self._fitting_heights(row):
                        rows = [substitute(self.left, index | each) for each in self._row_indices(row, height)]
                        self._multiply(
                            rows, code.view(weights, self.packed.dtype), vectors(0, width, self.lanes), ahead
                        )
                    self._store(substitute(self.stores, index), row, panel * panels.width, columns)
        work = self.depth + costs.cycles(self.stores)
        units = volume(panels.batch + panels.groups) * panels.count * tiles
        return costs.parts(units, units * work * (self.height * panels.width // self.lanes))

    def _heights(self) -> list[int]:
        """The heights of tile to compile, tallest first. The others are for the last rows."""
        across = self.panels.width // self.lanes
        tallest = min((self.code.machine.registers - 1) // across - 1, _TALLEST)
        if isinstance(self.rows, int):
            height = math.ceil(self.rows / math.ceil(self.rows / tallest)) if self.rows else 1
            rest = self.rows % height
            return [height, rest] if rest and self.rows < 16 * height else [height]
        if len(self.left_rows) > 1 and len(self.taps) > 1:
            return [tallest]
        return sorted({tallest, tallest // 2, 1}, reverse=True)

    def _blocks(self, tiles: Dim) -> tuple[Dim, Dim]:
        """How many blocks of rows there are, and how many tiles each has."""
        if not self.streams:
            return tiles, 1
        row_bytes = costs.usual(self.inner.extent if self.taps else self.depth) * self.left.buffer.dtype.itemsize
        most = max(_BLOCK_BYTES // (row_bytes * self.height), 8)
        blocks = ceil_divide(tiles, most)
        return blocks, self.code.named(ceil_divide(tiles, blocks), most + 1)

    def _ahead(self, weights: Instruction, tile: Dim, block_tiles: Dim) -> tuple[Instruction, Dim]:
        """The tiles of a block fetch the next panel between them: where this one starts, and its bytes a step."""
        step_bytes = self.panels.width * self.packed.dtype.itemsize
        pace = self.code.named(ceil_divide(step_bytes, block_tiles), step_bytes + 1)
        return self.code.address(weights, self.panel_bytes + tile * pace * self.depth, 1), pace

    def _kinds_of_panel(self, panel: Dim) -> Iterator[Dim]:
        """Yields the panel's number of columns: a constant in each of two branches, where it can be one."""
        width = self.panels.width
        if not isinstance(self.columns, int):
            yield self.code.named(Extremum(False, self.columns - panel * width, width), width + 1)
            return
        whole, rest = divmod(self.columns, width)
        for columns, condition in (width, less_than(panel, whole)), (rest, at_most(whole, panel)):
            if columns and not never(condition):
                with self.code.when(condition):
                    yield columns

    def _fitting_heights(self, row: Dim) -> Iterator[int]:
        left = self.rows - row
        for height, lower in zip(self.heights, [*self.heights[1:], 0]):
            conditions = [less_than(lower, left)] * (lower > 0) + [at_most(left, height)] * (height < self.height)
            if not any(map(never, conditions)):
                with self.code.when(*conditions):
                    yield height

    def _row_indices(self, row: Dim, height: int) -> list[dict[Axis, Dim]]:
        """Rows past the end repeat the last."""
        code, axes = self.code, self.left_rows
        is_exact = known_factor(self.rows) % self.height == 0 or (isinstance(self.rows, int) and len(self.heights) > 1)
        if len(axes) <= 1:
            places = [row + i if is_exact or not i else Extremum(False, row + i, self.rows - 1) for i in range(height)]
            return [dict.fromkeys(axes, place) for place in places]
        indices = [{axis: code.named(place, axis.extent) for axis, place in spread(row, axes).items()}]
        for i in range(1, height):
            indices.append(_following(code, indices[-1], None if is_exact else code.holds([self.rows - 1 - row - i])))
        return indices

    def _multiply(
        self, rows: Sequence[Expr], weights: Buffer, columns: Sequence[Vector], ahead: tuple[Instruction, Dim] | None
    ) -> None:
        code, width = self.code, self.panels.width
        columns = [
            Vector(v.start, v.lane) if v.lane is None else vector(v.start, v.lane.width, v.lane.width) for v in columns
        ]
        sums = [[code.variable(scalar(0, self.dtype), each.lane) for each in columns] for _ in rows]
        with nest(code, self.taps) as tap:
            sources, any_inside = self._unpadded(substitute(tuple(rows), tap))
            first = ravel(list(tap.values()), extents(self.taps)) * self.inner.extent
            with code.branch(any_inside):
                for steps in sweep(code, self.inner.extent, 1, self._unroll(len(rows) * len(columns))):
                    for step in (each.start for each in steps):
                        if ahead:
                            self._prefetch(*ahead, first + step)
                        right = [read(weights, (first + step) * width + each.places) for each in columns]
                        accumulate(code, sums, substitute(sources, {self.inner: step}), right)
        for row, totals in enumerate(sums):
            code.store(*(Store(self.sums, row * width + each.places, t.get()) for each, t in zip(columns, totals)))

    def _unroll(self, products: int) -> int:
        extent = self.inner.extent
        if isinstance(extent, int) and extent <= 4:
            return max(extent, 1)
        return 2 if products <= 12 and known_factor(extent) % 2 == 0 else 1

    def _prefetch(self, start: Instruction, pace: Dim, step: Dim) -> None:
        for line in range(0, min(bounds(pace)[1], 3 * _LINE), _LINE):
            self.code.ordered(Code.PREFETCH, self.code.address(start, step * pace + line, 1), detail=2)

    def _unpadded(self, rows: Sequence[Expr]) -> tuple[tuple[Expr, ...], Instruction | None]:
        """Takes padding out of the inner loop, by pointing a row that lies in it at zeros. Tells if any does not."""
        code = self.code
        sources, insides = [], []
        for row in rows:
            outer = [each for each in row.mask if self.inner not in loops([each])] if isinstance(row, Read) else []
            inside = code.holds(outer)
            insides.append(inside)
            sources.append(self._redirected(row, outer, inside) if inside and isinstance(row, Read) else row)
        any_inside = insides[0] if all(insides) else None
        for inside in insides[1:] if any_inside else ():
            assert any_inside and inside
            any_inside = code.apply(Op.OR, any_inside, inside)
        return tuple(sources), any_inside

    def _redirected(self, row: Read, conditions: Sequence[Dim], inside: Instruction) -> Expr:
        code, step = self.code, stride(row.offset, self.inner)
        if step is None or bounds(step)[0] < 0:
            return row
        span = (bounds(step * self.inner.extent)[1] + 1) * row.buffer.dtype.itemsize
        if span > _MOST_ZEROS:
            return row
        start = code.element(row.buffer, row.offset - step * self.inner)
        source = code.view(code.apply(Op.SELECT, inside, start, code.zeros(_MOST_ZEROS)), row.buffer.dtype)
        return Read(row.dtype, tuple(each for each in row.mask if each not in conditions), source, step * self.inner)

    def _store(self, stores: tuple[Store, ...], first_row: Dim, first_column: Dim, columns: Dim) -> None:
        code, width = self.code, self.panels.width
        is_whole = known_factor(self.rows) % self.height == 0
        count = self.height if is_whole else Extremum(False, self.rows - first_row, self.height)
        with code.span(0, count, self.height) as row:
            stores = substitute(stores, spread(first_row + row, self.store_rows))
            for group in sweep(code, columns, self.lanes, width // self.lanes if isinstance(columns, int) else 1):
                points = (
                    {Accumulator(self.dtype): read(self.sums, row * width + each.places)}
                    | spread(first_column + each.places, self.store_columns)
                    for each in group
                )
                code.store(*folded(code, tuple(store for point in points for store in substitute(stores, point))))


def accumulate(code: Emitter, sums: Sequence[Sequence[Running]], left: Sequence[Expr], right: Sequence[Expr]) -> None:
    right = [code.fixed(each) for each in right]
    for totals, element in zip(sums, left):
        for total, each in zip(totals, right):
            total.set(total.get() + element * each)


def _following(code: Emitter, index: dict[Axis, Dim], advances: Instruction | None) -> dict[Axis, Dim]:
    """The next index in row-major order, found without dividing."""
    axes: Axes = tuple(index)
    carry = code.convert(advances, code.machine.index) if advances else code.index(1)
    following: dict[Axis, Dim] = {}
    for axis in reversed(axes):
        place = code.apply(Op.ADD, code.index(index[axis]), carry)
        if axis is not axes[0]:
            wraps = code.apply(Op.EQUAL, place, code.index(axis.extent))
            place, carry = code.apply(Op.SELECT, wraps, code.index(0), place), code.convert(wraps, code.machine.index)
        following[axis] = Counter(axis.extent, place)
    return {axis: following[axis] for axis in axes}
