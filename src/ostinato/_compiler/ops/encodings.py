"""The types of eight bits or fewer, of which kernels see only the bits."""

from __future__ import annotations

from ostinato._compiler.ops.common import chosen
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, lesser, not_equal, round_even, where
from ostinato._ir.scalar import Expr
from ostinato._ir.tensor import Tensor, elementwise

# Of a float32.
_MAGNITUDE, _INFINITY, _NAN, _FRACTION_BITS, _BIAS = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 23, 127


@dataclass(frozen=True)
class _SmallFloat:
    """`largest`, `infinity` and `nan` are codes. A `nan` that is the sign bit alone takes the place of -0."""

    width: int
    fraction_bits: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None

    @property
    def sign(self) -> int:
        return 1 << self.width - 1

    @property
    def dropped_bits(self) -> int:
        return _FRACTION_BITS - self.fraction_bits

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)

    def decode(self, code: Expr) -> Expr:
        size = code & self.sign - 1
        normal = (size << self.dropped_bits) + (_BIAS - self.bias << _FRACTION_BITS)
        subnormal = (size.astype(DType.float32) * self.least).bitcast(DType.int32)
        bits = where(size < 1 << self.fraction_bits, subnormal, normal)
        bits = where(equal(code, self.sign) if self.nan == self.sign else size > self.largest, _NAN, bits)
        if self.infinity:
            bits = where(equal(size, self.infinity), _INFINITY, bits)
        return (bits | (code & self.sign) << 32 - self.width).bitcast(DType.float32)

    def encode(self, bits: Expr, saturate: bool) -> Expr:
        size = bits & _MAGNITUDE
        almost_half = (1 << self.dropped_bits - 1) - 1
        rounded = size + almost_half + (size >> self.dropped_bits & 1) >> self.dropped_bits
        normal = rounded - (_BIAS - self.bias << self.fraction_bits)
        subnormal = round_even(size.bitcast(DType.float32) * (1 / self.least)).astype(DType.int32)
        code = where(size < _BIAS - self.bias + 1 << _FRACTION_BITS, subnormal, normal)
        overflow = self.largest if saturate else self.infinity or self.nan or self.largest
        code = where(size > _INFINITY, self.nan or 0, where(code > self.largest, overflow, code))
        signed = code | bits >> 31 & self.sign
        return where(equal(code, 0), code, signed) if self.nan == self.sign else signed


_FLOATS = {
    DType.float8_e4m3fn: _SmallFloat(8, 3, bias=7, largest=0x7E, nan=0x7F),
    DType.float8_e4m3fnuz: _SmallFloat(8, 3, bias=8, largest=0x7F, nan=0x80),
    DType.float8_e5m2: _SmallFloat(8, 2, bias=15, largest=0x7B, nan=0x7E, infinity=0x7C),
    DType.float8_e5m2fnuz: _SmallFloat(8, 2, bias=16, largest=0x7F, nan=0x80),
    DType.float6_e2m3fn: _SmallFloat(6, 3, bias=1, largest=0x1F),
    DType.float6_e3m2fn: _SmallFloat(6, 2, bias=3, largest=0x1F),
    DType.float4_e2m1fn: _SmallFloat(4, 1, bias=1, largest=0x7),
}


def decoded(x: Tensor) -> Tensor:
    """An encoded tensor as float32 or int8, and any other as it is."""
    if not x.dtype.is_encoded:
        return x
    if x.dtype.is_integer:
        spare = 32 - _integer_width(x.dtype)
        return elementwise(DType.int8, lambda code: code << spare >> spare if x.dtype.is_signed else code, x)
    return elementwise(DType.float32, _FLOATS[x.dtype].decode if x.dtype in _FLOATS else _decode_power, x)


def converted(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """As `astype`, between any numeric types."""

    def encode(value: Expr) -> Expr:
        if dtype.is_integer:
            return _encode_integer(value, dtype)
        if dtype in _FLOATS:
            return _FLOATS[dtype].encode(_float32_bits(value), saturate)
        return _encode_power(_float32_bits(value), saturate, round_mode)

    if dtype is x.dtype:
        return x
    return elementwise(dtype, encode, decoded(x)) if dtype.is_encoded else decoded(x).astype(dtype)


def is_narrow_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def integer_range(dtype: DType) -> tuple[int, int]:
    count = 2 ** _integer_width(dtype)
    return (-count // 2, count // 2 - 1) if dtype.is_signed else (0, count - 1)


def _integer_width(dtype: DType) -> int:
    return int(dtype.name.partition("int")[2])


def _encode_integer(value: Expr, dtype: DType) -> Expr:
    """An integer wraps. ONNX leaves a float that is out of range open, and it becomes 0 as in ml_dtypes."""
    low, high = integer_range(dtype)
    if value.dtype.is_float:
        value = where((value > low - 1) & (value < high + 1), value, 0)
    return value.astype(DType.int32) & high - low


def _float32_bits(value: Expr) -> Expr:
    """A float64 is rounded to odd, which keeps the second rounding from causing a double-rounding error."""
    single = value.astype(DType.float32)
    bits = single.bitcast(DType.int32)
    if value.dtype is not DType.float64:
        return bits
    back = single.astype(DType.float64)
    return where(abs(back) > abs(value), bits - 1, bits) | not_equal(back, value).astype(DType.int32)


def _decode_power(code: Expr) -> Expr:
    bits = where(equal(code, 0), 1 << _FRACTION_BITS - 1, code << _FRACTION_BITS)
    return where(equal(code, 0xFF), _NAN, bits).bitcast(DType.float32)


def _encode_power(bits: Expr, saturate: bool, round_mode: str) -> Expr:
    """float8_e8m0fnu is an exponent alone. Its least value is a subnormal float32, half the least normal one."""
    size, unit = bits & _MAGNITUDE, 1 << _FRACTION_BITS
    carry = chosen("round_mode", round_mode, {"up": unit - 1, "nearest": unit // 2, "down": 0})
    code = where(size < unit, 2 * size - unit, size) + carry >> _FRACTION_BITS
    code = where(size < unit // 2, 0 if saturate else 0xFF, lesser(code, 0xFE if saturate else 0xFF))
    return where(size > _INFINITY, 0xFF, code)
