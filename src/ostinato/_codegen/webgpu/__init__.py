"""Generates WGSL that both wgpu and browsers accept, within WebGPU's default limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ostinato._codegen.generator import Implementation, Scratch
from ostinato._codegen.webgpu.attention import FusedAttention
from ostinato._codegen.webgpu.contraction import Product
from ostinato._codegen.webgpu.gathers import gathered
from ostinato._codegen.webgpu.pointwise import pointwise
from ostinato._codegen.webgpu.rowwise import Reduction
from ostinato._codegen.webgpu.shader import bindings_allowed, in_step, least_pieces, variants
from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.kernel import Attention, BlockProduct, Buffer, Contraction, Kernel, Pointwise, Rowwise, Serial
from ostinato._ir.scalar import Expr
from ostinato._ir.term import walk
from ostinato._plan.plan import Target


@dataclass(frozen=True)
class WebGpuGenerator:
    target: Target
    merges_contractions: bool = True

    @property
    def max_buffers(self) -> int:
        """Leaves bindings for the fault word, scratch memory and the further pieces of large buffers."""
        return 10 if "many_bindings" in self.target.features else 6

    def implement(self, kernel: Kernel, name: str) -> Implementation:
        if any(isinstance(term, Expr | Buffer) and term.dtype is DType.float64 for term in walk(kernel)):
            raise Unsupported(
                f"kernel '{name}' computes in float64, which WebGPU does not have. "
                "Convert the model to float32, or use CPUExecutionProvider."
            )
        if isinstance(kernel, Attention):
            attention = FusedAttention(kernel, self._scratch_position(kernel), self._has_subgroups)
            return replace(self._in_stages(attention, name), main=0)
        if not isinstance(kernel, Contraction | BlockProduct):
            return self._with_gathers(kernel, name)
        if kernel.left.dtype.itemsize != 4:
            return self._with_gathers(kernel.decomposed(), name)
        product = Product(kernel, self._scratch_position(kernel), self.target.architecture)
        packings = {buffer.position: panels for buffer, panels in product.operands.packings.items()}
        return replace(self._in_stages(product, name), packings=packings, main=0)

    @property
    def _has_subgroups(self) -> bool:
        return "subgroups" in self.target.features

    def _spare_bindings(self, kernel: Kernel) -> int:
        return bindings_allowed(self.target) - sum(map(len, least_pieces(kernel.buffers).values())) - kernel.can_fault

    def _scratch_position(self, kernel: Kernel) -> int | None:
        """None if no binding is left for scratch memory."""
        return kernel.buffers[-1].position + 1 if self._spare_bindings(kernel) > 0 else None

    def _in_stages(self, work: Product | FusedAttention | Reduction, name: str) -> Implementation:
        pieces = least_pieces(work.buffers)
        stages = [variants(name, drafts, pieces, work.kernel.can_fault, self.target) for drafts in work.stages()]
        return Implementation(in_step(stages), scratch=_scratch(work.scratch))

    def _with_gathers(self, kernel: Kernel, name: str) -> Implementation:
        stages, scratch, count = [], list[Buffer](), len(kernel.buffers)
        while table := self._table_too_large(kernel):
            parts = gathered(kernel, table, count + len(scratch))
            for stage, window in parts.stages:
                pieces = least_pieces(stage.buffers) | {table: window}
                stages.append(variants(name, [pointwise(stage)], pieces, stage.can_fault, self.target))
            kernel, scratch = parts.kernel, scratch + parts.scratch
        if isinstance(kernel, Rowwise):
            rest = self._in_stages(Reduction(kernel, self._scratch_position(kernel), self._has_subgroups), name)
        else:
            assert isinstance(kernel, Pointwise | Serial)
            pieces = least_pieces(kernel.buffers)
            rest = Implementation(in_step([variants(name, [pointwise(kernel)], pieces, kernel.can_fault, self.target)]))
        return Implementation((*stages, *rest.stages), scratch=_scratch(scratch) + rest.scratch)

    def _table_too_large(self, kernel: Kernel) -> Buffer | None:
        if self._spare_bindings(kernel) >= 0 or not isinstance(kernel, Pointwise | Rowwise):
            return None
        pieces = least_pieces(kernel.buffers)
        return next((buffer for buffer in kernel.buffers if buffer.constant and len(pieces[buffer]) > 1), None)


def generator(target: Target) -> WebGpuGenerator:
    return WebGpuGenerator(target)


def _scratch(buffers: Sequence[Buffer]) -> tuple[Scratch, ...]:
    return tuple(Scratch(buffer.size * buffer.dtype.itemsize) for buffer in buffers)
