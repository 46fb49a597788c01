"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ostinato._compiler.ops.activations import swish
from ostinato._compiler.ops.common import (
    as_shape,
    common_type,
    counted,
    divided,
    one_of,
    per_channel,
    positive,
    require_elements,
    require_shape,
    shape_of,
)
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.sampling import linear_taps, sampled
from ostinato._compiler.ops.slicing import concat, narrowed
from ostinato._compiler.ops.windows import Slide, covered, slides
from ostinato._dtypes import DType
from ostinato._heuristics import PLANAR_ROW, SHORT_WINDOW, typical
from ostinato._ir.operators import Op
from ostinato._ir.primitives import Convolution, convolution
from ostinato._ir.scalar import Expr, inside_of, within
from ostinato._ir.shape_values import dims_of
from ostinato._ir.tensor import Tensor, full, reduce_over, tabulate
from ostinato._symbolic.constraints import require_same, specialize
from ostinato._symbolic.dim import Dim, Shape, maximum, product
from ostinato._symbolic.index import ravel, unravel


def convolve(
    x: Tensor, filters: Tensor, window: Sequence[Slide], groups: int, dtype: DType | None = None
) -> Convolution:
    divided(filters.shape[0], positive("group", groups), "the number of filters")
    return convolution(
        x,
        filters,
        [slide.stops for slide in window],
        strides=[slide.stride for slide in window],
        dilations=[slide.dilation for slide in window],
        padding=[slide.before for slide in window],
        groups=groups,
        dtype=dtype,
    )


def is_planar(y: Convolution) -> bool:
    """Whether it is best done a channel at a time, since its windows over all channels would not stay in a cache."""
    is_large = typical(product(y.filters.shape[2:])) > SHORT_WINDOW and typical(y.shape[-1]) >= PLANAR_ROW
    return y.is_depthwise and is_large


def with_padded_input(plain: Convolution, value: Expr | int) -> Convolution:
    """The same windows over an input that holds its own padding, of any value."""
    x, spans = plain.input, map(Slide, plain.shape[2:], plain.filters.shape[2:], plain.strides, plain.dilations)
    shape = (*x.shape[:2], *(maximum(span.spread, 0) for span in spans))

    def element(*index: Dim) -> Expr:
        place = [i - before for i, before in zip(index[2:], plain.padding)]
        return within(inside_of(place, x.shape[2:]), x[(*index[:2], *place)], value)

    return replace(plain, input=tabulate(x.dtype, shape, element), padding=(0,) * len(plain.padding))


def kernel_of(x: Tensor, filters: Tensor, kernel_shape: Sequence[int] = ()) -> list[int]:
    kernel = shape_of(filters, len(shape_of(x, 3, "the input", or_more=True)), "the weight")[2:]
    for size, stated in zip(kernel, kernel_shape and counted("kernel_shape", kernel_shape, len(kernel))):
        require_same(size, stated, "the weight's size and kernel_shape's")
    return [specialize(size) for size in kernel]


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y, "the bias")


@lowers("Conv")
def conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    common_type(x, filters, bias)
    window = slides(x.shape[2:], kernel_of(x, filters, kernel_shape), strides, dilations, pads, auto_pad)
    y = convolve(x, filters, window, group)
    return with_bias(with_padded_input(y, 0) if is_planar(y) else y, bias)


@lowers("CausalConvWithState")
def causal_conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    (batch, channels, length), (taps,) = shape_of(x, 3, "the input"), kernel_of(x, filters)
    remembered = (positive("the kernel's size", taps) - 1) * positive("dilation", dilation)
    past = full(x.dtype, (batch, channels, remembered), 0) if past is None else past
    require_shape(past, (batch, channels, remembered), "past_state")
    require_shape(filters, (channels, 1, taps), "the weight")
    history = concat(past, x, axis=2)

    def term(index: Shape, tap: Shape) -> Expr:
        n, channel, time = index
        return history[n, channel, time + tap[0] * dilation] * filters[channel, 0, tap[0]]

    y = with_bias(reduce_over(Op.ADD, common_type(x, filters).compute, x.shape, [taps], term).stored_as(x.dtype), bias)
    y = y if one_of("activation", activation, "none", "silu", "swish") == "none" else swish(y)
    return y, narrowed(history, 2, length, remembered)


@lowers("DeformConv")
def deformable_conv(
    x: Tensor,
    filters: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Samples each tap's input into channels of its own (im2col), which leaves a pointwise convolution."""
    kernel = kernel_of(x, filters, kernel_shape)
    window = slides(x.shape[2:], kernel, strides, dilations, pads)
    (batch, channels), stops, taps, rank = x.shape[:2], [slide.stops for slide in window], product(kernel), len(kernel)
    sharing = divided(channels, positive("offset_group", offset_group), "the number of channels")
    require_shape(offsets, (batch, offset_group * taps * rank, *stops), "offset")
    require_elements(x, batch * channels)
    if mask is not None:
        require_shape(mask, (batch, offset_group * taps, *stops), "mask")

    def seen(n: Dim, row: Dim, *stop: Dim) -> Expr:
        channel, tap = unravel(row, (channels, taps))
        field = channel // sharing * taps + tap
        places, _ = covered(window, stop, unravel(tap, kernel))
        moved = [offsets[(n, field * rank + axis, *stop)] + place for axis, place in enumerate(places)]
        value = sampled(x, (n, channel), [linear_taps(place) for place in moved])
        return value if mask is None else value * mask[(n, field, *stop)]

    columns = tabulate(common_type(x, filters, offsets, mask), (batch, channels * taps, *stops), seen)
    return conv(columns, filters.reshape((filters.shape[0], filters.shape[1] * taps, *[1] * rank)), bias, group=group)


@lowers("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    (batch, rows, blocks), image, kernel = (
        shape_of(x, 3, "the input"),
        as_shape(dims_of(image_shape)),
        dims_of(block_shape),
    )
    window = slides(image, kernel, strides, dilations, pads)
    stops = [slide.stops for slide in window]
    require_same(blocks, product(stops), "the numbers of blocks in the input and in the image")

    def term(index: Shape, tap: Shape) -> Expr:
        starts = [place - slide.source(0, i) for slide, place, i in zip(window, index[2:], tap)]
        stop = [start // slide.stride for slide, start in zip(window, starts)]
        exact = [-(start % slide.stride) for slide, start in zip(window, starts)]
        value = x[index[0], index[1] * product(kernel) + ravel(tap, kernel), ravel(stop, stops)]
        return within([*exact, *inside_of(stop, stops)], value, 0)

    shape = (batch, divided(rows, product(kernel), "the number of rows"), *image)
    return reduce_over(Op.ADD, x.dtype.compute, shape, kernel, term).stored_as(x.dtype)
