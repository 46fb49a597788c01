"""The primitives beyond map and reduce: those with an order to keep, and those that deserve a tiled kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ostinato._dtypes import DType
from ostinato._ir.constraints import require_same
from ostinato._ir.dim import Dim, Shape
from ostinato._ir.index import axes_of
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, Mask
from ostinato._ir.tensor import Tensor, broadcast_shape, full


class MatMul(Tensor):
    """[..., rows, depth] by [..., depth, columns]. Both have this tensor's batch axes, and its compute type."""

    left: Tensor
    right: Tensor


class Convolution(Tensor):
    """[batch, channels, ...] by [filters, channels / groups, ...]. All that lies outside the input counts as 0."""

    input: Tensor
    filters: Tensor
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Shape  # before each spatial axis
    groups: int


class Attention(Tensor):
    """`softmax(score(query @ key)) @ value`, with operands laid out as for those two products.

    `score` is written in the axes of the logits, with the product as Accumulator.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    score: Expr
    drops_nan: bool


class Scan(Tensor):
    """Each element combines those of `input` up to and including its own, along an axis."""

    input: Tensor
    op: Op
    along: int


class Scatter(Tensor):
    """`base`, but for each point of `points` at which `mask` holds, `value` goes to `index`.

    Points that differ only in the axes numbered in `ordered` may have the same index. They take effect in order, and
    `op`, if there is one, combines each with what is there.
    """

    base: Tensor
    points: Shape
    ordered: tuple[int, ...]
    index: Shape
    value: Expr
    mask: Mask
    op: Op | None


def matmul(left: Tensor, right: Tensor, dtype: DType | None = None) -> Tensor:
    """The product of tensors of rank 2 or more, whose batch axes broadcast. It has `left`'s type by default."""
    dtype = dtype or left.dtype
    depth = require_same(left.shape[-1], right.shape[-2], "the sizes that a matrix product sums over")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if depth == 0:
        return full(dtype, shape, 0)
    left, right = (operand.broadcast_to((*batch, *operand.shape[-2:])) for operand in (left, right))
    return MatMul(dtype, shape, left, right)


def convolution(
    x: Tensor,
    filters: Tensor,
    size: Sequence[Dim],
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[Dim],
    groups: int = 1,
    dtype: DType | None = None,
) -> Tensor:
    """`size` is the result's spatial shape. The groups must divide the filters."""
    require_same(x.shape[1], filters.shape[1] * groups, "the input's channels and the filters'")
    shape = (x.shape[0], filters.shape[0], *size)
    return Convolution(dtype or x.dtype, shape, x, filters, tuple(strides), tuple(dilations), tuple(padding), groups)


def scan(x: Tensor, op: Op, axis: int) -> Tensor:
    return Scan(x.dtype.compute, x.shape, x, op, x.axis(axis)).stored_as(x.dtype)


def scatter(
    base: Tensor,
    shape: Iterable[Dim],
    update: Callable[..., tuple[Sequence[Dim], Expr, Iterable[Dim]]],
    *,
    ordered: Iterable[int] = (),
    op: Op | None = None,
) -> Tensor:
    """`update(*point)` gives, for each point of `shape`, an index into `base`, a value and a mask."""
    points = axes_of(tuple(shape), "p")
    index, value, mask = update(*points)
    return Scatter(base.dtype, base.shape, base, points, tuple(ordered), tuple(index), value, tuple(mask), op)
