"""Multiplies the codes themselves where both operands of a product are dequantised, as in a QDQ model.

A scale that does not vary along the depth can be applied to the sum instead. A sum of bytes is then exact.
Codes of float8 are multiplied as float16, which holds each exactly. Weights of bytes that meet floats can stay bytes.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ostinato._codegen.backend import Hardware
from ostinato._compiler.context import Context
from ostinato._compiler.ops.integer_products import BUNDLE, centred_convolution, integer_product
from ostinato._compiler.ops.microsoft.blocks import SMALLEST_BLOCK
from ostinato._dtypes import DType
from ostinato._heuristics import FEW_CHANNELS
from ostinato._ir.graph import Graph
from ostinato._ir.operators import Op
from ostinato._ir.primitives import Convolution, MatMul, QuantizedMatMul
from ostinato._ir.scalar import Apply, Const, Expr, scalar
from ostinato._ir.tensor import Load, Map, Tensor, Value, constant, contents_of, tabulate
from ostinato._plan.plan import COMPACT
from ostinato._symbolic.constraints import Constraints, Facts, collecting
from ostinato._symbolic.dim import Axis, Shape, bounds, product
from ostinato._symbolic.index import at, symbols
from ostinato._symbolic.term import find

_BYTES = (DType.int8, DType.uint8)
# So many products of two differences of bytes always fit an int32.
_DEEPEST = 2**31 // 255**2


class _Quantized(NamedTuple):
    """The element of `(code - zero) * scale` at some axes."""

    code: Load
    zero: Expr
    scale: Expr

    def tensors(self, x: Tensor, kept: int) -> tuple[Tensor, Tensor]:
        """The codes and the zero points of `x`. The codes have all of its last `kept` axes."""
        dtype = self.code.tensor.dtype
        return _unbroadcast(self.code, dtype, x, kept), _unbroadcast(self.zero, dtype, x, 0)


def _unbroadcast(element: Expr, dtype: DType, x: Tensor, kept: int) -> Tensor:
    """An expression in a tensor's axes, as a tensor that has size 1 along those that it does not use."""
    used = *find(element, Axis), *x.axes[x.rank - kept :]
    shape = [size if axis in used else 1 for axis, size in zip(x.axes, x.shape)]
    return tabulate(dtype, shape, lambda *index: at(element, x.axes, index))


def narrow_products(graph: Graph, context: Context) -> Graph:
    def rewritten(value: Value, original: Value) -> Value:
        if not isinstance(value, MatMul | Convolution) or value.dtype.compute is not DType.float32:
            return value
        if context.hardware.multiplies_halves and (narrowed := _in_halves(value)) is not value:
            return narrowed
        if _gains(value, context.hardware):
            value = _product(value) if isinstance(value, MatMul) else _convolution(value)
        is_compact = COMPACT in context.target.features
        return _with_packed_weights(value) if is_compact and isinstance(value, MatMul) else value

    # Lowering has settled all the sizes, so no condition that is noted here is new.
    with collecting(Constraints(Facts({}))):
        return graph.rewritten(rewritten)


def _gains(value: MatMul | Convolution, hardware: Hardware) -> bool:
    depth, *window = value.left.shape[-1:] if isinstance(value, MatMul) else value.filters.shape[1:]
    if not isinstance(depth, int) or depth % BUNDLE or depth < FEW_CHANNELS:
        return False
    is_winograd = isinstance(value, Convolution) and window == [3, 3] and value.strides == value.dilations == (1, 1)
    rival = hardware.winograd_speedup if is_winograd else 1
    return hardware.byte_speedup > rival and bounds(depth * product(window))[1] <= _DEEPEST


def _product(value: MatMul) -> Tensor:
    *batch, row, column = value.axes
    left, right = _quantized(value.left, (*batch, row)), _quantized(value.right, (*batch, column))
    if not (left and right and right.code.tensor.is_constant):
        return value
    (a, a_zero), (b, b_zero) = left.tensors(value.left, value.rank), right.tensors(value.right, 2)
    return _scaled(value, integer_product(a, b, a_zero, b_zero), left.scale * right.scale)


def _convolution(value: Convolution) -> Tensor:
    channel = value.filters.axes[0]
    left, right = _quantized(value.input, ()), _quantized(value.filters, (channel,))
    if not (left and right and value.filters.is_constant):
        return value
    (x, x_zero), (filters, zero) = left.tensors(value.input, value.rank), right.tensors(value.filters, value.rank)
    plain = replace(value, dtype=DType.int32, input=x, filters=filters)
    sums = centred_convolution(plain, x_zero, zero.reshape([zero.size]))
    return _scaled(value, sums, left.scale * at(right.scale, [channel], value.axes[1:2]))


