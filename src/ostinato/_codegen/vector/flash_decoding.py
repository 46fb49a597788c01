"""Attention for few queries over many keys, as in decoding, with lanes along each query's data.

All the queries that share a part of the keys take it in turn, while it is in the first-level cache.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import add

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.attention import FLOAT, SUM, WIDEST, bound, query_cycles, shift_for, valued_keys
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.fast_math import softmax_weight
from ostinato._codegen.vector.loops import Code
from ostinato._codegen.vector.nests import nest, shared, sweep, vectors
from ostinato._codegen.vector.reductions import emit_reductions
from ostinato._codegen.vector.rowwise import reduce_row
from ostinato._ir.kernel import NORM, PEAK, Attention, Buffer, Read, Reduction, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, scalar
from ostinato._symbolic.dim import Axis, Dim, Extremum, evaluate, product
from ostinato._symbolic.index import extents, loops, stride, volume
from ostinato._symbolic.term import substitute

# Up to this many queries, each gets the bits that it would get alone. Speculative decoding checks its drafts so.
QUERIES, PART_KEYS = 4, 64
_LINE = 64


def lower(code: Emitter, kernel: Attention) -> Dim:
    assert kernel.part is not None
    cached = loops([kernel.key.offset, kernel.value.offset])
    outer = (*(axis for axis in kernel.batch if axis in cached), kernel.part)
    sharing = tuple(axis for axis in (*kernel.batch, kernel.queries) if axis not in outer)
    with shared(code, extents(outer)) as place, nest(code, sharing) as member:
        index = dict(zip(outer, place)) | member
        first = index[kernel.part] * PART_KEYS
        key = Axis(_count(code, bound(kernel, index), first), "key")
        part = bound(kernel, index | {kernel.keys: first + key})
        _attend(code, part, key, valued_keys(code, part, first, key.extent))
    work = volume((*kernel.batch, kernel.queries)) * query_cycles(kernel) // code.machine.lanes()
    return costs.parts(product(extents(outer)), work)


def _count(code: Emitter, kernel: Attention, first: Dim) -> Dim:
    """The number of a part's keys, or 0 if they all come before the query's window."""
    count = code.remaining(kernel.keys.extent, first, PART_KEYS)
    if kernel.key_range is None:
        return count
    is_seen = Extremum(False, Extremum(True, first + PART_KEYS - kernel.key_range[0], 0), 1)
    return code.named(is_seen * count, PART_KEYS + 1)


def _attend(code: Emitter, kernel: Attention, key: Axis, valued: Axis) -> None:
    scores, width = code.local(PART_KEYS, FLOAT), kernel.width
    # The last part is padded, so that the order of its sum does not depend on how many keys follow a query's own.
    for each in vectors(0, PART_KEYS, code.machine.lanes()):
        code.store(Store(scores, each.places, scalar(-math.inf, FLOAT)))
    _logits(code, kernel, key, scores)
    slot = Axis(PART_KEYS, "slot")
    (peak,) = reduce_row(code, [Reduction(FLOAT, Op.MAX, (slot,), read(scores, slot))], (slot,), None)
    weight = softmax_weight(read(scores, slot) - code.fixed(shift_for(peak)))
    (total,) = reduce_row(code, [Reduction(FLOAT, Op.ADD, (slot,), weight)], (slot,), Store(scores, slot, weight))
    code.store(*substitute(kernel.statistics, {PEAK: peak, NORM: total}))
    weighted = Reduction(FLOAT, Op.ADD, (valued,), substitute(read(scores, key) * kernel.value, {key: valued}))
    stores = substitute(kernel.stores, {SUM: kernel.normalized(weighted, total), PEAK: peak, NORM: total})
    for group in sweep(code, width.extent, code.machine.lanes(), 8):
        code.store(
            *emit_reductions(code, tuple(store for each in group for store in substitute(stores, {width: each.places})))
        )


def _logits(code: Emitter, kernel: Attention, key: Axis, scores: Buffer) -> None:
    """Vectorises the products along whichever axis of the keys is contiguous."""
    products = Reduction(FLOAT, Op.ADD, (kernel.depth,), kernel.query * kernel.key)
    dot: Expr = products
    if stride(kernel.key.offset, kernel.depth) == 1:
        with code.loop(key.extent) as place:
            _prefetch(code, substitute(kernel.value, {key: place}), kernel.width)
            _prefetch(code, substitute(kernel.key, {key: place + PART_KEYS}), kernel.depth)
            code.store(Store(scores, place, _dot(code, substitute(products, {key: place}))))
        dot = read(scores, key)
    store = Store(scores, key, substitute(kernel.score, {SUM: dot}))
    for (each,) in sweep(code, key.extent, code.machine.lanes(), 1):
        code.store(emit_reductions(code, substitute(store, {key: each.places})))


def _dot(code: Emitter, products: Reduction) -> Expr:
    """Unrolled if the depth is a whole number of vectors, so that the query stays in registers across keys."""
    (depth,), lanes = products.axes, code.machine.lanes()
    size = evaluate(depth.extent, {})
    if size % lanes or size > WIDEST:
        return reduce_row(code, [products], (depth,), None)[0]
    total = reduce(add, (substitute(products.body, {depth: each.places}) for each in vectors(0, size, lanes)))
    return as_expr(code.reduce(Op.ADD, *code.evaluate(total)))


def _prefetch(code: Emitter, row: Read, along: Axis) -> None:
    if stride(row.offset, along) == 1:
        for place in range(0, min(evaluate(along.extent, {}), WIDEST), _LINE // row.buffer.dtype.itemsize):
            code.ordered(Code.PREFETCH, code.element(row.buffer, substitute(row.offset, {along: place})), detail=2)
