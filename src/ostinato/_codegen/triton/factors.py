"""A product's two factors: the left as it lies in memory, and the right in one of three forms."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import field, replace
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.frame import Writer
from ostinato._codegen.triton.indices import divides
from ostinato._codegen.triton.products import converted, operand
from ostinato._codegen.triton.source import TileAxis, Value
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Axes, Buffer, Product, QuantizedMatMul, Read, Size, Store, WithPrologue
from ostinato._parallel import copy
from ostinato._symbolic.dim import Axis, terms
from ostinato._symbolic.index import extents, ravel, stride, volume
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import find

# The temporaries of rounding then stay in the cache.
_ROUNDED_AT_ONCE = 1 << 17
_HALVES = {DType.float16, DType.bfloat16}

# From a tile of one row, its products with loaded weights: a tile whose sums along the depth are the columns' own.
RowProducts: TypeAlias = Callable[[Value], str]


@dataclass(frozen=True)
class DepthTile:
    """Tile `number` along the depth. It takes the dimension that `columns` does not.

    If it `streams`, no other block reads it.
    """

    number: str | int
    depth: int
    columns: TileAxis
    slices: int = 1
    streams: bool = False

    def load(self, code: Writer, name: str, read: Read, axes: Axes, run: int = 1) -> Value:
        with code.scope():
            return operand(code, name, read, self.bind(code, axes, run), self.columns, streams=self.streams)

    def bind(self, code: Writer, axes: Axes, run: int = 1) -> TileAxis:
        """One step along `axes` covers `run` elements of the depth."""
        return code.bind_tile(
            "depth", axes, self.number, self.depth // run, int(not self.columns.dimension), self.slices
        )


class DeferredLoad(Protocol):
    """Converts a loaded tile to a type, as `converted` does. Deferred, since converting stalls on the load."""

    def __call__(self, target: DType, /, rounded: bool = ...) -> str: ...


@dataclass(frozen=True)
class Tensor:
    """A right factor that an earlier kernel computed."""

    read: Read
    depth: Axes

    def load(self, code: Writer, depth_tile: DepthTile) -> DeferredLoad:
        tile = depth_tile.load(code, "right", self.read, self.depth)
        return partial(converted, code, tile, self.read.buffer.dtype)


@dataclass(frozen=True)
class Weights:
    """Packed by `_pack`. `depth` runs over the padding too, so that loads are whole vectors at any depth."""

    read: Read
    depth: Axis

    @property
    def buffer(self) -> Buffer:
        return self.read.buffer

    def load(self, code: Writer, depth_tile: DepthTile) -> DeferredLoad:
        tile = depth_tile.load(code, "right", self.read, (self.depth,))
        return partial(converted, code, tile, self.buffer.dtype, rounded=True)


@dataclass(frozen=True)
class QuantizedWeights:
    """Weights of 4 or 8 bits, which are unpacked in registers."""

    kernel: QuantizedMatMul

    @property
    def buffer(self) -> Buffer:
        return self.kernel.codes

    @property
    def run(self) -> int:
        """The weights of one block that a lane can take in one load."""
        return min(self.kernel.block, 4 * self.kernel.per_word)

    def load(self, code: Writer, depth_tile: DepthTile) -> DeferredLoad:
        kernel, tables = self.kernel, self._tables(code, depth_tile, self.kernel.per_word)
        if kernel.bits == 4 and {each.dtype for each in (kernel.left.buffer, *kernel.tables[1:])} == {DType.float16}:
            return partial(converted, code, Value(f"dequantized_halves({tables})"), DType.float16)
        return partial(converted, code, Value(f"dequantized({tables}, {kernel.bits})"), DType.float32)

    def load_for_row(self, code: Writer, depth_tile: DepthTile) -> RowProducts:
        tables = self._tables(code, depth_tile, self.run)
        return lambda left: f"quantized_products({left}, {tables}, {self.kernel.bits})"

    def _tables(self, code: Writer, depth_tile: DepthTile, run: int) -> str:
        """The tiles of codes, scales and zeros. The last two have an element for each `run` weights."""
        kernel = self.kernel

        def tile(name: str, buffer: Buffer, per_element: int, per_lane: int) -> Value:
            lane = Axis(kernel.depth.extent // per_lane, "lane")
            offset = kernel.table_row * (kernel.depth.extent // per_element) + lane // (per_element // per_lane)
            return depth_tile.load(code, name, Read(buffer.dtype.compute, (), buffer, offset), (lane,), per_lane)

        codes = tile("codes", kernel.codes, kernel.per_word, kernel.per_word)
        scales = tile("scales", kernel.scales, kernel.block, run)
        zeros = tile("zeros", kernel.zeros, kernel.block, run) if kernel.zeros else None
        return f"{codes}, {scales}, {zeros or f'tl.full((1, 1), {kernel.middle}, tl.float32)'}"


@dataclass(frozen=True)
class Factors:
    """A product of any form, as the tiled kernels read it. Tensor cores multiply it in `dtype`."""

    kernel: Product | WithPrologue
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    parts: Axes
    left: Read
    right: Tensor | Weights | QuantizedWeights
    stores: tuple[Store, ...]
    dtype: DType
    packings: Mapping[int, Callable[[Array], Array]] = field(default_factory=dict)

    @property
    def weights(self) -> Buffer | None:
        """The right factor's buffer, if it is constant."""
        return None if isinstance(self.right, Tensor) else self.right.buffer

    @property
    def vector(self) -> int:
        """The elements of the widest load."""
        return 16 // self.dtype.itemsize

    @property
    def unaligned(self) -> tuple[Size, ...]:
        """The free sizes that would let the operands and the result move in vectors, if they were multiples of one."""
        reads = [self.left, self.right.read] if isinstance(self.right, Tensor) else [self.left]
        offsets = [each.offset for each in reads if not each.mask]
        loaded = [axis for axis in self.rows + self.depth if any(stride(each, axis) == 1 for each in offsets)]
        extents = [axis.extent for axis in (*loaded, *self.columns[-1:]) if not divides(self.vector, axis.extent)]
        sizes = (find(extent, Size)[-1:] for extent in extents if len(terms(extent)) == 1)
        return tuple(dict.fromkeys(itertools.chain(*sizes)))

    @property
    def early_weights(self) -> Buffer | None:
        """The weights, if they may be read before the dependency wait: no earlier kernel picks among them."""
        product = self.kernel.product if isinstance(self.kernel, WithPrologue) else self.kernel
        return None if product.looks_up_weights else self.weights


