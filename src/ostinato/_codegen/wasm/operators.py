"""Arithmetic in WebAssembly. What has no SIMD instruction is done a lane at a time."""

from __future__ import annotations

import math
from typing import Any

from ostinato._codegen.vector.loops import Code, Type
from ostinato._codegen.wasm.values import LANES, Value, Writer, is_simd, scalar_name, shape_name, sign_suffix
from ostinato._dtypes import DType
from ostinato._ir.operators import Op, compute

# In a template, a, b and c are the operands, T starts their type's instructions, and S is _s, _u or, for floats, empty.
_ANY = {
    Op.ADD: "{a} {b} {T}.add",
    Op.SUBTRACT: "{a} {b} {T}.sub",
    Op.MULTIPLY: "{a} {b} {T}.mul",
    Op.LESS: "{a} {b} {T}.lt{S}",
    Op.LESS_EQUAL: "{a} {b} {T}.le{S}",
    Op.EQUAL: "{a} {b} {T}.eq",
    Op.NOT_EQUAL: "{a} {b} {T}.ne",
    Op.MIN: "{a} {b} {T}.min{S}",
    Op.MAX: "{a} {b} {T}.max{S}",
    Op.NEGATE: "{a} {T}.neg",
    Op.ABS: "{a} {T}.abs",
}
_FLOAT = {
    Op.DIVIDE: "{a} {b} {T}.div",
    Op.SQRT: "{a} {T}.sqrt",
    Op.FLOOR: "{a} {T}.floor",
    Op.CEIL: "{a} {T}.ceil",
    Op.ROUND: "{a} {T}.nearest",
}
_SCALAR = {Op.SELECT: "{b} {c} {a} select", Code.MULTIPLY_ADD: "{a} {b} {T}.mul {c} {T}.add"}
_SCALAR_INTEGER = {
    Op.DIVIDE: "{a} {b} {T}.div{S}",
    Op.REMAINDER: "{a} {b} {T}.rem{S}",
    Op.MIN: "{a} {b} {a} {b} {T}.lt{S} select",
    Op.MAX: "{a} {b} {b} {a} {T}.lt{S} select",
    Op.NEGATE: "{T}.const 0 {a} {T}.sub",
    Op.ABS: "{T}.const 0 {a} {T}.sub {a} {a} {T}.const 0 {T}.lt_s select",
    Op.AND: "{a} {b} {T}.and",
    Op.OR: "{a} {b} {T}.or",
    Op.XOR: "{a} {b} {T}.xor",
    Op.SHIFT_LEFT: "{a} {b} {T}.shl",
    Op.SHIFT_RIGHT: "{a} {b} {T}.shr{S}",
}
_SCALAR_FLOAT32 = {Op.REMAINDER: "{a} f64.promote_f32 {b} f64.promote_f32 call $fmod f32.demote_f64"}
_SCALAR_FLOAT64 = {
    **{op: f"{{a}} call ${op.name.lower()}" for op in (Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF)},
    Op.REMAINDER: "{a} {b} call $fmod",
    Op.POWER: "{a} {b} call $power",
}
# Even and odd bytes are widened apart. The relaxed product of bytes would take only 7 bits of one operand.
_BYTE_DOT = (
    "{c} {a} i32.const 255 i16x8.splat v128.and {b} i32.const 8 i16x8.shl i32.const 8 i16x8.shr_s"
    " i32x4.dot_i16x8_s i32x4.add"
    " {a} i32.const 8 i16x8.shr_u {b} i32.const 8 i16x8.shr_s i32x4.dot_i16x8_s i32x4.add"
)
_VECTOR = {
    Op.AND: "{a} {b} v128.and",
    Op.OR: "{a} {b} v128.or",
    Op.XOR: "{a} {b} v128.xor",
    Op.SELECT: "{b} {c} {a} i32x4.relaxed_laneselect",
    Code.MULTIPLY_ADD: "{a} {b} {c} f32x4.relaxed_madd",
    Code.PAIR_DOT: "{c} {a} {b} i32x4.dot_i16x8_s i32x4.add",
    Code.BYTE_DOT: _BYTE_DOT,
}

_TEMPLATES: dict[str, dict[Any, str]] = {
    "i32": _ANY | _SCALAR | _SCALAR_INTEGER,
    "i64": _ANY | _SCALAR | _SCALAR_INTEGER,
    "f32": _ANY | _FLOAT | _SCALAR | _SCALAR_FLOAT32,
    "f64": _ANY | _FLOAT | _SCALAR | _SCALAR_FLOAT64,
    "i32x4": _ANY | _VECTOR,
    "f32x4": _ANY | _FLOAT | _VECTOR,
}


