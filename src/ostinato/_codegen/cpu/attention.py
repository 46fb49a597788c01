"""Attention, a block of keys at a time, with the softmax rescaled as its maximum grows.

This module takes one query at a time, with lanes along its data, as decoding needs. `attention_tiles` takes many.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager

from ostinato._codegen.cpu import costs
from ostinato._codegen.cpu.emitter import Emitter, read
from ostinato._codegen.cpu.folds import folded, with_own_axes
from ostinato._codegen.cpu.nests import shared, sweep
from ostinato._codegen.cpu.rowwise import lower_row, reduce_row
from ostinato._codegen.elementary import softmax_weight
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, where
from ostinato._ir.dim import Axis, Dim, at_most, bounds, ceil_divide
from ostinato._ir.index import extents, stride, volume
from ostinato._ir.kernel import Attention, Buffer, Fold, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator, Expr, holds, scalar
from ostinato._ir.term import substitute

FLOAT = DType.float32
SUM = Accumulator(FLOAT)
ZERO = scalar(0, FLOAT)
LEAST = scalar(-math.inf, FLOAT)
BLOCK = 128


def lower(code: Emitter, kernel: Attention) -> Dim:
    axes = *kernel.batch, kernel.queries
    with shared(code, extents(axes)) as index:
        _one_query(code, bound(kernel, dict(zip(axes, index))))
    return costs.parts(volume(axes), volume(axes) * query_cycles(kernel) * 2 // code.machine.lanes())


def query_cycles(kernel: Attention) -> Dim:
    return (kernel.keys.extent + 32) * (kernel.depth.extent + kernel.width.extent + 16)


def bound(kernel: Attention, index: dict[Axis, Dim]) -> Attention:
    names = "stores", "query", "key", "value", "score"
    parts = substitute(with_own_axes(tuple(getattr(kernel, name) for name in names)), index)
    return dataclasses.replace(kernel, **dict(zip(names, parts)))


@contextmanager
def key_blocks(code: Emitter, keys: Axis) -> Iterator[tuple[Dim, Dim]]:
    """Loops over blocks of keys, with the first key of each and their number."""
    with code.loop(ceil_divide(keys.extent, BLOCK)) as block:
        yield block * BLOCK, code.remaining(keys.extent, block * BLOCK, BLOCK)


def shift_for(peak: Expr) -> Expr:
    """What to take from the logits. While all are -inf, their weights must be 0 and not NaN."""
    return where(equal(peak, LEAST), 0, peak)


def larger(peak: Expr, logit: Expr) -> Expr:
    """It may pass over NaN, which reaches the total through its weight."""
    return where(peak < logit, logit, peak)


def normalised(kernel: Attention, weighted: Expr, total: Expr) -> Expr:
    is_dropped = ~(total > 0) if kernel.drops_nan else holds([at_most(kernel.keys.extent, 0)])
    return where(is_dropped, 0, weighted * (1 / total))


def _one_query(code: Emitter, kernel: Attention) -> None:
    lanes, width = code.machine.lanes(), kernel.width
    scores, results = code.local(BLOCK, FLOAT), code.local(bounds(width.extent)[1], FLOAT)
    peak, total = code.variable(LEAST, None), code.variable(ZERO, None)
    for (each,) in sweep(code, width.extent, lanes, 1):
        code.store(Store(results, each.places, ZERO))
    with key_blocks(code, kernel.keys) as (first, count):
        key, earlier = Axis(count, "key"), peak.get()
        _logits(code, kernel, first, key, scores)
        (highest,) = reduce_row(code, [Fold(FLOAT, Op.MAX, (key,), read(scores, key))], (key,), None)
        peak.set(larger(earlier, highest))
        shift = code.fixed(shift_for(peak.get()))
        decay, weight = code.fixed(softmax_weight(earlier - shift)), softmax_weight(read(scores, key) - shift)
        (added,) = reduce_row(code, [Fold(FLOAT, Op.ADD, (key,), weight)], (key,), Store(scores, key, weight))
        total.set(total.get() * decay + added)
        term = read(scores, key) * substitute(kernel.value, {kernel.keys: first + key})
        update = Store(results, width, read(results, width) * decay + Fold(FLOAT, Op.ADD, (key,), term))
        for group in sweep(code, width.extent, lanes, 8):
            code.store(*folded(code, tuple(substitute(update, {width: each.places}) for each in group)))
    stores = substitute(kernel.stores, {SUM: normalised(kernel, read(results, width), total.get())})
    for (each,) in sweep(code, width.extent, lanes, 1):
        code.store(*folded(code, substitute(stores, {width: each.places})))


def _logits(code: Emitter, kernel: Attention, first: Dim, key: Axis, scores: Buffer) -> None:
    """Takes the products in vectors along whichever axis of the keys is dense."""
    products = substitute(kernel.query * kernel.key, {kernel.keys: first + key})
    dot: Expr = Fold(FLOAT, Op.ADD, (kernel.depth,), products)
    if stride(kernel.key.offset, kernel.depth) == 1:
        with code.loop(key.extent) as place:
            lower_row(code, (substitute(Store(scores, key, dot), {key: place}),), (kernel.depth,), per_element=False)
        dot = read(scores, key)
    store = Store(scores, key, substitute(kernel.score, {kernel.keys: first + key, SUM: dot}))
    for (each,) in sweep(code, key.extent, code.machine.lanes(), 1):
        code.store(folded(code, substitute(store, {key: each.places})))
