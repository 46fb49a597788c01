"""Packed weights by a left operand that may be rounded: an earlier stage quantises it, for integer dot products.

Each run of a row gets a scale of its own. Its elements become int8, as in onnxruntime, where the machine can multiply
those by the codes, and else int16. Every number of rows adds in the same order, and so gives the same bits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.int4 import FLOAT, VECTORS, PackedWeights, Run
from ostinato._codegen.vector.int4_tiles import Stretch, Totals
from ostinato._codegen.vector.loops import Code, Instruction, Machine
from ostinato._codegen.vector.rowwise import reduce_row
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import round_even, where
from ostinato._ir.kernel import Buffer, QuantizedMatMul, Reduction, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr
from ostinato._symbolic.dim import Axis, Dim, power_of_two
from ostinato._symbolic.index import volume

INT = DType.int32
# A quantised run begins with two floats: its scale, and what the middle code, or else each unit of the weights' own
# zero point, adds to its product.
_STEP, _OFFSET, _ELEMENTS = range(3)
_ONES = 0x00010001


def dot_for(kernel: QuantizedMatMul, machine: Machine) -> Code | None:
    """The instruction that multiplies codes by a rounded operand, if there is one and rounding is allowed."""
    if not (kernel.rounds_left and machine.has_pair_dot):
        return None
    if machine.byte_dot == "all":
        return Code.BYTE_DOT
    if kernel.bits == 4 and machine.has_signed_dot:
        return Code.SIGNED_DOT
    # Eight steps of these cannot overflow an int16, and a run has no more.
    return Code.NIBBLE_DOT if kernel.bits == 4 and machine.has_nibble_dot else Code.PAIR_DOT


@dataclass(frozen=True)
class IntegerArithmetic:
    """`position` is that of the scratch buffer."""

    machine: Machine
    kernel: QuantizedMatMul
    dot: Code
    position: int

    @property
    def weights(self) -> PackedWeights:
        return PackedWeights(self.kernel, self.machine, 2 if self.dot is Code.PAIR_DOT else 4)

    @property
    def height(self) -> int:
        """Its sums take half the registers. A taller tile is no quicker, and wastes more on a few rows."""
        return power_of_two(self.machine.registers) // (2 * VECTORS)

    @property
    def rounded(self) -> Buffer:
        rows = volume(self.kernel.batch + self.kernel.rows)
        return Buffer(self.position, INT, self._start(self.weights, rows, 0), False)

    def round_left(self, code: Emitter) -> Dim:
        whole, rounded = self.weights, self.rounded
        member, dtype = Axis(whole.run_length, "member"), DType[f"int{32 // whole.bundle}"]
        most, unit = 2 ** (8 * dtype.itemsize - 1) - 1, 1 if self.kernel.zeros else self.kernel.middle
        with whole.shared(code, whole.rows, whole.runs) as (weights, (row, number)):
            x, start = weights.left(row, number * whole.run_length + member), self._start(weights, row, number)
            # As integers, magnitudes keep their order, and NaN is the greatest.
            (bits,) = reduce_row(code, [Reduction(INT, Op.MAX, (member,), abs(x).bitcast(INT))], (member,), None)
            peak = bits.bitcast(FLOAT)
            steps = round_even(x * code.fixed(where(peak > 1e-33, most / peak, 0))).astype(INT)
            kept = Store(code.view(code.element(rounded, start + _ELEMENTS), dtype), member, steps)
            (total,) = reduce_row(code, [Reduction(INT, Op.ADD, (member,), steps)], (member,), kept)
            step = peak * (1 / most)
            for place, value in (_STEP, step), (_OFFSET, (total * -unit).astype(FLOAT) * step):
                code.store(Store(rounded, start + place, value.bitcast(INT)))
        rows = volume(self.kernel.batch + self.kernel.rows)
        return costs.parts(rows * whole.runs, rows * whole.depth)

    def unpacked(self, run: Run) -> list[Expr]:
        return [*run.bundles, run.scale, *([] if run.zero is None else [run.zero])]

    @property
    def unpacked_length(self) -> int:
        return self.weights.run_length // self.weights.bundle + 1 + bool(self.kernel.zeros)

    def add_run(
        self, code: Emitter, weights: PackedWeights, runs: list[Run], number: Dim, rows: Sequence[Dim], totals: Totals
    ) -> None:
        starts = [self._start(weights, row, number) for row in rows]
        dots = [code.constant(0, INT)] * (len(rows) * len(runs))
        for step, bundles in enumerate(zip(*(run.bundles for run in runs))):
            dots = self._step(code, starts, step, bundles, dots)
        for total, term in zip(itertools.chain(*totals), self._terms(code, starts, runs, dots)):
            total.set(total.get() + term)

    def add_stretch(
        self, code: Emitter, weights: PackedWeights, stretch: Stretch, rows: Sequence[Dim], sums: Buffer
    ) -> None:
        """The float sums stay in memory, which leaves the registers to the integer ones.

        A run's steps are a loop, since LLVM would reorder them, if unrolled, until they spill.
        """
        places = [i * weights.width + place for i in range(len(rows)) for place in weights.places]
        length, steps = self.unpacked_length, weights.run_length // weights.bundle
        with code.loop(stretch.runs) as number:
            starts = [self._start(weights, row, stretch.first + number) for row in rows]

            def vectors(step: Dim) -> list[Expr]:
                return [read(stretch.unpacked, (number * length + step) * weights.width + at) for at in weights.places]

            stretch.prefetch(number)
            first = self._step(code, starts, 0, vectors(0), [code.constant(0, INT)] * len(places))
            dots = [code.variable(as_expr(dot, weights.lane), weights.lane) for dot in first]
            with code.span(1, steps, steps) as step:
                before = code.evaluate(*(dot.get() for dot in dots))
                for dot, after in zip(dots, self._step(code, starts, step, vectors(step), before)):
                    dot.set(as_expr(after, weights.lane))
            runs = [Run([], *factors) for factors in zip(*map(vectors, range(steps, length)))]
            terms = self._terms(code, starts, runs, code.evaluate(*(dot.get() for dot in dots)))
            for place, term in zip(places, terms):
                code.store(Store(sums, place, read(sums, place) + term))

    def _start(self, weights: PackedWeights, row: Dim, number: Dim) -> Dim:
        runs = (weights.point * weights.rows + row) * weights.runs + number
        return runs * (_ELEMENTS + weights.run_length // weights.bundle)

    def _step(
        self, code: Emitter, starts: Sequence[Dim], step: Dim, bundles: Sequence[Expr], dots: Sequence[Instruction]
    ) -> list[Instruction]:
        """Adds the products of one bundle to the integer sums of each row and each vector of columns."""
        codes, rounded = code.evaluate(*(each.bitcast(INT) for each in bundles)), self.rounded
        return [
            code.apply(self.dot, each, *code.evaluate(read(rounded, start + _ELEMENTS + step)), dot)
            for (start, each), dot in zip(itertools.product(starts, codes), dots)
        ]

    def _terms(
        self, code: Emitter, starts: Sequence[Dim], runs: Sequence[Run], dots: Sequence[Instruction]
    ) -> Iterator[Expr]:
        """What the integer sums of a run add to the result."""
        factors = [(code.fixed(run.scale), None if run.zero is None else code.fixed(run.zero)) for run in runs]
        rounded, lane = self.rounded, self.weights.lane
        for (start, (scale, zero)), dot in zip(itertools.product(starts, factors), dots):
            size, offset = (read(rounded, start + place).bitcast(FLOAT) for place in (_STEP, _OFFSET))
            if self.dot is Code.NIBBLE_DOT:
                dot = code.apply(Code.PAIR_DOT, dot, code.constant(_ONES, INT), code.constant(0, INT))
            offset = offset if zero is None else code.fixed(offset * zero)
            yield (as_expr(dot, lane).astype(FLOAT) * size + offset) * scale
