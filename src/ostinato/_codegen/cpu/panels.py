"""The right operand of a contraction, packed so that a tile reads it from first byte to last."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ostinato._codegen.cpu.loops import Machine
from ostinato._codegen.cpu.nests import merged, spread
from ostinato._codegen.cpu.pointwise import Points
from ostinato._dtypes import Array
from ostinato._ir.dim import Axis, Dim, ceil_divide, known_factor, less_than, product
from ostinato._ir.index import ravel, volume
from ostinato._ir.kernel import Axes, Buffer, Contraction, Store
from ostinato._ir.scalar import masked
from ostinato._ir.term import substitute

_VECTORS = 3


@dataclass(frozen=True)
class Panels:
    """A matrix for each point of `batch` and `groups`, cut into panels of `width` columns and padded with zeros.

    `groups` are the leading column axes, where a vector that ran from one into the next could not be stored whole.
    """

    batch: Axes
    groups: Axes
    columns: Axes
    depth: Axes
    width: int

    @staticmethod
    def of(kernel: Contraction, machine: Machine) -> Panels:
        lanes = machine.lanes(kernel.left.dtype)
        apart = max(len(kernel.columns) - 1, 0) if _is_ragged(kernel, lanes) else 0
        groups, columns = kernel.columns[:apart], kernel.columns[apart:]
        return Panels(kernel.batch, groups, columns, kernel.depth, _width(volume(columns), lanes))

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
        source = weights.reshape(batch, depth, groups, columns).transpose(0, 2, 1, 3)
        packed = np.zeros((batch, groups, count, depth, width), weights.dtype)
        for panel in range(count):
            part = source[..., panel * width : (panel + 1) * width]
            packed[:, :, panel, :, : part.shape[-1]] = part
        return packed.reshape(-1)

    def packing(self, kernel: Contraction, packed: Buffer) -> Points:
        """Does at run time what `pack` does for weights."""
        panel, place = Axis(self.count, "panel"), Axis(self.width, "place")
        axes = *self.batch, *self.groups, panel, *self.depth, place
        column = panel * self.width + place
        value = masked(kernel.right, (less_than(column, volume(self.columns)),))
        offset = ravel(axes, [axis.extent for axis in axes])
        return Points((Store(packed, offset, substitute(value, spread(column, self.columns))),), axes)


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
