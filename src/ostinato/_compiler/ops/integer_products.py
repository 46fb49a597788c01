"""Products of 8-bit tensors.

The operands stay as they are stored, so that a device can use its integer dot products. Their zero points are corrected
for afterwards: `(a - p) @ (b - q)` is `a @ b - p * sum(b - q) - q * sum(a)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ostinato._compiler.ops.common import along, common_type, only_element, replaced, shape_of
from ostinato._compiler.ops.convolution import convolve, kernel_of, with_bias, with_padded_input
from ostinato._compiler.ops.quantization import quantize, spread
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.shapes import squeeze, unsqueeze
from ostinato._compiler.ops.windows import slides
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._ir.operators import Op
from ostinato._ir.primitives import Convolution, matmul
from ostinato._ir.scalar import Const, within
from ostinato._ir.tensor import Constant, Literal, Load, Map, Tensor, elementwise, full, tabulate
from ostinato._symbolic.dim import less_than, product

# How many steps of depth a dot product of bytes takes at once.
BUNDLE = 4


@lowers("MatMulInteger")
def integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    if len(shape_of(b, 1, "the second input", or_more=True)) == 1:
        return squeeze(integer_product(a, unsqueeze(b, axes=[1]), a_zero, b_zero), axes=[-1])
    if len(shape_of(a, 1, "the first input", or_more=True)) == 1:
        return squeeze(integer_product(unsqueeze(a, axes=[0]), b, a_zero, b_zero), axes=[-2])
    a_zero, (b, b_zero) = _offset(a, a_zero), _as_signed(b, b_zero)
    y = matmul(a, b, DType.int32)
    if a_zero is not None:
        y = _less_product(y, per_row(a_zero), _centred_sum(b, b_zero, [-2]))
    return y if b_zero is None else _less_product(y, b_zero, a.reduce(Op.ADD, -1))


@lowers("QLinearMatMul")
def quantized_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    return quantize(rescaled(integer_product(a, b, a_zero, b_zero), per_row(a_scale), b_scale), y_scale, y_zero)


@lowers("ConvInteger")
def integer_conv(
    x: Tensor,
    filters: Tensor,
    x_zero: Tensor | None = None,
    filter_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = slides(x.shape[2:], kernel_of(x, filters, kernel_shape), strides, dilations, pads, auto_pad)
    return centred_convolution(convolve(x, filters, window, group, DType.int32), x_zero, filter_zero)


def centred_convolution(plain: Convolution, x_zero: Tensor | None, filter_zero: Tensor | None) -> Tensor:
    """A convolution of bytes, as if each operand's zero point had been subtracted first."""
    x_zero, (filters, filter_zero) = _offset(plain.input, x_zero), _as_signed(plain.filters, filter_zero)
    plain = replace(plain if x_zero is None else with_padded_input(plain, only_element(x_zero)), filters=filters)
    y = _in_whole_bundles(plain)
    (count, *each), groups = filters.shape, plain.groups
    if filter_zero is not None:
        ones = full(DType.int8, (groups, *each), 1)
        sums = _in_whole_bundles(replace(plain, shape=replaced(y.shape, 1, groups), filters=ones))
        y -= spread(filter_zero, y, 1, 0, "w_zero_point") * along(sums, 1, count, lambda i: i // (count // groups))
    if x_zero is not None:
        own_zero = None if filter_zero is None else spread(filter_zero, filters, 0, 0, "w_zero_point")
        sums = _centred_sum(filters, own_zero, range(1, filters.rank))
        y = with_bias(y, -x_zero.reshape(()) * sums.reshape([count]))
    return y


def _in_whole_bundles(plain: Convolution) -> Tensor:
    """Adds channels of zeros, as to an image's three, so that dot products can take a bundle of them at a time."""
    channels = plain.filters.shape[1]
    if plain.groups != 1 or not isinstance(channels, int) or channels < BUNDLE - 1 or not channels % BUNDLE:
        return plain

    def filled(x: Tensor) -> Tensor:
        shape = replaced(x.shape, 1, channels + -channels % BUNDLE)
        return tabulate(x.dtype, shape, lambda *index: within([less_than(index[1], channels)], x[index], 0))

    return replace(plain, input=filled(plain.input), filters=filled(plain.filters))


@lowers("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    filters: Tensor,
    filter_scale: Tensor,
    filter_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **geometry: Any,
) -> Tensor:
    sums = with_bias(integer_conv(x, filters, x_zero, filter_zero, **geometry), bias)
    return quantize(rescaled(sums, x_scale, spread(filter_scale, sums, 1, 0, "w_scale")), y_scale, y_zero)


def rescaled(sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Integer sums in float32, given the scales of the two operands."""
    factors = (each.astype(DType.float32) for each in (sums, _bare(first), _bare(second)))
    return elementwise(DType.float32, lambda sums, first, second: sums * (first * second), *factors)


def per_row(values: Tensor) -> Tensor:
    return values.reshape((values.size, 1)) if values.rank == 1 else values


def _bare(values: Tensor) -> Tensor:
    return values.reshape(()) if values.size == 1 else values


def _less_product(y: Tensor, zero: Tensor, sums: Tensor) -> Tensor:
    """`y - zero * sums` as one map, so that it fuses into the product's epilogue."""
    return elementwise(DType.int32, lambda y, zero, sums: y - zero * sums, y, zero, sums)


def _centred_sum(x: Tensor, zero: Tensor | None, axes: Sequence[int]) -> Tensor:
    sums = x.reduce(Op.ADD, axes)
    return sums if zero is None else sums - zero * product(x.shape[axis] for axis in axes)


def _offset(x: Tensor, zero: Tensor | None) -> Tensor | None:
    """An operand's zero point as int32, or None if it is known to be 0."""
    if common_type(x, zero) not in (DType.int8, DType.uint8):
        raise InvalidGraph(f"its operands must be int8 or uint8, but one is {x.dtype}")
    return None if zero is None or _is_all(zero, 0) else _bare(zero).astype(DType.int32)


def _as_signed(x: Tensor, zero: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Shifts an unsigned right operand by 128, since CPU instructions multiply unsigned bytes by signed ones."""
    offset = _offset(x, zero)
    if x.dtype is DType.int8 or zero is None or offset is None:
        return x, offset
    return (x ^ 128).astype(DType.int8), None if _is_all(zero, 128) else offset - 128


def _is_all(x: Tensor, number: int) -> bool:
    if isinstance(x, Map) and x.is_view and isinstance(x.body, Load):
        return _is_all(x.body.tensor, number)
    if isinstance(x, Constant):
        return bool(np.all(x.data.array == number))
    return isinstance(x, Literal) and all(isinstance(each, Const) and each.value == number for each in x.elements)
