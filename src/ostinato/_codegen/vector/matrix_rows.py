"""The left operand of a product on a matrix unit, copied into the aligned rows that the unit loads.

For a convolution a row is a window, so the copy is im2col.
"""

from __future__ import annotations

import math

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.loops import Instruction
from ostinato._codegen.vector.nests import merged, nest, shared, sweep
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer, Contraction, Read, Store
from ostinato._ir.scalar import scalar
from ostinato._symbolic.dim import Axis, Dim, ceil_divide, evaluate, less_than
from ostinato._symbolic.index import extents, loops, point_at, ravel, stride, volume
from ostinato._symbolic.term import substitute

# A register has HALF lines of LINE bytes, or of HALF words. A tile is two registers high and two wide.
LINE, HALF, SIDE = 64, 16, 32


@dataclass(frozen=True)
class MatrixRows:
    """Rows of type `dtype`, padded with zeros to whole lines. Past the last row, a tile holds whatever was there."""

    kernel: Contraction
    dtype: DType

    @property
    def depth(self) -> int:
        return evaluate(volume(self.kernel.depth), {})

    @property
    def lines(self) -> int:
        return math.ceil(self.depth * self.dtype.itemsize / LINE)

    @property
    def padding(self) -> int:
        return self.lines * LINE // self.dtype.itemsize - self.depth

    @property
    def pitch(self) -> int:
        """The bytes from one row to the next: an odd number of lines, which spreads a tile over the cache's sets."""
        return (self.lines | 1) * LINE

    @property
    def tiles(self) -> Dim:
        return ceil_divide(volume(self.kernel.rows), SIDE)

    def buffer(self, position: int) -> Buffer:
        return Buffer(position, DType.uint8, volume(self.kernel.batch) * self.tiles * SIDE * self.pitch, False)

    def place(self, index: dict[Axis, Dim], row: Dim) -> Dim:
        """Where a row of one point of the batch starts in the `buffer`."""
        batch = self.kernel.batch
        return (ravel([index[axis] for axis in batch], extents(batch)) * self.tiles * SIDE + row) * self.pitch

    def copy_all(self, code: Emitter, buffer: Buffer) -> Dim:
        batch, count = self.kernel.batch, volume(self.kernel.rows)
        with code.when(less_than(0, count)), shared(code, (*extents(batch), count)) as (*point, row):
            index = dict(zip(batch, point))
            self.copy(code, index, row, code.element(buffer, self.place(index, row)))
        return costs.parts(volume(batch) * count, volume(batch) * count * (4 * self.lines + 8))

    def copy(self, code: Emitter, index: dict[Axis, Dim], row: Dim, address: Instruction) -> None:
        """What is contiguous and needs no conversion is moved in words."""
        rows, left = merged(self.kernel.rows, self.kernel.left)
        (*taps, inner), left = merged(self.kernel.depth, left)
        index = index | {axis: code.named(place, axis.extent) for axis, place in point_at(row, rows).items()}
        words, elements = (code.view(address, dtype, is_written=True) for dtype in (DType.int32, self.dtype))
        lanes, bundle = code.machine.lanes(), 4 // self.dtype.itemsize
        if self.padding:
            for (each,) in sweep(code, HALF, lanes, 1):
                code.store(Store(words, (self.lines - 1) * HALF + each.places, scalar(0, DType.int32)))
        is_plain = left.buffer.dtype is self.dtype and stride(left.offset, inner) == 1
        with nest(code, tuple(taps)) as tap:
            index, start = index | tap, ravel(list(tap.values()), extents(taps)) * inner.extent
            if is_plain and inner not in loops(left.mask) and inner.extent % bundle == 0:
                offset, mask = substitute((left.offset, left.mask), index | {inner: 0})
                source = code.view(code.element(left.buffer, offset), DType.int32)
                for group in sweep(code, inner.extent // bundle, lanes, 4):
                    values = (Read.simplified(DType.int32, mask, source, each.places) for each in group)
                    code.store(*(Store(words, start // bundle + each.places, x) for each, x in zip(group, values)))
            else:
                for (each,) in sweep(code, inner.extent, lanes, 1):
                    code.store(Store(elements, start + each.places, substitute(left, index | {inner: each.places})))
