"""Where a stored tensor's elements are, and in which order a new one's axes should lie."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ostinato._dtypes import Array, DType
from ostinato._ir.dim import Axis, Dim, Shape, product
from ostinato._ir.graph import is_held
from ostinato._ir.index import at, axes_of, loops, ravel, stride
from ostinato._ir.kernel import Buffer, Read
from ostinato._ir.scalar import Expr, Mask
from ostinato._ir.tensor import Tensor, Value
from ostinato._ir.term import find
from ostinato._passes.estimate import typical, typical_stride

# A tensor's axes by number, outermost in memory first.
Order = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """The element at `axes_of(shape)` is at `offset` in the buffer.

    With `room`, the buffer is a caller's row-major tensor of that shape, and this one is its leading corner.
    """

    buffer: Buffer
    shape: Shape
    offset: Dim
    room: Shape | None = None

    def resized(self, shape: Shape) -> Placement:
        """The same row-major memory, holding a tensor of another shape."""
        room = self.room or shape
        return Placement(replace(self.buffer, size=product(room)), shape, ravel(axes_of(shape), room), self.room)

    def offset_at(self, index: Sequence[Dim]) -> Dim:
        return at(self.offset, axes_of(self.shape), index)

    def read(self, index: Sequence[Dim], mask: Mask = ()) -> Expr:
        return Read.simplified(self.buffer.dtype.compute, mask, self.buffer, self.offset_at(index))

    def stride(self, position: int) -> Dim | None:
        """None where the offset is not affine in that axis."""
        axis = axes_of(self.shape)[position]
        step = stride(self.offset, axis) if isinstance(axis, Axis) else 0
        return None if step is None or loops([step]) else step

    def stretch(self, shape: Shape, along: int, start: Dim) -> Placement:
        """A smaller tensor inside this one, which begins at `start` along one axis."""
        index = [i + start if position == along else i for position, i in enumerate(axes_of(shape))]
        return Placement(self.buffer, shape, self.offset_at(index))

    def is_at(self, other: Place | None) -> bool:
        """Whether the elements of another are these very ones."""
        if not isinstance(other, Placement) or other.buffer.position != self.buffer.position:
            return False
        return other.shape == self.shape and other.offset == self.offset

    @property
    def is_row_major(self) -> bool:
        return self.offset == dense_offset(self.shape, row_major(len(self.shape)))


# Where a value is: in a buffer, or on the host under a name.
Place = Placement | str


class Buffers:
    """Numbers the buffers of a whole Plan, and holds the contents of the constant ones."""

    def __init__(self) -> None:
        self.contents: dict[Buffer, Array] = {}
        self._positions = itertools.count()

    def new(self, dtype: DType, shape: Shape, order: Order | None = None) -> Placement:
        buffer = Buffer(next(self._positions), dtype.storage, product(shape), False)
        return Placement(buffer, shape, dense_offset(shape, order or row_major(len(shape))))

    def place_for(self, value: Value) -> Place:
        if isinstance(value, Tensor) and not is_held(value):
            return self.new(value.dtype, value.shape)
        return f"<held {next(self._positions)}>"

    def constant(self, dtype: DType, array: Array) -> Placement:
        is_small = dtype is DType.int8 and array.min(initial=0) >= -64 and array.max(initial=0) <= 64
        buffer = Buffer(next(self._positions), dtype.storage, array.size, True, bool(is_small))
        self.contents[buffer] = np.ascontiguousarray(array).reshape(-1).view(memory_type(dtype))
        return Placement(buffer, array.shape, dense_offset(array.shape, row_major(array.ndim)))


def memory_type(dtype: DType) -> np.dtype[np.generic]:
    """NumPy itself has no bfloat16, so the compiler holds its bits."""
    return (DType.uint16 if dtype is DType.bfloat16 else dtype.storage).numpy


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def innermost(position: int, rank: int) -> Order:
    return (*(axis for axis in range(rank) if axis != position), position)


def dense_offset(shape: Shape, order: Order) -> Dim:
    axes = axes_of(shape)
    return ravel([axes[position] for position in order], [shape[position] for position in order])


def order_like(offset: Dim, axes: Shape) -> Order:
    """The order in which a tensor with these axes lies as `offset` does."""
    strides = [typical_stride(offset, axis) if isinstance(axis, Axis) else np.inf for axis in axes]
    return tuple(sorted(range(len(axes)), key=lambda position: -strides[position]))


def order_for(body: Expr, axes: Shape) -> Order:
    """The order of the largest operand that has all of a result's axes, so that a kernel runs along both at once."""
    wanted = set(loops(axes))
    reads = [read for read in find(body, Read) if not read.buffer.constant and wanted <= set(loops([read.offset]))]
    if not reads:
        return row_major(len(axes))
    offset = max(reads, key=lambda read: typical(read.buffer.size)).offset
    return order_like(offset, axes) if all(typical_stride(offset, axis) for axis in wanted) else row_major(len(axes))
