"""Types, constants and arithmetic in LLVM IR."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ostinato._codegen.vector.loops import ADDRESS, NOTHING, Code, Type
from ostinato._dtypes import DType
from ostinato._ir.operators import Op
from ostinato._symbolic.memo import memoized

_FLOATS = {DType.float16: "half", DType.float32: "float", DType.float64: "double"}
# For floats, for signed integers, and for unsigned integers and bool.
_INSTRUCTIONS = {
    Op.ADD: ("fadd", "add", "add"),
    Op.SUBTRACT: ("fsub", "sub", "sub"),
    Op.MULTIPLY: ("fmul", "mul", "mul"),
    Op.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Op.REMAINDER: ("frem", "srem", "urem"),
    Op.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
    Op.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.NOT_EQUAL: ("fcmp une", "icmp ne", "icmp ne"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
}
_INTRINSICS = {Op.ABS: "fabs", Op.SQRT: "sqrt", Op.FLOOR: "floor", Op.CEIL: "ceil", Op.ROUND: "rint"}
_C_FUNCTIONS = {op: op.name.lower() for op in (Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF)} | {Op.POWER: "pow"}


class Operand:
    """`number` is the value of a constant that is the same in all lanes. As a string, it comes with its type."""

    __slots__ = "number", "text", "type", "typed"

    def __init__(self, type: Type, text: str, number: float | None = None) -> None:
        self.type, self.text, self.number, self.typed = type, text, number, f"{type_name(type)} {text}"

    def __str__(self) -> str:
        return self.typed


@cache
def type_name(type: Type) -> str:
    if not type.lanes:
        return "ptr" if type == ADDRESS else "void"
    element = _FLOATS.get(type.dtype) or f"i{_bits(type.dtype)}"
    return element if type.lanes == 1 else f"<{type.lanes} x {element}>"


@cache
def suffix(type: Type) -> str:
    """A type as it stands in the name of an intrinsic."""
    return f"v{type.lanes}" * (type.lanes > 1) + f"{'f' if type.dtype.is_float else 'i'}{_bits(type.dtype)}"


@memoized
def constant(type: Type, bits: bytes) -> Operand:
    values = np.frombuffer(bits, type.dtype.numpy)
    if bits != bits[: type.dtype.itemsize] * type.lanes:
        element = Type(type.dtype)
        return Operand(type, f"<{', '.join(str(constant(element, value.tobytes())) for value in values)}>")
    number = values[0].item()
    text = _literal(number) if type.lanes == 1 else f"splat ({type_name(Type(type.dtype))} {_literal(number)})"
    return Operand(type, text, number)


class OperatorPrinter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.indent = "  "
        self.loops = 0
        self._serial = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def fresh(self, type: Type) -> Operand:
        return Operand(type, f"%v{next(self._serial)}")

    def assign(self, type: Type, text: str) -> Operand:
        name = f"%v{next(self._serial)}"
        self.lines.append(f"{self.indent}{name} = {text}")
        return Operand(type, name)

    def call(self, type: Type, name: str, *arguments: Operand | str) -> Operand:
        types = (type_name(each.type) if isinstance(each, Operand) else each.rpartition(" ")[0] for each in arguments)
        self.declarations[f"declare {type_name(type)} @{name}({', '.join(types)})"] = None
        text = f"call {type_name(type)} @{name}({', '.join(map(str, arguments))})"
        if type != NOTHING:
            return self.assign(type, text)
        self.line(text)
        return Operand(type, "")

    def operator(self, op: Op, type: Type, *operands: Operand) -> Operand:
        x, dtype = operands[0], operands[0].type.dtype
        match op:
            case Op.SELECT:
                return self._choose(*operands)
            case Op.CAST:
                return self._cast(x, type)
            case Op.BITCAST:
                return self._bitcast(x, type)
            case Op.MIN | Op.MAX:
                return self._extremum(op, *operands)
            case Op.NEGATE if dtype.is_float:
                return self.assign(type, f"fneg {x}")
            case Op.NEGATE:
                return self.binary(Op.SUBTRACT, _number(type, 0), x)
            case Op.NOT:
                return self.binary(Op.XOR, x, _number(type, -1))
            case Op.ABS if not dtype.is_float:
                return self.call(type, f"llvm.abs.{suffix(type)}", x, "i1 false") if dtype.is_signed else x
            case Op.DIVIDE | Op.REMAINDER if not dtype.is_float:
                return self._divide(op, *operands)
            case Op.SHIFT_LEFT | Op.SHIFT_RIGHT:
                return self.binary(op, x, self.binary(Op.AND, operands[1], _number(type, _bits(dtype) - 1)))
        if op in _INTRINSICS:
            return self.call(type, f"llvm.{_INTRINSICS[op]}.{suffix(type)}", x)
        if op in _C_FUNCTIONS:
            lanes = ([self._lane(operand, i) for operand in operands] for i in range(type.lanes))
            return self._pack(type, [self.call(Type(dtype), _C_FUNCTIONS[op], *each) for each in lanes])
        return self.binary(op, *operands)

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Operand:
        type = type_name(c.type)
        function = f"{type} @llvm.fmuladd.{suffix(c.type)}"
        self.declarations[f"declare {function}({type}, {type}, {type})"] = None
        return self.assign(c.type, f"call {function}({a.typed}, {b.typed}, {c.typed})")

    def splat(self, type: Type, x: Operand) -> Operand:
        nothing = f"{type_name(type)} poison"
        first = self.assign(type, f"insertelement {nothing}, {x.typed}, i32 0")
        return self.assign(type, f"shufflevector {first.typed}, {nothing}, <{type.lanes} x i32> splat (i32 0)")

    def vector_operator(self, code: Code, type: Type, detail: Any, *operands: Operand) -> Operand:
        match code:
            case Code.PACK:
                return self._pack(type, operands)
            case Code.LANE:
                return self._lane(operands[0], detail)
            case Code.SHUFFLE:
                return self._shuffle(operands[0], detail, operands[1])
            case Code.REDUCE:
                return self._reduce(detail, operands[0])
        raise TypeError(f"{code.name} is no operator")

    def binary(self, op: Op, a: Operand, b: Operand) -> Operand:
        name, type = _instruction(op, a.type)
        return self.assign(type, f"{name} {a.typed}, {b.text}")

    def _select(self, op: Op, a: Operand, b: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        return self._choose(self.binary(op, a, b), chosen, otherwise)

    def _choose(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        return self.assign(chosen.type, f"select {condition.typed}, {chosen.typed}, {otherwise.typed}")

    def _extremum(self, op: Op, a: Operand, b: Operand) -> Operand:
        """x86's min and max instructions are a compare and a select, which gives `b` if either is NaN."""
        a, b = (a, b) if b.number is None else (b, a)
        result = self._select(Op.LESS, *((a, b) if op is Op.MIN else (b, a)), a, b)
        may_be_nan = a.type.dtype.is_float and (a.number is None or math.isnan(a.number))
        if not may_be_nan:
            return result
        # A NaN with all its bits set takes an OR. Choosing `a` takes a blend, or a masked store where `a` was loaded.
        return self._select(
            Op.NOT_EQUAL, a, a, constant(a.type, b"\xff" * a.type.dtype.itemsize * a.type.lanes), result
        )

    def _divide(self, op: Op, a: Operand, b: Operand) -> Operand:
        """Avoids the two divisions that trap: by 0, and of the least integer by -1."""
        if b.number not in (None, 0, -1):
            return self.binary(op, a, b)
        zero, one, minus_one = (_number(a.type, value) for value in (0, 1, -1))
        is_zero = self.binary(Op.EQUAL, b, zero)
        # LLVM adds a branch to a 32-bit division, which only a loop repays. It leaves a divisor from `xor` alone.
        safe = self._choose(is_zero, one, b) if self.loops else self.binary(Op.XOR, b, self._cast(is_zero, b.type))
        if a.type.dtype.is_signed:
            safe = self._select(Op.EQUAL, b, minus_one, one, safe)
        result = self.binary(op, a, safe)
        if op is Op.REMAINDER:
            return result
        if not a.type.dtype.is_signed:
            return self._choose(is_zero, zero, result)
        return self._select(Op.EQUAL, safe, b, result, self.binary(Op.MULTIPLY, a, b))

    def _cast(self, x: Operand, type: Type) -> Operand:
        source, target = x.type.dtype, type.dtype
        if target is DType.bool:
            return self.binary(Op.NOT_EQUAL, x, _number(x.type, 0))
        grows = _bits(target) > _bits(source)
        if source.is_float and target.is_float:
            name = "fpext" if grows else "fptrunc"
        elif source.is_float:
            # Out of range the result is poison, which would propagate through a later select unless it is frozen.
            whole = self.assign(type, f"{'fptosi' if target.is_signed else 'fptoui'} {x} to {type_name(type)}")
            return self.assign(type, f"freeze {whole}")
        elif target.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        elif _bits(source) == _bits(target):
            return self._bitcast(x, type)
        else:
            name = ("sext" if source.is_signed else "zext") if grows else "trunc"
        return self.assign(type, f"{name} {x} to {type_name(type)}")

    def _bitcast(self, x: Operand, type: Type) -> Operand:
        if type_name(x.type) != type_name(type):
            return self.assign(type, f"bitcast {x} to {type_name(type)}")
        return Operand(type, x.text, x.number if x.number is not None and 0 <= x.number < 2**31 else None)

    def _reduce(self, op: Op, x: Operand) -> Operand:
        if x.type.dtype is DType.bool:
            return self.call(Type(DType.bool), f"llvm.vector.reduce.or.{suffix(x.type)}", x)
        while (half := x.type.lanes // 2) > 1:
            low, high = self._shuffle(x, range(half)), self._shuffle(x, range(half, 2 * half))
            x = self.operator(op, low.type, low, high)
        return self.operator(op, Type(x.type.dtype), self._lane(x, 0), self._lane(x, 1))

    def _shuffle(self, x: Operand, lanes: Sequence[int], second: Operand | None = None) -> Operand:
        order = constant(Type(DType.int32, len(lanes)), np.array(lanes, np.int32).tobytes())
        sources = f"{x}, {second or Operand(x.type, 'poison')}"
        return self.assign(Type(x.type.dtype, len(lanes)), f"shufflevector {sources}, {order}")

    def _lane(self, x: Operand, lane: int) -> Operand:
        return self.assign(Type(x.type.dtype), f"extractelement {x}, i32 {lane}") if x.type.lanes > 1 else x

    def _pack(self, type: Type, scalars: Iterable[Operand]) -> Operand:
        result = Operand(type, "poison")
        for lane, scalar in enumerate(scalars):
            result = self.assign(type, f"insertelement {result}, {scalar}, i32 {lane}") if type.lanes > 1 else scalar
        return result


@cache
def _instruction(op: Op, type: Type) -> tuple[str, Type]:
    """Its name for operands of a type, and the type of its result."""
    name = _INSTRUCTIONS[op][0 if type.dtype.is_float else 1 if type.dtype.is_signed else 2]
    return name, Type(DType.bool, type.lanes) if "cmp" in name else type


def _bits(dtype: DType) -> int:
    return 1 if dtype is DType.bool else 8 * dtype.itemsize


@memoized
def _number(type: Type, value: int) -> Operand:
    return constant(type, np.full(type.lanes, value).astype(type.dtype.numpy).tobytes())


def _literal(number: float) -> str:
    if isinstance(number, int):
        return str(number).lower()
    if math.isfinite(number):
        return repr(number) if "." in repr(number) else repr(number).replace("e", ".0e")
    return f"0x{struct.pack('>d', number).hex().upper()}"
