"""Weights of 4 or 8 bits, packed with a column in each lane so that no sum crosses lanes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.indices import Lane
from ostinato._codegen.vector.loops import Code, Machine
from ostinato._codegen.vector.nests import merged, shared, sweep
from ostinato._codegen.vector.panels import stored, stored_type
from ostinato._codegen.vector.reductions import emit_reductions, with_own_axes
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Buffer, QuantizedMatMul, Read
from ostinato._ir.scalar import Accumulator, Expr
from ostinato._ir.schedule import Packings, ReadablePacking
from ostinato._symbolic.dim import Dim, ceil_divide, evaluate
from ostinato._symbolic.index import extents, point_at, ravel, unravel, volume
from ostinato._symbolic.term import substitute

Words = TypeVar("Words", Array, Expr)

FLOAT = DType.float32
# The width of a strip.
VECTORS = 2
_LONGEST_RUN = 32
_LINE, _STREAMS = 64, 4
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
    machine: Machine
    bundle: int
    point: Dim = 0

    @property
    def lanes(self) -> int:
        return self.machine.lanes()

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
    def planes(self) -> int:
        """A run's words are dealt out to places far apart. A core keeps more lines in flight for several streams."""
        return min(self.run_length // self.kernel.per_word, _STREAMS)

    @property
    def lane(self) -> Lane:
        return Lane(self.lanes, "lane", self.lanes)

    @property
    def places(self) -> list[Dim]:
        """The columns of each vector of a strip."""
        return [vector * self.lanes + self.lane for vector in range(VECTORS)]

    @property
    def packings(self) -> Packings:
        def factors(dtype: DType) -> ReadablePacking:
            read = partial(self._read, length=self.depth // self.kernel.block)
            return ReadablePacking(lambda flat: self._pack(stored(flat, dtype)), dtype, read)

        codes, *tables = self.kernel.tables
        packings = {table.position: factors(self._stored_type(table)) for table in tables}
        return {codes.position: ReadablePacking(self._pack_codes, codes.dtype, self._read_codes), **packings}

    @property
    def _exchanges(self) -> Sequence[tuple[int, int]]:
        return _EXCHANGES.get((self.kernel.bits, self.bundle), ())

    def _stored_type(self, table: Buffer) -> DType:
        """Scales are a fifth of what a token reads, unless they are exact in half the bits."""
        return DType.float16 if table.fits_float16 and self.machine.has_float16 else stored_type(table)

    def _pack(self, table: Array, planes: int = 1) -> Array:
        """From a row for each column to strips, which have all their columns for each index in a row."""
        rows = table.reshape(evaluate(self.kernel.matrices, {}), self.columns, -1)
        if missing := -self.columns % self.width:
            rows = np.pad(rows, [(0, 0), (0, missing), (0, 0)])
        return rows.reshape(-1, self.width, rows.shape[2] // planes, planes).transpose(3, 0, 2, 1).flatten()

    def _pack_codes(self, table: Array) -> Array:
        words = self._pack(table, self.planes)
        for start in range(0, words.size, _CACHED_WORDS):
            part = words[start : start + _CACHED_WORDS]
            for exchange in self._exchanges:
                part ^= _flips(part, *exchange)
        return words

    def _read(self, packed: Buffer, offset: Dim, length: int, planes: int = 1) -> Expr:
        """The element that `_pack` took from an offset, in rows of that `length`."""
        matrices, steps = self.kernel.matrices, length // planes
        matrix, column, step, plane = unravel(offset, (matrices, self.columns, steps, planes))
        index = plane, matrix, column // self.width, step, column % self.width
        return Read(packed.dtype.compute, (), packed, ravel(index, (planes, matrices, self.strips, steps, self.width)))

    def _read_codes(self, packed: Buffer, offset: Dim) -> Expr:
        word = self._read(packed, offset, self.depth // self.kernel.per_word, self.planes)
        for exchange in reversed(self._exchanges):
            word ^= _flips(word, *exchange)
        return word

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
        words, factors = self._rows(code, strip, number)
        mask = sum(2 * self.kernel.middle - 1 << shift for shift in range(0, 32, 32 // self.bundle))

        def bundles(place: Dim) -> Iterator[Expr]:
            for word, shift in itertools.product(words, range(0, 32 // self.bundle, self.kernel.bits)):
                yield (read(word, place) >> shift & mask).bitcast(DType.int32)

        return [Run([*bundles(place)], *(read(row, place) for row in factors)) for place in self.places]

    def prefetch(self, code: Emitter, strip: Dim, number: Dim, level: int) -> None:
        """The runs past a strip's last are those of the next strip."""
        for row in itertools.chain(*self._rows(code, strip, number)):
            for start in range(0, self.width, _LINE // row.dtype.itemsize):
                code.ordered(Code.PREFETCH, code.element(row, start), detail=level)

    def _rows(self, code: Emitter, strip: Dim, number: Dim) -> tuple[list[Buffer], list[Buffer]]:
        """A strip's rows for a run: one for each word of its codes, and those of its scales and any zero points."""
        kernel, words = self.kernel, self.run_length // self.kernel.per_word
        run = (kernel.matrix * self.strips + strip) * self.runs + number
        plane = kernel.matrices * self.strips * self.runs * words // self.planes

        def row(table: Buffer, index: Dim) -> Buffer:
            whole = code.view(code.element(table, 0), self._stored_type(table))
            return code.view(code.element(whole, index * self.width), whole.dtype)

        codes = [row(kernel.codes, i % self.planes * plane + (run * words + i) // self.planes) for i in range(words)]
        return codes, [
            row(table, run * self.run_length // kernel.block) for table in (kernel.scales, kernel.zeros) if table
        ]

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


def _flips(words: Words, distance: int, middle: int) -> Words:
    """The bits that change if those in `middle` are exchanged with those `distance` above them."""
    differences = (words ^ words >> distance) & middle
    return differences | differences << distance
