"""Finds the leading keys that an attention's mask leaves alone, so that their tiles need not evaluate it.

Where the mask compares positions, their number follows from the query's. A mask that is stored has to be surveyed: a
reduction finds the first key of each row that it changes, once for all the heads that share it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from ostinato._compiler.analysis.key_range import leading_keys
from ostinato._compiler.schedule.buckets import Scheduler
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, lesser, where
from ostinato._ir.kernel import Attention, Read, Reduction, Rowwise, Store, free_axes
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator, Apply, Const, Expr, scalar
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import find, substitute

_INT = DType.int32


def with_unmasked(kernel: Attention, surveyor: Scheduler | None) -> tuple[Attention, Rowwise | None]:
    """The kernel with its `unmasked` keys, and any survey that must run first, which takes the surveyor's scratch."""
    neutral: dict[Expr, Expr] = {}
    ends: list[Expr] = []
    stored: list[Expr] = []
    for term, value in _masks(kernel.score):
        if kernel.keys not in free_axes(term):
            continue
        if (end := leading_keys(term, value, kernel.queries, kernel.keys)) is not None:
            ends.append(end)
        elif surveyor and _is_worth_surveying(term, kernel):
            stored.append(equal(term, value))
        else:
            continue
        neutral[term] = value
    survey = None
    if stored and surveyor:
        is_plain = reduce(Expr.__and__, stored)
        rows = tuple(axis for axis in (*kernel.batch, kernel.queries) if axis in free_axes(is_plain))
        found = Read(_INT, (), surveyor.scratch(_INT, volume(rows)), ravel(rows, extents(rows)))
        places = where(is_plain, scalar(kernel.keys.extent, _INT), scalar(kernel.keys, _INT))
        first = Store(found.buffer, found.offset, Reduction(_INT, Op.MIN, (kernel.keys,), places))
        survey = Rowwise((first,), rows, (kernel.keys,), False)
        ends.append(found)
    unmasked = (reduce(lesser, ends), substitute(kernel.score, neutral)) if ends else None
    return replace(kernel, unmasked=unmasked), survey


def _masks(score: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The conditions and biases on the way from the product to the score, each with its value where it does nothing."""
    if not isinstance(score, Apply):
        return
    match score.op, [bool(find(operand, Accumulator)) for operand in score.operands]:
        case Op.SELECT, [False, chosen, otherwise] if chosen != otherwise:
            yield from _conditions(score.operands[0], chosen)
        case Op.ADD, [first, second] if first != second:
            match bias := score.operands[int(first)]:
                case Apply(_, Op.SELECT, (condition, Const(value=0), _)):
                    yield from _conditions(condition, True)
                case Apply(_, Op.SELECT, (condition, _, Const(value=0))):
                    yield from _conditions(condition, False)
                case _:
                    yield bias, scalar(0, bias.dtype)
    if len(inner := [operand for operand in score.operands if find(operand, Accumulator)]) == 1:
        yield from _masks(inner[0])


def _conditions(condition: Expr, outcome: bool) -> Iterator[tuple[Expr, Expr]]:
    if isinstance(condition, Apply) and condition.op is (Op.AND if outcome else Op.OR):
        for operand in condition.operands:
            yield from _conditions(operand, outcome)
    else:
        yield condition, scalar(outcome, DType.bool)


def _is_worth_surveying(term: Expr, kernel: Attention) -> bool:
    """Whether it loads an element for each query and key, and several points of the batch share those."""
    is_matrix = any({kernel.queries, kernel.keys} <= free_axes(read) for read in find(term, Read))
    return is_matrix and not free_axes(term).issuperset(kernel.batch)
