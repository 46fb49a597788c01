"""From a kernel to functions in the vector-loop form, whatever then prints them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ostinato._codegen import elementary
from ostinato._codegen.cpu import attention, contraction, pointwise, rowwise
from ostinato._codegen.cpu.costs import in_symbols
from ostinato._codegen.cpu.emitter import Emitter
from ostinato._codegen.cpu.loops import Function, Machine
from ostinato._codegen.cpu.panels import Panels, is_packed_ahead
from ostinato._codegen.cpu.pointwise import Points
from ostinato._codegen.generator import Implementation, Scratch
from ostinato._ir.dim import Dim, bounds
from ostinato._ir.index import volume
from ostinato._ir.kernel import Attention, Buffer, Contraction, Fold, Kernel, Pointwise, Rowwise, Serial
from ostinato._ir.operators import Op
from ostinato._ir.term import find
from ostinato._plan.plan import Program, Variant

Lowering = Callable[[Emitter], Dim]


@dataclass(frozen=True)
class LoopGenerator:
    """A variant's grid has one size: the most parts that it is worth cutting its work into."""

    machine: Machine
    print: Callable[[Function], Program]
    max_buffers: int = 32
    merges_contractions: bool = False

    def implement(self, kernel: Kernel, name: str) -> Implementation:
        native = {Op.ROUND_FLOAT16} if self.machine.has_float16 else set()
        kernel = rowwise.with_reciprocals(kernel) if isinstance(kernel, Rowwise) else kernel
        buffers, kernel = len(kernel.buffers), elementary.expand(kernel, elementary.EXPANSIONS.keys() - native)
        match kernel:
            case Contraction():
                return self._contraction(contraction.with_fewest_batches(kernel), name, buffers)
            case Attention():
                return Implementation((self._attention(kernel, name),))
            case Rowwise():
                lowering = partial(rowwise.lower, kernel=kernel)
            case Pointwise(stores, axes):
                lowering = partial(pointwise.lower, points=Points(stores, axes))
            case Serial(stores, axes, steps):
                lowering = partial(pointwise.lower, points=Points(stores, axes, steps))
        return Implementation(((self._variant(kernel, name, lowering),),))

    def _variant(self, kernel: Kernel, name: str, lowering: Lowering, *limits: tuple[Dim, int]) -> Variant:
        code = Emitter(self.machine, kernel.written)
        parts = lowering(code)
        return Variant(self.print(Function(name, code.body)), (parts,), limits)

    def _contraction(self, kernel: Contraction, name: str, buffers: int) -> Implementation:
        panels, source = Panels.of(kernel, self.machine), kernel.right.buffer
        if is_packed_ahead(kernel):
            tiled = partial(contraction.lower, kernel=kernel, panels=panels, packed=source)
            return Implementation(((self._variant(kernel, name, tiled),),), {source.position: panels.pack})
        if volume(kernel.rows) == 1 or volume(kernel.columns) == 1:
            return self.implement(_untiled(kernel), name)
        packed = Buffer(buffers, source.dtype, panels.size, False)
        pack = self._variant(kernel, f"{name}_pack", partial(pointwise.lower, points=panels.packing(kernel, packed)))
        multiply = self._variant(kernel, name, partial(contraction.lower, kernel=kernel, panels=panels, packed=packed))
        return Implementation(
            ((pack,), (multiply,)), scratch=(Scratch(in_symbols(panels.size) * source.dtype.itemsize),)
        )

    def _attention(self, kernel: Attention, name: str) -> tuple[Variant, ...]:
        queries, lanes = in_symbols(kernel.queries.extent), self.machine.lanes()
        fewest, most = bounds(queries)
        choices: list[tuple[int, Lowering]] = [
            (max(lanes // 8, 1), partial(attention.lower_few, kernel=kernel)),
            (lanes, partial(attention.lower_many, kernel=kernel, across=1)),
            (most, partial(attention.lower_many, kernel=kernel, across=2)),
        ]
        variants: list[Variant] = []
        for limit, lowering in choices:
            if limit >= most:
                return (*variants, self._variant(kernel, name, lowering))
            if limit >= fewest:
                variants.append(self._variant(kernel, name, lowering, (queries, limit)))
        return tuple(variants)


def _untiled(kernel: Contraction) -> Kernel:
    """A product with a vector reads its matrix once, and so gains nothing from packing it."""
    plain = kernel.decomposed()
    if not kernel.depth or find(kernel.stores, Fold):
        return plain
    return Rowwise(plain.stores, plain.axes, kernel.depth, False)
