"""Operators that cut tensors apart, join them or put a border around them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ostinato._compiler.ops.common import (
    along,
    as_shape,
    common_type,
    counted,
    distinct_axes,
    divided,
    one_of,
    only_element,
    positive,
    replaced,
    shape_of,
)
from ostinato._compiler.ops.registry import lowers
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import where
from ostinato._ir.primitives import concatenate
from ostinato._ir.scalar import Expr, inside_of, scalar, within
from ostinato._ir.shape_values import dims_of, ints_of
from ostinato._ir.tensor import Tensor, tabulate
from ostinato._symbolic.constraints import assume, assume_same, current, decide, require, require_same
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Dim,
    always,
    at_most,
    bounds,
    ceil_divide,
    indicator,
    less_than,
    maximum,
    minimum,
    negation,
    product,
    same,
    total,
)


def narrowed(x: Tensor, axis: int, start: Dim, size: Dim) -> Tensor:
    """A slice along an axis. The caller ensures that it is in range."""
    return along(x, axis, size, lambda i: i + start)


def from_start(place: Dim, size: Dim) -> Dim:
    """Normalises an index that may be negative. A guard on its sign keeps the sizes that follow from it simple."""
    facts = current().facts
    if facts.depends_only_on_inputs(place) and not facts.avoids_guards:
        return place if decide(place, usually=bounds(place)[1] > 0) else place + size
    return place + size * indicator(negation(place))


@lowers("Slice")
def slice_by_attributes(
    x: Tensor, *, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


@lowers("Slice", since=10)
def slice_by_inputs(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    return _slice(x, dims_of(starts), dims_of(ends), _optional_ints(axes), _optional_ints(steps))


def _slice(
    x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> Tensor:
    count = len(starts)
    axes = distinct_axes(counted("axes", axes or range(count), count), x.rank)
    for cut in zip(axes, starts, counted("ends", ends, count), counted("steps", steps or [1] * count, count)):
        x = _slice_axis(x, *cut)
    return x


def _slice_axis(x: Tensor, axis: int, start: Dim, end: Dim, step: int) -> Tensor:
    require(abs(step) - 1, "a step cannot be 0")
    size, step = x.shape[axis], max(min(step, MAX_SIZE), -MAX_SIZE)
    to_the_end = always((end if step > 0 else -end) - MAX_SIZE)
    first = maximum(from_start(start, size), 0)
    if step < 0:
        first = size - 1 if always(start - MAX_SIZE) else minimum(first, size - 1)
        # As in onnxruntime, the greatest int32 or int64 stands for the end in either direction.
        is_open = 1 if to_the_end else indicator(maximum(same(end, MAX_SIZE), same(end, 2**63 - 1)))
        span = first + 1 if is_open == 1 else first - maximum(from_start(end, size), -1) * (1 - is_open) + is_open
    else:
        # A start past the end leaves nothing to read, so it is clamped only if an index could not hold it.
        first = first if bounds(first)[1] <= MAX_SIZE else minimum(first, size)
        span = (size if to_the_end else minimum(from_start(end, size), size)) - first
    return along(x, axis, maximum(ceil_divide(span, abs(step)), 0), lambda i: first + i * step)


@lowers("Split")
def split(x: Tensor, *, axis: int = 0, split: Sequence[Dim] = (), outputs: int) -> list[Tensor]:
    axis = x.axis(axis)
    sizes = as_shape(split or [divided(x.shape[axis], outputs, "the size that is split")] * outputs)
    require_same(total(counted("split", sizes, outputs)), x.shape[axis], "the sum of the parts and the whole")
    return [narrowed(x, axis, start, size) for start, size in zip(itertools.accumulate((0, *sizes)), sizes)]


@lowers("Split", since=13)
def split_by_input(
    x: Tensor, parts: Tensor | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Tensor]:
    sizes = [] if parts is None else dims_of(parts)
    if num_outputs is not None and not sizes:
        whole = x.shape[x.axis(axis)]
        each = ceil_divide(whole, positive("num_outputs", one_of("num_outputs", num_outputs, outputs)))
        sizes = [maximum(minimum(each, whole - part * each), 0) for part in range(outputs)]
    return split(x, axis=axis, split=sizes, outputs=outputs)


@lowers("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    common_type(*inputs)
    axis = inputs[0].axis(axis)
    if len({x.rank for x in inputs}) > 1:
        raise InvalidGraph(f"its inputs must have one rank, but have {[x.rank for x in inputs]}")
    for other in sorted(set(range(inputs[0].rank)) - {axis}):
        inputs = _of_one_size(inputs, axis, other)
    return concatenate(inputs, axis)


def _of_one_size(parts: tuple[Tensor, ...], axis: int, other: int) -> tuple[Tensor, ...]:
    """As in onnxruntime, a part that adds nothing along the axis takes the size of the rest on any other."""
    sizes, lengths = ([part.shape[k] for part in parts] for k in (other, axis))
    if all(always(length - 1) for length in lengths) or all(current().is_known(same(n, sizes[0])) for n in sizes):
        return parts
    counted_sizes = (minimum(size, MAX_SIZE * length) for size, length in zip(sizes, lengths))
    common = maximum(*counted_sizes, minimum(sizes[0], MAX_SIZE * (1 - total(lengths))))
    fits = (maximum(same(size, common), -length) for size, length in zip(sizes, lengths))
    listed = [part for size in sizes for part in (" and ", size)][1:]
    require(minimum(*fits), f"the sizes of axis {other} must be equal, but are ", *listed)
    if all(assume_same(size, sizes[0]) for size in sizes):
        return parts
    return tuple(along(part, other, common, lambda i: i) for part in parts)


@lowers("Pad")
def pad(x: Tensor, *, pads: Sequence[Dim], mode: str = "constant", value: Expr | float = 0.0) -> Tensor:
    before, after = counted("pads", pads, 2 * x.rank)[: x.rank], pads[x.rank :]
    shape = as_shape(map(total, zip(before, x.shape, after)))
    if one_of("mode", mode, "constant", "edge", "reflect", "wrap") != "constant":
        for axis in range(x.rank):
            x = _continued(x, axis, before[axis], after[axis], mode)
        return x

    def element(*index: Dim) -> Expr:
        source = [i - skipped for i, skipped in zip(index, before)]
        return within(inside_of(source, x.shape), x[source], value)

    return tabulate(x.dtype, shape, element)


@lowers("Pad", since=11)
def pad_by_inputs(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    padded = range(x.rank) if axes is None else distinct_axes(ints_of(axes), x.rank)
    places = [*padded, *(axis + x.rank for axis in padded)]
    amounts = dict(zip(places, counted("pads", dims_of(pads), len(places))))
    common_type(x, value)
    filler = 0 if value is None or value.size == 0 else only_element(value)
    return pad(x, pads=[amounts.get(place, 0) for place in range(2 * x.rank)], mode=mode, value=filler)


def _continued(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Pads one axis with its own elements. A negative amount crops first."""
    if before == after == 0:
        return x
    start, padded = maximum(-before, 0), before + x.shape[axis] + after
    size = x.shape[axis] - start - maximum(-after, 0)
    require(maximum(size - 1, -product(replaced(x.shape, axis, padded))), f"mode {mode!r} cannot pad an empty axis")

    def source(i: Dim) -> Dim:
        if mode == "edge":
            return maximum(minimum(i, size - 1), 0)
        is_short = assume(less_than(maximum(before, after), size))
        if mode == "wrap":
            return i + size * (1 - indicator(i) - indicator(i - size)) if is_short else i % size
        i = maximum(i, -i) if is_short else i % maximum(2 * size - 2, 1)
        return minimum(i, 2 * size - 2 - i)

    return along(x, axis, padded, lambda i: start + source(i - maximum(before, 0)))


@lowers("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    changed = distinct_axes(range(x.rank) if axes is None else axes, x.rank)
    sizes = dict(zip(changed, counted("the shape", dims_of(shape), len(changed))))
    growth = [sizes.get(axis, size) - size for axis, size in enumerate(x.shape)]
    before = [maximum(extra, 0) // 2 - maximum(-extra, 0) // 2 for extra in growth]
    return pad(x, pads=[*before, *(extra - first for extra, first in zip(growth, before))])


@lowers("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    def element(*index: Dim) -> Expr:
        diagonal = index[-1] - index[-2]
        if k is None:
            return within([at_most(0, diagonal if upper else -diagonal)], x[index], 0)
        offset = scalar(diagonal, DType.int64)
        return where(offset >= only_element(k) if upper else offset <= only_element(k), x[index], 0)

    return tabulate(x.dtype, shape_of(x, 2, "the input", or_more=True), element)


def _optional_ints(tensor: Tensor | None) -> list[int] | None:
    return None if tensor is None else ints_of(tensor)
