"""Converts a model's floating-point shape arithmetic to Dims, wherever rounding cannot affect the result.

Exporters write `floor(height * 0.5)`, and compare counters as floats. Left to the device, each costs a read-back.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.folding import compared, truncated_quotient
from ostinato._ir.operators import COMPARISONS, Op
from ostinato._ir.scalar import Apply, Const, Expr
from ostinato._symbolic.constraints import assume, current
from ostinato._symbolic.dim import Dim, always, ceil_divide, maximum, minimum, never

# A float32 holds such a numerator exactly, and a quotient of one never rounds to a whole number that it is not.
_LIMIT = 2**23
# A longer fraction, as 0.7 is in binary, would leave no room below the limit for a size to multiply it.
_SHORT_NUMERATOR = 64
_SHORT_DENOMINATOR = 1024


@dataclass(frozen=True)
class _Ratio:
    """A float that equals `over / under` where its `needs` hold, or the nearest float to that unless `exact`."""

    over: Dim
    under: Dim = 1
    needs: tuple[Dim, ...] = ()
    exact: bool = True

    def within_limit(self) -> _Ratio:
        return replace(self, needs=(*self.needs, _LIMIT - self.over, _LIMIT + self.over))


@dataclass(frozen=True)
class Floats:
    """`whole` converts an integer expression to a Dim, and `loaded` returns the expression behind a load."""

    whole: Callable[[Expr], Dim | None]
    loaded: Callable[[Expr], Expr | None]

    def as_dim(self, value: Apply) -> Dim | None:
        """Converts a float-to-integer cast or a float comparison, under a guard that the floats are small."""
        ratios = [ratio for operand in value.operands if (ratio := self._ratio(operand))]
        match value.op, ratios if len(ratios) == len(value.operands) else None:
            case Op.CAST, [x]:
                return truncated_quotient(x.over, x.under) if _assumed(x.needs) else None
            case op, [a, b] if op in COMPARISONS and a.exact and b.exact:
                fits = _assumed(_needs_to_compare(a, b))
                return compared(op, a.over * b.under, b.over * a.under) if fits else None
        return None

    def whole_number(self, value: Expr) -> Dim | None:
        if isinstance(value, Const):
            return int(value.value) if value.value.is_integer() else None
        x = self._ratio(value)
        return x.over if x and x.under == 1 and _assumed(x.needs) else None

    def _ratio(self, value: Expr) -> _Ratio | None:
        match value:
            case _ if not value.dtype.is_float:
                return None
            case Const(value=number):
                return _constant(number)
            case Apply(_, Op.CAST, (x,)) if x.dtype in (DType.int32, DType.int64):
                return None if (dim := self.whole(x)) is None else _Ratio(dim).within_limit()
            case Apply(_, op, operands):
                ratios = [ratio for operand in operands if (ratio := self._ratio(operand))]
                return _applied(op, ratios) if len(ratios) == len(operands) else None
        inner = self.loaded(value)
        return None if inner is None else self._ratio(inner)


def _constant(number: float) -> _Ratio | None:
    if not abs(number) <= _LIMIT:
        return None
    over, under = number.as_integer_ratio()
    return (
        _Ratio(over, under) if under == 1 or (abs(over) <= _SHORT_NUMERATOR and under <= _SHORT_DENOMINATOR) else None
    )


def _applied(op: Op, operands: list[_Ratio]) -> _Ratio | None:
    match op, operands:
        case Op.CAST, [x]:
            return x
        case Op.NEGATE, [x]:
            return replace(x, over=-x.over)
        case Op.FLOOR, [x]:
            return _Ratio(x.over // x.under, 1, x.needs)
        case Op.CEIL, [x]:
            return _Ratio(ceil_divide(x.over, x.under), 1, x.needs)
        case _, [a, b] if a.exact and b.exact:
            return _combined(op, a, b)
    return None


def _combined(op: Op, a: _Ratio, b: _Ratio) -> _Ratio | None:
    left, right, needs = a.over * b.under, b.over * a.under, a.needs + b.needs
    if op is Op.DIVIDE:
        is_shift = isinstance(right, int) and right.bit_count() == 1
        return _Ratio(left, right, (*needs, right - 1), is_shift).within_limit()
    overs = {
        Op.ADD: lambda: left + right,
        Op.SUBTRACT: lambda: left - right,
        Op.MULTIPLY: lambda: a.over * b.over,
        Op.MIN: lambda: minimum(left, right),
        Op.MAX: lambda: maximum(left, right),
    }
    return _Ratio(overs[op](), a.under * b.under, needs).within_limit() if op in overs else None


def _needs_to_compare(a: _Ratio, b: _Ratio) -> tuple[Dim, ...]:
    """Rounding is monotonic, so one converted integer may be of any size. A loop's counter then needs no guard."""
    for x, other in ((a, b), (b, a)):
        if x == _Ratio(x.over).within_limit() and not current().facts.depends_only_on_inputs(x.over):
            return other.needs
    return a.needs + b.needs


def _assumed(needs: tuple[Dim, ...]) -> bool:
    return not any(map(never, needs)) and all(always(need) or assume(need) for need in needs)
