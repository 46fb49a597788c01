"""Scans. A row is one chain of operations, so several rows are taken at once: in lanes, if they are neighbours."""

from __future__ import annotations

from dataclasses import replace

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.nests import merged, own_part, shared, sweep
from ostinato._ir.kernel import Scan, Store
from ostinato._ir.scalar import Accumulator, Expr
from ostinato._symbolic.dim import Axis, Dim, ceil_divide, maximum, minimum, product
from ostinato._symbolic.index import extents, stride, volume
from ostinato._symbolic.term import substitute

_CHAINS = 4
# The limits of a strip, in rows. Each step takes a run of so many addresses, which a prefetcher needs to be long.
_NARROWEST, _WIDEST = 64, 2048


def lower(code: Emitter, kernel: Scan) -> Dim:
    rows, (body, stores) = merged(kernel.rows, (kernel.body, kernel.stores))
    dense = [axis for axis in rows if stride(stores[0].offset, axis) == 1 and costs.size_hint(axis.extent) >= _CHAINS]
    along, width = (dense[0], code.machine.lanes()) if dense else (rows[-1] if rows else Axis(1, "row"), 1)
    others, span = [axis for axis in rows if axis is not along], width * _CHAINS
    if dense and costs.size_hint(along.extent) > _NARROWEST:
        return _in_strips(code, replace(kernel, stores=stores, rows=rows, body=body), along)
    shape = *extents(others), ceil_divide(along.extent, span)
    with shared(code, shape) as (*index, piece):
        for vectors in sweep(code, code.remaining(along.extent, piece * span, span), width, _CHAINS):
            totals = [code.variable(kernel.neutral, each.lane) for each in vectors]
            with code.loop(kernel.column.extent) as column:
                place = {**dict(zip(others, index)), kernel.column: column}
                made: list[Store] = []
                for total, each in zip(totals, vectors):
                    own = place | {along: piece * span + each.places}
                    value = code.fixed(Expr.apply(kernel.op, total.get(), substitute(body, own)))
                    total.set(value)
                    made += substitute(stores, {**own, Accumulator(body.dtype): value})
                code.store(*made)
    work = volume(others) * ceil_divide(along.extent, width) * kernel.column.extent * costs.cycles((body, stores))
    return costs.parts(product(shape), work)


def _in_strips(code: Emitter, kernel: Scan, along: Axis) -> Dim:
    """Many adjacent rows keep their totals in local memory. Strips are as wide as leaves one for each part."""
    others, width, dtype = [axis for axis in kernel.rows if axis is not along], code.machine.lanes(), kernel.body.dtype
    units, totals = volume(others) * ceil_divide(along.extent, _NARROWEST), code.local(_WIDEST, dtype)
    most = _WIDEST // _NARROWEST
    strip = code.named(minimum(maximum(units // own_part(code)[1], 1), most), most + 1) * _NARROWEST
    with shared(code, (*extents(others), ceil_divide(along.extent, strip))) as (*index, piece):
        start = code.named(piece * strip, along.extent)
        count = code.named(minimum(along.extent - start, strip), _WIDEST + 1)
        for (each,) in sweep(code, strip, width, 1):
            code.store(Store(totals, each.places, kernel.neutral))
        with code.loop(kernel.column.extent) as column:
            for (each,) in sweep(code, count, width, 1):
                place = {**dict(zip(others, index)), kernel.column: column, along: start + each.places}
                total = Expr.apply(kernel.op, read(totals, each.places), substitute(kernel.body, place))
                stores = substitute(kernel.stores, {**place, Accumulator(dtype): total})
                code.store(Store(totals, each.places, total), *stores)
    work = volume((*kernel.rows, kernel.column)) // width * costs.cycles((kernel.body, kernel.stores))
    return costs.parts(units, work)
