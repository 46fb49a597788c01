"""Weights of a few bits, with a scale and a zero point for each block."""

from __future__ import annotations

import numpy as np

from ostinato._compiler.ops.common import along, common_type, one_of, positive, replaced, shape_of
from ostinato._compiler.ops.gather import gather
from ostinato._compiler.ops.microsoft import lowers
from ostinato._compiler.ops.microsoft.cutlass import unshuffled
from ostinato._compiler.ops.microsoft.fused import plus
from ostinato._compiler.ops.products import matrix_product
from ostinato._compiler.ops.quantization import dequantize
from ostinato._compiler.ops.slicing import narrowed, pad
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import where
from ostinato._ir.primitives import QuantizedMatMul
from ostinato._ir.scalar import Expr
from ostinato._ir.tensor import Constant, Map, Tensor, constant, full, tabulate
from ostinato._symbolic.constraints import require, require_same, specialize
from ostinato._symbolic.dim import Dim, at_most, ceil_divide

SMALLEST_BLOCK = 16
# For each byte of four codes, the same codes in four bits each.
_NIBBLES = np.array([sum((byte >> 2 * i & 3) << 4 * i for i in range(4)) for byte in range(256)], np.uint16)


@dataclass(frozen=True)
class BlockWeights:
    """A row for each column of a product: of bytes that hold its `codes`, and of its blocks' `scales` and `zeros`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    bits: int
    block: int
    depth: int

    @property
    def can_stay_packed(self) -> bool:
        are_known = self.scales.is_constant and (self.zeros is None or self.zeros.is_constant)
        return are_known and self._bytes is not None and self.block % SMALLEST_BLOCK == 0

    @property
    def _bytes(self) -> Array | None:
        """The array that `codes` is a reshaping of."""
        source = self.codes.operands[0] if isinstance(self.codes, Map) else self.codes
        is_reshaped = isinstance(source, Constant) and source.reshape(self.codes.shape) is self.codes
        return source.data.array if isinstance(source, Constant) and is_reshaped else None

    def dequantized(self, groups: Tensor | None = None) -> Tensor:
        """`groups` may give the block of each element."""
        codes, scales, block = narrowed(unpacked(self.codes, self.bits), 1, 0, self.depth), self.scales, self.block
        zeros = full(DType.uint8, scales.shape, 1 << self.bits - 1) if self.zeros is None else self.zeros
        if groups is not None:
            scales, zeros, block = gather(scales, groups, axis=1), gather(zeros, groups, axis=1), 1
        return dequantize(codes.astype(DType.float32), scales, zeros, block_size=block)

    def multiplying(self, a: Tensor, columns: Dim, level: int, picks: Tensor | None = None) -> Tensor:
        """The product with weights that stay packed. If the last block is not full, `a` is padded with zeros."""
        dtype, codes, bits = common_type(a, self.scales), self._bytes, one_of("bits", self.bits, 2, 4, 8)
        if dtype.compute is not DType.float32 or codes is None or codes.dtype != np.uint8:
            raise InvalidGraph(
                f"it needs floats of up to 32 bits and weights of uint8, but has {dtype} and {self.codes.dtype}"
            )
        require_same(shape_of(a, 1, "A", or_more=True)[-1], self.depth, "the input's last size and the weights' depth")
        zeros = None if self.zeros is None else self.zeros.astype(dtype)
        if bits == 2:
            # The middle of four bits is 6 above that of two.
            codes, bits = _NIBBLES[codes] + np.uint16(0x6666 if zeros is None else 0), 4
        words = constant(np.ascontiguousarray(codes).reshape(specialize(self.codes.shape[0]), -1).view(np.uint32))
        left = pad(a, pads=[*[0] * (2 * a.rank - 1), words.shape[1] * 32 // bits - self.depth])
        # A kernel's block is a power of two, so a longer one repeats its scale.
        repeats = self.block // (self.block & -self.block)

        def repeated(table: Tensor) -> Tensor:
            return along(table, 1, table.shape[1] * repeats, lambda i: i // repeats)

        tables = words, repeated(self.scales), None if zeros is None else repeated(zeros)
        return QuantizedMatMul(dtype, (*a.shape[:-1], columns), left, *tables, level == 4, bits, picks)


@lowers("MatMulNBits")
def quantized_matmul(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    if packed.size == 0:
        return plus(matrix_product(a, full(a.dtype, (K, N), 0)), bias)
    if one_of("weight_prepacked", weight_prepacked, 0, 1, 2):
        packed = unshuffled(packed, bits, K, interleaves=weight_prepacked == 1)
    blocks = ceil_divide(K, positive("block_size", block_size))
    codes, scales = rows_of(packed, N, blocks * block_size * bits // 8, "B"), rows_of(scales, N, blocks, "scales")
    if zeros is not None and zeros.dtype is DType.uint8:
        zeros = narrowed(unpacked(rows_of(zeros, N, ceil_divide(blocks * bits, 8), "zero_points"), bits), 1, 0, blocks)
    zeros = None if zeros is None else rows_of(zeros, N, blocks, "zero_points")
    weights = BlockWeights(codes, scales, zeros, bits, block_size, K)
    if groups is None and weights.can_stay_packed:
        return plus(weights.multiplying(a, N, accuracy_level), bias)
    return plus(matrix_product(a, weights.dequantized(groups).transpose((1, 0))), bias)


@lowers("GatherBlockQuantized")
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """An index that is out of range gives zeros."""
    axis, blocked = table.axis(gather_axis), table.axis(quantize_axis)
    if table.dtype is DType.uint8:
        table = unpacked(table, bits)
        zeros = full(DType.uint8, scales.shape, 1 << bits - 1) if zeros is None else unpacked(zeros, bits)
        require(at_most(scales.shape[-1], zeros.shape[-1]), "there are fewer zero points than scales")
        zeros = narrowed(zeros, zeros.rank - 1, 0, scales.shape[-1])
    size, block_size = table.shape[axis], block_size or specialize(table.shape[blocked])
    scales = scales.broadcast_to(replaced(table.shape, blocked, ceil_divide(table.shape[blocked], block_size)))
    valid = (indices >= -size) & (indices < size)
    whole = dequantize(table, scales, zeros, axis=blocked, block_size=block_size)
    rows = gather(whole, where(valid, indices, 0), axis=axis)
    return where(valid.reshape((*indices.shape, *[1] * (table.rank - axis - 1))), rows, 0)


def unpacked(x: Tensor, bits: int) -> Tensor:
    """Each byte along the last axis holds several codes, the first in its lowest bits."""
    each = 8 // one_of("bits", bits, 2, 4, 8)

    def code(*index: Dim) -> Expr:
        return x[(*index[:-1], index[-1] // each)] >> index[-1] % each * bits & (1 << bits) - 1

    return tabulate(DType.uint8, (*x.shape[:-1], x.shape[-1] * each), code)


def rows_of(x: Tensor, count: Dim, length: Dim, name: str) -> Tensor:
    require_same(
        x.size, count * length, f"the size of {name} and the size that the weights' shape and block_size call for"
    )
    return x.reshape((count, length))