@memoized
def factors_of(whole: Product | WithPrologue, chip: Chip) -> Factors:
    kernel = whole.product if isinstance(whole, WithPrologue) else whole
    parts, dtype = () if kernel.part is None else (kernel.part,), operand_type(kernel)
    assert dtype is not None
    factors = partial(Factors, whole, kernel.batch, kernel.rows, kernel.columns, kernel.depth_axes, parts, kernel.left)
    if isinstance(kernel, QuantizedMatMul):
        return factors(QuantizedWeights(kernel), kernel.stores, dtype)
    right, depth, columns = kernel.right, volume(kernel.depth), volume(kernel.columns)
    if not (right.buffer.constant and isinstance(depth, int) and isinstance(columns, int) and columns):
        return factors(Tensor(right, kernel.depth), kernel.stores, dtype)
    row = kernel.matrix * columns + ravel(kernel.columns, extents(kernel.columns))
    padded = Axis(_padded(depth), "packed")
    weights = Weights(replace(right, offset=row * padded.extent + padded), padded)
    pack = partial(_pack, depth=depth, columns=columns, rounds=chip.tf32 and right.buffer.dtype is DType.float32)
    return factors(weights, kernel.stores, dtype, {right.buffer.position: pack})


def operand_type(kernel: Product) -> DType | None:
    """The type that tensor cores multiply a product in, or None if they cannot."""
    if isinstance(kernel, QuantizedMatMul):
        return common_type({kernel.left.buffer.dtype})
    if not isinstance(kernel.left, Read) or not isinstance(kernel.right, Read) or volume(kernel.depth) in (0, 1):
        return None
    stored = {kernel.left.buffer.dtype, kernel.right.buffer.dtype}
    if stored == {DType.int8}:
        return DType.int8
    if stored <= {DType.int8, DType.uint8}:
        # Triton multiplies no unsigned bytes. They are exact in float16, as a tile's sum of products is in float32.
        return DType.float16
    return common_type(stored) if kernel.left.dtype is DType.float32 else None


def common_type(stored: set[DType]) -> DType:
    return next(iter(stored)) if len(stored) == 1 and stored <= _HALVES else DType.float32


def _padded(depth: int) -> int:
    return math.ceil(depth / 16) * 16


def _pack(weights: Array, depth: int, columns: int, rounds: bool) -> Array:
    """Puts the depth innermost, which Hopper needs of TF32, and starts each column at a multiple of 16."""
    matrices = weights.view(f"u{weights.itemsize}").reshape(-1, depth, columns)
    packed = np.zeros((len(matrices), columns, _padded(depth)), matrices.dtype)
    copy(packed[:, :, :depth], matrices.transpose(0, 2, 1))
    flat = packed.reshape(-1).view(weights.dtype)
    return round_to_tf32(flat) if rounds else flat


def round_to_tf32(weights: Array) -> Array:
    """In place."""
    for start in range(0, weights.size, _ROUNDED_AT_ONCE):
        part = weights[start : start + _ROUNDED_AT_ONCE].view(np.uint32)
        np.copyto(part, part + np.uint32(0x1000) & np.uint32(0xFFFFE000), where=np.isfinite(part.view(np.float32)))
    return weights
