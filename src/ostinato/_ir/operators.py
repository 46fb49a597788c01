"""The operators of scalar expressions. What NumPy computes here is what every device must."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto

import numpy as np

from ostinato._dtypes import Array, DType


class Op(Enum):
    """Operands share one type, which is the result's unless noted. No operator traps, and integers wrap."""

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # integers round toward zero, and give 0 for a divisor of 0
    REMAINDER = auto()  # has the dividend's sign; integers give 0 for a divisor of 0
    NEGATE = auto()
    ABS = auto()
    MIN = auto()  # NaN if either operand is
    MAX = auto()

    # Floats only.
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ERF = auto()
    POWER = auto()  # as C's pow
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()  # ties to even
    ROUND_FLOAT16 = auto()  # the nearest float16, as a float32
    ROUND_BFLOAT16 = auto()

    # These give bool. Of NaN, only NOT_EQUAL is true.
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()

    # Integers and bool.
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()

    # Integers only, by a count that is taken modulo their width. A signed right shift keeps the sign.
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()

    SELECT = auto()  # a bool, the value where it is true, the value where it is false
    CAST = auto()  # to an integer, a float rounds toward zero and is unspecified out of range; to bool, `!= 0`
    BITCAST = auto()  # between types of one width

    __hash__ = object.__hash__  # as DType's


class ZeroedRows(Enum):
    """The rows of an attention's softmax whose weights are 0 instead of NaN."""

    NONE = auto()
    MASKED = auto()  # those whose logits are all -inf
    NAN = auto()  # all that would be NaN, for whatever reason


COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL})


def compute(op: Op, dtype: DType, *operands: Array) -> Array:
    with np.errstate(all="ignore"):
        if op is Op.BITCAST:
            return operands[0].view(dtype.numpy)
        return np.asarray(_NUMPY[op](*operands)).astype(dtype.numpy, copy=False)


def identity(op: Op, dtype: DType) -> float:
    """The identity element of ADD, MULTIPLY, MIN or MAX: the result of an empty reduction."""
    if op in (Op.ADD, Op.MULTIPLY):
        return int(op is Op.MULTIPLY)
    if dtype.is_float:
        return math.inf if op is Op.MIN else -math.inf
    limits = np.iinfo(dtype.numpy)
    return limits.max if op is Op.MIN else limits.min


def widen(array: Array, dtype: DType) -> Array:
    """An array of a type's stored bits, as a kernel sees it after loading."""
    if dtype is DType.bfloat16:
        return (array.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.view(dtype.storage.numpy).astype(dtype.compute.numpy, copy=False)


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def round_bfloat16(x: Array) -> Array:
    bits = x.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), x, rounded.view(np.float32))


_NUMPY: dict[Op, Callable[..., Array]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: _divide,
    Op.REMAINDER: np.fmod,
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TANH: np.tanh,
    Op.ERF: np.vectorize(math.erf, otypes=[float]),
    Op.POWER: np.power,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.ROUND: np.rint,
    Op.ROUND_FLOAT16: lambda x: x.astype(np.float16),
    Op.ROUND_BFLOAT16: round_bfloat16,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.NOT_EQUAL: np.not_equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.SHIFT_LEFT: lambda x, count: x << (count & (8 * x.itemsize - 1)),
    Op.SHIFT_RIGHT: lambda x, count: x >> (count & (8 * x.itemsize - 1)),
    Op.SELECT: np.where,
    Op.CAST: np.asarray,
}
