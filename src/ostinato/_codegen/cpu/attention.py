"""Attention, a block of keys at a time, with the softmax rescaled as its maximum grows.

With many queries each lane holds one: keys and values are broadcast from wherever they lie, and the softmax needs no
sums across lanes. With few, each query is taken alone and the lanes run along its data.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ostinato._codegen.cpu import costs
from ostinato._codegen.cpu.emitter import Emitter, Running, read
from ostinato._codegen.cpu.folds import folded, with_own_axes
from ostinato._codegen.cpu.nests import Vector, shared, sweep, vector, vectors
from ostinato._codegen.cpu.rowwise import lower_row, reduce_row
from ostinato._codegen.cpu.tile import accumulate, tallest
from ostinato._codegen.elementary import softmax_weight
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, where
from ostinato._ir.dim import Axis, Dim, Extremum, at_most, ceil_divide, known_factor, product
from ostinato._ir.index import extents, stride
from ostinato._ir.kernel import Attention, Buffer, Fold, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator, Expr, holds, scalar
from ostinato._ir.term import substitute

_FLOAT = DType.float32
_SUM = Accumulator(_FLOAT)
_ZERO = scalar(0, _FLOAT)
_LEAST = scalar(-math.inf, _FLOAT)
_BLOCK = 128


def lower_many(code: Emitter, kernel: Attention, across: int) -> Dim:
    """A unit of work is `across` vectors of queries."""
    tile = across * code.machine.lanes()
    shape = *extents(kernel.batch), ceil_divide(kernel.queries.extent, tile)
    with shared(code, shape) as (*index, number):
        _Queries(code, _bound(kernel, dict(zip(kernel.batch, index))), number * tile, tile).lower()
    return costs.parts(product(shape), product(shape) * across * _cycles(kernel))


def lower_few(code: Emitter, kernel: Attention) -> Dim:
    axes = (*kernel.batch, kernel.queries)
    lanes = code.machine.lanes()
    with shared(code, extents(axes)) as index:
        _one_query(code, _bound(kernel, dict(zip(axes, index))))
    return costs.parts(product(extents(axes)), product(extents(axes)) * _cycles(kernel) * 2 // lanes)


def _cycles(kernel: Attention) -> Dim:
    return (kernel.keys.extent + 32) * (kernel.depth.extent + kernel.width.extent + 16)


def _bound(kernel: Attention, index: dict[Axis, Dim]) -> Attention:
    names = "stores", "query", "key", "value", "score"
    parts = substitute(with_own_axes(tuple(getattr(kernel, name) for name in names)), index)
    return dataclasses.replace(kernel, **dict(zip(names, parts)))


def _constant(axis: Axis) -> int:
    assert isinstance(axis.extent, int)
    return axis.extent


@contextmanager
def _blocks(code: Emitter, keys: Axis) -> Iterator[tuple[Dim, Dim]]:
    """Loops over blocks of keys, with the first key of each and their number."""
    with code.loop(ceil_divide(keys.extent, _BLOCK)) as block:
        first = block * _BLOCK
        yield first, keys.extent if first == 0 else code.named(Extremum(False, keys.extent - first, _BLOCK), _BLOCK + 1)


def _shift(peak: Expr) -> Expr:
    """What to take from the logits. While all are -inf, their weights must be 0 and not NaN."""
    return where(equal(peak, _LEAST), 0, peak)


def _larger(peak: Expr, logit: Expr) -> Expr:
    """It may pass over NaN, which reaches the total through its weight."""
    return where(peak < logit, logit, peak)


def _normalised(kernel: Attention, weighted: Expr, total: Expr) -> Expr:
    is_dropped = ~(total > 0) if kernel.drops_nan else holds([at_most(kernel.keys.extent, 0)])
    return where(is_dropped, 0, weighted * (1 / total))


class _Queries:
    """Local memory holds the queries, the scores and the results transposed, with a row of `tile` lanes for each."""

    def __init__(self, code: Emitter, kernel: Attention, first: Dim, tile: int) -> None:
        self.code, self.kernel, self.first, self.tile = code, kernel, first, tile
        self.lanes = code.machine.lanes()
        self.vectors = vectors(0, tile, self.lanes)
        self.height = tallest(code.machine.registers, len(self.vectors))
        self.queries = code.local(_constant(kernel.depth) * tile, _FLOAT)
        self.scores = code.local((_BLOCK + self.height) * tile, _FLOAT)
        self.results = code.local((_constant(kernel.width) + self.height) * tile, _FLOAT)

    def lower(self) -> None:
        code, kernel = self.code, self.kernel
        self._transpose_queries()
        peaks, totals = ([code.variable(each, v.lane) for v in self.vectors] for each in (_LEAST, _ZERO))
        with code.loop(_constant(kernel.width) + self.height) as place:
            code.store(*(Store(self.results, place * self.tile + each.places, _ZERO) for each in self.vectors))
        with _blocks(code, kernel.keys) as (first, count):
            self._multiply_keys(first, count)
            decays = self._weigh(first, count, peaks, totals)
            self._multiply_values(first, count, decays)
        self._store([total.get() for total in totals])

    def _query(self, place: Dim) -> Dim:
        """Lanes past the last query repeat it."""
        extent = self.kernel.queries.extent
        return self.code.named(Extremum(False, self.first + place, extent - 1), extent)

    def _transpose_queries(self) -> None:
        code, kernel = self.code, self.kernel
        with code.loop(self.tile) as place:
            query = substitute(kernel.query, {kernel.queries: self._query(place)})
            for steps in sweep(code, kernel.depth.extent, 1, 8):
                values = ((each.start, substitute(query, {kernel.depth: each.start})) for each in steps)
                code.store(*(Store(self.queries, step * self.tile + place, value) for step, value in values))

    def _tiles(self, count: Dim, extent: Dim, first: Dim) -> Iterator[tuple[Dim, list[Dim]]]:
        """Loops over tiles of `count` rows from `first`. Rows past the end of their axis repeat the last."""
        with self.code.loop(ceil_divide(count, self.height)) as number:
            start = number * self.height
            rows = [first + start + i for i in range(self.height)]
            is_exact = known_factor(extent) % self.height == 0 and _BLOCK % self.height == 0
            yield start, rows if is_exact else [Extremum(False, row, extent - 1) for row in rows]

    def _product(
        self,
        target: Buffer,
        start: Dim,
        steps: Dim,
        initial: Callable[[Dim, int], Expr],
        left: Callable[[Dim], Sequence[Expr]],
        right: Buffer,
    ) -> None:
        code = self.code
        places = [(start + i) * self.tile for i in range(self.height)]
        sums = [
            [code.variable(initial(place + v.places, j), v.lane) for j, v in enumerate(self.vectors)]
            for place in places
        ]
        with code.loop(steps) as step:
            accumulate(code, sums, left(step), [read(right, step * self.tile + each.places) for each in self.vectors])
        for place, row in zip(places, sums):
            code.store(*(Store(target, place + each.places, total.get()) for each, total in zip(self.vectors, row)))

    def _multiply_keys(self, first: Dim, count: Dim) -> None:
        kernel = self.kernel
        for start, keys in self._tiles(count, kernel.keys.extent, first):
            rows = tuple(substitute(kernel.key, {kernel.keys: key}) for key in keys)
            self._product(
                self.scores,
                start,
                kernel.depth.extent,
                lambda *_: _ZERO,
                partial(_at, rows, kernel.depth, 0),
                self.queries,
            )

    def _multiply_values(self, first: Dim, count: Dim, decays: Sequence[Expr]) -> None:
        kernel = self.kernel
        for start, places in self._tiles(kernel.width.extent, kernel.width.extent, 0):
            rows = tuple(substitute(kernel.value, {kernel.width: place}) for place in places)
            self._product(
                self.results,
                start,
                count,
                lambda offset, j: read(self.results, offset) * decays[j],
                partial(_at, rows, kernel.keys, first),
                self.scores,
            )

    def _weigh(self, first: Dim, count: Dim, peaks: Sequence[Running], totals: Sequence[Running]) -> list[Expr]:
        """Turns a block's products into weights. Returns the factors by which earlier weights shrink."""
        code, kernel = self.code, self.kernel
        earlier = [peak.get() for peak in peaks]
        queries = [self._live(self._query(each.start)) for each in self.vectors]
        with code.loop(count) as key:
            for each, query, peak in zip(self.vectors, queries, peaks):
                offset = key * self.tile + each.places
                point = {kernel.keys: first + key, kernel.queries: query.places, _SUM: read(self.scores, offset)}
                logit = code.fixed(folded(code, substitute(kernel.score, point)))
                peak.set(_larger(peak.get(), logit))
                code.store(Store(self.scores, offset, logit))
        shifts = [code.fixed(_shift(peak.get())) for peak in peaks]
        decays = [code.fixed(softmax_weight(before - shift)) for before, shift in zip(earlier, shifts)]
        for total, decay in zip(totals, decays):
            total.set(total.get() * decay)
        with code.loop(count) as key:
            offsets = [key * self.tile + each.places for each in self.vectors]
            weights = [softmax_weight(read(self.scores, offset) - shift) for offset, shift in zip(offsets, shifts)]
            code.evaluate(*weights)
            for total, weight in zip(totals, weights):
                total.set(total.get() + code.fixed(weight))
            code.store(*(Store(self.scores, offset, weight) for offset, weight in zip(offsets, weights)))
        return decays

    def _live(self, query: Dim) -> Vector:
        extent = self.kernel.queries.extent
        if known_factor(extent) % self.tile == 0:
            return vector(query, self.lanes, self.lanes)
        return vector(query, self.code.named(Extremum(False, extent - query, self.lanes), self.lanes + 1), self.lanes)

    def _store(self, totals: Sequence[Expr]) -> None:
        code, kernel = self.code, self.kernel
        with code.loop(kernel.width.extent) as place:
            for each, total in zip(self.vectors, totals):
                offset = place * self.tile + each.places
                code.store(Store(self.results, offset, _normalised(kernel, read(self.results, offset), total)))
        with code.span(0, Extremum(False, kernel.queries.extent - self.first, self.tile), self.tile) as query:
            for (each,) in sweep(code, kernel.width.extent, self.lanes, 1):
                result = read(self.results, each.places * self.tile + query)
                point = {kernel.queries: self.first + query, kernel.width: each.places, _SUM: result}
                code.store(*folded(code, substitute(kernel.stores, point)))


