"""Packed weights by a left operand that may not be rounded: each weight becomes a float."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.int4 import FLOAT, VECTORS, PackedWeights, Run
from ostinato._codegen.vector.int4_tiles import Stretch
from ostinato._codegen.vector.loops import Machine
from ostinato._codegen.vector.nests import sweep
from ostinato._codegen.vector.tile import accumulate, tallest
from ostinato._ir.kernel import Buffer, QuantizedMatMul, Store
from ostinato._ir.scalar import Expr, scalar
from ostinato._symbolic.dim import Dim


@dataclass(frozen=True)
class FloatArithmetic:
    machine: Machine
    kernel: QuantizedMatMul
    few = 2

    @property
    def weights(self) -> PackedWeights:
        return PackedWeights(self.kernel, self.machine.lanes(), 1)

    @property
    def height(self) -> int:
        return tallest(self.machine.registers, VECTORS)

    def unpacked(self, run: Run) -> list[Expr]:
        offset = run.scale * (-self.kernel.middle if run.zero is None else -run.zero)
        return [each.astype(FLOAT) * run.scale + offset for each in run.bundles]

    @property
    def unpacked_length(self) -> int:
        return self.weights.run_length

    def sum_strip(self, code: Emitter, weights: PackedWeights, strip: Dim, rows: Sequence[Dim], sums: Buffer) -> None:
        # One row needs two sets of sums, to hide the latency of adding.
        zero, sets = scalar(0, FLOAT), range(self.few // len(rows))
        chains = [[[code.variable(zero, weights.lane) for _ in weights.places] for _ in rows] for _ in sets]
        with code.loop(weights.runs) as number:
            steps = enumerate(zip(*map(self.unpacked, weights.run(code, strip, number))))
            for (step, right), totals in zip(steps, itertools.cycle(chains)):
                accumulate(code, totals, [weights.left(row, number * weights.run_length + step) for row in rows], right)
        for i, (j, place) in itertools.product(range(len(rows)), enumerate(weights.places)):
            code.store(Store(sums, i * weights.width + place, reduce(add, (each[i][j].get() for each in chains))))

    def add_stretch(
        self, code: Emitter, weights: PackedWeights, stretch: Stretch, rows: Sequence[Dim], sums: Buffer
    ) -> None:
        places = [[i * weights.width + place for place in weights.places] for i in range(len(rows))]
        totals = [[code.variable(read(sums, place), weights.lane) for place in row] for row in places]
        for steps in sweep(code, stretch.count * weights.run_length, 1, 2):
            for step in steps:
                left = [weights.left(row, stretch.first * weights.run_length + step.start) for row in rows]
                right = [read(stretch.unpacked, step.start * weights.width + place) for place in weights.places]
                accumulate(code, totals, left, right)
        for row, partial in zip(places, totals):
            code.store(*(Store(sums, place, total.get()) for place, total in zip(row, partial)))
