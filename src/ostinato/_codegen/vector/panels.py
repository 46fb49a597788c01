"""The right operand of a contraction, packed so that a tile reads it sequentially."""

from __future__ import annotations

import math

import numpy as np

from ostinato._codegen.vector.dots import bundle_of, spare_registers
from ostinato._codegen.vector.loops import Machine
from ostinato._codegen.vector.nests import merged
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Axes, Buffer, Contraction, Pointwise, Read, Store
from ostinato._ir.scalar import masked
from ostinato._symbolic.dim import Axis, Dim, bounds, ceil_divide, known_factor, less_than, power_of_two, product
from ostinato._symbolic.index import extents, point_at, ravel, unravel, volume
from ostinato._symbolic.term import substitute

_VECTORS = 3
_LARGE = 1 << 14


@dataclass(frozen=True)
class Panels:
    """A matrix for each point of `batch` and `groups`, cut into panels of `width` columns and padded with zeros.

    `groups` are the leading column axes, where a vector that ran from one into the next could not be stored whole.
    Weights that are looked up have `matrices` instead, of which a point of `batch` takes its `matrix`.

    An element holds `bundle` weights of one column, and a step along the last axis of `depth` takes them all.
    Its tile leaves `spare_registers` for the dot products.
    """

    batch: Axes
    groups: Axes
    columns: Axes
    depth: Axes
    width: int
    dtype: DType
    bundle: int
    matrices: Dim
    matrix: Dim
    spare_registers: int = 0

    @staticmethod
    def of(kernel: Contraction, machine: Machine) -> Panels:
        lanes = machine.lanes(kernel.left.dtype)
        apart = max(len(kernel.columns) - 1, 0) if _is_ragged(kernel, lanes) else 0
        groups, columns = kernel.columns[:apart], kernel.columns[apart:]
        # A product with a vector is not tiled unless its weights are packed ahead.
        is_tiled = is_packed_ahead(kernel) or 1 not in (volume(kernel.rows), volume(kernel.columns))
        bundle = bundle_of(kernel, machine) if is_tiled else 1
        # A product of integers needs a register of its own.
        width = _width(volume(columns), lanes, 2 if bundle > 1 and machine.registers <= 16 else _VECTORS)
        stack = volume(kernel.batch), ravel(kernel.batch, extents(kernel.batch))
        if kernel.looks_up_weights and is_packed_ahead(kernel):
            stack = kernel.matrices, kernel.matrix
        if bundle == 1:
            dtype = stored_type(kernel.right.buffer)
            return Panels(kernel.batch, groups, columns, kernel.depth, width, dtype, 1, *stack)
        depth = *kernel.depth[:-1], Axis(kernel.depth[-1].extent // bundle, "bundle")
        spare = spare_registers(bundle, kernel.left.buffer.dtype, machine)
        return Panels(kernel.batch, groups, columns, depth, width, DType[f"int{8 * bundle}"], bundle, *stack, spare)

    def left_of(self, kernel: Contraction) -> Read:
        """The left operand, in terms of this `depth`."""
        return substitute(kernel.left, {kernel.depth[-1]: self.depth[-1] * self.bundle} if self.bundle > 1 else {})

    @property
    def count(self) -> Dim:
        """How many panels a matrix has."""
        return ceil_divide(volume(self.columns), self.width)

    @property
    def shape(self) -> tuple[Dim, ...]:
        return self.matrices, volume(self.groups), self.count, volume(self.depth), self.width

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def pack(self, weights: Array) -> Array:
        batch, groups, count, depth, width = (size for size in self.shape if isinstance(size, int))
        columns = volume(self.columns)
        assert isinstance(columns, int)
        if self.bundle > 1:
            bundles = weights.reshape(batch * depth, self.bundle, groups * columns).transpose(1, 0, 2)
            weights = np.stack(list(bundles), axis=-1).view(self.dtype.numpy)
        weights = stored(weights, self.dtype)
        source = weights.reshape(batch, depth, groups, columns).transpose(0, 2, 1, 3)
        packed = np.zeros((batch, groups, count, depth, width), weights.dtype)
        for panel in range(count):
            part = source[..., panel * width : (panel + 1) * width]
            packed[:, :, panel, :, : part.shape[-1]] = part
        return packed.reshape(-1)

    def read(self, packed: Buffer, offset: Dim) -> Read:
        """The weight that `pack` took from an offset. A bundle's weights are elements of their own here."""
        matrices, groups, _, depth, width = self.shape
        matrix, step, member, group, column = unravel(
            offset, (matrices, depth, self.bundle, groups, volume(self.columns))
        )
        index = matrix, group, column // width, step, column % width, member
        return Read(packed.dtype.compute, (), packed, ravel(index, (*self.shape, self.bundle)))

    def holds_as_is(self, kernel: Contraction) -> bool:
        """Whether the right operand is a single panel already."""
        axes = (*self.batch, *self.groups, *self.depth, *self.columns)
        return volume(self.columns) == self.width and kernel.right.offset == ravel(axes, [axis.extent for axis in axes])

    def packing(self, kernel: Contraction, packed: Buffer) -> Pointwise:
        """Does at run time what `pack` does for weights."""
        panel, place, member = Axis(self.count, "panel"), Axis(self.width, "place"), Axis(self.bundle, "member")
        axes = *self.batch, *self.groups, panel, *self.depth, place, *[member] * (self.bundle > 1)
        column = panel * self.width + place
        steps = {kernel.depth[-1]: self.depth[-1] * self.bundle + member} if self.bundle > 1 else {}
        value = masked(substitute(kernel.right, steps), (less_than(column, volume(self.columns)),))
        offset = ravel(axes, [axis.extent for axis in axes])
        return Pointwise((Store(packed, offset, substitute(value, point_at(column, self.columns))),), axes)


def stored_type(weights: Buffer) -> DType:
    """Large weights that are exact in bfloat16 are stored so, which halves the time where there are few rows."""
    return DType.bfloat16 if weights.fits_bfloat16 and bounds(weights.size)[0] >= _LARGE else weights.dtype


def stored(weights: Array, dtype: DType) -> Array:
    """Flat weights in their `stored_type`."""
    if dtype is DType.float16:
        return weights.astype(np.float16, copy=False)
    return weights.view(np.uint16)[1::2] if dtype is DType.bfloat16 and weights.dtype == np.float32 else weights


def is_packed_ahead(kernel: Contraction) -> bool:
    batch = () if kernel.looks_up_weights else kernel.batch
    return kernel.right.buffer.constant and isinstance(volume(batch + kernel.depth + kernel.columns), int)


def _is_ragged(kernel: Contraction, lanes: int) -> bool:
    axes, _ = merged(kernel.columns, kernel.stores)
    last = kernel.columns[-1].extent if kernel.columns else 1
    is_short = isinstance(last, int) and last <= lanes // 4
    return len(axes) > 1 and axes[-1].extent == last and known_factor(last) % lanes != 0 and not is_short


def _width(columns: Dim, lanes: int, most: int) -> int:
    if not isinstance(columns, int):
        return most * lanes
    if columns < lanes:
        return min(max(power_of_two(columns), 4), lanes)
    vectors = math.ceil(columns / lanes)
    return lanes * (2 if vectors == 4 else min(vectors, most))
