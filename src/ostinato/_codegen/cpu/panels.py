"""The right operand of a contraction, packed so that a tile reads it from first byte to last."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ostinato._codegen.cpu.loops import Machine
from ostinato._codegen.cpu.nests import merged, spread
from ostinato._dtypes import Array, DType
from ostinato._ir.dim import Axis, Dim, ceil_divide, known_factor, less_than, product
from ostinato._ir.index import loops, ravel, stride, volume
from ostinato._ir.kernel import Axes, Buffer, Contraction, Pointwise, Read, Store
from ostinato._ir.scalar import masked
from ostinato._ir.term import substitute

_VECTORS = 3


@dataclass(frozen=True)
class Panels:
    """A matrix for each point of `batch` and `groups`, cut into panels of `width` columns and padded with zeros.

    `groups` are the leading column axes, where a vector that ran from one into the next could not be stored whole.
    If `in_words`, an element is four bytes of one column, and a step along the last axis of `depth` takes them all.
    """

    batch: Axes
    groups: Axes
    columns: Axes
    depth: Axes
    width: int
    dtype: DType
    in_words: bool

    @staticmethod
    def of(kernel: Contraction, machine: Machine) -> Panels:
        lanes = machine.lanes(kernel.left.dtype)
        apart = max(len(kernel.columns) - 1, 0) if _is_ragged(kernel, lanes) else 0
        groups, columns = kernel.columns[:apart], kernel.columns[apart:]
        width = _width(volume(columns), lanes)
        if machine.has_byte_dot and _fills_words(kernel):
            words = Axis(kernel.depth[-1].extent // 4, "word")
            return Panels(kernel.batch, groups, columns, (*kernel.depth[:-1], words), width, DType.int32, True)
        return Panels(kernel.batch, groups, columns, kernel.depth, width, kernel.right.buffer.dtype, False)

    def left_of(self, kernel: Contraction) -> Read:
        """The left operand, in terms of this `depth`."""
        return substitute(kernel.left, {kernel.depth[-1]: self.depth[-1] * 4}) if self.in_words else kernel.left

    @property
    def count(self) -> Dim:
        """How many panels a matrix has."""
        return ceil_divide(volume(self.columns), self.width)

    @property
    def shape(self) -> tuple[Dim, ...]:
        return volume(self.batch), volume(self.groups), self.count, volume(self.depth), self.width

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def pack(self, weights: Array) -> Array:
        batch, groups, count, depth, width = (size for size in self.shape if isinstance(size, int))
        columns = volume(self.columns)
        assert isinstance(columns, int)
        if self.in_words:
            weights = weights.reshape(batch * depth, 4, groups * columns).transpose(0, 2, 1).copy().view(np.int32)
        source = weights.reshape(batch, depth, groups, columns).transpose(0, 2, 1, 3)
        packed = np.zeros((batch, groups, count, depth, width), weights.dtype)
        for panel in range(count):
            part = source[..., panel * width : (panel + 1) * width]
            packed[:, :, panel, :, : part.shape[-1]] = part
        return packed.reshape(-1)

    def packing(self, kernel: Contraction, packed: Buffer) -> Pointwise:
        """Does at run time what `pack` does for weights."""
        panel, place = Axis(self.count, "panel"), Axis(self.width, "place")
        axes = *self.batch, *self.groups, panel, *self.depth, place
        column = panel * self.width + place
        value = masked(kernel.right, (less_than(column, volume(self.columns)),))
        offset = ravel(axes, [axis.extent for axis in axes])
        return Pointwise((Store(packed, offset, substitute(value, spread(column, self.columns))),), axes)


def is_packed_ahead(kernel: Contraction) -> bool:
    return kernel.right.buffer.constant and isinstance(volume(kernel.batch + kernel.depth + kernel.columns), int)


def _fills_words(kernel: Contraction) -> bool:
    left, right = kernel.left, kernel.right
    if (left.buffer.dtype, right.buffer.dtype) != (DType.uint8, DType.int8) or not kernel.depth:
        return False
    last = kernel.depth[-1]
    is_dense = stride(left.offset, last) == 1 and last not in loops(left.mask)
    return is_packed_ahead(kernel) and is_dense and known_factor(last.extent) % 4 == 0


def _is_ragged(kernel: Contraction, lanes: int) -> bool:
    axes, _ = merged(kernel.columns, kernel.stores)
    last = kernel.columns[-1].extent if kernel.columns else 1
    is_short = isinstance(last, int) and last <= lanes // 4
    return len(axes) > 1 and axes[-1].extent == last and known_factor(last) % lanes != 0 and not is_short


def _width(columns: Dim, lanes: int) -> int:
    if not isinstance(columns, int):
        return _VECTORS * lanes
    if columns < lanes:
        return min(max(1 << (columns - 1).bit_length(), 4), lanes)
    vectors = math.ceil(columns / lanes)
    return lanes * (2 if vectors == _VECTORS + 1 else min(vectors, _VECTORS))
