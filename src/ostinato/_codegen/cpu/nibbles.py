"""Products with 4-bit weights, with a column in each lane, so that no sum crosses lanes.

Where the left operand may be rounded, a stage before makes bytes of it, which meet the codes in integer dot products.
Otherwise each code becomes a float, once for all the rows of a tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from ostinato._codegen.cpu import costs
from ostinato._codegen.cpu.emitter import Emitter, Running, given, read
from ostinato._codegen.cpu.folds import folded, with_own_axes
from ostinato._codegen.cpu.loops import Code, Machine
from ostinato._codegen.cpu.nests import merged, shared, spread, sweep, vector
from ostinato._codegen.cpu.rowwise import reduce_row
from ostinato._dtypes import Array, DType
from ostinato._ir.arithmetic import round_even, where
from ostinato._ir.dim import Axis, Dim, at_most, ceil_divide, evaluate, never
from ostinato._ir.index import volume
from ostinato._ir.kernel import BlockProduct, Buffer, Fold, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator, Expr, scalar
from ostinato._ir.term import substitute

FLOAT = DType.float32
# Rounded elements share a step in runs of this many: the least block, so that an outlier spoils few of them.
_RUN = 16
# A run takes this many words: its bytes, its step, and -8 times the sum of its bytes.
_STEP, _OFFSET, _RUN_WORDS = 4, 5, 6
_LOW_NIBBLES = 0x0F0F0F0F
# A unit of work: this many rows, whose left operand stays in the second-level cache, by one line of results.
_ROWS, _COLUMNS = 64, 16
_LINE, _AHEAD = 64, 2048


@dataclass(frozen=True)
class Nibbles:
    """`rounded` is the scratch buffer for the left operand's bytes, if it is rounded."""

    kernel: BlockProduct
    lanes: int
    rounded: Buffer | None

    @staticmethod
    def of(kernel: BlockProduct, machine: Machine, position: int) -> Nibbles:
        words = volume(kernel.rows) * (kernel.depth.extent // _RUN) * _RUN_WORDS
        rounds = kernel.rounds_left and machine.has_byte_dot
        return Nibbles(kernel, machine.lanes(), Buffer(position, DType.int32, words, False) if rounds else None)

    @property
    def columns(self) -> int:
        return evaluate(self.kernel.column.extent, {})

    @property
    def depth(self) -> int:
        return evaluate(self.kernel.depth.extent, {})

    def pack_table(self, table: Array) -> Array:
        """From a row for each column to panels, which have a vector for each place in a row."""
        rows = table.reshape(self.columns, -1)
        rows = np.pad(rows, [(0, -self.columns % _COLUMNS), (0, 0)]) if self.columns % _COLUMNS else rows
        return rows.reshape(-1, self.lanes, rows.shape[1]).transpose(0, 2, 1).reshape(-1)

    def pack_codes(self, codes: Array) -> Array:
        """A word's first four codes go to the low halves of its bytes, and the others to the high halves."""
        words = np.array(self.pack_table(codes))
        for distance, middle in (8, 0x0000FF00), (4, 0x00F000F0):
            differences = (words ^ words >> distance) & middle
            words ^= differences | differences << distance
        return words

    def round_left(self, code: Emitter) -> Dim:
        assert self.rounded
        kernel, member = self.kernel, Axis(_RUN, "member")
        rows, left = merged(kernel.rows, kernel.left)
        runs = self.depth // _RUN
        with shared(code, (volume(rows), runs)) as (row, run):
            x = substitute(left, spread(row, rows) | {kernel.depth: run * _RUN + member})
            (peak,) = reduce_row(code, [Fold(FLOAT, Op.MAX, (member,), abs(x))], (member,), None)
            steps = round_even(x * code.fixed(where(peak > 1e-36, 127 / peak, 0))).astype(DType.int32)
            start = (row * runs + run) * _RUN_WORDS
            kept = Store(code.view(code.element(self.rounded, start), DType.int8), member, steps)
            (total,) = reduce_row(code, [Fold(DType.int32, Op.ADD, (member,), steps)], (member,), kept)
            code.store(
                Store(self.rounded, start + _STEP, (peak * (1 / 127)).bitcast(DType.int32)),
                Store(self.rounded, start + _OFFSET, total * -8),
            )
        return costs.parts(volume(rows) * runs, volume(rows) * runs * 24)

    def multiply(self, code: Emitter) -> Dim:
        rows, kernel = volume(self.kernel.rows), self.kernel
        sums = code.local(_ROWS * _COLUMNS, FLOAT)
        shape = ceil_divide(rows, _ROWS), ceil_divide(self.columns, _COLUMNS)
        with shared(code, shape) as (band, strip):
            first, count = band * _ROWS, code.remaining(rows, band * _ROWS, _ROWS)
            with code.loop(_COLUMNS // self.lanes) as panel:
                for row, height in _tiles(code, count, (8, 1) if self.rounded else (8, 2, 1)):
                    tile = _Tile(code, self, strip * (_COLUMNS // self.lanes) + panel)
                    totals = tile.multiply([first + row + i for i in range(height)])
                    start = row * _COLUMNS + panel * self.lanes + tile.lane
                    code.store(*(Store(sums, start + i * _COLUMNS, total) for i, total in enumerate(totals)))
            self._store(code, sums, first, count, strip)
        cycles = self.columns * (self.depth // 2 + costs.cycles(kernel.stores)) // self.lanes
        return costs.parts(shape[0] * shape[1], rows * cycles)

    def _store(self, code: Emitter, sums: Buffer, first: Dim, count: Dim, strip: Dim) -> None:
        rows, stores = merged(self.kernel.rows, with_own_axes(self.kernel.stores))
        with code.loop(count) as row:
            stores = substitute(stores, spread(first + row, rows))
            for (each,) in sweep(code, code.remaining(self.columns, strip * _COLUMNS, _COLUMNS), self.lanes, 1):
                total, column = read(sums, row * _COLUMNS + each.places), strip * _COLUMNS + each.places
                code.store(*folded(code, substitute(stores, {Accumulator(FLOAT): total, self.kernel.column: column})))


def _tiles(code: Emitter, count: Dim, heights: Sequence[int]) -> Iterator[tuple[Dim, int]]:
    """Covers rows with loops, and yields from inside each a tile's first row and its height."""
    done: Dim = 0
    for height in heights:
        if not never(at_most(height, count - done)):
            with code.loop((count - done) // height) as number:
                yield done + number * height, height
        done = count // height * height


class _Tile:
    """A few rows by one panel."""

    def __init__(self, code: Emitter, product: Nibbles, panel: Dim) -> None:
        self.code, self.product, self.kernel, self.panel = code, product, product.kernel, panel
        lane = vector(0, product.lanes, product.lanes).lane
        assert lane is not None
        self.lane = lane

    def multiply(self, rows: Sequence[Dim]) -> list[Expr]:
        code, kernel = self.code, self.kernel
        # A sum for each row, or several, to hide the latency of adding floats.
        chains = 1 if self.product.rounded else max(4 // len(rows), 1)
        totals = [[code.variable(scalar(0, FLOAT), self.lane) for _ in range(chains)] for _ in rows]
        # Up to two runs are written out.
        span = min(kernel.block, 2 * _RUN)
        with code.loop(self.product.depth // span) as number:
            start = number * span
            self._prefetch(start, span)
            scale = code.fixed(self._entry(kernel.scales, start, kernel.block))
            zero = kernel.zeros and code.fixed(self._entry(kernel.zeros, start, kernel.block))
            for first in range(0, span, _RUN):
                words = [self._entry(kernel.codes, start + first + place, 8) for place in (0, 8)]
                add_run = self._add_bytes if self.product.rounded else self._add_floats
                add_run(dict(zip(rows, totals)), start + first, words, scale, zero)
        return [reduce(add, (each.get() for each in partial)) for partial in totals]

    def _place(self, depth: Dim, run: int) -> Dim:
        """Where the vector for a place in depth is, in a table that has one for each `run` of places."""
        return (self.panel * (self.product.depth // run) + depth // run) * self.product.lanes

    def _entry(self, table: Buffer, depth: Dim, run: int) -> Expr:
        return read(table, self._place(depth, run) + self.lane)

    def _prefetch(self, start: Dim, span: int) -> None:
        codes = self.code.element(self.kernel.codes, self._place(start, 8))
        scales = self.code.element(self.kernel.scales, self._place(start, self.kernel.block))
        for line in range(0, span * self.product.lanes // 2, _LINE):
            self.code.ordered(Code.PREFETCH, self.code.address(codes, _AHEAD + line, 1), detail=1)
        self.code.ordered(Code.PREFETCH, self.code.address(scales, _AHEAD // 4, 1), detail=1)

    def _add_floats(
        self, totals: dict[Dim, list[Running]], start: Dim, words: list[Expr], scale: Expr, zero: Expr | None
    ) -> None:
        code, kernel = self.code, self.kernel
        axes, left = merged(kernel.rows, kernel.left)
        least = code.fixed(scale * (-8 if zero is None else -zero))
        for place in range(_RUN):
            nibble = words[place // 8] >> place % 4 * 8 + place % 8 // 4 * 4 & 15
            weight = code.fixed(nibble.bitcast(DType.int32).astype(FLOAT) * scale + least)
            for row, partial in totals.items():
                total = partial[place % len(partial)]
                total.set(total.get() + weight * substitute(left, spread(row, axes) | {kernel.depth: start + place}))

    def _add_bytes(
        self, totals: dict[Dim, list[Running]], start: Dim, words: list[Expr], scale: Expr, zero: Expr | None
    ) -> None:
        code, rounded = self.code, self.product.rounded
        assert rounded
        quads = code.evaluate(
            *((word >> shift & _LOW_NIBBLES).bitcast(DType.int32) for word in words for shift in (0, 4))
        )
        for row, (total,) in totals.items():
            run = (row * (self.product.depth // _RUN) + start // _RUN) * _RUN_WORDS
            (dot,) = code.evaluate(offset := read(rounded, run + _OFFSET))
            for place, quad in enumerate(quads):
                (four,) = code.evaluate(read(rounded, run + place))
                operands = (code.splat(each, self.lane.width) for each in (quad, four, dot))
                dot = code.pure(Code.BYTE_DOT, quad.type, *operands, detail=True)
            exact = given(dot, self.lane).astype(FLOAT)
            exact = exact if zero is None else exact + offset.astype(FLOAT) * (zero * (1 / 8) - 1)
            total.set(total.get() + exact * (scale * read(rounded, run + _STEP).bitcast(FLOAT)))
