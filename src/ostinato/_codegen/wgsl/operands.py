"""How a product's threads read its two operands: four elements at a time, and 0 past the end of the depth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ostinato._codegen.wgsl.operators import TYPES
from ostinato._codegen.wgsl.printer import Printer
from ostinato._codegen.wgsl.vectorization import LANES, constant_part, is_multiple_of_4, local
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._ir.kernel import Axes, Buffer, Contraction, QuantizedMatMul, Read
from ostinato._ir.scalar import Expr, masked
from ostinato._ir.schedule import ReadablePacking
from ostinato._symbolic.dim import MAX_SIZE, Dim, Symbol, bounds, ceil_divide, less_than, minimum, product, terms, total
from ostinato._symbolic.index import loops, point_at, ravel, unravel, volume
from ostinato._symbolic.term import substitute

# Columns of a panel: a row of it fills a 128-byte line of the cache.
_PANEL = 32
_WORDS_IN_FLIGHT = 4

# A code is placed in a float's low mantissa bits, since GPUs convert integers at a fraction of the speed.
_UNPACK = """fn unpack(words: vec4<u32>, step: i32) -> vec4<f32> {{
  let codes = (words >> vec4({bits}u * u32(step))) & vec4({mask}u);
  return bitcast<vec4<f32>>(codes | vec4(0x4b000000u)) - {origin}.0;
}}"""
# A driver might merge the two subtractions of that form, and so round the zero point.
_UNPACK_WITH_ZEROS = """fn unpack(words: vec4<u32>, step: i32, zeros: vec4<f32>) -> vec4<f32> {{
  return vec4<f32>((words >> vec4({bits}u * u32(step))) & vec4({mask}u)) - zeros;
}}"""


@dataclass(frozen=True)
class Panels:
    """Packs weights into panels of a few columns, each contiguous along the depth, padded with zeros to whole vec4s.

    The weights arrive with a row for each step of the depth or, if `transposed`, for each column.
    """

    batch: int
    depth: int
    columns: int
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int, int]:
        width = min(_PANEL, -(-self.columns // 4) * 4)
        return self.batch, -(-self.columns // width), -(-self.depth // 4) * 4, width

    def __call__(self, weights: Array) -> Array:
        batch, panels, depth, width = self.shape
        if self.transposed:
            weights = weights.reshape(batch, self.columns, self.depth).transpose(0, 2, 1)
        padded = np.zeros((batch, depth, panels * width), weights.dtype)
        padded[:, : self.depth, : self.columns] = weights.reshape(batch, self.depth, self.columns)
        return padded.reshape(batch, depth, panels, width).transpose(0, 2, 1, 3).ravel()

    def packing(self, buffer: Buffer) -> ReadablePacking:
        return ReadablePacking(self, buffer.dtype, self._element)

    def _element(self, packed: Buffer, offset: Dim) -> Read:
        if self.transposed:
            batch, column, step = unravel(offset, (self.batch, self.columns, self.depth))
        else:
            batch, step, column = unravel(offset, (self.batch, self.depth, self.columns))
        return self.read(packed, batch, step, column)

    def holding(self, buffer: Buffer) -> Buffer:
        return replace(buffer, size=product(self.shape))

    def read(self, buffer: Buffer, batch: Dim, step: Dim, column: Dim) -> Read:
        width = self.shape[3]
        offset = ravel((batch, column // width, step, column % width), self.shape)
        return Read(buffer.dtype.compute, (), self.holding(buffer), offset)


class Operands:
    """Defines `locate` and `left`, and two readers of a vec4 of the columns.

    `right` gives it at one step of the depth, and `right_run` at all the steps of a run of `grain` vec4s. If there is a
    `block_grain`, `block_sums` multiplies it with one row over a run of that many vec4s.
    """

    grain, block_grain = 1, 0
    packings: Mapping[Buffer, Panels]

    def __init__(self, left: Read, batch: Axes, rows: Axes, columns: Axes, depth: Axes) -> None:
        self.left, self.batch, self.rows, self.columns, self.depth = left, batch, rows, columns, depth
        self.vector = f"vec4<{TYPES[left.dtype]}>"
        self.at_batch = point_at(local(volume(batch), "batch"), batch)
        self.at_row = self.at_batch | point_at(local(volume(rows), "row"), rows)
        self._step = local(4 * ceil_divide(volume(depth), 4), "step")
        self._vec4 = local(ceil_divide(volume(columns), 4), "vec4_index")

    def functions(self) -> list[str]:
        step, run, length = Printer(), Printer(), 4 * self.grain
        with step.block(f"fn right(batch: i32, step: i32, vec4_index: i32) -> {self.vector}"):
            step.line(f"return {self._right(step)};")
        with run.block(f"fn right_run(batch: i32, run: i32, vec4_index: i32) -> array<{self.vector}, {length}>"):
            run.line(f"return array({', '.join(self._right_run(run))});")
        return [*self._left(), step.text, run.text]

    def _right(self, code: Printer) -> str:
        raise NotImplementedError

    def _right_run(self, code: Printer) -> list[str]:
        raise NotImplementedError

    def _left(self) -> list[str]:
        """`locate` does, once for each row, the part of the indexing that does not depend on the depth."""
        left, row, parts = self.left, self.at_row, dict[Dim, Dim]()

        def separated(dim: Dim) -> Dim:
            fixed = total(product(atoms) * c for atoms, c in terms(dim) if not set(loops(atoms)) & set(self.depth))
            fixed -= constant_part(fixed)
            located = substitute(fixed, row)
            if located == 0:
                return substitute(dim - fixed, row)
            scale = (4 if is_multiple_of_4(located) else 1) * (1 if terms(located)[0][1] > 0 else -1)
            name = Symbol(f"place[{len(parts)}]", -MAX_SIZE, MAX_SIZE)
            return substitute(dim - fixed, row) + scale * parts.setdefault(located // scale, name)

        read = Read(left.dtype, tuple(map(separated, left.mask)), left.buffer, separated(left.offset))
        locate = Printer()
        locate.line(f"alias Place = array<i32, {max(len(parts), 1)}>;")
        with locate.block("fn locate(batch: i32, row: i32) -> Place"):
            locate.line(f"return Place({', '.join(map(locate.index, parts))});")
        code = Printer()
        with code.block(f"fn left(batch: i32, row: i32, place: Place, depth: i32) -> {self.vector}"):
            depth = local(ceil_divide(volume(self.depth), 4), "depth")
            code.return_vec4([self._at_depth(read, 4 * depth + lane) for lane in range(4)])
        return [locate.text, code.text]

    def _at_depth(self, read: Expr, step: Dim) -> Expr:
        return masked(substitute(read, point_at(step, self.depth)), (less_than(step, volume(self.depth)),))


class DenseOperands(Operands):
    def __init__(self, kernel: Contraction) -> None:
        super().__init__(kernel.left, kernel.batch, kernel.rows, kernel.columns, kernel.depth)
        self._kernel, self._read = kernel, kernel.right
        depth, columns = (bounds(volume(axes))[1] for axes in (self.depth, self.columns))
        batch = bounds(kernel.matrices)[1] if kernel.right.buffer.constant and depth and columns else 0
        self.packings = {kernel.right.buffer: Panels(batch, depth, columns)} if batch else {}

    def _right(self, code: Printer) -> str:
        return code.vec4(code.values([self._weight(4 * self._vec4 + lane) for lane in range(4)]))

    def _right_run(self, code: Printer) -> list[str]:
        return [f"right(batch, 4 * run + {step}, vec4_index)" for step in range(4)]

    def _weight(self, column: Dim) -> Expr:
        if panels := self.packings.get(self._read.buffer):
            return panels.read(self._read.buffer, substitute(self._kernel.matrix, self.at_batch), self._step, column)
        inside = point_at(minimum(column, volume(self.columns) - 1), self.columns)
        return self._at_depth(substitute(self._read, self.at_batch | inside), self._step)


class BlockOperands(Operands):
    """Weights stay packed until they are in registers. A run is one word of each column, so four make one read."""

    def __init__(self, kernel: QuantizedMatMul) -> None:
        super().__init__(kernel.left, kernel.batch, kernel.rows, (kernel.column,), (kernel.depth,))
        self._kernel, self.grain = kernel, kernel.per_word // 4
        self.block_grain = min(kernel.block // 4, _WORDS_IN_FLIGHT * self.grain)
        count, depth, columns = (bounds(n)[1] for n in (kernel.matrices, kernel.depth.extent, kernel.column.extent))
        steps = dict.fromkeys(filter(None, (kernel.scales, kernel.zeros)), kernel.block)
        steps[kernel.codes] = kernel.per_word
        self.packings = {table: Panels(count, depth // n, columns, transposed=True) for table, n in steps.items()}

    def functions(self) -> list[str]:
        kernel, unpack = self._kernel, _UNPACK_WITH_ZEROS if self._kernel.zeros else _UNPACK
        numbers = {"bits": kernel.bits, "mask": 2 * kernel.middle - 1, "origin": 2**23 + kernel.middle}
        return [*super().functions(), unpack.format_map(numbers), self._block_sums()]

    def _block_sums(self) -> str:
        """Three operations a weight: the scale and the zero point apply to the run's sum, and most codes stay in place.

        The row's element, which four columns share, makes up for a code's place in the mantissa.
        """
        kernel, code, length = self._kernel, Printer(), 4 * self.block_grain
        run, count = local(kernel.depth.extent // length, "run"), length // kernel.per_word
        with code.block("fn block_sums(batch: i32, row: i32, place: Place, run: i32, vec4_index: i32) -> vec4<f32>"):
            words = [self._vec4_of(code, kernel.codes, count * run + word) for word in range(count)]
            scales, *zeros = (self._vec4_of(code, each, run // (kernel.block // length)) for each in kernel.tables[1:])
            lefts = [code.let(f"left(batch, row, place, {length // 4} * run + {i})", "a") for i in range(length // 4)]
            sums = "vec4<f32>()"
            for step in range(length):
                word, first = words[step // kernel.per_word], step * kernel.bits % 32
                if first + kernel.bits > 20:
                    word, first = code.let(f"{word} >> vec4(12u)"), first - 12
                bits = f"({word} & vec4({2 * kernel.middle - 1 << first}u)) | vec4(0x4b000000u)"
                centred = f"bitcast<vec4<f32>>({bits}) - {2**23 + (kernel.middle << first)}.0"
                sums = code.let(f"fma(vec4({lefts[step // 4]}.{LANES[step % 4]} * 0x1p-{first}f), {centred}, {sums})")
            for each in zeros:
                sums = f"({sums} - ({each} - {kernel.middle}.0) * dot({' + '.join(lefts)}, vec4(1.0)))"
            code.line(f"return {sums} * {scales};")
        return code.text

    def _right(self, code: Printer) -> str:
        return self._weights(code, self._step // self._kernel.per_word, f"step & {self._kernel.per_word - 1}")

    def _right_run(self, code: Printer) -> list[str]:
        word = local(self._kernel.depth.extent // self._kernel.per_word, "run")
        return [code.let(self._weights(code, word, str(step)), "weights") for step in range(self._kernel.per_word)]

    def _weights(self, code: Printer, word: Dim, step: str) -> str:
        vec4 = partial(self._vec4_of, code)
        kernel, block = self._kernel, word // (self._kernel.block // self._kernel.per_word)
        zeros = f", {vec4(kernel.zeros, block)}" if kernel.zeros else ""
        return f"unpack({vec4(kernel.codes, word)}, {step}{zeros}) * {vec4(kernel.scales, block)}"

    def _vec4_of(self, code: Printer, table: Buffer, row: Dim) -> str:
        matrix = substitute(self._kernel.matrix, self.at_batch)
        reads = [self.packings[table].read(table, matrix, row, 4 * self._vec4 + lane) for lane in range(4)]
        return code.vec4(code.values(reads))
