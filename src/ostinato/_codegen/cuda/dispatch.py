"""Hands each kernel to the writer of its form."""

from __future__ import annotations

from dataclasses import dataclass

from ostinato._codegen.cuda import attention, contraction, pointwise, rowwise, tiles
from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.factors import product_of
from ostinato._codegen.generator import Implementation
from ostinato._ir.kernel import Attention, BlockProduct, Contraction, Fed, Kernel, Pointwise, Rowwise, Serial


@dataclass(frozen=True)
class TritonGenerator:
    chip: Chip
    max_buffers: int = 64
    merges_contractions: bool = True

    def fed_rows(self, product: Contraction | BlockProduct) -> int:
        factors = product_of(product, self.chip)
        return tiles.fed_rows(factors, self.chip) if factors else 0

    def implement(self, kernel: Kernel, name: str) -> Implementation:
        match kernel:
            case Contraction() | BlockProduct():
                if product := product_of(kernel, self.chip):
                    return contraction.implement(kernel, product, name, self.chip)
                return self.implement(kernel.decomposed(), name)
            case Fed() if product := product_of(kernel.product, self.chip):
                return contraction.implement(kernel, product, name, self.chip)
            case Attention():
                return attention.implement(kernel, name, self.chip)
            case Rowwise():
                return rowwise.implement(kernel, name, self.chip)
            case Pointwise() | Serial():
                return pointwise.implement(kernel, name, self.chip)
        raise TypeError(f"{type(kernel).__name__} is not a form of kernel")
