"""The primitives beyond map and reduce: those whose order matters, and those that get a tiled kernel."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

from ostinato._dtypes import DType
from ostinato._ir.operators import Op, ZeroedRows
from ostinato._ir.scalar import Expr, Mask, carried, within
from ostinato._ir.tensor import Load, Tensor, Value, broadcast_shape, elementwise, full, tabulate
from ostinato._symbolic.constraints import require_same, simplest
from ostinato._symbolic.dim import Axis, Dim, Shape, less_than, total
from ostinato._symbolic.index import axes_of
from ostinato._symbolic.term import Term, find

_FEW_PARTS = 3


class MatMul(Tensor):
    """[..., rows, depth] by [..., depth, columns]. Both have this tensor's batch axes, and its compute type."""

    left: Tensor
    right: Tensor


class GroupedMatMul(Tensor):
    """[groups, rows, depth] by [matrices, depth, columns]. Each group takes the matrix that its int32 pick names."""

    left: Tensor
    right: Tensor
    picks: Tensor


class QuantizedMatMul(Tensor):
    """[..., depth] by constant weights of 4 or 8 bits, laid out as the kernel of the same name takes them.

    With `picks`, it is grouped as a GroupedMatMul is.
    """

    left: Tensor
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    rounds_left: bool
    bits: int = 4
    picks: Tensor | None = None


class Convolution(Tensor):
    """[batch, channels, ...] by [filters, channels / groups, ...]. All that lies outside the input counts as 0."""

    input: Tensor
    filters: Tensor
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Shape  # before each spatial axis
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.filters.shape[1] == 1 and self.groups != 1


