"""Types, constants and operators as Triton writes them. Names without a module are the prelude's."""

from __future__ import annotations

import math

import numpy as np

from ostinato._dtypes import DType
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Const

_INFIX = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
}
_LIBRARY = {
    Op.REMAINDER: "fmod",
    Op.SQRT: "sqrt_rn",
    Op.EXP: "exp",
    Op.LOG: "log",
    Op.SIN: "sin",
    Op.COS: "cos",
    Op.TANH: "tanh",
    Op.ERF: "erf",
    Op.POWER: "pow",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.ROUND: "rint",
}
_ANY = {op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()} | {
    Op.SELECT: "tl.where({0}, {1}, {2})",
    Op.ABS: "tl.abs({0})",
    Op.MIN: "tl.minimum({0}, {1})",
    Op.MAX: "tl.maximum({0}, {1})",
}
_BOOL = _ANY | {
    Op.NOT: "~{0}",
    Op.ADD: _ANY[Op.OR],
    Op.MAX: _ANY[Op.OR],
    Op.MULTIPLY: _ANY[Op.AND],
    Op.MIN: _ANY[Op.AND],
}
_INTEGER = _ANY | {
    Op.NOT: "~{0}",
    Op.NEGATE: "-{0}",
    Op.DIVIDE: "divide({0}, {1})",
    Op.REMAINDER: "remainder({0}, {1})",
    Op.SHIFT_LEFT: "{0} << ({1} & {last_bit})",
    Op.SHIFT_RIGHT: "{0} >> ({1} & {last_bit})",
}
_FLOAT = (
    _ANY
    | {op: f"libdevice.{name}({{operands}})" for op, name in _LIBRARY.items()}
    | {
        # Triton negates by subtracting from 0, which loses the sign of a zero.
        Op.NEGATE: "{0} * -1.0",
        Op.DIVIDE: "libdevice.div_rn({0}, {1})",
        Op.MIN: "lesser({0}, {1})",
        Op.MAX: "greater({0}, {1})",
        Op.ROUND_FLOAT16: "{0}.to(tl.float16).to(tl.float32)",
        Op.ROUND_BFLOAT16: "{0}.to(tl.bfloat16).to(tl.float32)",
    }
)
# Within a few units of float32's last place, and without branches.
_QUICK = _FLOAT | {
    Op.DIVIDE: "{0} / {1}",
    Op.SQRT: "tl.sqrt({0})",
    Op.EXP: "tl.exp({0})",
    Op.ERF: "quick_erf({0})",
    Op.TANH: "quick_tanh({0})",
}

# The operators for which Triton gives a Python number the type of the other operand.
TAKES_LITERALS = frozenset({*_INFIX, Op.SELECT})


def operation(op: Op, dtype: DType, operands: list[str], quick: bool = False) -> str:
    """`dtype` is the operands' type."""
    if dtype.is_float:
        table = _QUICK if quick and dtype is DType.float32 else _FLOAT
    else:
        table = _BOOL if dtype is DType.bool else _INTEGER
    return table[op].format(*operands, operands=", ".join(operands), last_bit=8 * dtype.itemsize - 1)


def combiner(op: Op) -> str:
    """The prelude's function that combines two values of a reduction."""
    return {Op.ADD: "add", Op.MULTIPLY: "multiply", Op.MIN: "lesser", Op.MAX: "greater"}[op]


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype is DType.bool else f"tl.{dtype.name}"


def in_memory(dtype: DType) -> DType:
    return DType.uint8 if dtype is DType.bool else dtype


def pointer_name(dtype: DType) -> str:
    short = in_memory(dtype).name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u")
    return f'"*{short.replace("int", "i")}"'


def literal(constant: Const) -> str | None:
    """A Python number, if Triton would take it for exactly this constant."""
    value = constant.value
    if constant.dtype is DType.int32:
        return str(value)
    if constant.dtype is DType.float32 and math.isfinite(value) and (abs(value) >= 2**-126 or not any(constant.bits)):
        short = str(np.float32(value))
        return short if 2**-125 < abs(value) < 2**127 else repr(value)
    return None


def typed(constant: Const) -> str:
    dtype = constant.dtype
    if not dtype.is_float or literal(constant):
        return f"tl.full((), {literal(constant) or int(constant.value)}, {type_name(dtype)})"
    bits = int.from_bytes(constant.bits, "little")
    return f"tl.full((), {bits:#x}, tl.uint{8 * dtype.itemsize}).to({type_name(dtype)}, bitcast=True)"
