"""3 by 3 convolutions with fewer multiplications, by Winograd's minimal filtering.

The image is cut into overlapping patches, each of which yields a square of outputs. A linear transform of the
patches, and another of the weights, turn the convolution into one matrix product for each position in a patch. A third
transform gives the outputs. Squares of 4 need a quarter of the multiplications, and squares of 2 need four ninths.

The transforms mix all of a patch's pixels. `outliers` repairs the squares where that affects the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ostinato._codegen.vector.costs import size_hint
from ostinato._codegen.vector.emitter import read
from ostinato._codegen.vector.panels import is_packed_ahead
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Axes, Buffer, Contraction, Pointwise, Read, Store
from ostinato._ir.operators import widen
from ostinato._ir.scalar import Accumulator, Expr, masked, undecided
from ostinato._records import dataclass
from ostinato._symbolic.dim import Axis, Dim, ceil_divide, less_than
from ostinato._symbolic.index import extents, loops, ravel, stride, volume
from ostinato._symbolic.term import substitute

_FLOAT = DType.float32
_Map = Callable[..., Sequence[Expr]]

# Keeps the planes of a scratch buffer from falling on the same sets of the cache.
_PLANE_GAP = 16


@dataclass(frozen=True)
class _Scheme:
    """The three transforms along one axis. `most_weights` bounds input times output channels, as the weights grow."""

    size: int
    inputs: _Map
    weights: Array
    outputs: _Map
    fewest_pixels: int
    most_weights: int


def _inputs_of_four(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, wide_even, wide_odd = c * -4 + e, b * -4 + d, e - c, d - b
    middle = [even + odd, even - odd, wide_odd * 2 + wide_even, wide_odd * -2 + wide_even]
    return [a * 4 + (c * -5 + e), *middle, b * 4 + (d * -5 + f)]


def _outputs_of_four(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    return [a + (b + c) + (d + e), (d - e) * 2 + (b - c), (d + e) * 4 + (b + c), (d - e) * 8 + (b - c) + f]


_SCHEMES = (
    _Scheme(
        4,
        _inputs_of_four,
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        _outputs_of_four,
        fewest_pixels=256,
        most_weights=256 * 256,
    ),
    _Scheme(
        2,
        lambda a, b, c, d: [a - c, b + c, c - b, b - d],
        np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
        lambda a, b, c, d: [a + b + c, b - c - d],
        fewest_pixels=36,
        most_weights=512 * 512,
    ),
)


@dataclass(frozen=True)
class Winograd:
    """Three kernels, which pass their results on through two scratch buffers from position `first_scratch`."""

    kernel: Contraction
    scheme: _Scheme
    first_scratch: int

    @staticmethod
    def of(kernel: Contraction, first_scratch: int) -> Winograd | None:
        if not _is_plain_convolution(kernel):
            return None
        inputs, outputs = size_hint(kernel.depth[-1].extent), size_hint(kernel.columns[0].extent)
        sides = [size_hint(axis.extent) for axis in kernel.rows[-2:]]
        # The transforms cost in proportion to the channels, and the products to their square.
        if inputs * outputs < 16 * (inputs + outputs):
            return None
        for scheme in _SCHEMES:
            pixels = size_hint(volume(kernel.rows))
            if min(sides) >= scheme.size and pixels >= scheme.fewest_pixels and inputs * outputs <= scheme.most_weights:
                return Winograd(kernel, scheme, first_scratch)
        return None

    @property
    def scratch(self) -> tuple[Buffer, Buffer]:
        first, second = (
            Buffer(self.first_scratch + i, _FLOAT, self._side**2 * self._plane(channel), False)
            for i, channel in enumerate([self.kernel.depth[-1], *self.kernel.columns])
        )
        return first, second

    def weights(self, flat: Array) -> Array:
        windows = widen(flat, self.kernel.right.buffer.dtype).reshape(9, -1)
        return (np.kron(self.scheme.weights, self.scheme.weights).astype(np.float32) @ windows).reshape(-1)

    def pixel(self, row: Dim, column: Dim) -> Expr:
        """An element of the padded image, which is 0 where no window reaches."""
        (*_, y, x), (down, across, _) = self.kernel.rows, self.kernel.depth
        reached = less_than(row, y.extent + 2), less_than(column, x.extent + 2)
        return masked(substitute(self.kernel.left, {y: row, x: column, down: 0, across: 0}), reached)

    def inputs(self) -> Pointwise:
        channel, (top, left) = self.kernel.depth[-1], self.corner
        values = _both_ways(self.scheme.inputs, lambda i, j: self.pixel(top + i, left + j), self._side)
        stores = (Store(self.scratch[0], self._offset(place, channel), value) for place, value in enumerate(values))
        return Pointwise(tuple(stores), (*self.patches, channel))

    def products(self) -> Contraction:
        place, channel, (column,) = Axis(self._side**2, "place"), self.kernel.depth[-1], self.kernel.columns
        dense = place, channel, column
        weights = Buffer(self.kernel.right.buffer.position, _FLOAT, volume(dense), True)
        left = Read(_FLOAT, (), self.scratch[0], self._offset(place, channel))
        right = Read(_FLOAT, (), weights, ravel(dense, extents(dense)))
        store = Store(self.scratch[1], self._offset(place, column), Accumulator(_FLOAT))
        return Contraction((store,), (place,), self.patches, (column,), (channel,), left, right)

    def outputs(self) -> Pointwise:
        (*_, y, x), (column,), (top, left) = self.kernel.rows, self.kernel.columns, self.corner

        def product(i: int, j: int) -> Expr:
            return read(self.scratch[1], self._offset(i * self._side + j, column))

        places = itertools.product(range(self.scheme.size), repeat=2)
        stores = []
        for (i, j), value in zip(places, _both_ways(self.scheme.outputs, product, self._side)):
            inside = undecided([less_than(top + i, y.extent), less_than(left + j, x.extent)])
            for store in self.kernel.stores if inside is not None else ():
                moved = substitute(store, {y: top + i, x: left + j})
                result = substitute(masked(moved.value, inside or ()), {Accumulator(_FLOAT): value})
                stores.append(Store(moved.buffer, moved.offset, result, (*moved.mask, *(inside or ()))))
        return Pointwise(tuple(stores), (*self.patches, column))

    @property
    def _side(self) -> int:
        return self.scheme.size + 2

    @property
    def patches(self) -> Axes:
        cut = (Axis(ceil_divide(axis.extent, self.scheme.size), f"{axis.name}_patch") for axis in self.kernel.rows[-2:])
        return *self.kernel.rows[:-2], *cut

    @property
    def corner(self) -> list[Dim]:
        return [axis * self.scheme.size for axis in self.patches[-2:]]

    def _plane(self, channel: Axis) -> Dim:
        return volume(self.patches) * channel.extent + _PLANE_GAP

    def _offset(self, place: Dim, channel: Axis) -> Dim:
        axes = *self.patches, channel
        return place * self._plane(channel) + ravel(axes, extents(axes))


def _both_ways(along: _Map, element: Callable[[int, int], Expr], side: int) -> list[Expr]:
    """Transforms a square's columns and then its rows. The result is in row-major order."""
    columns = [along(*(element(i, j) for i in range(side))) for j in range(side)]
    return [value for row in zip(*columns) for value in along(*row)]


def _is_plain_convolution(kernel: Contraction) -> bool:
    """Whether it is a 3 by 3 convolution whose stride equals its dilation, over contiguous channels."""
    if kernel.batch or len(kernel.rows) < 2 or len(kernel.columns) != 1 or extents(kernel.depth[:-1]) != (3, 3):
        return False
    left, pairs = kernel.left, list(zip(kernel.rows[-2:], kernel.depth))
    slides = all(stride(dim, row) == stride(dim, tap) for dim in (left.offset, *left.mask) for row, tap in pairs)
    is_dense = stride(left.offset, kernel.depth[-1]) == 1 and kernel.depth[-1] not in loops(left.mask)
    return left.dtype is _FLOAT and is_packed_ahead(kernel) and slides and is_dense
