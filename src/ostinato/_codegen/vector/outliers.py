"""Keeps a NaN, an infinity or an outlier from spreading through Winograd's algorithm.

Every output of a square carries a rounding error in proportion to the largest pixel of the whole patch. Where that is
far larger than every pixel in one output's own window, or is not finite, the square is computed again directly.
"""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.loops import Instruction
from ostinato._codegen.vector.nests import shared, sweep, vector, vectors
from ostinato._codegen.vector.panels import Panels
from ostinato._codegen.vector.reductions import emit_reductions, with_own_axes
from ostinato._codegen.vector.rowwise import lower_row
from ostinato._codegen.vector.tile import Tile
from ostinato._codegen.vector.winograd import Winograd
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.arithmetic import greater, lesser, where
from ostinato._ir.kernel import Axes, Buffer, Reduction, Store
from ostinato._ir.operators import Op, widen
from ostinato._ir.scalar import Accumulator, Expr, holds
from ostinato._symbolic.dim import Axis, Dim, Extremum, less_than
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import substitute

_FLOAT = DType.float32
# Magnitudes are the bits of floats without their signs, which are in order, with NaN above infinity.
_OCTAVE = 1 << 23
_WIDEST_SPREAD = 7 * _OCTAVE
# From 2 ** 100 on, the transforms could overflow where the direct sum does not.
_LARGEST = (127 + 100) * _OCTAVE


@dataclass(frozen=True)
class Outliers:
    """The buffer `weights` holds the `mapped` weights, and after them the plain ones."""

    winograd: Winograd
    mapped: Panels
    weights: Buffer

    @property
    def magnitudes(self) -> Buffer:
        """For each pixel that the patches cover, its largest channel."""
        return Buffer(self.winograd.scratch[-1].position + 1, DType.int32, volume(self._pixels), False)

    def pack(self, flat: Array) -> Array:
        return self._plain.pack(widen(flat, self.winograd.kernel.right.buffer.dtype))

    def measure(self, code: Emitter) -> None:
        kernel, pixels = self.winograd.kernel, self._pixels
        bits = self.winograd.pixel(*pixels[-len(self.winograd.slid) :]).bitcast(DType.int32) & 0x7FFFFFFF
        largest = Reduction(DType.int32, Op.MAX, kernel.depth[-1:], bits)
        store = Store(self.magnitudes, ravel(pixels, extents(pixels)), largest)
        ordered = self.winograd.in_order(pixels)
        with code.when(less_than(0, volume(kernel.rows))), shared(code, extents(ordered)) as place:
            lower_row(code, (substitute(store, dict(zip(ordered, place))),), largest.axes, per_element=False)

    def repair(self, code: Emitter) -> Dim:
        kernel, patches = self.winograd.kernel, self.winograd.patches
        with shared(code, extents(patches)) as place:
            index = dict(zip(patches, place))
            with code.branch(self._is_spoilt(code, index)):
                self._square(code, index)
        return costs.parts(volume(patches), volume(kernel.rows + kernel.columns))

    @property
    def _plain(self) -> Panels:
        return replace(self.mapped, batch=(), depth=self.winograd.kernel.depth, matrices=1, matrix=0)

    @property
    def _pixels(self) -> Axes:
        winograd, images = self.winograd, self.winograd.patches[: -len(self.winograd.slid)]
        sides = (axis.extent * winograd.scheme.size + self._reach - 1 for axis in winograd.patches[len(images) :])
        return *images, *(Axis(side, f"{axis.name}_pixel") for side, axis in zip(sides, winograd.slid))

    @property
    def _reach(self) -> int:
        """The window's length, with the zeros that fill its last piece."""
        return self.winograd.pieces * self.winograd.scheme.taps

    def _is_spoilt(self, code: Emitter, index: dict[Axis, Dim]) -> Instruction:
        """A vector holds the magnitudes of the windows in one row of the square."""
        winograd, size, taps = self.winograd, self.winograd.scheme.size, self.winograd.taps
        *top, left = substitute(tuple(winograd.corner(winograd.patches)), index)
        image = [index[axis] for axis in winograd.patches[: -len(winograd.slid)]]
        across, height = vector(left, size, size).places, taps if top else 1

        def magnitudes(i: int, j: int) -> Expr:
            place = *image, *(row + i for row in top), across + j
            return read(self.magnitudes, ravel(place, extents(self._pixels)))

        def is_stored(i: int) -> Expr:
            return holds(map(less_than, (*(row + i for row in top), across), extents(winograd.slid)))

        rows = size if top else 1
        lines = [reduce(greater, (magnitudes(i, j) for j in range(taps))) for i in range(rows + height - 1)]
        windows = [reduce(greater, lines[i : i + height]) for i in range(rows)]
        beyond = (magnitudes(0, j) for j in range(taps, self._reach))
        peak = as_expr(code.reduce(Op.MAX, *code.evaluate(reduce(greater, (*windows, *beyond)))))
        stored = (where(is_stored(i), window, peak) for i, window in enumerate(windows))
        least = as_expr(code.reduce(Op.MIN, *code.evaluate(reduce(lesser, stored))))
        return code.evaluate((peak >= _LARGEST) | (peak - least > _WIDEST_SPREAD))[0]

    def _square(self, code: Emitter, index: dict[Axis, Dim]) -> None:
        """A tile is one row of the square. Places past the edge of the image repeat the last."""
        kernel, size, panels = self.winograd.kernel, self.winograd.scheme.size, self._plain
        (*down, x), (column,), width, lanes = self.winograd.slid, kernel.columns, panels.width, code.machine.lanes()
        *top, left = substitute(tuple(self.winograd.corner(self.winograd.patches)), index)
        pixel, stores = substitute((kernel.left, with_own_axes(kernel.stores)), index)
        sums, columns = code.local(size * width, _FLOAT), vectors(0, width, lanes)
        height = code.remaining(down[0].extent, top[0], size) if down else 1
        with code.loop(panels.count) as panel, code.loop(height) as i:
            first, row = (
                self.mapped.size + panel * volume(kernel.depth) * width,
                {y: start + i for y, start in zip(down, top)},
            )
            weights = code.view(code.element(self.weights, first), _FLOAT)
            tile = Tile(code, pixel, kernel.rows, kernel.depth, weights, sums, -1, width, columns, 1, lambda step: None)
            places = (code.named(Extremum(False, left + j, x.extent - 1), x.extent) for j in range(size))
            tile.sum(pixel, [row | {x: place} for place in places])
            with code.loop(code.remaining(x.extent, left, size)) as j:
                for (each,) in sweep(code, code.remaining(column.extent, panel * width, width), lanes, 1):
                    point = row | {x: left + j, column: panel * width + each.places}
                    total = {Accumulator(_FLOAT): read(sums, j * width + each.places)}
                    code.store(*emit_reductions(code, substitute(stores, {**point, **total})))
