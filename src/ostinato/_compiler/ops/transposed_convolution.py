"""ConvTranspose, as plain convolutions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ostinato._compiler.ops.common import (
    as_shape,
    common_type,
    counted,
    divided,
    positive,
)
from ostinato._compiler.ops.convolution import kernel_of, with_bias
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.windows import Slide, padded_slides, with_padding
from ostinato._ir.operators import Op
from ostinato._ir.primitives import convolution
from ostinato._ir.scalar import Expr, inside_of, scalar, within
from ostinato._ir.tensor import Tensor, contents_of, reduce_over, tabulate
from ostinato._symbolic.constraints import require_same, specialize
from ostinato._symbolic.dim import Dim, Shape, ceil_divide, less_than, maximum, minimum, product
from ostinato._symbolic.index import ravel, unravel


@lowers("ConvTranspose")
def conv_transpose(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    common_type(x, filters, bias)
    window = padded_slides(x.shape[2:], kernel_of(x, filters, kernel_shape), strides, dilations, pads, auto_pad)
    rank = len(window)
    extras = counted("output_padding", output_padding or [0] * rank, rank)
    uncropped = [slide.spread + extra for slide, extra in zip(window, extras)]
    sizes: Sequence[Dim] = [size - slide.before - slide.after for slide, size in zip(window, uncropped)]
    if output_shape:
        sizes = counted("output_shape", output_shape[-rank:], rank)
    elif auto_pad.startswith("SAME"):
        sizes = [minimum(slide.size * slide.stride, size) for slide, size in zip(window, uncropped)]
    if output_shape or auto_pad.startswith("SAME"):
        window = [
            with_padding(s, maximum(whole - size, 0), auto_pad) for s, whole, size in zip(window, uncropped, sizes)
        ]
    method = _by_phases if _suits_phases(filters, window) else _by_columns
    return with_bias(method(x, filters, window, as_shape(sizes), positive("group", group)), bias)


def _suits_phases(filters: Tensor, window: Sequence[Slide]) -> bool:
    """Phases that pad the input with zeros need finite weights. Each run of phases is a kernel to compile."""
    weights, is_padded = contents_of(filters), any(slide.reach != slide.stride for slide in window)
    if is_padded and not (filters.is_constant and (weights is None or np.isfinite(weights).all())):
        return False
    runs = product(len(_Phases.runs(slide)) for slide in window)
    return runs in (1, 2, 4) and all(slide.stride == 1 or slide.dilation == 1 for slide in window)


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution, `number` phases from `first` on, which each have so many `taps`."""

    first: int
    number: int
    taps: int

    @staticmethod
    def runs(slide: Slide) -> list[_Phases]:
        taps, longer = divmod(specialize(slide.taps), slide.stride)
        return [
            run for run in (_Phases(0, longer, taps + 1), _Phases(longer, slide.stride - longer, taps)) if run.number
        ]


def _by_phases(x: Tensor, filters: Tensor, window: Sequence[Slide], sizes: Sequence[Dim], groups: int) -> Tensor:
    """A transposed convolution as plain ones, which multiply none of the zeros between the input's elements.

    Output index `step * stride + phase` depends only on the inputs at `step` and shortly before, through the taps that
    have its phase. Phases with equal numbers of taps are done as one convolution with more filters.
    """
    strides, features = [slide.stride for slide in window], filters.shape[1]
    channels = divided(filters.shape[0], groups, "the number of channels")
    skipped = [minimum(slide.before, slide.reach - 1) // slide.stride for slide in window]
    starts = [slide.before - skip * slide.stride for slide, skip in zip(window, skipped)]

    def convolved(runs: Sequence[_Phases], index: Shape) -> Expr:
        """The result, where the index has a phase of these runs."""
        layout = (groups, *(run.number for run in runs), features)

        def weight(row: Dim, channel: Dim, *tap: Dim) -> Expr:
            group, *phase, feature = unravel(row, layout)
            places = (run.first + p + (run.taps - 1 - i) * s for run, p, i, s in zip(runs, phase, tap, strides))
            return filters[(group * channels + channel, feature, *places)]

        if not all(run.taps for run in runs):
            return scalar(0, x.dtype.compute)
        phases = convolution(
            x,
            tabulate(filters.dtype, (product(layout), channels, *(run.taps for run in runs)), weight),
            [ceil_divide(start + size, stride) for start, size, stride in zip(starts, sizes, strides)],
            strides=[1] * len(window),
            dilations=[slide.dilation for slide in window],
            padding=[(run.taps - 1) * slide.dilation - skip for run, slide, skip in zip(runs, window, skipped)],
            groups=groups,
        )
        group, feature = unravel(index[1], (groups, features))
        places = [i + start for i, start in zip(index[2:], starts)]
        phase = (i % s - run.first if run.number > 1 else 0 for i, s, run in zip(places, strides, runs))
        return phases[(index[0], ravel((group, *phase, feature), layout), *map(operator.floordiv, places, strides))]

    def element(index: Shape, runs: Sequence[_Phases] = ()) -> Expr:
        if (axis := len(runs)) == len(window):
            return convolved(runs, index)
        first, *second = options = _Phases.runs(window[axis])
        values = [element(index, (*runs, run)) for run in options]
        is_first = less_than((index[2 + axis] + starts[axis]) % strides[axis], first.number)
        return within([is_first], *values) if second else values[0]

    return tabulate(x.dtype, (x.shape[0], groups * features, *sizes), lambda *index: element(index))


def _by_columns(x: Tensor, filters: Tensor, window: Sequence[Slide], sizes: Sequence[Dim], groups: int) -> Tensor:
    """Any transposed convolution, by col2im: multiplies each pixel by every tap, and sums the products that overlap."""
    (_, features, *kernel), rank = filters.shape, len(window)
    channels = divided(
        require_same(x.shape[1], filters.shape[0], "the input's channels and the filters'"),
        groups,
        "the number of channels",
    )
    layout, dtype = (groups, *kernel, features), x.dtype.compute

    def weight(row: Dim, channel: Dim, *_: Dim) -> Expr:
        group, *tap, feature = unravel(row, layout)
        return filters[(group * channels + channel, feature, *tap)]

    matrix, ones = tabulate(filters.dtype, (product(layout), channels, *[1] * rank), weight), [1] * rank
    columns = convolution(
        x, matrix, x.shape[2:], strides=ones, dilations=ones, padding=[0] * rank, groups=groups, dtype=dtype
    )

    def term(index: Shape, lags: Shape) -> Expr:
        group, feature = unravel(index[1], (groups, features))
        pixel, tap, mask = [], [], []
        for slide, i, lag in zip(window, index[2:], lags):
            offset = (i + slide.before) % slide.stride + lag * slide.stride
            pixel.append((i + slide.before) // slide.stride - lag)
            tap.append(offset // slide.dilation)
            mask += [less_than(offset, slide.reach), -(offset % slide.dilation)]
        row = ravel((group, *tap, feature), layout)
        if channels == 1:
            value = x[(index[0], group, *pixel)] * filters[(group, feature, *tap)]
        else:
            value = columns[(index[0], row, *pixel)]
        return within([*mask, *inside_of(pixel, x.shape[2:])], value, 0)

    lags = [ceil_divide(slide.reach, slide.stride) for slide in window]
    return reduce_over(Op.ADD, dtype, (x.shape[0], groups * features, *sizes), lags, term).stored_as(x.dtype)
