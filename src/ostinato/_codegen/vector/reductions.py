"""Reductions as loops, with one result in each lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ostinato._codegen.vector.emitter import Emitter, MutableExpr
from ostinato._codegen.vector.indices import Lane, lane_of
from ostinato._codegen.vector.nests import merged, nest
from ostinato._codegen.vector.shuffles import LONGEST_STRIDE
from ostinato._dtypes import DType
from ostinato._ir.kernel import Axes, Read, Reduction
from ostinato._ir.operators import Op, identity
from ostinato._ir.scalar import Apply, Expr, Holds, scalar
from ostinato._symbolic.dim import Axis, Dim, bounds, ceil_divide, maximum, minimum
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import Term, find, postorder, substitute, terms_in, transform

T = TypeVar("T")

_WIDEST_WINDOW, _WIDEST_FILTER = 11, 32
_MOST_UNROLLED_OPERATIONS = 96
# The most terms that one lane sums before it adds them to a wider accumulator, which limits rounding error.
BLOCK_TERMS = 512


def with_own_axes(value: T) -> T:
    """Merges the axes of each reduction, and renames them apart from those of enclosing reductions and loops."""

    def rename(term: Term) -> Term:
        if not isinstance(term, Reduction):
            return term
        level = len(find(term.body, Reduction))
        own = tuple(Axis(axis.extent, f"reduced{level}_{place}") for place, axis in enumerate(term.axes))
        axes, body = merged(own, substitute(term.body, dict(zip(term.axes, own))))
        return Reduction.simplified(term.dtype, term.op, axes, body)

    return transform(value, rename)


def outside_reductions(value: object) -> list[Term]:
    """The terms in a term or a tuple, without those that only the bodies of its reductions use."""
    return postorder(terms_in(value), lambda term: () if isinstance(term, Reduction) else term.children)


def start(reduction: Reduction) -> Expr:
    return scalar(identity(reduction.op, reduction.dtype), reduction.dtype)


def emit_reductions(code: Emitter, value: T) -> T:
    """Emits the reductions whose free axes are bound. Those over the same axes share their loops."""
    while ready := [reduction for reduction in find(value, Reduction) if _is_bound(reduction)]:
        first = ready[0]
        group = [
            each for each in ready if each.axes == first.axes and not any(map(_is_bound, find(each.body, Reduction)))
        ]
        results = in_blocks(code, group, first.axes, BLOCK_TERMS, partial(_loops, code, group))
        value = substitute(value, dict(zip(group, results)))
    return value


def in_blocks(
    code: Emitter,
    reductions: Sequence[Reduction],
    axes: Axes,
    most: int,
    reduce_block: Callable[[Axes, dict[Axis, Dim]], list[Expr]],
) -> list[Expr]:
    """Splits long float sums into blocks of `most` terms, and adds the blocks in float64 to limit rounding error.

    `reduce_block` is given the axes of one block, and the reductions' own axes in terms of those.
    """
    long = [place for place in range(len(axes)) if bounds(volume(axes[place:]))[1] > most]
    if not long or not any(reduction.is_float_sum for reduction in reductions):
        return reduce_block(axes, {})
    outer, (cut, *inner) = axes[: long[-1]], axes[long[-1] :]
    size = most // bounds(volume(inner))[1]
    wide = [DType.float64 if reduction.is_float_sum else reduction.dtype for reduction in reductions]
    totals = [code.variable(start(each).astype(dtype), lane_of(each)) for each, dtype in zip(reductions, wide)]
    with nest(code, outer) as index, code.loop(ceil_divide(cut.extent, size)) as block:
        own = Axis(code.remaining(cut.extent, block * size, size), f"{cut.name}_block")
        results = reduce_block((own, *inner), index | {cut: block * size + own})
        _step(code, totals, reductions, [result.astype(dtype) for result, dtype in zip(results, wide)])
    return [total.get().astype(reduction.dtype) for total, reduction in zip(totals, reductions)]


def is_window(axis: Axis, body: Expr) -> bool:
    """Whether a reduction's last axis is short enough to unroll. A filter's terms are one instruction each."""
    is_filter = isinstance(body, Apply) and all(isinstance(operand, Read) for operand in body.operands)
    if not (isinstance(axis.extent, int) and 0 < axis.extent <= (_WIDEST_FILTER if is_filter else _WIDEST_WINDOW)):
        return False
    return axis.extent <= LONGEST_STRIDE or axis.extent * len(find(body, Apply)) <= _MOST_UNROLLED_OPERATIONS


def _is_bound(reduction: Reduction) -> bool:
    own = {axis for each in find(reduction, Reduction) for axis in each.axes}
    return all(isinstance(axis, Lane) or axis in own for axis in find(reduction, Axis))


def _loops(code: Emitter, reductions: Sequence[Reduction], axes: Axes, block: dict[Axis, Dim]) -> list[Expr]:
    """The last axis of a window is unrolled, so that neighbouring results share what they read."""
    totals = [code.variable(start(reduction), lane_of(reduction)) for reduction in reductions]
    last = axes[-1]
    is_unrolled = is_window(last, reductions[0].body) and not find(reductions[0].body, Reduction)
    with nest(code, axes[:-1] if is_unrolled else axes) as index:
        bodies = substitute(substitute(tuple(reduction.body for reduction in reductions), block), index)
        shared = _shared_conditions(reductions, bodies)
        with code.when(*shared):
            bodies = _assuming(bodies, shared)
            for place in range(last.extent) if is_unrolled and isinstance(last.extent, int) else [0]:
                _step(code, totals, reductions, emit_reductions(code, substitute(bodies, {last: place})))
    return [total.get() for total in totals]


def _step(
    code: Emitter, totals: Sequence[MutableExpr], reductions: Sequence[Reduction], values: Sequence[Expr]
) -> None:
    sums = [Expr.apply(reduction.op, total.get(), value) for reduction, total, value in zip(reductions, totals, values)]
    for total, value in zip(totals, sums):
        total.set(value)


def without_padding(code: Emitter, reductions: Sequence[Reduction], axis: Axis) -> tuple[Axis, list[Reduction]]:
    """Ends an axis where all the reductions' terms become neutral, as the last chunk of a split row does."""
    needed = [_needed(each.body, start(each), each.op) for each in reductions]
    for condition in needed[0]:
        length = condition + axis + 1
        if all(condition in others for others in needed) and not find(length, Axis):
            shorter = Axis(code.named(minimum(maximum(length, 0), axis.extent), axis.extent + 1), axis.name)
            bodies = substitute(_assuming(tuple(each.body for each in reductions), [condition]), {axis: shorter})
            return shorter, [replace(each, body=body) for each, body in zip(reductions, bodies)]
    return axis, list(reductions)


def _shared_conditions(reductions: Sequence[Reduction], bodies: Sequence[Expr]) -> list[Dim]:
    """Scalar conditions without which a step changes no result, as when a row of a window is all padding."""
    needed = [_needed(body, start(reduction), reduction.op) for reduction, body in zip(reductions, bodies)]
    return [each for each in needed[0] if all(each in others for others in needed) and not find(each, Axis)]


def _needed(body: Expr, neutral: Expr, op: Op) -> tuple[Dim, ...]:
    match body:
        case Read(mask=mask) if op is Op.ADD:
            return mask
        case Apply(_, Op.MULTIPLY, (Read() as padded, Read() as weight)) if op is Op.ADD:
            return padded.mask + weight.mask
        case Apply(_, Op.SELECT, (Holds(_, mask), _, otherwise)) if otherwise is neutral:
            return mask
    return ()


def _assuming(value: T, conditions: Sequence[Dim]) -> T:
    def drop(term: Term) -> Term:
        if not isinstance(term, Read | Holds):
            return term
        mask = tuple(condition for condition in term.mask if condition not in conditions)
        return term.simplified(term.dtype, mask, *term.fields[2:])

    return transform(value, drop) if conditions else value
