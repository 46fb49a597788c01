"""Integer expressions as Dims, which is how a model's own shape arithmetic becomes symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable

from ostinato._dtypes import DType
from ostinato._ir.dim import Dim, at_most, indicator, less_than, maximum, minimum, same, total
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Const, Expr, Holds, Index

_WHOLE = (DType.bool, DType.int32, DType.int64)


def as_dim(value: Expr, unknown: Callable[[Expr], Dim | None] = lambda _: None) -> Dim | None:
    """A bool is 0 or 1, and nothing overflows. `unknown` is asked about what is not arithmetic."""
    if value.dtype not in _WHOLE:
        return None
    match value:
        case Const():
            return int(value.value)
        case Index(dim=dim):
            return dim
        case Holds(mask=mask):
            return indicator(minimum(*mask))
        case Apply(DType.bool, Op.CAST, (operand,)):
            return as_dim(Expr.apply(Op.NOT_EQUAL, operand, 0), unknown)
        case Apply(dtype, op, operands):
            rule = _LOGIC.get(op) if dtype is DType.bool else _ARITHMETIC.get(op)
            if rule is None or any(operand.dtype not in _WHOLE for operand in operands):
                return unknown(value)
            dims = [as_dim(operand, unknown) for operand in operands]
            return None if None in dims else rule(*dims)
    return unknown(value)


def compared(op: Op, a: Dim, b: Dim) -> Dim:
    """1 where a comparison holds, and 0 elsewhere."""
    return _LOGIC[op](a, b)


def truncated_quotient(a: Dim, b: Dim) -> Dim:
    """Rounds toward zero. Dividing by 0 gives 0, so at most one of the four quotients counts."""
    return total(s * t * (maximum(s * a, 0) // y) for s in (1, -1) for t in (1, -1) if (y := maximum(t * b, 0)) != 0)


def _select(condition: Dim, chosen: Dim, otherwise: Dim) -> Dim:
    return otherwise + condition * (chosen - otherwise)


_ARITHMETIC: dict[Op, Callable[..., Dim]] = {
    Op.ADD: lambda a, b: a + b,
    Op.SUBTRACT: lambda a, b: a - b,
    Op.MULTIPLY: lambda a, b: a * b,
    Op.DIVIDE: truncated_quotient,
    Op.REMAINDER: lambda a, b: (a - b * truncated_quotient(a, b)) * (1 - indicator(same(b, 0))),
    Op.NEGATE: lambda a: -a,
    Op.ABS: lambda a: maximum(a, -a),
    Op.MIN: minimum,
    Op.MAX: maximum,
    Op.SELECT: _select,
    Op.CAST: lambda a: a,
}
_LOGIC: dict[Op, Callable[..., Dim]] = {
    Op.LESS: lambda a, b: indicator(less_than(a, b)),
    Op.LESS_EQUAL: lambda a, b: indicator(at_most(a, b)),
    Op.EQUAL: lambda a, b: indicator(same(a, b)),
    Op.NOT_EQUAL: lambda a, b: 1 - indicator(same(a, b)),
    Op.AND: minimum,
    Op.OR: maximum,
    Op.XOR: lambda a, b: 1 - indicator(same(a, b)),
    Op.NOT: lambda a: 1 - a,
    Op.SELECT: _select,
}