class OperatorWriter(Writer):
    def operator(self, op: Op | Code, type: Type, *operands: Value) -> Value:
        known = [operand.known for operand in operands if operand.known is not None]
        if isinstance(op, Op) and len(known) == len(operands):
            return self.constant(type, compute(op, type.dtype, *known))
        if type.lanes > 1 and not (is_simd(type) and is_simd(operands[-1].type)):
            return self._lanewise(op, type, *operands)
        x, y, dtype = operands[0], operands[-1], operands[-1].type.dtype
        match op:
            case Op.CAST:
                return self._cast(x, type)
            case Op.BITCAST:
                return self._bitcast(x, type)
            case Op.NOT:
                return self.operator(Op.XOR, type, x, self.constant(type, -1))
            case Op.ABS if not dtype.is_signed:
                return x
            case Op.DIVIDE | Op.REMAINDER if not dtype.is_float and type.lanes == 1 and y.number in (None, 0, -1):
                return self._safe_division(op, x, y)
            case Op.SHIFT_LEFT | Op.SHIFT_RIGHT if y.uniform:
                name = "shl" if op is Op.SHIFT_LEFT else f"shr{sign_suffix(dtype)}"
                return self._fill(f"{{a}} {y.uniform} i32x4.{name}", type, x)
            case Op.MIN | Op.MAX if shape_name(type) == "f32x4" and (_is_number(x) or _is_number(y)):
                # These are one instruction on x86, in place of eight, but keep only their first operand's NaN.
                return self._fill(f"{{a}} {{b}} f32x4.p{op.name.lower()}", type, *sorted(operands, key=_is_number))
        template = _TEMPLATES[shape_name(y.type)].get(op)
        if template is None and type.lanes == 1:
            raise TypeError(f"{op.name} is no operator of {dtype}")
        return self._fill(template, type, *operands) if template else self._lanewise(op, type, *operands)

    def reduce(self, op: Op, x: Value) -> Value:
        if x.type == Type(DType.bool, LANES):
            return self.assign(Type(DType.bool), f"{x} v128.any_true")
        lanes = self.lanes(x)
        while half := len(lanes) // 2:
            lanes = [self.operator(op, a.type, a, b) for a, b in zip(lanes[:half], lanes[half:])]
        return lanes[0]

    def shuffled(self, a: Value, b: Value, order: tuple[int, ...]) -> Value:
        lanes, type = a.type.lanes, Type(a.type.dtype, len(order))
        if lanes == len(order) == LANES and is_simd(type):
            return self.assign(type, f"{a} {b} {shuffle(list(order), 4)}")
        return self.pack(type, [self.lane((a, b)[place // lanes], place % lanes) for place in order])

    def _fill(self, template: str, type: Type, *operands: Value) -> Value:
        source = operands[-1].type
        names = {"T": shape_name(source), "S": sign_suffix(source.dtype)}
        pieces = zip(*(operand.pieces for operand in operands))
        return self.assign(type, *(template.format(**names, **dict(zip("abc", each))) for each in pieces))

    def _lanewise(self, op: Op | Code, type: Type, *operands: Value) -> Value:
        lanes = zip(*map(self.lanes, operands))
        return self.pack(type, [self.operator(op, Type(type.dtype), *each) for each in lanes])

    def _safe_division(self, op: Op, a: Value, b: Value) -> Value:
        """Avoids the traps on division by 0 and of the least integer by -1. In both cases `a * b` is the result."""
        test = "{a} {T}.const 1 {T}.add {T}.const 2 {T}.lt_u" if a.type.dtype.is_signed else "{a} {T}.eqz"
        is_unsafe = self._fill(test, Type(DType.bool), b)
        divisor = self.operator(Op.SELECT, a.type, is_unsafe, self.constant(a.type, 1), b)
        result = self._fill(_SCALAR_INTEGER[op], a.type, a, divisor)
        if op is Op.REMAINDER:
            return result
        return self.operator(Op.SELECT, a.type, is_unsafe, self.operator(Op.MULTIPLY, a.type, a, b), result)

    def _cast(self, x: Value, type: Type) -> Value:
        source, target, whole = x.type.dtype, type.dtype, Type(DType.int32, type.lanes)
        if target is DType.bool:
            return self.operator(Op.NOT_EQUAL, type, x, self.constant(x.type, 0))
        if source.itemsize < 4:
            ones = self._fill("{a} i32x4.neg", whole, x) if source is DType.bool and type.lanes > 1 else x
            return self._cast(Value(whole, ones.pieces), type)
        if target.itemsize < 4:
            spare = f"i32.const {32 - 8 * target.itemsize}"
            return self._fill(
                f"{{a}} {spare} {{T}}.shl {spare} {{T}}.shr{sign_suffix(target)}", type, self._cast(x, whole)
            )
        old, new = shape_name(x.type), shape_name(type)
        if old == new:
            return Value(type, x.pieces)
        if source.is_float and target.is_float:
            name = f"{'promote' if new == 'f64' else 'demote'}_{old}"
        elif source.is_float:
            name = f"{'trunc_sat' if type.lanes == 1 else 'relaxed_trunc'}_{old}{sign_suffix(target)}"
        elif target.is_float:
            name = f"convert_{old}{sign_suffix(source)}"
        else:
            name = "wrap_i64" if new == "i32" else f"extend_i32{sign_suffix(source)}"
        return self._fill(f"{{a}} {new}.{name}", type, x)

    def _bitcast(self, x: Value, type: Type) -> Value:
        old, new = scalar_name(x.type.dtype), scalar_name(type.dtype)
        if type.dtype.itemsize < 4:
            return self._cast(x, type)
        if old == new or type.lanes > 1:
            return Value(type, x.pieces)
        return self.assign(type, f"{x} {new}.reinterpret_{old}")


def shuffle(lanes: list[int], size: int) -> str:
    """Picks lanes of `size` bytes from two vectors."""
    return " ".join(["i8x16.shuffle", *(str(size * lane + i) for lane in lanes for i in range(size))])


def _is_number(value: Value) -> bool:
    return value.number is not None and not math.isnan(value.number)
