"""Attention with a query in each lane.

Keys and values are broadcast from wherever they lie, so they are never packed, and the softmax needs no sums across
lanes. Local memory holds the queries, the scores and the results transposed: a row has one element for each query.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.attention import (
    BLOCK,
    FLOAT,
    LEAST,
    SUM,
    WIDEST,
    ZERO,
    bound,
    key_blocks,
    larger,
    query_cycles,
    shift_for,
    valued_keys,
)
from ostinato._codegen.vector.emitter import Emitter, MutableExpr, read
from ostinato._codegen.vector.fast_math import softmax_weight
from ostinato._codegen.vector.nests import Vector, shared, sweep, vector, vectors
from ostinato._codegen.vector.reductions import emit_reductions
from ostinato._codegen.vector.tile import accumulate, tallest
from ostinato._codegen.vector.transposition import copy_transposed
from ostinato._ir.kernel import NORM, PEAK, Attention, Buffer, Store
from ostinato._ir.scalar import Expr, masked
from ostinato._symbolic.dim import Axis, Dim, Extremum, bounds, ceil_divide, evaluate, known_factor, product
from ostinato._symbolic.index import extents
from ostinato._symbolic.term import substitute


def lower(code: Emitter, kernel: Attention, across: int) -> Dim:
    """A unit of work is `across` vectors of queries."""
    size = across * code.machine.lanes()
    shape = *extents(kernel.batch), ceil_divide(kernel.queries.extent, size)
    with shared(code, shape) as (*index, number):
        _Queries(code, bound(kernel, dict(zip(kernel.batch, index))), number * size, size).lower()
    return costs.parts(product(shape), product(shape) * across * query_cycles(kernel))


class _Queries:
    def __init__(self, code: Emitter, kernel: Attention, first: Dim, size: int) -> None:
        self.code, self.kernel, self.first, self.size = code, kernel, first, size
        self.lanes = code.machine.lanes()
        self.vectors = vectors(0, size, self.lanes)
        self.height = tallest(code.machine.registers, len(self.vectors))
        self.depth = evaluate(kernel.depth.extent, {})
        self.width = evaluate(kernel.width.extent, {})
        rows = max(min(self.depth, WIDEST), self.width), BLOCK + self.height, kernel.width.extent + self.height
        self.queries, self.scores, self.results = (code.local(bounds(count)[1] * size, FLOAT) for count in rows)

    def lower(self) -> None:
        code, kernel = self.code, self.kernel
        if self.depth <= WIDEST:
            self._transpose_queries(kernel.query, kernel.depth)
        peaks, totals = ([code.variable(start, each.lane) for each in self.vectors] for start in (LEAST, ZERO))
        with code.loop(kernel.width.extent + self.height) as row:
            code.store(*(Store(self.results, offset, ZERO) for offset in self._row(row)))
        with key_blocks(code, kernel, self.first, self._query(self.size - 1)) as (first, count):
            self._multiply_keys(first, count)
            decays = self._weigh(first, count, peaks, totals)
            self._multiply_values(first, count, decays)
        self._store([peak.get() for peak in peaks], [total.get() for total in totals])

    def _row(self, row: Dim) -> list[Dim]:
        return [row * self.size + each.places for each in self.vectors]

    def _query(self, place: Dim) -> Dim:
        """Lanes past the last query repeat it."""
        extent = self.kernel.queries.extent
        return self.code.named(Extremum(False, self.first + place, extent - 1), extent)

    def _transpose_queries(self, element: Expr, depth: Axis) -> None:
        def query(place: Dim, step: Dim) -> Expr:
            return substitute(element, {self.kernel.queries: self._query(place), depth: step})

        copy_transposed(self.code, query, self.size, depth.extent, self.queries, self.lanes)

    def _multiply_keys(self, first: Dim, count: Dim) -> None:
        """Queries that are too deep for local memory pass through it a chunk at a time."""
        code, kernel = self.code, self.kernel
        with code.loop(ceil_divide(self.depth, WIDEST)) as chunk:
            depth = Axis(code.remaining(self.depth, chunk * WIDEST, WIDEST), kernel.depth.name)
            query, key = substitute((kernel.query, kernel.key), {kernel.depth: chunk * WIDEST + depth})
            if self.depth > WIDEST:
                self._transpose_queries(query, depth)
            for start, keys in self._tiles(key, kernel.keys, first, count):
                rows = (self._row(start + i) for i in range(self.height))
                initial = [[masked(read(self.scores, offset), (chunk - 1,)) for offset in row] for row in rows]
                self._product(keys, depth, self.queries, initial, self.scores, start)

    def _multiply_values(self, first: Dim, count: Dim, decays: Sequence[Expr]) -> None:
        kernel, key = self.kernel, valued_keys(self.code, self.kernel, first, count)
        value = substitute(kernel.value, {kernel.keys: first + key})
        for start, values in self._tiles(value, kernel.width, 0, kernel.width.extent):
            rows = (self._row(start + i) for i in range(self.height))
            initial = [[read(self.results, offset) * decay for offset, decay in zip(row, decays)] for row in rows]
            self._product(values, key, self.scores, initial, self.results, start)

    def _tiles(self, operand: Expr, axis: Axis, first: Dim, count: Dim) -> Iterator[tuple[Dim, tuple[Expr, ...]]]:
        """Loops over tiles of an operand's rows. Rows past the end of their axis repeat the last."""
        is_full = known_factor(axis.extent) % self.height == 0 and BLOCK % self.height == 0
        with self.code.loop(ceil_divide(count, self.height)) as number:
            rows = [first + number * self.height + i for i in range(self.height)]
            rows = rows if is_full else [Extremum(False, row, axis.extent - 1) for row in rows]
            yield number * self.height, tuple(substitute(operand, {axis: row}) for row in rows)

    def _product(
        self, left: tuple[Expr, ...], depth: Axis, right: Buffer, initial: list[list[Expr]], target: Buffer, start: Dim
    ) -> None:
        code = self.code
        sums = [[code.variable(value, each.lane) for value, each in zip(row, self.vectors)] for row in initial]
        with code.loop(depth.extent) as step:
            accumulate(code, sums, substitute(left, {depth: step}), [read(right, offset) for offset in self._row(step)])
        for i, row in enumerate(sums):
            code.store(*(Store(target, offset, total.get()) for offset, total in zip(self._row(start + i), row)))

    def _weigh(self, first: Dim, count: Dim, peaks: Sequence[MutableExpr], totals: Sequence[MutableExpr]) -> list[Expr]:
        """Turns a block's products into weights. Returns the factors by which earlier weights shrink."""
        code = self.code
        earlier = [peak.get() for peak in peaks]
        self._logits(first, count, peaks)
        shifts = [code.fixed(shift_for(peak.get())) for peak in peaks]
        decays = [code.fixed(softmax_weight(before - shift)) for before, shift in zip(earlier, shifts)]
        for total, decay in zip(totals, decays):
            total.set(total.get() * decay)
        with code.loop(count) as key:
            weights = [softmax_weight(read(self.scores, at) - shift) for at, shift in zip(self._row(key), shifts)]
            code.evaluate(*weights)
            for total, weight in zip(totals, weights):
                total.set(total.get() + code.fixed(weight))
            code.store(*(Store(self.scores, offset, weight) for offset, weight in zip(self._row(key), weights)))
        return decays

    def _logits(self, first: Dim, count: Dim, peaks: Sequence[MutableExpr]) -> None:
        code, kernel = self.code, self.kernel
        queries = [self._live(self._query(each.start)) for each in self.vectors]
        with code.loop(count) as key:
            for offset, query, peak in zip(self._row(key), queries, peaks):
                point = {kernel.keys: first + key, kernel.queries: query.places, SUM: read(self.scores, offset)}
                logit = code.fixed(emit_reductions(code, substitute(kernel.score, point)))
                peak.set(larger(peak.get(), logit))
                code.store(Store(self.scores, offset, logit))

    def _live(self, query: Dim) -> Vector:
        extent = self.kernel.queries.extent
        is_full = known_factor(extent) % self.size == 0
        count = self.lanes if is_full else self.code.named(Extremum(False, extent - query, self.lanes), self.lanes + 1)
        return vector(query, count, self.lanes)

    def _store(self, peaks: Sequence[Expr], totals: Sequence[Expr]) -> None:
        code, kernel = self.code, self.kernel
        # The scores are spent, so their first two rows are free.
        code.store(*(Store(self.scores, at, each) for at, each in zip(self._row(0) + self._row(1), (*peaks, *totals))))
        with code.loop(kernel.width.extent) as row:
            for offset, total in zip(self._row(row), totals):
                code.store(Store(self.results, offset, kernel.normalized(read(self.results, offset), total)))
        # So are the queries, whose place the results take, a row for each.
        copy_transposed(
            code, lambda i, j: read(self.results, i * self.size + j), self.width, self.size, self.queries, self.lanes
        )
        with code.span(0, code.remaining(kernel.queries.extent, self.first, self.size), self.size) as query:
            for (each,) in sweep(code, kernel.width.extent, self.lanes, 1):
                result = read(self.queries, query * self.width + each.places)
                point = {kernel.queries: self.first + query, kernel.width: each.places, SUM: result}
                point |= {PEAK: read(self.scores, query), NORM: read(self.scores, self.size + query)}
                code.store(*emit_reductions(code, substitute(kernel.stores, point)))