class Attention(Tensor):
    """`softmax(score(query @ key)) @ value`, with operands laid out as for those two products.

    `score` is written in the axes of the logits, with the product as Accumulator. Rows of `value` from `length`
    on, which is written in the batch axes, count as 0. `key_range` is as in the kernel of this name. A `sink`, in the
    batch axes too, is one more logit, whose weight goes nowhere.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    score: Expr
    zeroed: ZeroedRows
    length: Dim | None
    key_range: tuple[Dim, Dim] | None
    sink: Expr | None = None


class Concatenation(Tensor):
    """Its parts, one after another along an axis. Each part's own kernel can write it in place."""

    parts: tuple[Tensor, ...]
    along: int

    @property
    def starts(self) -> list[Dim]:
        return [0, *itertools.accumulate(part.shape[self.along] for part in self.parts[:-1])]

    def decomposed(self) -> Tensor:
        """The same as a tree of maps that each select among a few parts, so that fusion can limit a kernel's inputs."""
        if len(self.parts) > _FEW_PARTS:
            count = -(-len(self.parts) // _FEW_PARTS)
            runs = (self.parts[first : first + count] for first in range(0, len(self.parts), count))
            return _joined([_joined(run, self.along).decomposed() for run in runs], self.along).decomposed()

        def element(*index: Dim) -> Expr:
            i, chosen = index[self.along], None
            for part, start in reversed(list(zip(self.parts, self.starts))):
                own = part[(*index[: self.along], i - start, *index[self.along + 1 :])]
                chosen = own if chosen is None else within([less_than(i - start, part.shape[self.along])], own, chosen)
            assert chosen is not None
            return chosen

        return tabulate(self.dtype, self.shape, element)


class Scan(Tensor):
    """Each element combines those of `input` up to and including its own, along an axis."""

    input: Tensor
    op: Op
    along: int


class Fixpoint(Tensor):
    """The kernel of this name, at each point of all axes but the last. Along that lie its `results`."""

    start: tuple[Expr, ...]
    step: tuple[Expr, ...]
    unsettled: Expr
    limit: int
    results: tuple[Expr, ...]

    @property
    def whole_operands(self) -> list[Value]:
        """What is read at every step is computed beforehand."""
        return [load.tensor for load in find(self.fields, Load)]


class Recurrence(Tensor):
    """[steps + 1, parts, ...]: a state's history. Each part is `first`, and after each `step` is `following`.

    Both are written in the axes from the third on. `following` may use Earlier, and sums that the kernel of this name
    allows.
    """

    step: Axis
    first: tuple[Expr, ...]
    following: tuple[Expr, ...]

    @property
    def whole_operands(self) -> list[Value]:
        """What is read at every step is computed beforehand."""
        return [load.tensor for load in find(self.following, Load)]


class Earlier(Expr):
    """An element of one part of a Recurrence's state, as the step before left it."""

    part: int
    index: Shape


class ArgSort(Tensor):
    """The int32 indices along the last axis of `input` of its first elements in stable order. NaN is the greatest."""

    input: Tensor
    descending: bool


class Write(Term):
    """Where `mask` holds, `value` goes to `index`."""

    index: Shape
    value: Expr
    mask: Mask = ()


class Scatter(Tensor):
    """`base` after the writes at each of `points`. It may be larger than `base`, if the writes fill all the rest.

    Points that differ only in the axes numbered in `ordered` may have the same index. They take effect in order, and
    `op`, if there is one, combines each with what is there.
    """

    base: Tensor
    points: Shape
    ordered: tuple[int, ...]
    writes: tuple[Write, ...]
    op: Op | None
    # Any points may have the same index, since the order of an int32 maximum does not matter.
    is_atomic: bool = False


def matmul(left: Tensor, right: Tensor, dtype: DType | None = None) -> Tensor:
    """The product of tensors of rank 2 or more, whose batch axes broadcast. It has `left`'s type by default."""
    dtype = dtype or left.dtype
    depth = require_same(left.shape[-1], right.shape[-2], "the sizes that a matrix product sums over")
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if depth == 0:
        return full(dtype, shape, 0)
    if depth == 1 and dtype.is_float:
        return elementwise(dtype, operator.mul, left, right)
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
) -> Convolution:
    """`size` is the result's spatial shape. The groups must divide the filters."""
    require_same(x.shape[1], filters.shape[1] * groups, "the input's channels and the filters'")
    shape = (x.shape[0], filters.shape[0], *size)
    return Convolution(dtype or x.dtype, shape, x, filters, tuple(strides), tuple(dilations), tuple(padding), groups)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The parts have one type and one rank. A vector is decomposed at once, since it may be used as a shape."""
    for position in set(range(parts[0].rank)) - {axis}:
        for part in parts[1:]:
            require_same(parts[0].shape[position], part.shape[position], f"the sizes of axis {position}")
    whole = _joined([part for part in parts if part.shape[axis] != 0] or parts[:1], axis)
    return whole.decomposed() if whole.rank == 1 or len(whole.parts) == 1 or whole.is_constant else whole


def _joined(parts: Sequence[Tensor], axis: int) -> Concatenation:
    columns = enumerate(zip(*(part.shape for part in parts)))
    shape = tuple(total(sizes) if position == axis else simplest(sizes) for position, sizes in columns)
    return Concatenation(parts[0].dtype, shape, tuple(parts), axis)


def scan(x: Tensor, op: Op, axis: int) -> Tensor:
    if x.shape[x.axis(axis)] == 1:
        return x
    return Scan(x.dtype.compute, x.shape, x, op, x.axis(axis)).stored_as(x.dtype)


def fixpoint(
    shape: Iterable[Dim],
    start: Callable[[Shape], Sequence[Expr]],
    step: Callable[..., tuple[Sequence[Expr], Expr]],
    limit: int,
    kept: slice = slice(None),
) -> Tensor:
    """[*shape, values]: what comes of the values `start(index)`. Those that are `kept` have one type.

    `step(index, *values)` gives the next values, and whether these are unsettled.
    """
    shape = tuple(shape)
    first = tuple(start(axes_of(shape)))
    (following, unsettled), results = step(axes_of(shape), *carried(first)), carried(first)[kept]
    return Fixpoint(results[0].dtype, (*shape, len(results)), first, tuple(following), unsettled, limit, results)


def unwritten(dtype: DType, rank: int) -> Tensor:
    """The base of a Scatter that writes all that is ever used of it."""
    return full(dtype, [0] * rank, 0)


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
    return Scatter(base.dtype, base.shape, base, points, tuple(ordered), (Write(tuple(index), value, tuple(mask)),), op)
