"""Products and convolutions on a matrix unit (Intel's AMX), of bytes or of bfloat16.

Four of the unit's eight registers hold the sums of a tile of 32 rows by 32 columns. A step of depth takes a line of
each row, and loads two registers from each operand.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.dots import multiplies_bytes
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.epilogue import Epilogue
from ostinato._codegen.vector.loops import Code, Instruction, Machine
from ostinato._codegen.vector.matrix_rows import HALF, LINE, SIDE, MatrixRows
from ostinato._codegen.vector.nests import shared
from ostinato._codegen.vector.panels import Panels, is_packed_ahead, stored
from ostinato._codegen.vector.tile import Prefetch
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Buffer, Contraction
from ostinato._ir.operators import Op, round_bfloat16
from ostinato._ir.scalar import scalar
from ostinato._symbolic.dim import Axis, Dim, at_most, ceil_divide, evaluate, less_than, maximum, never
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import substitute

_STEP_BYTES = SIDE * LINE
# The first register of each operand. Those before them hold sums.
_LEFT, _RIGHT = 4, 6
_FEWEST_COLUMNS, _LEAST_DEPTH = 8, 16
# Up to this many rows, vectors multiply bytes as fast as the weights arrive.
_FEW_ROWS = 4
# This much of either operand stays in the second-level cache while the other passes by.
_RESIDENT_BYTES = 512 << 10
_MOST_LOCAL_BYTES, _MOST_LOCAL_PANELS = 192 << 10, 16


@dataclass(frozen=True)
class MatrixProduct:
    """An element of `panels` is a word of weights."""

    rows: MatrixRows
    panels: Panels

    @staticmethod
    def of(kernel: Contraction, machine: Machine) -> MatrixProduct | None:
        if not (machine.has_matrices and is_packed_ahead(kernel) and (dtype := _operand_type(kernel, machine))):
            return None
        plain, rows = Panels.of(kernel, machine), MatrixRows(kernel, dtype)
        # Vectors that take four bytes at a step lose only to whole lines.
        least = LINE if plain.bundle == 4 else _LEAST_DEPTH
        if rows.depth < least or evaluate(volume(plain.columns), {}) < _FEWEST_COLUMNS:
            return None
        depth = (Axis(rows.lines * HALF, "bundle"),)
        return MatrixProduct(
            rows, replace(plain, depth=depth, width=SIDE, dtype=DType.int32, bundle=4 // dtype.itemsize)
        )

    @property
    def panel_bytes(self) -> int:
        return self.rows.lines * _STEP_BYTES

    @property
    def copies_locally(self) -> bool:
        """With few columns, a tile copies its own rows, which saves a pass over memory."""
        count = evaluate(volume(self.panels.groups) * self.panels.count, {})
        is_narrow = count <= _MOST_LOCAL_PANELS and count * self.panel_bytes <= _RESIDENT_BYTES
        return is_narrow and SIDE * self.rows.pitch <= _MOST_LOCAL_BYTES

    def for_vectors(self, machine: Machine, rows: int) -> Panels | None:
        """The same packed weights as a tile of vectors takes them, if it can and there are few rows."""
        plain = replace(Panels.of(self.rows.kernel, machine), width=SIDE)
        return plain if rows <= _FEW_ROWS and plain.bundle == 4 and not self.rows.padding else None

    def pack(self, weights: Array) -> Array:
        rows = self.rows
        weights = stored(round_bfloat16(weights) if weights.dtype == np.float32 else weights, rows.dtype)
        matrices = weights.reshape(-1, rows.depth, evaluate(volume(rows.kernel.columns), {}))
        return self.panels.pack(np.pad(matrices, [(0, 0), (0, rows.padding), (0, 0)]) if rows.padding else matrices)

    def multiply(self, code: Emitter, copied: Buffer | None) -> Dim:
        """`copied` holds all the rows, unless it `copies_locally`."""
        return _Tiling(code, self, copied).lower()


class _Tiling:
    def __init__(self, code: Emitter, product: MatrixProduct, copied: Buffer | None) -> None:
        self.code, self.rows, self.panels, self.panel_bytes = code, product.rows, product.panels, product.panel_bytes
        self.kernel = kernel = product.rows.kernel
        self.epilogue = Epilogue(code, kernel, self.panels, SIDE)
        self.sums = code.local(SIDE * SIDE, kernel.left.dtype)
        self.is_local, self.left = not copied, copied or code.local(SIDE * self.rows.pitch, DType.uint8)
        self.held = code.variable(scalar(-1, code.machine.index), None)

    def lower(self) -> Dim:
        """The unit is set up for each call, since other code in the thread may use it differently."""
        code, panels, tiles = self.code, self.panels, self.rows.tiles
        outer, (blocks, block_tiles) = panels.batch + panels.groups, self._blocks()
        shape = *extents(panels.batch), blocks, *extents(panels.groups), panels.count, block_tiles
        with code.when(less_than(0, tiles)):
            code.ordered(Code.MATRIX_BEGIN)
            with shared(code, shape) as (*point, panel, tile):
                number = point.pop(len(panels.batch)) * block_tiles + tile
                index = dict(zip(outer, point))
                matrix, group = substitute((panels.matrix, ravel(panels.groups, extents(panels.groups))), index)
                place = ravel([matrix, group, panel], panels.shape[:3]) * self.panel_bytes
                with code.when(less_than(number, tiles)):
                    right = code.address(code.element(self.kernel.right.buffer, 0), place, 1)
                    prefetch = self._next_panel(right, tile, block_tiles)
                    self._tile(index, code.named(number, tiles) * SIDE, panel, right, prefetch)
            code.ordered(Code.MATRIX_END)
        units = volume(outer) * panels.count * tiles
        return costs.parts(units, units * 4 * HALF * (self.rows.lines + costs.cycles(self.epilogue.stores)))

    def _blocks(self) -> tuple[Dim, Dim]:
        """How many blocks of rows there are, and how many tiles each has."""
        if self.is_local:
            return self.rows.tiles, 1
        most = max(_RESIDENT_BYTES // self.panel_bytes, 4)
        blocks = maximum(ceil_divide(self.rows.tiles, most), 1)
        return blocks, self.code.named(ceil_divide(self.rows.tiles, blocks), most + 1)

    def _next_panel(self, right: Instruction, tile: Dim, block_tiles: Dim) -> Prefetch:
        """The tiles of a block each prefetch an equal share of the next panel, while they work on this one."""
        code = self.code
        if self.is_local:
            return lambda step: None
        pace = code.named(ceil_divide(SIDE, block_tiles), SIDE + 1)
        start = code.address(right, self.panel_bytes + tile * pace * self.rows.lines * LINE, 1)

        def prefetch(step: Dim) -> None:
            with code.span(0, pace, SIDE) as line:
                code.ordered(Code.PREFETCH, code.address(start, (step * pace + line) * LINE, 1), detail=2)

        return prefetch

    def _tile(self, index: dict[Axis, Dim], first: Dim, panel: Dim, right: Instruction, prefetch: Prefetch) -> None:
        code, epilogue = self.code, self.epilogue
        height = code.remaining(volume(self.kernel.rows), first, SIDE)
        left, stores = self._left(index, first, height), substitute(epilogue.stores, index)
        for width in epilogue.kinds_of_panel(panel):
            for down, condition in (2, less_than(HALF, height)), (1, at_most(height, HALF)):
                if not never(condition):
                    with code.when(condition):
                        self._sum(left, right, down, math.ceil(evaluate(width, {}) / HALF), prefetch)
            if not epilogue.is_transposed:
                epilogue.store(stores, self.sums, first, panel * SIDE, width)
        if epilogue.is_transposed:
            epilogue.store_transposed(stores, self.sums, first, panel * SIDE, SIDE)

    def _left(self, index: dict[Axis, Dim], first: Dim, height: Dim) -> Instruction:
        """The address of a tile's rows. Local ones are copied unless the last tile had the same."""
        code, rows = self.code, self.rows
        if not self.is_local:
            return code.element(self.left, rows.place(index, first))
        wanted = code.index(rows.place(index, first))
        with code.branch(code.apply(Op.NOT_EQUAL, *code.evaluate(self.held.get()), wanted)):
            self.held.set(as_expr(wanted))
            with code.span(0, height, SIDE) as row:
                rows.copy(code, index, first + row, code.element(self.left, row * rows.pitch))
        return code.element(self.left, 0)

    def _sum(self, left: Instruction, right: Instruction, down: int, across: int, prefetch: Prefetch) -> None:
        """Multiplies `down` by `across` registers. The first-level cache keeps only what the next tile shares."""
        code, pitch = self.code, self.rows.pitch
        quarters, row_bytes = list(itertools.product(range(down), range(across))), code.index(2 * LINE)
        for i, j in quarters:
            code.ordered(Code.MATRIX_ZERO, detail=(2 * i + j,))
        with code.loop(self.rows.lines) as step:
            for i, j in quarters:
                if j == 0:
                    lines = code.address(left, i * HALF * pitch + step * LINE, 1)
                    code.ordered(Code.MATRIX_LOAD, lines, code.index(pitch), detail=(_LEFT + i, not self.is_local))
                if i == 0:
                    lines = code.address(right, step * _STEP_BYTES + j * LINE, 1)
                    code.ordered(Code.MATRIX_LOAD, lines, row_bytes, detail=(_RIGHT + j, self.is_local))
                code.ordered(Code.MATRIX_DOT, detail=(2 * i + j, _LEFT + i, _RIGHT + j, self.rows.dtype))
            prefetch(step)
        for i, j in quarters:
            corner = code.element(self.sums, (i * SIDE + j) * HALF)
            code.ordered(Code.MATRIX_STORE, corner, row_bytes, detail=(2 * i + j,))


def _operand_type(kernel: Contraction, machine: Machine) -> DType | None:
    left, right = kernel.left.buffer, kernel.right.buffer
    if multiplies_bytes(kernel):
        return left.dtype
    if machine.rounds_to_bfloat16 and right.dtype in (DType.float32, DType.bfloat16):
        return DType.bfloat16
    return DType.bfloat16 if left.dtype is right.dtype is DType.bfloat16 else None
