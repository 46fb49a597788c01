"""The microkernel of a contraction: a few rows by a panel of columns, whose sums stay in registers.

For each step of depth a tile loads the panel's vectors, and broadcasts one element of each row straight from the left
operand. A convolution makes no copy of its windows.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add

from ostinato._codegen.vector.dots import SUMS
from ostinato._codegen.vector.emitter import Emitter, MutableExpr, read
from ostinato._codegen.vector.loops import Instruction
from ostinato._codegen.vector.nests import Vector, merged, nest, sweep
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Axes, Buffer, Read, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, masked, scalar
from ostinato._symbolic.dim import Axis, Dim, Extremum, always, at_most, bounds, known_factor, less_than
from ostinato._symbolic.index import extents, loops, point_at, ravel, stride, volume
from ostinato._symbolic.term import substitute

Prefetch = Callable[[Dim], None]

_MOST_ZEROS = 1 << 16
# It takes this many independent sums to hide the latency of a multiply-add.
_CHAINS = 8


def tallest(registers: int, vectors: int) -> int:
    """The most rows for a tile, which holds its sums, its columns' vectors and one broadcast in registers.

    Each row may also need an address register.
    """
    return min((registers - 1) // vectors - 1, 8)


def accumulate(
    code: Emitter, sums: Sequence[Sequence[MutableExpr]], left: Sequence[Expr], right: Sequence[Expr]
) -> None:
    right = [code.fixed(each) for each in right]
    for totals, element in zip(sums, left):
        for total, each in zip(totals, right):
            total.add_product(element, each)


@dataclass(frozen=True)
class Tile:
    """`weights` is one panel and `sums` takes the result: both have rows of `width` elements.

    Where the condition `adds` holds, the result is added to what is there. A step of depth takes `bundle`
    elements of each operand. `prefetch` is called at each step.
    """

    code: Emitter
    left: Read
    rows: Axes
    depth: Axes
    weights: Buffer
    sums: Buffer
    adds: Dim
    width: int
    columns: Sequence[Vector]
    bundle: int
    prefetch: Prefetch

    def multiply(self, first: Dim, height: int, is_full: bool, is_remainder: bool) -> None:
        """Unless the tile `is_full`, it may reach past the last row. A remainder is too rare to be compiled twice."""
        code = self.code
        index = {axis: self._named(place, axis) for axis, place in point_at(first, self.rows).items()}
        conditions = [] if is_remainder else self._interior(index, height)
        is_interior = code.holds(conditions)
        if is_interior:
            last, unmasked = self.rows[-1], dataclasses.replace(self.left, mask=())
            with code.branch(is_interior):
                self.sum(unmasked, [index | {last: index[last] + i} for i in range(height)])
        with code.branch(is_interior and code.apply(Op.NOT, is_interior)):
            self.sum(self.left, self._indices(index, first, height, is_full))

    def _named(self, place: Dim, axis: Axis) -> Dim:
        return place if len(self.rows) == 1 else self.code.named(place, axis.extent)

    def _interior(self, index: dict[Axis, Dim], height: int) -> list[Dim]:
        """Conditions for the tile to lie in one image row without padding. Empty if that is not worth a branch."""
        if not self.rows or (len(self.rows) == 1 and not self.left.mask):
            return []
        last = self.rows[-1]
        if bounds(last.extent)[1] < 3 * height or always(less_than(volume(self.rows), 8 * height)):
            return []
        spans = {last: (index[last], index[last] + height - 1)} | {axis: (0, axis.extent - 1) for axis in self.depth}
        conditions = [at_most(index[last] + height, last.extent)]
        for condition in self.left.mask:
            steps = {axis: stride(condition, axis) for axis in spans}
            if not all(isinstance(step, int) for step in steps.values()):
                return []
            worst = {axis: spans[axis][isinstance(step, int) and step < 0] for axis, step in steps.items()}
            conditions.append(substitute(condition, index | worst))
        return conditions

    def _indices(self, index: dict[Axis, Dim], first: Dim, height: int, is_full: bool) -> list[dict[Axis, Dim]]:
        """Rows past the end repeat the last."""
        last, indices = volume(self.rows) - 1, [index]
        for i in range(1, height):
            if len(self.rows) > 1:
                advances = None if is_full else self.code.holds([at_most(first + i, last)])
                indices.append(_following(self.code, indices[-1], advances))
            else:
                indices.append(dict.fromkeys(self.rows, first + i if is_full else Extremum(False, first + i, last)))
        return indices

    def sum(self, left: Read, indices: Sequence[dict[Axis, Dim]]) -> None:
        """Multiplies the rows at some indices."""
        code = self.code
        depth, left = merged(self.depth, left)
        taps, inner = depth[:-1], depth[-1] if depth else Axis(1, "step")
        unroll = _unroll(inner.extent, len(indices) * len(self.columns))
        sums = (
            _PlainSums(code, left.dtype, len(indices), self.columns, unroll)
            if self.bundle == 1
            else SUMS[self.bundle](code, self.left.buffer.dtype, len(indices), self.columns)
        )
        with nest(code, taps) as tap:
            rows, any_inside = _unpadded(code, [substitute(left, index | tap) for index in indices], inner)
            first = ravel(list(tap.values()), extents(taps)) * inner.extent
            with code.branch(any_inside):
                for steps in sweep(code, inner.extent, 1, unroll):
                    for step in steps:
                        self.prefetch(first + step.start)
                        sums.add(substitute(rows, {inner: step.start}), self.weights, (first + step.start) * self.width)
        for row, totals in enumerate(sums.results()):
            for each, total in zip(self.columns, totals):
                place = row * self.width + each.places
                code.store(Store(self.sums, place, total + masked(read(self.sums, place), (self.adds,))))


class _PlainSums:
    """One element at a step. A short tile gives each of its unrolled steps sums of its own."""

    def __init__(self, code: Emitter, dtype: DType, rows: int, columns: Sequence[Vector], unroll: int) -> None:
        copies, zero = unroll if dtype.is_float and rows * len(columns) < _CHAINS else 1, scalar(0, dtype)
        self.code, self.columns = code, columns
        self.copies = [
            [[code.variable(zero, each.lane) for each in columns] for _ in range(rows)] for _ in range(copies)
        ]
        self._turns = itertools.cycle(self.copies)

    def add(self, left: Sequence[Expr], weights: Buffer, start: Dim) -> None:
        accumulate(self.code, next(self._turns), left, [read(weights, start + each.places) for each in self.columns])

    def results(self) -> list[list[Expr]]:
        return [[reduce(add, (each.get() for each in own)) for own in zip(*rows)] for rows in zip(*self.copies)]


def _unroll(extent: Dim, products: int) -> int:
    if isinstance(extent, int) and extent <= 4:
        return max(extent, 1)
    if products <= 3 and known_factor(extent) % 4 == 0:
        return 4
    return 2 if products <= 12 and known_factor(extent) % 2 == 0 else 1


def _following(code: Emitter, index: dict[Axis, Dim], advances: Instruction | None) -> dict[Axis, Dim]:
    """The next index in row-major order, found without dividing."""
    outermost = next(iter(index))
    carry = code.convert(advances, code.machine.index) if advances else code.index(1)
    following = dict(index)
    for axis in reversed(index):
        place = code.apply(Op.ADD, code.index(index[axis]), carry)
        if axis is not outermost:
            wraps = code.apply(Op.EQUAL, place, code.index(axis.extent))
            place, carry = code.apply(Op.SELECT, wraps, code.index(0), place), code.convert(wraps, code.machine.index)
        following[axis] = code.counter(axis.extent, place)
    return following


def _unpadded(code: Emitter, rows: Sequence[Expr], inner: Axis) -> tuple[tuple[Expr, ...], Instruction | None]:
    """Hoists padding out of the inner loop, by pointing padded rows at zeros. Also tests if any row is unpadded."""
    sources, insides = [], []
    for row in rows:
        if isinstance(row, Read):
            conditions = [each for each in row.mask if inner not in loops([each])]
            insides.append(inside := code.holds(conditions))
            row = _redirected(code, row, inner, conditions, inside) if inside else row
        sources.append(row)
    tests = [each for each in insides if each]
    any_inside = reduce(partial(code.apply, Op.OR), tests) if tests and len(tests) == len(insides) else None
    return tuple(sources), any_inside


def _redirected(code: Emitter, row: Read, inner: Axis, conditions: Sequence[Dim], inside: Instruction) -> Read:
    step = stride(row.offset, inner)
    if step is None or bounds(step)[0] < 0:
        return row
    if (bounds(step * inner.extent)[1] + 4) * row.buffer.dtype.itemsize > _MOST_ZEROS:
        return row
    start = code.element(row.buffer, row.offset - step * inner)
    source = code.view(code.apply(Op.SELECT, inside, start, code.zeros(_MOST_ZEROS)), row.buffer.dtype)
    return Read(row.dtype, tuple(each for each in row.mask if each not in conditions), source, step * inner)
