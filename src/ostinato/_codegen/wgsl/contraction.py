"""Matrix products and convolutions: the functions through which a tiling reads its operands and makes its stores."""

from __future__ import annotations

from ostinato._codegen.backend import Bucket
from ostinato._codegen.wgsl import tiling
from ostinato._codegen.wgsl.operands import BlockOperands, DenseOperands
from ostinato._codegen.wgsl.pointwise import store_sums
from ostinato._codegen.wgsl.printer import Printer
from ostinato._codegen.wgsl.shader import ShaderBody
from ostinato._codegen.wgsl.tiles import Problem, Tile
from ostinato._codegen.wgsl.vectorization import LANES, local
from ostinato._heuristics import typical
from ostinato._ir.kernel import Buffer, Contraction, Product
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import ceil_divide
from ostinato._symbolic.index import point_at, volume
from ostinato._symbolic.term import substitute


class TiledProduct:
    def __init__(self, kernel: Product) -> None:
        operands = DenseOperands(kernel) if isinstance(kernel, Contraction) else BlockOperands(kernel)
        self.kernel, self.operands, self.parts = kernel, operands, () if kernel.part is None else (kernel.part,)
        vec4s, depth = (ceil_divide(volume(axes), 4) for axes in (kernel.columns, kernel.depth_axes))
        self._grains = operands.grain, operands.block_grain
        self.problem = Problem(operands.vector, volume(kernel.batch), volume(kernel.rows), vec4s, depth, *self._grains)

    @property
    def buffers(self) -> list[Buffer]:
        """With the weights at their packed size."""
        packings = self.operands.packings
        return [packings[each].holding(each) if each in packings else each for each in self.kernel.buffers]

    def best_tiling(self, bucket: Bucket, architecture: str) -> tuple[tiling.Tiling, float]:
        vec4s, depth, parts = -(-bucket.width // 4), -(-bucket.depth // 4), typical(volume(self.parts))
        return tiling.choose(architecture, bucket.batch, bucket.rows, vec4s, depth, self._grains, parts)

    def shader(self, chosen: tiling.Tiling) -> ShaderBody:
        tile = Tile(self.problem, chosen)
        return ShaderBody.of(tile.code, tile.groups, self._functions)

    @cached_property
    def _functions(self) -> list[str]:
        return [self._finish(), *self.operands.functions(), self._multiply_add()]

    def _finish(self) -> str:
        code, problem = Printer(), self.problem
        place = self.operands.at_row | point_at(local(volume(self.parts), "split"), self.parts)
        with code.block(f"fn finish(split: i32, batch: i32, row: i32, vec4_index: i32, sums: {problem.vector})"):
            code.line(
                f"if (row >= {code.index(problem.rows)} || vec4_index >= {code.index(problem.vec4s)}) {{ return; }}"
            )
            store_sums(code, substitute(self.kernel.stores, place), self.operands.columns, self.kernel.left.dtype)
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
