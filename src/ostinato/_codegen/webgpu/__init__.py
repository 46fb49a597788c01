"""Generates WGSL that both wgpu and browsers accept, within WebGPU's default limits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ostinato._codegen.generator import Implementation, Scratch
from ostinato._codegen.webgpu.attention import attention
from ostinato._codegen.webgpu.contraction import Product
from ostinato._codegen.webgpu.pointwise import pointwise
from ostinato._codegen.webgpu.rowwise import rowwise
from ostinato._codegen.webgpu.shader import Draft, variants
from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.kernel import Attention, Buffer, Contraction, Kernel, Pointwise, Rowwise, Serial
from ostinato._ir.scalar import Expr
from ostinato._ir.term import walk
from ostinato._plan.plan import Target, Variant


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

        def stage(drafts: Sequence[Draft], buffers: Sequence[Buffer] = kernel.buffers) -> tuple[Variant, ...]:
            return variants(name, drafts, buffers, kernel.can_fault, self.target)

        has_subgroups = "subgroups" in self.target.features
        match kernel:
            case Pointwise() | Serial():
                return Implementation((stage([pointwise(kernel)]),))
            case Rowwise():
                return Implementation((stage(rowwise(kernel, has_subgroups)),))
            case Attention():
                return Implementation((stage([attention(kernel, has_subgroups)]),))
        assert isinstance(kernel, Contraction)
        if kernel.left.dtype.itemsize != 4:
            return self.implement(kernel.decomposed(), name)
        product = Product(kernel)
        panels, scratch = product.operands.panels, product.scratch
        return Implementation(
            tuple(stage(drafts, product.buffers) for drafts in product.stages()),
            {kernel.right.buffer.position: panels} if panels else {},
            (Scratch(scratch.size * scratch.dtype.itemsize),) if scratch else (),
        )


def generator(target: Target) -> WebGpuGenerator:
    return WebGpuGenerator(target)
