"""How a contraction's threads read its two operands: four elements at a time, and 0 past the end of the depth."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ostinato._codegen.webgpu.operators import TYPES
from ostinato._codegen.webgpu.printer import Printer
from ostinato._codegen.webgpu.quads import constant_part, in_quads, local, point
from ostinato._dtypes import Array
from ostinato._ir.dim import MAX_SIZE, Dim, Symbol, bounds, ceil_divide, less_than, minimum, product, terms, total
from ostinato._ir.index import extents, loops, ravel, volume
from ostinato._ir.kernel import Axes, Buffer, Contraction, Read
from ostinato._ir.scalar import Expr, masked
from ostinato._ir.term import substitute

# Columns of a panel: a row of it fills a 128-byte line of the cache.
_PANEL = 32


@dataclass(frozen=True)
class Panels:
    """Packs weights into panels of a few columns, each contiguous along the depth, padded with zeros to whole quads."""

    batch: int
    depth: int
    columns: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        width = min(_PANEL, -(-self.columns // 4) * 4)
        return self.batch, -(-self.columns // width), -(-self.depth // 4) * 4, width

    def __call__(self, weights: Array) -> Array:
        batch, panels, depth, width = self.shape
        padded = np.zeros((batch, depth, panels * width), weights.dtype)
        padded[:, : self.depth, : self.columns] = weights.reshape(batch, self.depth, self.columns)
        return padded.reshape(batch, depth, panels, width).transpose(0, 2, 1, 3).ravel()


class Operands:
    def __init__(self, kernel: Contraction) -> None:
        self.kernel = kernel
        self.vector = f"vec4<{TYPES[kernel.left.dtype]}>"
        self.batch = point(kernel.batch, local(volume(kernel.batch), "batch"))
        self.own_batch: Axes = tuple(axis for axis in kernel.batch if axis in loops([kernel.right.offset]))
        counts = [bounds(volume(axes))[1] for axes in (self.own_batch, kernel.depth, kernel.columns)]
        self.buffer = kernel.right.buffer
        self.panels = Panels(*counts) if self.buffer.constant and all(counts) else None
        if self.panels:
            self.buffer = Buffer(self.buffer.position, self.buffer.dtype, product(self.panels.shape), True)

    def functions(self) -> list[str]:
        return [*self._left(), self._right()]

    def _left(self) -> list[str]:
        """`locate` does, once for each row, the part of the indexing that does not depend on the depth."""
        kernel, parts = self.kernel, dict[Dim, Dim]()
        row = self.batch | point(kernel.rows, local(volume(kernel.rows), "row"))

        def separated(dim: Dim) -> Dim:
            fixed = total(product(atoms) * c for atoms, c in terms(dim) if not set(loops(atoms)) & set(kernel.depth))
            fixed -= constant_part(fixed)
            located = substitute(fixed, row)
            if located == 0:
                return substitute(dim - fixed, row)
            scale = (4 if in_quads(located) else 1) * (1 if terms(located)[0][1] > 0 else -1)
            name = Symbol(f"place[{len(parts)}]", -MAX_SIZE, MAX_SIZE)
            return substitute(dim - fixed, row) + scale * parts.setdefault(located // scale, name)

        left = kernel.left
        read = Read(left.dtype, tuple(map(separated, left.mask)), left.buffer, separated(left.offset))
        place, locate = f"array<i32, {max(len(parts), 1)}>", Printer()
        with locate.block(f"fn locate(batch: i32, row: i32) -> {place}"):
            locate.line(f"return {place}({', '.join(map(locate.index, parts))});")
        code = Printer()
        with code.block(f"fn left(batch: i32, row: i32, place: {place}, depth: i32) -> {self.vector}"):
            depth = local(ceil_divide(volume(kernel.depth), 4), "depth")
            code.return_quad([self._at_depth(read, 4 * depth + lane) for lane in range(4)])
        return [locate.text, code.text]

    def _right(self) -> str:
        """Gives a quad of the columns, at one step of the depth."""
        code, kernel = Printer(), self.kernel
        step = local(4 * ceil_divide(volume(kernel.depth), 4), "step")
        quad = local(ceil_divide(volume(kernel.columns), 4), "quad")
        with code.block(f"fn right(batch: i32, step: i32, quad: i32) -> {self.vector}"):
            code.return_quad([self._weight(step, 4 * quad + lane) for lane in range(4)])
        return code.text

    def _weight(self, step: Dim, column: Dim) -> Expr:
        kernel = self.kernel
        if self.panels is None:
            inside = point(kernel.columns, minimum(column, volume(kernel.columns) - 1))
            return self._at_depth(substitute(kernel.right, self.batch | inside), step)
        batch, width = substitute(ravel(self.own_batch, extents(self.own_batch)), self.batch), self.panels.shape[3]
        offset = ravel((batch, column // width, step, column % width), self.panels.shape)
        return Read(kernel.right.dtype, (), self.buffer, offset)

    def _at_depth(self, read: Expr, step: Dim) -> Expr:
        depth = self.kernel.depth
        return masked(substitute(read, point(depth, step)), (less_than(step, volume(depth)),))
