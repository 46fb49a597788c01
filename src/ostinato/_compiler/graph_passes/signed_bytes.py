"""Shifts a product's unsigned input by 128, for a target whose matrix instructions multiply only signed bytes.

The shift is fused into the kernel that quantises, and its correction into the product's epilogue.
"""

from __future__ import annotations

from dataclasses import replace

from ostinato._compiler.context import Context
from ostinato._compiler.ops.integer_products import centred_convolution, integer_product
from ostinato._dtypes import DType
from ostinato._ir.graph import Graph
from ostinato._ir.primitives import Convolution, MatMul
from ostinato._ir.tensor import Tensor, Value, full
from ostinato._symbolic.constraints import Constraints, Facts, collecting


def sign_bytes(graph: Graph, context: Context) -> Graph:
    if not context.hardware.needs_signed_bytes:
        return graph
    zero = full(DType.int8, (), -128)

    def shifted(value: Value, original: Value) -> Value:
        match value:
            case MatMul(left=left, right=right) if _gains(left, right):
                return integer_product(_signed(left), right, zero)
            case Convolution(input=x, filters=filters) if _gains(x, filters) and filters.shape[1] != 1:
                return centred_convolution(replace(value, input=_signed(x)), zero, None)
        return value

    with collecting(Constraints(Facts({}))):
        return graph.rewritten(shifted)


def _gains(x: Tensor, weights: Tensor) -> bool:
    return x.dtype is DType.uint8 and weights.dtype is DType.int8 and weights.is_constant


def _signed(x: Tensor) -> Tensor:
    return (x ^ 128).astype(DType.int8)
