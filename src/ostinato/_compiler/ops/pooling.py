"""Pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ostinato._compiler.ops.common import positive, shape_of, widened
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.windows import Slide, covered, slides
from ostinato._dtypes import DType
from ostinato._heuristics import PASS_COST, typical
from ostinato._ir.arithmetic import equal, is_nan, where
from ostinato._ir.operators import Op, identity
from ostinato._ir.scalar import Expr, position, scalar, within
from ostinato._ir.tensor import Tensor, reduce_over, tabulate
from ostinato._symbolic.dim import Dim, Shape, maximum, product, total
from ostinato._symbolic.index import ravel, unravel


def _spatial(x: Tensor) -> Shape:
    return shape_of(x, 3, "the input", or_more=True)[2:]


def _pool(op: Op, x: Tensor, window: Sequence[Slide], term: Callable[[Expr], Expr] = lambda value: value) -> Tensor:
    """Combines a term of each element under the window, in the compute type. Padding takes no part."""
    if len(passes := _separated(window)) > 1:
        return functools.reduce(functools.partial(_pool, op), passes[1:], _pool(op, x, passes[0], term))

    def element(index: Shape, tap: Shape) -> Expr:
        place, inside = covered(window, index[2:], tap)
        return within(inside, term(x[(*index[:2], *place)]), identity(op, x.dtype.compute))

    shape = (*x.shape[:2], *(slide.stops for slide in window))
    return reduce_over(op, x.dtype.compute, shape, [slide.taps for slide in window], element)


def _separated(window: Sequence[Slide]) -> list[Sequence[Slide]]:
    """Windows that have this one's effect in turn. Where neighbours overlap much, each has one axis."""
    axes = [axis for axis, slide in enumerate(window) if slide.taps != 1]
    steps = total((window[a].taps + PASS_COST) * product(slide.stride for slide in window[a + 1 :]) for a in axes)
    if len(axes) < 2 or typical(steps) >= typical(product(slide.taps for slide in window)):
        return [window]

    def only(axis: int) -> list[Slide]:
        done, later = (slide.stops for slide in window[:axis]), (slide.size for slide in window[axis + 1 :])
        return [*(Slide(size, 1, 1, 1) for size in done), window[axis], *(Slide(size, 1, 1, 1) for size in later)]

    return [only(axis) for axis in range(len(window))]


@lowers("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    outputs: int,
) -> tuple[Tensor, ...]:
    window = slides(_spatial(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    greatest = _pool(Op.MAX, x, window)
    places = [_places_of(greatest, x, window, -1 if storage_order else 1)] if outputs > 1 else []
    return greatest.stored_as(x.dtype), *places


def _places_of(greatest: Tensor, x: Tensor, window: Sequence[Slide], order: int) -> Tensor:
    """The index in the flattened input of each window's first maximum. An order of -1 is column-major."""
    kernel = [slide.taps for slide in window]

    def candidate(index: Shape, tap: Shape) -> Expr:
        place, inside = covered(window, index[2:], tap)
        value = x[(*index[:2], *place)]
        found = within(inside, equal(value, greatest[index]) | is_nan(value), False)
        return where(found, scalar(ravel(tap, kernel), DType.int32), product(kernel) - 1)

    first = reduce_over(Op.MIN, DType.int32, greatest.shape, kernel, candidate)

    def flat_place(*index: Dim) -> Expr:
        place, _ = covered(window, index[2:], unravel(position(first[index], product(kernel)), kernel))
        return scalar(ravel((*index[:2], *place[::order]), (*x.shape[:2], *x.shape[2:][::order])), DType.int64)

    return tabulate(DType.int64, greatest.shape, flat_place)


@lowers("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = slides(_spatial(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = _pool(Op.ADD, x, window)

    def count(slide: Slide, stop: Dim) -> Dim:
        # To ONNX, what ceil_mode lets hang over the end is padding too. To PyTorch it is not, and its exports
        # rely on that, but they are never dilated.
        if count_include_pad and slide.dilation > 1:
            return slide.taps
        ends = (-slide.before, slide.size + slide.after) if count_include_pad else (0, slide.size)
        return maximum(slide.taps_between(stop, *ends), 1)

    def mean(*index: Dim) -> Expr:
        first, *others = (scalar(each, DType.int32) for each in map(count, window, index[2:]))
        return sums[index] / math.prod(others, start=first).astype(sums.dtype)

    return tabulate(x.dtype, sums.shape, mean)


def sum_pool(x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, **geometry: Any) -> Tensor:
    return _pool(Op.ADD, x, slides(_spatial(x), kernel_shape, ceil_mode=ceil_mode, **geometry)).stored_as(x.dtype)


@lowers("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = slides(_spatial(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return (_pool(Op.ADD, x, window, lambda value: abs(value) ** p) ** (1 / positive("p", p))).stored_as(x.dtype)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.rank))


@lowers("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return ((abs(widened(x)) ** p).sum(range(2, x.rank)) ** (1 / positive("p", p))).stored_as(x.dtype)
