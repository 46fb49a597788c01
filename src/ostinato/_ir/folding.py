"""Folds integer expressions into Dims, which is how a model's own shape arithmetic becomes symbolic sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Const, Expr, Holds, Index
from ostinato._symbolic.dim import Dim, at_most, bounds, indicator, less_than, maximum, minimum, same, terms, total

_WHOLE = (DType.bool, DType.int32, DType.int64)
# The low bits of these operators' results are right even if an operand has overflowed.
_MODULAR = frozenset({Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.NEGATE, Op.SELECT})
# Products and selects are multiplied out, so each one in a chain could double the length of a polynomial.
_MOST_FACTORS = 96


def limits_of(dtype: DType) -> tuple[int, int]:
    """The range of bool, int32 or int64."""
    half = 2 ** (8 * dtype.itemsize - 1)
    return (0, 1) if dtype is DType.bool else (-half, half - 1)


def always_fits(dim: Dim, dtype: DType) -> bool:
    (low, high), (least, most) = bounds(dim), limits_of(dtype)
    return least <= low and high <= most


@dataclass
class DimFolder:
    """Converts integer expressions to Dims, in which a bool is 0 or 1.

    Integers wrap and Dims do not, so where wrapping could change the result, it converts only a Dim that `fits` its
    type. `unknown` is called for any expression that is not integer arithmetic.
    """

    unknown: Callable[[Expr], Dim | None] = lambda _: None
    fits: Callable[[Dim, DType], bool] = always_fits
    _found: dict[Expr, Dim | None] = field(default_factory=dict)

    def exact(self, value: Expr) -> Dim | None:
        dim = self.modular(value)
        return dim if dim is None or value.dtype is DType.bool or self.fits(dim, value.dtype) else None

    def modular(self, value: Expr) -> Dim | None:
        """A Dim that gives the value when it is wrapped to the value's type."""
        if value not in self._found:
            dim = self._folded(value) if value.dtype in _WHOLE else None
            self._found[value] = dim if dim is None or isinstance(value, Index) or _is_short(dim) else None
        return self._found[value]

    def _folded(self, value: Expr) -> Dim | None:
        match value:
            case Const():
                return int(value.value)
            case Index(dim=dim):
                return dim
            case Holds(mask=mask):
                return indicator(minimum(*mask))
            case Apply(DType.bool, Op.CAST, (operand,)):
                return self.modular(Expr.apply(Op.NOT_EQUAL, operand, 0))
            case Apply(dtype, op, operands):
                rule = _LOGIC.get(op) if dtype is DType.bool else _ARITHMETIC.get(op)
                if rule is None or any(operand.dtype not in _WHOLE for operand in operands):
                    return self.unknown(value)
                is_modular = op in _MODULAR or (op is Op.CAST and dtype is DType.int32)
                dims = list(map(self.modular if is_modular else self.exact, operands))
                return None if None in dims else rule(*dims)
        return self.unknown(value)


def _is_short(dim: Dim) -> bool:
    summands = terms(dim)
    factors = sum(len(atoms) for atoms, _ in summands)
    return factors <= _MOST_FACTORS and all(always_fits(coefficient, DType.int64) for _, coefficient in summands)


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
