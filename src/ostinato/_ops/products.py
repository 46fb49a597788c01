"""Matrix products."""

from __future__ import annotations

from ostinato._ir.primitives import matmul
from ostinato._ir.tensor import Tensor
from ostinato._ops.common import common_type, shape_of
from ostinato._ops.registry import lowers
from ostinato._ops.shapes import squeeze, unsqueeze


@lowers("MatMul")
def matrix_product(a: Tensor, b: Tensor) -> Tensor:
    common_type(a, b)
    if len(shape_of(b, 1, "the second input", or_more=True)) == 1:
        return squeeze(matrix_product(a, unsqueeze(b, axes=[1])), axes=[-1])
    if len(shape_of(a, 1, "the first input", or_more=True)) == 1:
        return squeeze(matmul(unsqueeze(a, axes=[0]), b), axes=[-2])
    return matmul(a, b)


@lowers("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    shape_of(a, 2, "A")
    shape_of(b, 2, "B")
    y = alpha * matrix_product(a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b)
    return y if c is None or beta == 0 else y + (beta * c).broadcast_to(y.shape)
