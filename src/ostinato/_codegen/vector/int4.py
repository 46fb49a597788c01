"""Weights of 4 or 8 bits, packed with a column in each lane so that no sum crosses lanes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.indices import Lane
from ostinato._codegen.vector.loops import Code
from ostinato._codegen.vector.nests import merged, shared, sweep
from ostinato._codegen.vector.panels import stored, stored_type
from ostinato._codegen.vector.reductions import emit_reductions, with_own_axes
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Buffer, QuantizedMatMul
from ostinato._ir.scalar import Accumulator, Expr
from ostinato._ir.schedule import Packings
from ostinato._symbolic.dim import Dim, ceil_divide, evaluate
from ostinato._symbolic.index import extents, point_at, ravel, volume
from ostinato._symbolic.term import substitute

FLOAT = DType.float32
# The width of a strip.
VECTORS = 2
_LONGEST_RUN = 32
_LINE = 64
# The exchanges of bits that spread each bundle of codes evenly over a word, by the bits of a code and the bundle.
_NIBBLES, _BYTES = (4, 0x00F000F0), (8, 0x0000FF00)
_EXCHANGES = {(4, 2): (_NIBBLES, _BYTES), (4, 4): (_BYTES, _NIBBLES), (8, 2): (_BYTES,)}
_CACHED_WORDS = 1 << 15


@dataclass(frozen=True)
class Run:
    """A stretch of one block, for a vector of columns. Each of `bundles` has neighbouring codes in each int32 lane."""

    bundles: list[Expr]
    scale: Expr
    zero: Expr | None = None


@dataclass(frozen=True)
class PackedWeights:
    """A strip of columns lies together, and is a unit of work. One mask takes a `bundle` of codes out of a word.

    `point` is the number of the point of the batch that `kernel` is bound to.
    """

    kernel: QuantizedMatMul
    lanes: int
    bundle: int
    point: Dim = 0

    @property
    def columns(self) -> int:
        return evaluate(self.kernel.column.extent, {})

    @property
    def depth(self) -> int:
        return evaluate(self.kernel.depth.extent, {})

    @property
    def rows(self) -> Dim:
        return volume(self.kernel.rows)

    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def strips(self) -> Dim:
        return ceil_divide(self.columns, self.width)

    @property
    def run_length(self) -> int:
        return min(self.kernel.block, _LONGEST_RUN)

    @property
    def runs(self) -> int:
        return self.depth // self.run_length

    @property
    def lane(self) -> Lane:
        return Lane(self.lanes, "lane", self.lanes)

    @property
    def places(self) -> list[Dim]:
        """The columns of each vector of a strip."""
        return [vector * self.lanes + self.lane for vector in range(VECTORS)]

    @property
    def packings(self) -> Packings:
        tables = filter(None, (self.kernel.scales, self.kernel.zeros))
        return {self.kernel.codes.position: self._pack_codes} | {
            table.position: lambda flat, table=table: self._pack(stored(flat, stored_type(table))) for table in tables
        }

    def _pack(self, table: Array) -> Array:
        """From a row for each column to strips, which have all their columns for each index in a row."""
        rows = table.reshape(evaluate(self.kernel.matrices, {}), self.columns, -1)
        if missing := -self.columns % self.width:
            rows = np.pad(rows, [(0, 0), (0, missing), (0, 0)])
        return rows.reshape(-1, self.width, rows.shape[2]).transpose(0, 2, 1).flatten()

    def _pack_codes(self, table: Array) -> Array:
        words = self._pack(table)
        for start in range(0, words.size, _CACHED_WORDS):
            part = words[start : start + _CACHED_WORDS]
            for distance, middle in _EXCHANGES.get((self.kernel.bits, self.bundle), ()):
                differences = (part ^ part >> distance) & middle
                part ^= differences | differences << distance
        return words

    @contextmanager
    def shared(self, code: Emitter, *shape: Dim) -> Iterator[tuple[PackedWeights, list[Dim]]]:
        """Loops over this part's share of the batch and a shape, with the weights at that point of the batch."""
        batch = self.kernel.batch
        with shared(code, (*extents(batch), *shape)) as index:
            kernel = substitute(replace(self.kernel, batch=()), dict(zip(batch, index)))
            kernel = replace(kernel, matrix=code.named(kernel.matrix, kernel.matrices))
            yield replace(self, kernel=kernel, point=ravel(index[: len(batch)], extents(batch))), index[len(batch) :]

    def run(self, code: Emitter, strip: Dim, number: Dim) -> list[Run]:
        """Reads a run for each vector of a strip."""
        kernel, words = self.kernel, self.run_length // self.kernel.per_word
        codes, scales, *zeros = self._tables(code, strip, number)
        mask = sum(2 * kernel.middle - 1 << shift for shift in range(0, 32, 32 // self.bundle))

        def bundles(place: Dim) -> Iterator[Expr]:
            for word in range(words):
                for shift in range(0, 32 // self.bundle, kernel.bits):
                    yield (read(codes, word * self.width + place) >> shift & mask).bitcast(DType.int32)

        return [Run([*bundles(place)], *(read(table, place) for table in (scales, *zeros))) for place in self.places]

    def prefetch(self, code: Emitter, strip: Dim, number: Dim, level: int) -> None:
        """The runs past a strip's last are those of the next strip."""
        codes, *others = self._tables(code, strip, number)
        for table, rows in (codes, self.run_length // self.kernel.per_word), *((table, 1) for table in others):
            for start in range(0, rows * self.width, _LINE // table.dtype.itemsize):
                code.ordered(Code.PREFETCH, code.element(table, start), detail=level)

    def _tables(self, code: Emitter, strip: Dim, number: Dim) -> Iterator[Buffer]:
        """The codes, the scales and any zero points, from a run on."""
        kernel = self.kernel
        depth = ((kernel.matrix * self.strips + strip) * self.runs + number) * self.run_length
        for table in filter(None, (kernel.codes, kernel.scales, kernel.zeros)):
            whole = code.view(code.element(table, 0), stored_type(table))
            row = depth // (kernel.per_word if table is kernel.codes else kernel.block)
            yield code.view(code.element(whole, row * self.width), whole.dtype)

    def left(self, row: Dim, depth: Dim) -> Expr:
        rows, left = merged(self.kernel.rows, self.kernel.left)
        return substitute(left, point_at(row, rows) | {self.kernel.depth: depth})

    def store(self, code: Emitter, row: Dim, strip: Dim, sums: Buffer, start: Dim) -> None:
        """Makes the kernel's stores for one row of a strip, whose sums begin at `start`."""
        rows, stores = merged(self.kernel.rows, with_own_axes(self.kernel.stores))
        stores = substitute(stores, point_at(row, rows))
        for (each,) in sweep(code, code.remaining(self.columns, strip * self.width, self.width), self.lanes, 1):
            total, column = read(sums, start + each.places), strip * self.width + each.places
            code.store(
                *emit_reductions(code, substitute(stores, {Accumulator(FLOAT): total, self.kernel.column: column}))
            )
