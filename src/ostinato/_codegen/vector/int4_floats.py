"""Packed weights by a left operand that may not be rounded: each weight becomes a float."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.int4 import FLOAT, VECTORS, PackedWeights, Run
from ostinato._codegen.vector.int4_tiles import Stretch, Totals
from ostinato._codegen.vector.loops import Machine
from ostinato._codegen.vector.nests import sweep
from ostinato._codegen.vector.rowwise import reduce_row
from ostinato._codegen.vector.tile import accumulate, tallest
from ostinato._dataclasses import dataclass
from ostinato._ir.kernel import Buffer, QuantizedMatMul, Reduction, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, scalar
from ostinato._symbolic.dim import Axis, Dim
from ostinato._symbolic.term import substitute

# Independent sums, to hide the latency of adding. More would spill.
_CHAINS = 4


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
        return [(each.astype(FLOAT) - self._zero(run)) * run.scale for each in run.bundles]

    @property
    def unpacked_length(self) -> int:
        return self.weights.run_length

    def add_run(
        self, code: Emitter, weights: PackedWeights, runs: list[Run], number: Dim, rows: Sequence[Dim], totals: Totals
    ) -> None:
        """Multiplies by the bare codes, and applies the zero point and the scale to the run's sum."""
        zero, member = scalar(0, FLOAT), Axis(weights.run_length, "member")
        left = [weights.left(row, number * weights.run_length + member) for row in rows]
        sets = range(_CHAINS // (len(rows) * len(runs)))
        parts = [[[code.variable(zero, weights.lane) for _ in runs] for _ in rows] for _ in sets]
        for (step, codes), sums in zip(enumerate(zip(*(run.bundles for run in runs))), itertools.cycle(parts)):
            accumulate(code, sums, substitute(tuple(left), {member: step}), [each.astype(FLOAT) for each in codes])
        for i, x in enumerate(left):
            (whole,) = reduce_row(code, [Reduction(FLOAT, Op.ADD, (member,), x)], (member,), None)
            for j, run in enumerate(runs):
                centred = sum((each[i][j].get() for each in parts), whole * -self._zero(run))
                totals[i][j].set(totals[i][j].get() + centred * run.scale)

    def _zero(self, run: Run) -> Expr:
        return scalar(self.kernel.middle, FLOAT) if run.zero is None else run.zero

    def add_stretch(
        self, code: Emitter, weights: PackedWeights, stretch: Stretch, rows: Sequence[Dim], sums: Buffer
    ) -> None:
        places = [[i * weights.width + place for place in weights.places] for i in range(len(rows))]
        totals = [[code.variable(read(sums, place), weights.lane) for place in row] for row in places]
        with code.loop(stretch.runs) as number:
            stretch.prefetch(number)
            for steps in sweep(code, weights.run_length, 1, 2):
                for step in (number * weights.run_length + each.start for each in steps):
                    left = [weights.left(row, stretch.first * weights.run_length + step) for row in rows]
                    right = [read(stretch.unpacked, step * weights.width + place) for place in weights.places]
                    accumulate(code, totals, left, right)
        for row, partial in zip(places, totals):
            code.store(*(Store(sums, place, total.get()) for place, total in zip(row, partial)))