def _with_packed_weights(value: MatMul) -> Tensor:
    """Where only the weights are dequantised. Folding that would make them four times as large."""
    step, column = value.right.axes[-2:]
    depth, columns = value.right.shape[-2:]
    right = _quantized(value.right, (column,))
    if not (right and isinstance(depth, int) and isinstance(columns, int) and depth % SMALLEST_BLOCK == 0):
        return value
    codes, factors = contents_of(right.code.tensor), (right.zero, right.scale)
    are_known = all(each.tensor.is_constant for each in find(factors, Load)) and not symbols(factors)
    if codes is None or not are_known or right.code.index not in ((step, column), (column, step)):
        return value
    rows = codes.T if right.code.index == (step, column) else codes
    if rows.shape != (columns, depth):
        return value
    middle = 128 if codes.dtype == np.int8 else 0
    words = constant(np.ascontiguousarray(rows.view(np.uint8) ^ middle if middle else rows).view(np.uint32))

    def by_block(factor: Expr) -> Tensor:
        shape = columns, depth // (depth & -depth)
        return tabulate(DType.float32, shape, lambda i, _: at(factor.astype(DType.float32), [column], [i]))

    tables = words, by_block(right.scale), by_block(right.zero + middle)
    return QuantizedMatMul(value.dtype, value.shape, value.left, *tables, False, 8)


def _in_halves(value: MatMul | Convolution) -> Tensor:
    """With weights only: attention is matched later, and its operands must keep one type."""
    if isinstance(value, MatMul):
        *batch, row, column = value.axes
        operands, free = (value.left, value.right), ((*batch, row), (*batch, column))
    else:
        operands, free = (value.input, value.filters), ((), value.filters.axes[:1])
    left, right = map(_scaled_half, operands, free)
    if not (left and right and operands[1].is_constant):
        return value
    a, b = (_unbroadcast(each.code, DType.float16, x, x.rank) for each, x in zip((left, right), operands))
    if isinstance(value, MatMul):
        return _scaled(value, replace(value, dtype=DType.float32, left=a, right=b), left.scale * right.scale)
    scale = left.scale * at(right.scale, value.filters.axes[:1], value.axes[1:2])
    return _scaled(value, replace(value, dtype=DType.float32, input=a, filters=b), scale)


def _scaled_half(x: Tensor, free: Shape) -> _Quantized | None:
    """As `_quantized`, for a float32 tensor whose codes are float16."""
    code, scale = _unscaled(x, (DType.float16,))
    if not (isinstance(code, Load) and code.tensor.dtype is DType.float16 and not code.mask):
        return None
    return _Quantized(code, scalar(0, x.dtype), scale) if x.dtype is DType.float32 and _uses_only(scale, free) else None


def _unscaled(x: Tensor, codes: Container[DType] = _BYTES) -> tuple[Expr, Expr]:
    """An element as the two factors of a product."""
    element = _defined(x[x.axes], codes)
    if isinstance(element, Apply) and element.op is Op.MULTIPLY:
        return _defined(element.operands[0], codes), element.operands[1]
    return element, scalar(1, DType.float32)


def _scaled(value: Tensor, sums: Tensor, scale: Expr) -> Tensor:
    return Map(value.dtype, value.shape, sums[value.axes].astype(DType.float32) * scale)


def _quantized(x: Tensor, free: Shape) -> _Quantized | None:
    """The parts of a dequantised tensor, if its scale and its zero point vary only along the `free` axes."""
    steps, scale = _unscaled(x)
    if not (isinstance(steps, Apply) and steps.op is Op.CAST):
        return None
    centred = _defined(steps.operands[0])
    code, zero = centred, scalar(0, DType.int32)
    if isinstance(centred, Apply) and centred.op is Op.SUBTRACT:
        code, zero = map(_defined, centred.operands)
    if not (isinstance(code, Load) and code.tensor.dtype in _BYTES and not code.mask):
        return None
    is_plain = _fits(zero, code.tensor.dtype) and _uses_only((zero, scale), free)
    return _Quantized(code, zero, scale) if is_plain else None


def _fits(zero: Expr, dtype: DType) -> bool:
    match zero:
        case Load(mask=(), tensor=tensor):
            known = contents_of(tensor)
            return tensor.dtype is dtype or (known is not None and np.array_equal(known, known.astype(dtype.numpy)))
        case Const():
            return np.array_equal(zero.array, zero.array.astype(dtype.numpy))
    return False


def _defined(value: Expr, codes: Container[DType] = _BYTES) -> Expr:
    """Looks through loads of maps, as far as an operation or a code."""
    while isinstance(value, Load) and isinstance(value.tensor, Map) and not value.mask:
        if value.tensor.dtype in codes:
            break
        value = at(value.tensor.body, value.tensor.axes, value.index)
    return value


def _uses_only(value: object, axes: Shape) -> bool:
    return set(find(value, Axis)) <= set(axes)
