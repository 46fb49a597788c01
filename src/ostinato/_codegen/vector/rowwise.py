"""Reductions and normalisations, with vectors along the row or, where that reads better, across rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from ostinato._codegen.vector import costs, pointwise
from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.borders import Stores
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.indices import Lane
from ostinato._codegen.vector.nests import Vector, merged, nest, shared, sweep, vector
from ostinato._codegen.vector.points import Points
from ostinato._codegen.vector.reductions import BLOCK_TERMS, in_blocks, start, without_padding
from ostinato._ir.arithmetic import where
from ostinato._ir.kernel import Axes, Reduction, Rowwise, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Expr
from ostinato._symbolic.dim import Axis, Dim, ceil_divide
from ostinato._symbolic.index import extents, stride, volume
from ostinato._symbolic.term import find, postorder, substitute, terms_in

_ACCUMULATORS = 4
_ACROSS_LANES_CYCLES = 12
# A value that costs more than this is kept between passes over a row.
_RECOMPUTE_CYCLES = 8


def lower(code: Emitter, kernel: Rowwise) -> Dim:
    lanes = code.machine.lanes()
    across = Points(kernel.stores, kernel.rows, kernel.columns if kernel.per_element else ())
    rows, stores = merged(kernel.rows, kernel.stores)
    columns, stores = merged(kernel.columns, stores)
    if not columns:
        return pointwise.lower(code, across)
    length, reductions = costs.size_hint(volume(columns)), find(stores, Reduction)
    work = (*(reduction.body for reduction in reductions), *(stores if kernel.per_element else ()))
    work = substitute(work, {reduction: start(reduction) for reduction in reductions})
    along = min(reversed(columns), key=lambda axis: costs.cycles_along(work, axis, lanes))
    columns = *(axis for axis in columns if axis is not along), along
    cost = costs.cycles_along(work, along, lanes) + _ACROSS_LANES_CYCLES * len(reductions) / length
    if min([costs.size_hint(costs.cycles(work)), *(costs.cycles_along(work, axis, lanes) for axis in rows)]) < cost:
        return pointwise.lower(code, across)
    with shared(code, extents(rows)) as index:
        lower_row(code, substitute(stores, dict(zip(rows, index))), columns, kernel.per_element)
    row_cost = ceil_divide(volume(columns), lanes) * costs.cycles(work) + 4 * _ACROSS_LANES_CYCLES * len(reductions)
    return costs.parts(volume(rows), volume(rows) * row_cost)


def lower_row(code: Emitter, stores: Stores, columns: Axes, per_element: bool) -> None:
    """Makes a pass over the row for each dependency level of its reductions, and then the stores."""
    while reductions := [reduction for reduction in find(stores, Reduction) if not find(reduction.body, Reduction)]:
        kept = _worth_keeping(stores, reductions, columns) if per_element else None
        stores = substitute(stores, dict(zip(reductions, reduce_row(code, reductions, columns, kept))))
        if kept:
            stores = substitute(stores, {kept.value: read(kept.buffer, kept.offset)})
    if not per_element:
        code.store(*stores)
        return
    for points in _pass(code, columns, 2, narrows=True):
        code.store(*(store for point, _ in points for store in substitute(stores, point)))


def _pass(code: Emitter, columns: Axes, unroll: int, narrows: bool) -> Iterator[list[tuple[dict[Axis, Dim], Vector]]]:
    with nest(code, columns[:-1]) as index:
        for group in sweep(code, columns[-1].extent, code.machine.lanes(), unroll, narrows):
            yield [({**index, columns[-1]: each.places}, each) for each in group]


def reduce_row(code: Emitter, reductions: Sequence[Reduction], columns: Axes, kept: Store | None) -> list[Expr]:
    most = BLOCK_TERMS * code.machine.lanes()
    if not kept:
        last, reductions = without_padding(code, reductions, columns[-1])
        columns = *columns[:-1], last
    return in_blocks(code, reductions, columns, most, partial(_reduce_block, code, reductions, kept))


def _reduce_block(
    code: Emitter, reductions: Sequence[Reduction], kept: Store | None, columns: Axes, block: dict[Axis, Dim]
) -> list[Expr]:
    width = code.machine.lanes()
    bodies, kept = substitute((tuple(each.body for each in reductions), kept), block)
    lane = vector(0, width, width).lane
    is_cheap = costs.size_hint(costs.cycles(bodies)) <= _RECOMPUTE_CYCLES
    count = min(_ACCUMULATORS if is_cheap else 2, -(-costs.size_hint(columns[-1].extent) // width))
    totals = [[code.variable(start(reduction), lane) for _ in range(count)] for reduction in reductions]
    for points in _pass(code, columns, count, narrows=False):
        steps = [
            (total, Expr.apply(reduction.op, total.get(), _padded(code, substitute(body, point), reduction, each.lane)))
            for reduction, body, own in zip(reductions, bodies, totals)
            for total, (point, each) in zip(own, points)
        ]
        code.evaluate(*(value for _, value in steps))
        for total, value in steps:
            total.set(value)
        if kept:
            code.store(*(substitute(kept, point) for point, _ in points))
    return [_total(code, reduction.op, [each.get() for each in own]) for reduction, own in zip(reductions, totals)]


def _padded(code: Emitter, value: Expr, reduction: Reduction, lane: Lane | None) -> Expr:
    live = code.live(lane)
    return where(as_expr(live, lane), value, start(reduction)) if live else value


def _total(code: Emitter, op: Op, parts: Sequence[Expr]) -> Expr:
    (combined,) = code.evaluate(reduce(lambda a, b: Expr.apply(op, a, b), parts))
    return as_expr(code.reduce(op, combined))


def _worth_keeping(stores: Stores, reductions: Sequence[Reduction], columns: Axes) -> Store | None:
    """A costly value that this pass and the stores both need, such as a softmax's weights. The output buffers it."""
    later = postorder(terms_in(stores), lambda term: () if term in reductions else term.children)
    for store in stores:
        for reduction in reductions:
            is_costly = (
                isinstance(reduction.body, Apply) and costs.size_hint(costs.cycles(reduction.body)) > _RECOMPUTE_CYCLES
            )
            fits = store.buffer.dtype is reduction.dtype and not store.mask and stride(store.offset, columns[-1]) == 1
            if is_costly and fits and reduction.body in later and not find(store.offset, Reduction):
                return Store(store.buffer, store.offset, reduction.body)
    return None
