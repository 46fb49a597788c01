"""Python's operators and the usual functions, for scalar expressions and for tensors alike."""

from __future__ import annotations

from typing import Any, NoReturn, Self, TypeVar

from ostinato._ir.operators import Op


class Arithmetic:
    """An operand that is a number or a Dim takes the type of the others. `==` stays identity: see `equal`."""

    __array_ufunc__ = None

    @classmethod
    def apply(cls, op: Op, *operands: Any) -> Any:
        raise NotImplementedError

    def __add__(self, other: Any) -> Self:
        return self.apply(Op.ADD, self, other)

    def __radd__(self, other: Any) -> Self:
        return self.apply(Op.ADD, other, self)

    def __sub__(self, other: Any) -> Self:
        return self.apply(Op.SUBTRACT, self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply(Op.SUBTRACT, other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply(Op.MULTIPLY, self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.apply(Op.MULTIPLY, other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.apply(Op.DIVIDE, self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply(Op.DIVIDE, other, self)

    def __pow__(self, other: Any) -> Self:
        return self.apply(Op.POWER, self, other)

    def __neg__(self) -> Self:
        return self.apply(Op.NEGATE, self)

    def __abs__(self) -> Self:
        return self.apply(Op.ABS, self)

    def __lt__(self, other: Any) -> Self:
        return self.apply(Op.LESS, self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply(Op.LESS_EQUAL, self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply(Op.LESS, other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply(Op.LESS_EQUAL, other, self)

    def __and__(self, other: Any) -> Self:
        return self.apply(Op.AND, self, other)

    def __or__(self, other: Any) -> Self:
        return self.apply(Op.OR, self, other)

    def __xor__(self, other: Any) -> Self:
        return self.apply(Op.XOR, self, other)

    def __invert__(self) -> Self:
        return self.apply(Op.NOT, self)

    def __lshift__(self, other: Any) -> Self:
        return self.apply(Op.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Any) -> Self:
        return self.apply(Op.SHIFT_RIGHT, self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("this value is not known at compile time")


Value = TypeVar("Value", bound=Arithmetic)


def sqrt(x: Value) -> Value:
    return x.apply(Op.SQRT, x)


def exp(x: Value) -> Value:
    return x.apply(Op.EXP, x)


def log(x: Value) -> Value:
    return x.apply(Op.LOG, x)


def sin(x: Value) -> Value:
    return x.apply(Op.SIN, x)


def cos(x: Value) -> Value:
    return x.apply(Op.COS, x)


def tanh(x: Value) -> Value:
    return x.apply(Op.TANH, x)


def erf(x: Value) -> Value:
    return x.apply(Op.ERF, x)


def floor(x: Value) -> Value:
    return x.apply(Op.FLOOR, x)


def ceil(x: Value) -> Value:
    return x.apply(Op.CEIL, x)


def round_even(x: Value) -> Value:
    return x.apply(Op.ROUND, x)


def remainder(x: Value, divisor: Any) -> Value:
    return x.apply(Op.REMAINDER, x, divisor)


def lesser(x: Value, other: Any) -> Value:
    return x.apply(Op.MIN, x, other)


def greater(x: Value, other: Any) -> Value:
    return x.apply(Op.MAX, x, other)


def clamp(x: Value, low: Any, high: Any) -> Value:
    return lesser(greater(x, low), high)


def equal(x: Value, other: Any) -> Value:
    return x.apply(Op.EQUAL, x, other)


def not_equal(x: Value, other: Any) -> Value:
    return x.apply(Op.NOT_EQUAL, x, other)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def where(condition: Value, chosen: Any, otherwise: Any) -> Value:
    return condition.apply(Op.SELECT, condition, chosen, otherwise)
