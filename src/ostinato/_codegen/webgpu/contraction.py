"""Matrix products and convolutions: a variant for each tiling, and a second stage if any splits the depth."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ostinato._codegen.webgpu import tiling
from ostinato._codegen.webgpu.operands import BlockOperands, DenseOperands
from ostinato._codegen.webgpu.pointwise import pointwise, store_sums
from ostinato._codegen.webgpu.printer import Printer
from ostinato._codegen.webgpu.quads import LANES, local
from ostinato._codegen.webgpu.shader import Draft, Limits
from ostinato._codegen.webgpu.tiles import Problem, Tile
from ostinato._ir.dim import Axis, Dim, bounds, ceil_divide
from ostinato._ir.index import extents, ravel, volume
from ostinato._ir.kernel import BlockProduct, Buffer, Contraction, Fold, Pointwise, Read, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator
from ostinato._ir.term import substitute

# Where the number of rows varies, a tiling is chosen for each of these. The last serves any number.
_ROW_COUNTS = 1, 4, 32, 256, 4096
# What other sizes that vary are taken to be.
_USUAL_BATCH, _USUAL_SIZE = 8, 256


@dataclass(frozen=True)
class _Choice:
    tiling: tiling.Tiling
    most_rows: int
    limits: Limits


class Product:
    """A contraction's stages and buffers. Two stages need scratch memory, as buffer number `position`."""

    def __init__(self, kernel: Contraction | BlockProduct, position: int | None, architecture: str) -> None:
        operands = DenseOperands(kernel) if isinstance(kernel, Contraction) else BlockOperands(kernel)
        self.kernel, self.operands, self.axes = kernel, operands, operands.batch + operands.rows + operands.columns
        quads, depth = (ceil_divide(volume(axes), 4) for axes in (operands.columns, operands.depth))
        batch = volume(operands.batch)
        self.problem = Problem(operands.vector, batch, volume(operands.rows), quads, depth, operands.grain)
        self.choices = _choices(self.problem, architecture, position is not None)
        rows = max((each.tiling.splits * each.most_rows for each in self.choices if each.tiling.splits > 1), default=0)
        size = rows * batch * volume(operands.columns)
        self.scratch = [Buffer(position, kernel.left.dtype, size, False)] if rows and position else []

    @property
    def buffers(self) -> list[Buffer]:
        packings = self.operands.packings
        own = [packings[each].holding(each) if each in packings else each for each in self.kernel.buffers]
        return own + self.scratch

    def stages(self) -> list[list[Draft]]:
        shared = [*self.operands.functions(), self._multiply_add()]
        finishes = {splits: self._finish(splits) for splits in {choice.tiling.splits for choice in self.choices}}
        products = []
        for choice in self.choices:
            tile = Tile(self.problem, choice.tiling)
            functions = finishes[choice.tiling.splits], *shared
            products.append(Draft.of(tile.code, tile.groups, functions, choice.limits))
        return [products, *([self._merge(scratch, choice) for choice in self.choices] for scratch in self.scratch)]

    def _partial_offset(self, split: Dim) -> Dim:
        return split * volume(self.axes) + ravel(self.axes, extents(self.axes))

    def _merge(self, scratch: Buffer, choice: _Choice) -> Draft:
        """The second stage, which has nothing to do unless the first was split."""
        if choice.tiling.splits == 1:
            return Draft.idle(choice.limits)
        split, dtype = Axis(choice.tiling.splits, "split"), scratch.dtype
        total = Fold(dtype, Op.ADD, (split,), Read(dtype, (), scratch, self._partial_offset(split)))
        stores = substitute(self.kernel.stores, {Accumulator(dtype): total})
        return replace(pointwise(Pointwise(stores, self.axes)), limits=choice.limits)

    def _finish(self, splits: int) -> str:
        code, kernel, problem, dtype = Printer(), self.kernel, self.problem, self.kernel.left.dtype
        stores = kernel.stores
        if splits > 1:
            stores = (Store(self.scratch[0], self._partial_offset(local(splits, "split")), Accumulator(dtype)),)
        stores = substitute(stores, self.operands.at_row)
        with code.block(f"fn finish(split: i32, batch: i32, row: i32, quad: i32, sums: {problem.vector})"):
            code.line(f"if (row >= {code.index(problem.rows)} || quad >= {code.index(problem.quads)}) {{ return; }}")
            store_sums(code, stores, self.operands.columns, dtype)
        return code.text

    def _multiply_add(self) -> str:
        code, vector = Printer(), self.problem.vector
        step = "fma(vec4(a.{0}), b[{1}], {2})" if self.kernel.left.dtype.is_float else "a.{0} * b[{1}] + {2}"
        with code.block(f"fn multiply_add(a: {vector}, b: array<{vector}, 4>, sums: {vector}) -> {vector}"):
            sums = "sums"
            for number, lane in enumerate(LANES):
                sums = code.let(step.format(lane, number, sums))
            code.line(f"return {sums};")
        return code.text


def _choices(problem: Problem, architecture: str, has_scratch: bool) -> list[_Choice]:
    fewest, most = bounds(problem.rows)
    batch = _usual(problem.batch, _USUAL_BATCH)
    quads, depth = _usual(problem.quads, _USUAL_SIZE), _usual(problem.depth, _USUAL_SIZE)
    choices: list[_Choice] = []
    for count in (*(count for count in _ROW_COUNTS[:-1] if fewest <= count < most), most):
        # Scratch memory has one size for all runs.
        may_split = has_scratch and count <= _ROW_COUNTS[-1] and isinstance(problem.batch * problem.quads, int)
        rows = max(min(count, _ROW_COUNTS[-1]), fewest, 1)
        chosen = tiling.choose(architecture, batch, rows, quads, depth, problem.grain, may_split)
        if choices and choices[-1].tiling == chosen:
            choices.pop()
        choices.append(_Choice(chosen, count, ((problem.rows, count),) if count < most else ()))
    return choices


def _usual(size: Dim, guess: int) -> int:
    low, high = bounds(size)
    return max(min(guess, high), low, 1)