def _at(rows: tuple[Expr, ...], axis: Axis, first: Dim, step: Dim) -> tuple[Expr, ...]:
    return substitute(rows, {axis: first + step})


def _one_query(code: Emitter, kernel: Attention) -> None:
    lanes, width = code.machine.lanes(), kernel.width.extent
    scores, results = code.local(_BLOCK, _FLOAT), code.local(_constant(kernel.width), _FLOAT)
    peak, total = code.variable(_LEAST, None), code.variable(_ZERO, None)
    for (each,) in sweep(code, width, lanes, 1):
        code.store(Store(results, each.places, _ZERO))
    with _blocks(code, kernel.keys) as (first, count):
        key = Axis(count, "key")
        _logits(code, kernel, first, key, scores)
        earlier = peak.get()
        (highest,) = reduce_row(code, [Fold(_FLOAT, Op.MAX, (key,), read(scores, key))], (key,), None)
        peak.set(_larger(earlier, highest))
        shift = code.fixed(_shift(peak.get()))
        decay, weight = code.fixed(softmax_weight(earlier - shift)), softmax_weight(read(scores, key) - shift)
        (added,) = reduce_row(code, [Fold(_FLOAT, Op.ADD, (key,), weight)], (key,), Store(scores, key, weight))
        total.set(total.get() * decay + added)
        term = read(scores, key) * substitute(kernel.value, {kernel.keys: first + key})
        update = Store(results, kernel.width, read(results, kernel.width) * decay + Fold(_FLOAT, Op.ADD, (key,), term))
        for group in sweep(code, width, lanes, 8):
            code.store(*folded(code, tuple(substitute(update, {kernel.width: each.places}) for each in group)))
    stores = substitute(kernel.stores, {_SUM: _normalised(kernel, read(results, kernel.width), total.get())})
    for (each,) in sweep(code, width, lanes, 1):
        code.store(*folded(code, substitute(stores, {kernel.width: each.places})))


def _logits(code: Emitter, kernel: Attention, first: Dim, key: Axis, scores: Buffer) -> None:
    """Takes the products in vectors along whichever axis of the keys is dense."""
    products = substitute(kernel.query * kernel.key, {kernel.keys: first + key})
    dot: Expr = Fold(_FLOAT, Op.ADD, (kernel.depth,), products)
    if stride(kernel.key.offset, kernel.depth) == 1:
        with code.loop(key.extent) as place:
            lower_row(code, (substitute(Store(scores, key, dot), {key: place}),), (kernel.depth,), per_element=False)
        dot = read(scores, key)
    store = Store(scores, key, substitute(kernel.score, {kernel.keys: first + key, _SUM: dot}))
    for (each,) in sweep(code, key.extent, code.machine.lanes(), 1):
        code.store(folded(code, substitute(store, {key: each.places})))
