"""The order of a product with packed weights, whether it multiplies floats or integers.

A few rows unpack the codes in registers. Many rows share that work: a stretch of the depth is unpacked into local
memory, where their tiles read it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.emitter import Emitter, MutableExpr
from ostinato._codegen.vector.int4 import FLOAT, PackedWeights, Run
from ostinato._ir.kernel import Buffer, Store
from ostinato._ir.scalar import Expr, scalar
from ostinato._symbolic.dim import MAX_SIZE, Dim, Extremum, ceil_divide, less_than
from ostinato._symbolic.index import volume

# The unpacked weights of a stretch stay in the first-level cache for a whole band of rows.
_STRETCH_BYTES, _BAND = 20 << 10, 192
_RUNS_AHEAD = 12
# With more rows than this, it is quicker to unpack the weights once.
FEW_ROWS = 2

# For each row, a sum for each vector of a strip.
Totals = Sequence[Sequence[MutableExpr]]


class Arithmetic(Protocol):
    """The inner loops."""

    @property
    def weights(self) -> PackedWeights: ...

    @property
    def height(self) -> int:
        """The most rows for a tile that reads unpacked weights."""

    def unpacked(self, run: Run) -> list[Expr]:
        """The vectors of 32-bit lanes that `add_stretch` takes for a run."""

    @property
    def unpacked_length(self) -> int:
        """How many those are."""

    def add_run(
        self, code: Emitter, weights: PackedWeights, runs: list[Run], number: Dim, rows: Sequence[Dim], totals: Totals
    ) -> None:
        """Straight from the packed weights, to sums in registers."""

    def add_stretch(
        self, code: Emitter, weights: PackedWeights, stretch: Stretch, rows: Sequence[Dim], sums: Buffer
    ) -> None:
        """From unpacked weights, to sums in memory, which have a strip's width for each row."""


class Stretch(NamedTuple):
    """A number of runs, from the run `first` on."""

    first: Dim
    runs: Dim
    unpacked: Buffer
    # Takes the number of a run within the stretch, and prefetches that of the next stretch.
    prefetch: Callable[[Dim], None]


def few_rows(code: Emitter, arithmetic: Arithmetic, height: int) -> Dim:
    """For at most `height` rows."""
    whole = arithmetic.weights
    sums = code.local(height * whole.width, FLOAT)
    with code.when(less_than(0, whole.rows)), whole.shared(code, whole.strips) as (weights, (strip,)):
        rows = _rows(code, weights, 0, height)
        totals = [[code.variable(scalar(0, FLOAT), weights.lane) for _ in weights.places] for _ in rows]
        with code.loop(weights.runs) as number:
            weights.prefetch(code, strip, number + _RUNS_AHEAD, level=1)
            arithmetic.add_run(code, weights, weights.run(code, strip, number), number, rows, totals)
        for i, own in enumerate(totals):
            code.store(*(Store(sums, i * weights.width + at, total.get()) for at, total in zip(weights.places, own)))
        with code.span(0, weights.rows, height) as row:
            weights.store(code, row, strip, sums, row * weights.width)
    units = volume(whole.kernel.batch) * whole.strips
    return costs.parts(units, units * height * whole.depth)


def many_rows(code: Emitter, arithmetic: Arithmetic, height: int) -> Dim:
    whole = arithmetic.weights
    width, length = whole.width, arithmetic.unpacked_length
    stretches = math.ceil(whole.runs / max(_STRETCH_BYTES // (4 * width * length), 1))
    runs, most = math.ceil(whole.runs / stretches), _BAND // height * height
    sums, unpacked = code.local(most * width, FLOAT), code.local(runs * length * width, FLOAT)
    bands = ceil_divide(whole.rows, most)
    with code.when(less_than(0, whole.rows)), whole.shared(code, bands, whole.strips) as (weights, (band, strip)):
        # Equal bands keep the threads' shares equal.
        size = code.named(ceil_divide(weights.rows, code.named(bands, MAX_SIZE) * height), most // height + 1) * height
        first = code.named(band * size, MAX_SIZE)
        count = code.named(Extremum(False, weights.rows - first, size), most + 1)
        with code.loop(size) as row:
            code.store(*(Store(sums, row * width + place, scalar(0, FLOAT)) for place in weights.places))
        with code.loop(ceil_divide(whole.runs, runs)) as number:
            start, taken = number * runs, code.remaining(whole.runs, number * runs, runs)
            stretch = Stretch(start, taken, unpacked, lambda run: weights.prefetch(code, strip, start + taken + run, 2))
            with code.loop(stretch.runs) as run:
                for place, each in zip(weights.places, weights.run(code, strip, stretch.first + run)):
                    for step, vector in enumerate(arithmetic.unpacked(each)):
                        code.store(Store(unpacked, (run * length + step) * width + place, vector.bitcast(FLOAT)))
            with code.loop(ceil_divide(count, height)) as tile:
                own = code.view(code.element(sums, tile * height * width), FLOAT, is_written=True)
                arithmetic.add_stretch(code, weights, stretch, _rows(code, weights, first + tile * height, height), own)
        with code.loop(count) as row:
            weights.store(code, first + row, strip, sums, row * width)
    strips = volume(whole.kernel.batch) * whole.strips
    return costs.parts(bands * strips, (whole.rows + 8) * strips * whole.depth // whole.bundle)


def _rows(code: Emitter, weights: PackedWeights, first: Dim, height: int) -> list[Dim]:
    """Rows past the end repeat the last."""
    later = (Extremum(False, first + i, weights.rows - 1) for i in range(1, height))
    return [code.named(row, weights.rows) for row in (first, *later)]
