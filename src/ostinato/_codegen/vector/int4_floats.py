"""Packed weights by a left operand that may not be rounded: each weight becomes a float."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.int4 import FLOAT, VECTORS, PackedWeights, Run
from ostinato._codegen.vector.int4_tiles import Stretch, Totals
from ostinato._codegen.vector.loops import Machine
from ostinato._codegen.vector.nests import sweep
from ostinato._codegen.vector.tile import accumulate, tallest
from ostinato._ir.kernel import Buffer, QuantizedMatMul, Store
from ostinato._ir.scalar import Expr, scalar
from ostinato._records import dataclass
from ostinato._symbolic.dim import Dim


@dataclass(frozen=True)
class FloatArithmetic:
    machine: Machine
    kernel: QuantizedMatMul

    @property
    def weights(self) -> PackedWeights:
        return PackedWeights(self.kernel, self.machine, 1)

    @property
    def height(self) -> int:
        return tallest(self.machine.registers, VECTORS)

    def unpacked(self, run: Run) -> list[Expr]:
        offset = run.scale * (-self.kernel.middle if run.zero is None else -run.zero)
        return [each.astype(FLOAT) * run.scale + offset for each in run.bundles]

    @property
    def unpacked_length(self) -> int:
        return self.weights.run_length

    def add_run(
        self, code: Emitter, weights: PackedWeights, runs: list[Run], number: Dim, rows: Sequence[Dim], totals: Totals
    ) -> None:
        """A run is summed apart from the totals, so that neighbouring runs need not wait for one another."""
        parts = [[code.variable(scalar(0, FLOAT), weights.lane) for _ in runs] for _ in rows]
        for step, right in enumerate(zip(*map(self.unpacked, runs))):
            accumulate(code, parts, [weights.left(row, number * weights.run_length + step) for row in rows], right)
        for total, part in zip(itertools.chain(*totals), itertools.chain(*parts)):
            total.set(total.get() + part.get())

    def add_stretch(
        self, code: Emitter, weights: PackedWeights, stretch: Stretch, rows: Sequence[Dim], sums: Buffer
    ) -> None:
        places = [[i * weights.width + place for place in weights.places] for i in range(len(rows))]
        totals = [[code.variable(read(sums, place), weights.lane) for place in row] for row in places]
        with code.loop(stretch.count) as number:
            stretch.prefetch(number)
            for steps in sweep(code, weights.run_length, 1, 2):
                for step in (number * weights.run_length + each.start for each in steps):
                    left = [weights.left(row, stretch.first * weights.run_length + step) for row in rows]
                    right = [read(stretch.unpacked, step * weights.width + place) for place in weights.places]
                    accumulate(code, totals, left, right)
        for row, partial in zip(places, totals):
            code.store(*(Store(sums, place, total.get()) for place, total in zip(row, partial)))
