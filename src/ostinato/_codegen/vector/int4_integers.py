"""Packed weights by a left operand that may be rounded: an earlier stage quantises it, for integer dot products.

Each run of a row gets a scale of its own. Its elements become int8, as in onnxruntime, where the machine can multiply
those by the codes, and else int16. Every number of rows adds in the same order, and so gives the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.emitter import Emitter, as_expr, read
from ostinato._codegen.vector.int4 import FLOAT, VECTORS, PackedWeights, Run
from ostinato._codegen.vector.int4_tiles import Stretch
from ostinato._codegen.vector.loops import Code, Machine
from ostinato._codegen.vector.rowwise import reduce_row
from ostinato._codegen.vector.tile import tallest
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import round_even, where
from ostinato._ir.kernel import Buffer, QuantizedMatMul, Reduction, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, scalar
from ostinato._symbolic.dim import Axis, Dim
from ostinato._symbolic.index import volume

INT = DType.int32
# A quantised run begins with two floats: its scale, and what each unit of zero point adds to its product.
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
    few = 4

    @property
    def weights(self) -> PackedWeights:
        return PackedWeights(self.kernel, self.machine.lanes(), 2 if self.dot is Code.PAIR_DOT else 4)

    @property
    def height(self) -> int:
        return tallest(self.machine.registers - 1, VECTORS)

    @property
    def rounded(self) -> Buffer:
        return Buffer(
            self.position, INT, self._start(self.weights, volume(self.kernel.batch + self.kernel.rows), 0), False
        )

    def round_left(self, code: Emitter) -> Dim:
        whole, rounded = self.weights, self.rounded
        member, dtype = Axis(whole.run_length, "member"), DType[f"int{32 // whole.bundle}"]
        most, unit = 2 ** (8 * dtype.itemsize - 1) - 1, 1 if self.kernel.zeros else self.kernel.middle
        with whole.shared(code, whole.rows, whole.runs) as (weights, (row, number)):
            x, start = weights.left(row, number * whole.run_length + member), self._start(weights, row, number)
            (peak,) = reduce_row(code, [Reduction(FLOAT, Op.MAX, (member,), abs(x))], (member,), None)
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

    def sum_strip(self, code: Emitter, weights: PackedWeights, strip: Dim, rows: Sequence[Dim], sums: Buffer) -> None:
        places = [i * weights.width + place for i in range(len(rows)) for place in weights.places]
        totals = [code.variable(scalar(0, FLOAT), weights.lane) for _ in places]
        with code.loop(weights.runs) as number:
            for total, term in zip(totals, self._terms(code, weights, weights.run(code, strip, number), rows, number)):
                total.set(total.get() + term)
        code.store(*(Store(sums, place, total.get()) for place, total in zip(places, totals)))

    def add_stretch(
        self, code: Emitter, weights: PackedWeights, stretch: Stretch, rows: Sequence[Dim], sums: Buffer
    ) -> None:
        """The integer sums take all the registers, so the float ones stay in memory."""
        places = [i * weights.width + place for i in range(len(rows)) for place in weights.places]
        length, count = self.unpacked_length, weights.run_length // weights.bundle

        def run(number: Dim, place: Dim) -> Run:
            each = [read(stretch.unpacked, (number * length + step) * weights.width + place) for step in range(length)]
            return Run([x.bitcast(INT) for x in each[:count]], each[count], each[-1] if self.kernel.zeros else None)

        with code.loop(stretch.count) as number:
            runs = [run(number, place) for place in weights.places]
            for place, term in zip(places, self._terms(code, weights, runs, rows, stretch.first + number)):
                code.store(Store(sums, place, read(sums, place) + term))

    def _start(self, weights: PackedWeights, row: Dim, number: Dim) -> Dim:
        runs = (weights.point * weights.rows + row) * weights.runs + number
        return runs * (_ELEMENTS + weights.run_length // weights.bundle)

    def _terms(
        self, code: Emitter, weights: PackedWeights, runs: Sequence[Run], rows: Sequence[Dim], number: Dim
    ) -> Iterator[Expr]:
        """What one run adds to the sum of each row and each vector of columns."""
        rounded, starts = self.rounded, [self._start(weights, row, number) for row in rows]
        zero = code.constant(0, INT)
        dots = [[zero] * len(runs) for _ in rows]
        for step, bundles in enumerate(zip(*(run.bundles for run in runs))):
            codes = code.evaluate(*bundles)
            for start, own in zip(starts, dots):
                (elements,) = code.evaluate(read(rounded, start + _ELEMENTS + step))
                own[:] = [code.apply(self.dot, each, elements, dot) for each, dot in zip(codes, own)]
        factors = [(code.fixed(run.scale), None if run.zero is None else code.fixed(run.zero)) for run in runs]
        for start, own in zip(starts, dots):
            size, offset = (code.fixed(read(rounded, start + place).bitcast(FLOAT)) for place in (_STEP, _OFFSET))
            for (scale, point), dot in zip(factors, own):
                if self.dot is Code.NIBBLE_DOT:
                    dot = code.apply(Code.PAIR_DOT, dot, code.constant(_ONES, INT), zero)
                addend = offset if point is None else code.fixed(offset * point)
                yield (as_expr(dot, weights.lane).astype(FLOAT) * size + addend) * scale
