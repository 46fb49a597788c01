"""Memory layout: where a stored tensor's elements are, and how to order the axes of a new one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ostinato._codegen.backend import Hardware
from ostinato._compiler.ops.convolution import is_planar
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._heuristics import typical, typical_stride
from ostinato._ir.graph import is_host_value
from ostinato._ir.kernel import Buffer, Read
from ostinato._ir.kernel_graph import BufferTable, View
from ostinato._ir.primitives import Convolution
from ostinato._ir.scalar import Expr, Mask
from ostinato._ir.tensor import Tensor, Value
from ostinato._symbolic.dim import Axis, Dim, Shape, product
from ostinato._symbolic.index import at, axes_of, loops, ravel, stride
from ostinato._symbolic.term import find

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
        """A slice of this tensor, which begins at `start` along one axis."""
        index = [i + start if position == along else i for position, i in enumerate(axes_of(shape))]
        return Placement(self.buffer, shape, self.offset_at(index))

    def is_at(self, other: Place | None) -> bool:
        """Whether another place has exactly the same elements in the same memory."""
        if not isinstance(other, Placement) or other.buffer.position != self.buffer.position:
            return False
        return other.shape == self.shape and other.offset == self.offset

    def view(self, dtype: DType) -> View:
        return View(dtype, self.shape, self.buffer, self.offset)

    @property
    def is_row_major(self) -> bool:
        return self.offset == dense_offset(self.shape, row_major(len(self.shape)))


# Where a value is: in a buffer, or on the host under a name.
Place = Placement | str


class Buffers(BufferTable):
    """Makes buffers for whole tensors."""

    def place(self, dtype: DType, shape: Shape, order: Order | None = None) -> Placement:
        return Placement(self.new(dtype, product(shape)), shape, dense_offset(shape, order or row_major(len(shape))))

    def place_constant(self, dtype: DType, array: Array) -> Placement:
        return Placement(self.constant(dtype, array), array.shape, dense_offset(array.shape, row_major(array.ndim)))

    def place_for(self, value: Value) -> Place:
        if isinstance(value, Tensor) and not is_host_value(value):
            return self.place(value.dtype, value.shape)
        return self.new_name()


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def innermost(position: int, rank: int) -> Order:
    return (*(axis for axis in range(rank) if axis != position), position)


def takes_planes(convolution: Convolution, hardware: Hardware) -> bool:
    """Whether its input has the channels first. A GPU's lanes do better with a channel each."""
    return hardware.streams is not None and is_planar(convolution)


def dense_offset(shape: Shape, order: Order) -> Dim:
    axes = axes_of(shape)
    return ravel([axes[position] for position in order], [shape[position] for position in order])


def order_like(offset: Dim, axes: Shape) -> Order:
    """The order of these axes in memory that matches the strides of `offset`."""
    strides = [typical_stride(offset, axis) if isinstance(axis, Axis) else np.inf for axis in axes]
    return tuple(sorted(range(len(axes)), key=lambda position: -strides[position]))


def order_for(body: Expr, axes: Shape) -> Order:
    """The order of the largest operand that has all of a result's axes, so that both are accessed contiguously."""
    wanted = set(loops(axes))
    reads = [read for read in find(body, Read) if not read.buffer.constant and wanted <= set(loops([read.offset]))]
    if not reads:
        return row_major(len(axes))
    offset = max(reads, key=lambda read: typical(read.buffer.size)).offset
    return order_like(offset, axes) if all(typical_stride(offset, axis) for axis in wanted) else row_major(len(axes))
