"""Convolutions with fewer multiplications, by Winograd's minimal filtering: 3 by 3 ones, and those along one axis.

The input is cut into overlapping patches, each of which yields a square or a run of outputs. A linear transform of the
patches, and another of the weights, turn the convolution into one matrix product for each position in a patch. A third
transform gives the outputs. Squares of 4 need a quarter of the multiplications, and the others about half.

The transforms mix all of a patch's pixels. `outliers` repairs the outputs where that affects the result.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from ostinato._codegen.vector.costs import size_hint
from ostinato._codegen.vector.minimal_filtering import F2_3, F4_3, F4_4, F4_5, Scheme
from ostinato._codegen.vector.panels import is_packed_ahead
from ostinato._codegen.vector.sliding import as_sliding
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._heuristics import TYPICAL_SIZE, typical_stride
from ostinato._ir.kernel import Axes, Buffer, Contraction, Read, Store
from ostinato._ir.operators import widen
from ostinato._ir.scalar import Accumulator, Expr, masked
from ostinato._symbolic.dim import Axis, Dim, Shape, bounds, ceil_divide, evaluate, less_than, product
from ostinato._symbolic.index import axes_of, extents, loops, ravel, volume
from ostinato._symbolic.term import substitute

_FLOAT = DType.float32

# Keeps the planes of a scratch buffer from falling on the same sets of the cache.
_PLANE_GAP = 16
# Patches that overhang a small image, or a small phase of one, take from the saving.
_LEAST_SAVING = 1.4
# A signal this long repays a scheme that saves less. One of an unknown length may be a few frames.
_LONG_ROW = 2 * TYPICAL_SIZE
# Weights grow up to fivefold. Past this product of the channels, only a large image saves enough to download that.
_MOST_DOWNLOADED_WEIGHTS, _PIXELS_WORTH_A_DOWNLOAD = 128 * 128, 512


class _Choice(NamedTuple):
    """Where a scheme pays. Its weights grow, which bounds the product of the input's and the output's channels.

    The transforms cost in proportion to the channels' sum, and the products to their product: `depth` is the ratio.
    """

    scheme: Scheme
    fewest_pixels: int
    most_weights: int
    least_depth: int


def _choices(window: Shape, row: int) -> list[_Choice]:
    match window:
        case (3, 3):
            return [_Choice(F4_3, 256, 256 * 256, 16), _Choice(F2_3, 36, 512 * 512, 16)]
        case (3,) if row >= _LONG_ROW:
            return [_Choice(F4_3, 32, 1024 * 1024, 32)]
        case (int(taps),) if 5 <= taps <= 16:
            return [_Choice(F4_5 if taps == 5 else F4_4, 32, 512 * 512, 16 if row >= _LONG_ROW else 32)]
    return []


@dataclass(frozen=True)
class Winograd:
    """Three kernels, which pass their results on through two scratch buffers from position `first_scratch`.

    A window that is longer than the scheme's is cut into pieces, each of which takes the next patch.
    """

    kernel: Contraction
    scheme: Scheme
    first_scratch: int

    @staticmethod
    def of(kernel: Contraction, first_scratch: int, is_downloaded: bool = False) -> Winograd | None:
        if kernel.left.dtype is not _FLOAT or not is_packed_ahead(kernel) or not (plain := as_sliding(kernel)):
            return None
        *window, channels = extents(plain.depth)
        inputs, outputs = size_hint(channels), size_hint(plain.columns[0].extent)
        side, pixels = min(map(size_hint, extents(plain.rows[-len(window) :]))), size_hint(volume(kernel.rows))
        least_pixels = bounds(volume(plain.rows[-len(window) :]))[0]
        if is_downloaded and inputs * outputs > _MOST_DOWNLOADED_WEIGHTS and least_pixels < _PIXELS_WORTH_A_DOWNLOAD:
            return None
        row = size_hint(kernel.rows[-1].extent)
        for scheme, fewest_pixels, most_weights, least_depth in _choices(tuple(window), row):
            winograd, is_large = Winograd(plain, scheme, first_scratch), side >= scheme.size and pixels >= fewest_pixels
            products = size_hint(volume(winograd.patches)) * winograd.places * winograd.pieces
            is_worth = is_large and products * _LEAST_SAVING <= pixels * size_hint(product(window))
            if is_worth and least_depth * (inputs + outputs) <= inputs * outputs <= most_weights:
                return winograd
        return None

    @property
    def slid(self) -> Axes:
        """The rows that the window slides along."""
        return self.kernel.rows[1 - len(self.kernel.depth) :]

    @property
    def taps(self) -> int:
        return evaluate(self.kernel.depth[0].extent, {})

    @property
    def pieces(self) -> int:
        return math.ceil(self.taps / self.scheme.taps)

    @property
    def patches(self) -> Axes:
        cut = (Axis(ceil_divide(axis.extent, self.scheme.size), f"{axis.name}_patch") for axis in self.slid)
        return *self.kernel.rows[: -len(self.slid)], *cut

    def corner(self, patches: Axes) -> list[Dim]:
        return [axis * self.scheme.size for axis in patches[-len(self.slid) :]]

    @property
    def scratch(self) -> tuple[Buffer, Buffer]:
        first, second = (
            Buffer(self.first_scratch + i, _FLOAT, self.places * _plane(axes), False)
            for i, axes in enumerate([self.input_axes, self.output_axes])
        )
        return first, second

    def weights(self, flat: Array) -> Array:
        transform = reduce(np.kron, [self.scheme.weights] * len(self.slid)).astype(np.float32)
        outputs = evaluate(volume(self.kernel.columns), {})
        windows = widen(flat, self.kernel.right.buffer.dtype).reshape(self.taps ** len(self.slid), -1, outputs)
        pieces = np.split(windows, range(transform.shape[1], len(windows), transform.shape[1]))
        mapped = np.empty((len(transform), len(pieces), *windows.shape[1:]), np.float32)
        for number, piece in enumerate(pieces):
            # One large product would wake BLAS's threads, which then spin on the cores that are building kernels.
            np.matmul(transform[:, : len(piece)], piece.swapaxes(0, 1), out=mapped[:, number].swapaxes(0, 1))
        return mapped.reshape(-1)

    def pixel(self, *place: Dim) -> Expr:
        """An element of the padded image, which is 0 where no window reaches."""
        reached = tuple(less_than(i, axis.extent + self.taps - 1) for i, axis in zip(place, self.slid))
        index = dict(zip(self.slid, place)) | dict.fromkeys(self.kernel.depth[:-1], 0)
        return masked(substitute(self.kernel.left, index), reached)

    def products(self) -> Contraction:
        place, channel, (column,) = Axis(self.places, "place"), self.kernel.depth[-1], self.kernel.columns
        (piece,) = axes_of((self.pieces,), "piece")
        depth = *loops([piece]), channel
        dense = place, *depth, column
        weights = Buffer(self.kernel.right.buffer.position, _FLOAT, volume(dense), True)
        offset = substitute(self.offset_in(self.input_axes, place), {self.input_axes[-2]: self.patches[-1] + piece})
        left, right = Read(_FLOAT, (), self.scratch[0], offset), Read(_FLOAT, (), weights, ravel(dense, extents(dense)))
        store = Store(self.scratch[1], self.offset_in(self.output_axes, place), Accumulator(_FLOAT))
        return Contraction((store,), (place,), self.in_order(self.patches), (column,), depth, left, right)

    def in_order(self, axes: Axes) -> Axes:
        """Axes that stand for the rows, as those lie in the input. The phases of a dilated window interleave there."""
        strides = (typical_stride(self.kernel.left.offset, row) for row in self.kernel.rows)
        return tuple(axis for _, axis in sorted(zip(strides, axes), key=lambda pair: -pair[0]))

    def offset_in(self, axes: Axes, place: Dim) -> Dim:
        """In a scratch buffer, which has a plane of patches by channels for each place of a patch."""
        ordered = *self.in_order(axes[:-1]), axes[-1]
        return place * _plane(axes) + ravel(ordered, extents(ordered))

    @property
    def places(self) -> int:
        return int(self.scheme.side ** len(self.slid))

    @property
    def input_axes(self) -> Axes:
        *outer, last = self.patches
        return *outer, Axis(last.extent + self.pieces - 1, last.name), self.kernel.depth[-1]

    @property
    def output_axes(self) -> Axes:
        return *self.patches, *self.kernel.columns


def _plane(axes: Axes) -> Dim:
    return volume(axes) + _PLANE_GAP
