"""The sums of a tile of bytes, for each kind of dot-product instruction.

A step of depth takes a bundle of neighbouring elements from each row, and as many weights of each column.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.emitter import Emitter, MutableExpr, read
from ostinato._codegen.vector.loops import Code, Instruction, Machine, Type
from ostinato._codegen.vector.nests import Vector, vectors
from ostinato._codegen.vector.shuffles import shuffled
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer, Contraction, Read
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, scalar
from ostinato._symbolic.dim import Dim, known_factor
from ostinato._symbolic.index import loops, stride

INT = DType.int32
# 0x80 in each byte.
_SIGNS = -0x7F7F7F80


def bundle_of(kernel: Contraction, machine: Machine) -> int:
    """How many steps of depth one dot product takes."""
    left, right = kernel.left, kernel.right
    if not (machine.has_pair_dot and multiplies_bytes(kernel) and kernel.depth):
        return 1
    last = kernel.depth[-1]
    if stride(left.offset, last) != 1 or last in loops(left.mask):
        return 1
    is_small = machine.byte_dot == "small" and right.buffer.is_small and left.buffer.dtype is DType.uint8
    takes_four = machine.byte_dot == "all" or machine.has_signed_dot or is_small
    return math.gcd(known_factor(last.extent), 8 if machine.has_square_dot else 4 if takes_four else 2)


def spare_registers(bundle: int, dtype: DType, machine: Machine) -> int:
    """How many a tile needs besides its operands and sums, for a left operand of this type."""
    if bundle == 4 and _takes_signed(machine, dtype) != dtype.is_signed:
        return machine.registers // 5
    return machine.pair_dot_registers if bundle == 2 else bundle // 2


def multiplies_bytes(kernel: Contraction) -> bool:
    return kernel.left.buffer.dtype in (DType.uint8, DType.int8) and kernel.right.buffer.dtype is DType.int8


class PairSums:
    """Two elements at a step. The left operand has been widened to int16."""

    def __init__(self, code: Emitter, dtype: DType, rows: int, columns: Sequence[Vector]) -> None:
        self.code, self.columns, self.sums = code, columns, _zeros(code, rows, columns)

    def add(self, left: Sequence[Expr], weights: Buffer, start: Dim) -> None:
        code = self.code
        right = [
            code.pure(Code.LOAD_PAIRS, Type(INT, each.width), code.element(weights, start + each.start))
            for each in self.columns
        ]
        for totals, element in zip(self.sums, left):
            _add_dots(code, Code.PAIR_DOT, totals, _bundle(code, element, INT), right)

    def results(self) -> list[list[Expr]]:
        return [[total.get() for total in totals] for totals in self.sums]


class QuadSums:
    """Four elements at a step.

    Where the instruction takes a left operand of the other signedness, flipping the top bits moves each element by 128.
    One more row, of zeros that are flipped too, then sums what that adds to every result.
    """

    def __init__(self, code: Emitter, dtype: DType, rows: int, columns: Sequence[Vector]) -> None:
        is_signed = _takes_signed(code.machine, dtype)
        self.dot, self.flips = Code.SIGNED_DOT if is_signed else Code.BYTE_DOT, is_signed != dtype.is_signed
        self.code, self.columns, self.sums = code, columns, _zeros(code, rows + self.flips, columns)

    def add(self, left: Sequence[Expr], weights: Buffer, start: Dim) -> None:
        code = self.code
        right = code.evaluate(*(read(weights, start + each.places) for each in self.columns))
        signs = code.constant([_SIGNS] * self.columns[0].width, INT)
        for totals, element in zip(self.sums, left):
            word = _bundle(code, element, INT)
            _add_dots(code, self.dot, totals, code.apply(Op.XOR, word, signs) if self.flips else word, right)
        if self.flips:
            _add_dots(code, self.dot, self.sums[-1], signs, right)

    def results(self) -> list[list[Expr]]:
        rows = [[total.get() for total in totals] for totals in self.sums]
        return [[total - excess for total, excess in zip(row, rows[-1])] for row in rows[:-1]] if self.flips else rows


class SquareSums:
    """Eight elements at a step. A vector holds a square of sums, for two rows and two columns."""

    def __init__(self, code: Emitter, dtype: DType, rows: int, columns: Sequence[Vector]) -> None:
        self.code, self.dtype, self.rows, self.columns = code, dtype, rows, columns
        self.sums = _zeros(code, math.ceil(rows / 2), [*columns, *columns])

    def add(self, left: Sequence[Expr], weights: Buffer, start: Dim) -> None:
        code, pairs = self.code, vectors(start, 4 * len(self.columns), 2)
        right = [_as(code, INT, each) for each in code.evaluate(*(read(weights, pair.places) for pair in pairs))]
        for totals, upper, lower in zip(self.sums, left[::2], [*left[1::2], left[-1]]):
            both = code.pure(Code.PACK, Type(DType.int64, 2), *(_bundle(code, x, DType.int64) for x in (upper, lower)))
            _add_dots(code, Code.SQUARE_DOT, totals, _as(code, INT, both), right, self.dtype)

    def results(self) -> list[list[Expr]]:
        return [[self._result(row, column) for column in range(len(self.columns))] for row in range(self.rows)]

    def _result(self, row: int, column: int) -> Expr:
        code, squares = self.code, self.sums[row // 2][2 * column : 2 * column + 2]
        halves = [_as(code, DType.int64, each) for each in code.evaluate(*(square.get() for square in squares))]
        whole = shuffled(code, halves, [row % 2, 2 + row % 2])
        return as_expr(_as(code, INT, whole), self.columns[column].lane)


SUMS: dict[int, type[PairSums | QuadSums | SquareSums]] = {2: PairSums, 4: QuadSums, 8: SquareSums}


def _takes_signed(machine: Machine, dtype: DType) -> bool:
    return machine.has_signed_dot and (dtype is DType.int8 or machine.byte_dot == "none")


def _zeros(code: Emitter, rows: int, columns: Sequence[Vector]) -> list[list[MutableExpr]]:
    return [[code.variable(scalar(0, INT), each.lane) for each in columns] for _ in range(rows)]


def _bundle(code: Emitter, element: Expr, word: DType) -> Instruction:
    """The word that starts at an element. A row that is known to be padding has become a constant."""
    if not isinstance(element, Read):
        return code.constant(0, word)
    words = code.view(code.element(element.buffer, element.offset), word)
    return code.evaluate(Read(word, element.mask, words, 0))[0]


def _add_dots(
    code: Emitter,
    dot: Code,
    totals: Sequence[MutableExpr],
    left: Instruction,
    right: Sequence[Instruction],
    detail: DType | None = None,
) -> None:
    for total, each in zip(totals, right):
        operands = code.splat(left, each.type.lanes), each, *code.evaluate(total.get())
        total.set(as_expr(code.pure(dot, each.type, *operands, detail=detail), total.lane))


def _as(code: Emitter, dtype: DType, vector: Instruction) -> Instruction:
    """The same register, in lanes of another width."""
    return code.pure(Op.BITCAST, Type(dtype, code.machine.lanes(dtype)), vector)
