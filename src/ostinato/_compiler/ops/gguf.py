"""DequantizePacked: the blocks of GGUF files, each of which holds its own scales and codes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ostinato._compiler.ops.common import as_shape, divided, element_type, one_of, require_kind, require_shape
from ostinato._compiler.ops.registry import lowers
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.arithmetic import where
from ostinato._ir.elementary import from_float16_bits
from ostinato._ir.scalar import Expr, position, within
from ostinato._ir.tensor import Tensor, constant, tabulate
from ostinato._symbolic.dim import Dim, less_than

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Block:
    blocks: Tensor
    number: Dim

    def byte(self, offset: Dim) -> Expr:
        return self.blocks[self.number, offset].astype(DType.int32)

    def signed(self, offset: Dim) -> Expr:
        return self.byte(offset).astype(DType.int8)

    def half(self, offset: int) -> Expr:
        return from_float16_bits((self.byte(offset) | self.byte(offset + 1) << 8).bitcast(DType.uint32))

    def single(self, offset: int) -> Expr:
        low, high = (self.byte(offset + k) | self.byte(offset + k + 1) << 8 for k in (0, 2))
        return (low | high << 16).bitcast(DType.float32)

    def code(self, offset: int, i: Dim, bits: int, run: int) -> Expr:
        """The `i`th code. Codes fill the low bits of a run of bytes, then the next bits, and then the next run."""
        count = 8 // bits
        return self.byte(offset + i // (run * count) * run + i % run) >> i // run % count * bits & (1 << bits) - 1


def _real(whole: Expr) -> Expr:
    return whole.astype(DType.float32)


def _entry(table: Sequence[int], code: Expr) -> Expr:
    return constant(np.array(table, np.float32))[position(code, len(table))]


def _five_bits(block: _Block, offset: int, i: Dim) -> Expr:
    return block.code(offset + 4, i, 4, 16) | block.code(offset, i, 1, 1) << 4


def _scaled_by_six_bits(block: _Block, i: Dim, code: Expr) -> Expr:
    """Twelve bytes hold a scale and a minimum of six bits for each 32 codes."""
    group = i // 32

    def factor(which: int) -> Expr:
        first = block.byte(4 + 4 * which + group % 4)
        split = block.byte(12 + group % 4) >> 4 * which & 15 | first >> 6 << 4
        return block.half(2 * which) * _real(within([less_than(group, 4)], first & 63, split))

    return factor(0) * _real(code) - factor(1)


def _q2_k(block: _Block, i: Dim) -> Expr:
    both = block.byte(i // 16)
    return block.half(80) * _real(both & 15) * _real(block.code(16, i, 2, 32)) - block.half(82) * _real(both >> 4)


def _q3_k(block: _Block, i: Dim) -> Expr:
    scale = block.code(96, i // 16, 4, 8) | block.code(104, i // 16, 2, 4) << 4
    code = block.code(32, i, 2, 32) | block.code(0, i, 1, 32) << 2
    return block.half(108) * _real(scale - 32) * _real(code - 4)


def _q6_k(block: _Block, i: Dim) -> Expr:
    code = block.code(0, i, 4, 64) | block.code(128, i, 2, 32) << 4
    return block.half(208) * _real(block.signed(192 + i // 16)) * _real(code - 32)


def _iq4_xs(block: _Block, i: Dim) -> Expr:
    scale = block.code(4, i // 32, 4, 1) | block.code(2, i // 32, 2, 1) << 4
    return block.half(0) * _real(scale - 32) * _entry(_NONLINEAR, block.code(8, i, 4, 16))


def _mxfp4(block: _Block, i: Dim) -> Expr:
    exponent = block.byte(0)
    halved = where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).bitcast(DType.float32)
    return halved * _entry(_DOUBLED_FLOAT4, block.code(1, i, 4, 16))


# For each format: the elements and the bytes in a block, and the function that decodes one element.
_FORMATS: dict[str, tuple[int, int, Callable[[_Block, Dim], Expr]]] = {
    "gguf:q1_0": (128, 18, lambda b, i: b.half(0) * _real(2 * b.code(2, i, 1, 1) - 1)),
    "gguf:q2_0": (64, 18, lambda b, i: b.half(0) * _real(b.code(2, i, 2, 1) - 1)),
    "gguf:q4_0": (32, 18, lambda b, i: b.half(0) * _real(b.code(2, i, 4, 16) - 8)),
    "gguf:q4_1": (32, 20, lambda b, i: b.half(0) * _real(b.code(4, i, 4, 16)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, i: b.half(0) * _real(_five_bits(b, 2, i) - 16)),
    "gguf:q5_1": (32, 24, lambda b, i: b.half(0) * _real(_five_bits(b, 4, i)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, i: b.half(0) * _real(b.signed(2 + i))),
    "gguf:q8_1": (32, 36, lambda b, i: b.half(0) * _real(b.signed(4 + i))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, i: _scaled_by_six_bits(b, i, b.code(16, i, 4, 32))),
    "gguf:q5_k": (256, 176, lambda b, i: _scaled_by_six_bits(b, i, b.code(48, i, 4, 32) | b.code(16, i, 1, 32) << 4)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, i: b.single(0) * _real(b.signed(4 + i))),
    "gguf:iq4_nl": (32, 18, lambda b, i: b.half(0) * _entry(_NONLINEAR, b.code(2, i, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda b, i: b.half(64) * _real(b.code(0, i, 2, 32) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
}


@lowers("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Tensor:
    if format not in _FORMATS:
        raise Unsupported(f"the format {format!r} is not supported. These are: {', '.join(_FORMATS)}.")
    (elements, width, element), dtype = _FORMATS[format], element_type(output_dtype)
    one_of("the input's type", x.dtype, DType.uint8)
    require_kind(dtype, "float")
    count = math.prod(shape[:-1]) * divided(as_shape(shape)[-1], elements, "the last size")
    require_shape(x, [count * width], "the input")
    blocks = x.reshape((count, width))
    values = tabulate(DType.float32, (count, elements), lambda number, i: element(_Block(blocks, number), i))
    return values.reshape(shape).astype(dtype)
