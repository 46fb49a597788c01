"""Hands each kernel to the writer of its form."""

from __future__ import annotations

from dataclasses import dataclass

from ostinato._codegen.cuda import attention, contraction, pointwise, rowwise
from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.generator import Implementation
from ostinato._ir.kernel import Attention, BlockProduct, Contraction, Kernel, Pointwise, Rowwise, Serial


@dataclass(frozen=True)
class TritonGenerator:
    chip: Chip
    max_buffers: int = 64
    merges_contractions: bool = True

    def implement(self, kernel: Kernel, name: str) -> Implementation:
        match kernel:
            case Contraction() if contraction.operand_type(kernel) is None:
                return self.implement(kernel.decomposed(), name)
            case Contraction():
                return contraction.implement(kernel, name, self.chip)
            case BlockProduct():
                return self.implement(kernel.decomposed(), name)
            case Attention():
                return attention.implement(kernel, name, self.chip)
            case Rowwise():
                return rowwise.implement(kernel, name, self.chip)
            case Pointwise() | Serial():
                return pointwise.implement(kernel, name, self.chip)
        raise TypeError(f"{type(kernel).__name__} is not a form of kernel")
