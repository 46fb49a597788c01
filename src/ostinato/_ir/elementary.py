"""float32 functions in terms of plain arithmetic, for targets that lack them or have only rough ones.

They use no type wider than 32 bits, and are right with or without fused multiply-add. Coefficients are minimax fits,
lowest degree first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from ostinato._dtypes import DType
from ostinato._ir.arithmetic import clamp, equal, floor, greater, is_nan, lesser, not_equal, round_even, where
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Expr, scalar
from ostinato._symbolic.term import Term, transform

T = TypeVar("T")

# The first part has so few bits that its product with any exponent is exact.
_LOG_TWO = 0.693359375, math.log(2) - 0.693359375
# The binary digits of 1 / (2 pi), from 32 places before the point.
_TURNS_PER_RADIAN = 0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410
_SIGN = 0x80000000


def expand(value: T, operators: Collection[Op]) -> T:
    """Rewrites the float32 uses of some of the operators in `EXPANSIONS`, in a term or a tuple of terms."""

    def rule(term: Term) -> Term:
        if isinstance(term, Apply) and term.op in operators and term.dtype is DType.float32:
            return EXPANSIONS[term.op](*term.operands)
        return term

    return transform(value, rule)


def exp(x: Expr) -> Expr:
    mantissa, exponent = _exp_parts(clamp(x, -104, 89))
    return _scale(mantissa, exponent)


def softmax_weight(x: Expr) -> Expr:
    """A quicker `exp`, for an x that is not positive. It gives 0 in place of a subnormal number."""
    mantissa, exponent = _exp_parts(greater(x, -88))
    return mantissa * _power_of_two(exponent)


def normal_exp(x: Expr) -> Expr:
    """The quickest `exp`, for an x from -88 to 89. It gives 0 below about 1e-38, and infinity above about 2e38.

    It rounds by adding a large number, and so is not for a compiler that reassociates floats, as a shader's may.
    """
    shifter = 1.5 * 2**23 + 127
    biased = x * math.log2(math.e) + shifter
    return _exp_series(x, biased - shifter) * (_bits(biased) << 23).bitcast(DType.float32)


def log(x: Expr) -> Expr:
    exponent, rest = _log_parts(x)
    finite = exponent * _LOG_TWO[0] + (exponent * _LOG_TWO[1] + rest)
    return where(x > 0, where(x < math.inf, finite, x), where(equal(x, 0), _float(-math.inf), math.nan))


def power(x: Expr, y: Expr) -> Expr:
    size = abs(x)
    limit = where(equal(size > 1, y > 0), _float(math.inf), 0)
    is_finite = (size > 0) & (size < math.inf) & (abs(y) < 2.0**40)
    magnitude = where(is_nan(x) | is_nan(y), math.nan, where(is_finite, _positive_power(size, y), limit))
    magnitude = where(equal(y, 0) | equal(x, 1) | equal(x, -1) & ~is_nan(y), 1, magnitude)
    is_whole = equal(floor(y), y)
    is_odd = is_whole & not_equal(floor(y * 0.5), y * 0.5)
    signed = where(is_odd, _with_sign(magnitude, x), magnitude)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def tanh(x: Expr) -> Expr:
    numerator = 1.0, 0.13381027, 0.00349559, 2.0609114e-05, 1.33547005e-08
    denominator = 1.0, 0.46714342, 0.02587699, 0.0003285638, 7.776575e-07
    return _sigmoidal(x, 9, numerator, denominator)


def erf(x: Expr) -> Expr:
    numerator = 1.1283791, 0.19059461, 0.05276942, 0.0037725882, 0.00028484463, 2.0460243e-06
    denominator = 1.0, 0.5022428, 0.11418308, 0.014983274, 0.0011638675, 3.80478e-05
    return _sigmoidal(x, 3.925, numerator, denominator)


def sin(x: Expr) -> Expr:
    return _with_sign(_sine(abs(x), 0), x)


def cos(x: Expr) -> Expr:
    return _sine(abs(x), 1)


def round_float16(x: Expr) -> Expr:
    spacing = lesser(greater((_bits(x) >> 23 & 0xFF).astype(DType.int32) - 137, -24), 6)
    rounded = round_even(x * _power_of_two(-spacing)) * _power_of_two(spacing)
    return where(abs(rounded) > 65504, _with_sign(_float(math.inf), x), rounded)


def round_bfloat16(x: Expr) -> Expr:
    return (bfloat16_bits(x) << 16).bitcast(DType.float32)


def bfloat16_bits(x: Expr) -> Expr:
    """The nearest bfloat16, in the low half of a uint32."""
    bits = _bits(x)
    return where(is_nan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def float16_bits(x: Expr) -> Expr:
    """The nearest float16, in the low half of a uint32."""
    size = round_float16(abs(x))
    normal = lesser((_bits(size) >> 13) - (112 << 10), 0x7C00)
    subnormal = (lesser(size, 1) * 2.0**24).astype(DType.int32).astype(DType.uint32)
    return where(is_nan(x), 0x7E00, where(size < 2.0**-14, subnormal, normal)) | (_bits(x) >> 16 & 0x8000)


def from_float16_bits(bits: Expr) -> Expr:
    """The float16 in the low half of a uint32."""
    size = bits & 0x7FFF
    rebiased = (size << 13) + where(size < 0x7C00, scalar(112 << 23, DType.uint32), 224 << 23)
    magnitude = where(size < 0x400, _bits(size.astype(DType.int32).astype(DType.float32) * 2.0**-24), rebiased)
    return (magnitude | (bits & 0x8000) << 16).bitcast(DType.float32)


EXPANSIONS: dict[Op, Callable[..., Expr]] = {
    Op.EXP: exp,
    Op.LOG: log,
    Op.POWER: power,
    Op.TANH: tanh,
    Op.ERF: erf,
    Op.SIN: sin,
    Op.COS: cos,
    Op.ROUND_FLOAT16: round_float16,
    Op.ROUND_BFLOAT16: round_bfloat16,
}


def _float(value: float) -> Expr:
    return scalar(value, DType.float32)


def _bits(x: Expr) -> Expr:
    return x.bitcast(DType.uint32)


def _with_sign(x: Expr, sign: Expr) -> Expr:
    """x, negated if the sign bit of `sign` is set."""
    return (_bits(x) ^ (_bits(sign) & _SIGN)).bitcast(DType.float32)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = _float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).bitcast(DType.float32)


def _scale(x: Expr, exponent: Expr) -> Expr:
    """`x * 2**exponent`, in two steps so that the result can be subnormal or overflow."""
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """A float near 1, and the int32 power of two that scales it to exp(x)."""
    exponent = round_even(x * math.log2(math.e))
    return _exp_series(x, exponent), exponent.astype(DType.int32)


def _exp_series(x: Expr, exponent: Expr) -> Expr:
    """`exp(x) / 2**exponent`, where that is near 1."""
    rest = x + exponent * -_LOG_TWO[0] + exponent * -_LOG_TWO[1]
    return _polynomial(rest, (1, 1, 0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.0013814559))


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """A whole `exponent` and a small `rest`, such that log(x) is `exponent * log(2) + rest`."""
    is_tiny = x < 2.0**-126
    bits = where(is_tiny, x * 2.0**24, x).bitcast(DType.int32)
    exponent = (bits - _float(math.sqrt(0.5)).bitcast(DType.int32)) >> 23
    excess = (bits - (exponent << 23)).bitcast(DType.float32) - 1
    ratio = excess / (excess + 2)
    square = ratio * ratio
    tail = square * _polynomial(square, (0.66666776, 0.39977526, 0.29872152))
    return where(is_tiny, exponent - 24, exponent).astype(DType.float32), excess - ratio * (excess - tail)


def _positive_power(x: Expr, y: Expr) -> Expr:
    """y is split, so that the large part of y * log2(x) is exact and its whole number drops out."""
    exponent, rest = _log_parts(x)
    coarse = (_bits(y) & 0xFFFFF000).bitcast(DType.float32)
    whole = round_even(coarse * exponent)
    fraction = (coarse * exponent - whole) + (y - coarse) * exponent
    small = fraction * math.log(2) + y * rest
    mantissa, extra = _exp_parts(clamp(small, -120, 120))
    return _scale(mantissa, clamp(clamp(whole, -500, 500).astype(DType.int32) + extra, -160, 160))


def _sigmoidal(x: Expr, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Expr:
    """An odd rational function. Past `limit` it grows with x, and so is cut off at exactly 1."""
    square = lesser(x * x, limit * limit)
    return clamp(x * _polynomial(square, numerator) / _polynomial(square, denominator), -1, 1)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * pi / 2), for an x that is not negative."""
    is_small = x < math.pi / 4
    turn = where(is_small, 0, _fraction_of_turn(x))
    quadrant = ((turn + (1 << 29)) >> 30) + quarter_turns
    angle = where(is_small, x, (turn << 2).bitcast(DType.int32).astype(DType.float32) * (math.pi / 2**33))
    square = angle * angle
    sine = angle + angle * square * _polynomial(square, (-0.16666655, 0.008332178, -0.00019517298))
    cosine = _polynomial(square, (1, -0.5, 0.041666623, -0.0013886763, 2.4390449e-05))
    signed = _with_sign(where(equal(quadrant & 1, 0), sine, cosine), (quadrant << 30).bitcast(DType.float32))
    return where(x < math.inf, signed, math.nan)


def _fraction_of_turn(x: Expr) -> Expr:
    """x / (2 pi) modulo 1, in units of 2**-32, for any x from 0.5 on. Only 64 digits of the constant matter."""
    mantissa, place = _bits(x) & 0x7FFFFF | 0x800000, (_bits(x) >> 23) - 118
    words = [_pick(place >> 5, _TURNS_PER_RADIAN[first : first + 5]) for first in range(3)]
    shift = place & 31
    high, low = (words[i] << shift | words[i + 1] >> 1 >> (shift ^ 31) for i in range(2))
    first, second = (part.bitcast(DType.int32).astype(DType.float32) for part in (mantissa, low >> 8))
    return mantissa * high + _bits((first * second * 2.0**-24 + 0.5).astype(DType.int32))


def _pick(index: Expr, table: Sequence[int]) -> Expr:
    result = scalar(table[0], DType.uint32)
    for position, entry in enumerate(table[1:], 1):
        result = where(equal(index, position), entry, result)
    return result
