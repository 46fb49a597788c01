"""Faster arithmetic where the last bit is not promised: reciprocals for divisions, and a cheaper exp in a sum."""

from __future__ import annotations

from ostinato._codegen.vector.reductions import outside_reductions
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import clamp, greater
from ostinato._ir.elementary import normal_exp
from ostinato._ir.kernel import Axes, Kernel, Reduction, Rowwise
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Const, Expr
from ostinato._symbolic.term import Term, transform


def with_fast_math(kernel: Kernel) -> Kernel:
    columns = kernel.columns if isinstance(kernel, Rowwise) else ()

    def rule(term: Term) -> Term:
        match term:
            case Apply(_, Op.ERF | Op.TANH as op, (Apply(_, Op.DIVIDE, (x, Const() as divisor)),)):
                return Expr.apply(op, x * (1 / divisor)) if 1e-30 < abs(divisor.value) < 1e30 else term
            case Apply(DType.float32, Op.EXP, (Apply(_, Op.SUBTRACT, (x, Reduction(_, Op.MAX, _, body))) as shifted,)):
                return softmax_weight(shifted) if body is x else term
            case Apply(
                DType.float32,
                Op.ADD,
                (Const(value=1), Apply(_, Op.EXP, (x,))) | (Apply(_, Op.EXP, (x,)), Const(value=1)),
            ):
                return normal_exp(clamp(x, -30, 89)) + 1
            case Apply(dtype, Op.DIVIDE, (x, divisor)) if dtype.is_float and _varies(x, columns):
                return x * (1 / divisor) if _follows_from_sums(divisor) and not _varies(divisor, columns) else term
        return term

    return transform(kernel, rule)


def softmax_weight(x: Expr) -> Expr:
    """For an x that is not positive. It gives 0 in place of a subnormal number."""
    return normal_exp(greater(x, -88))


def _varies(value: Expr, columns: Axes) -> bool:
    return any(term in columns for term in outside_reductions(value))


def _follows_from_sums(value: Expr) -> bool:
    return {term.op for term in outside_reductions(value) if isinstance(term, Reduction)} == {Op.ADD}
