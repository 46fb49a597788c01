"""Lowers Dims: indices, conditions, addresses and the bounds of loops.

A kernel's axes are replaced by Dims over loop counters and a `Lane`. The algebra of Dims then shows which accesses are
contiguous and which masks are decided.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import ClassVar

import numpy as np

from ostinato._codegen.vector.builder import Builder
from ostinato._codegen.vector.loops import ADDRESS, SIZES, Code, Instruction, Machine, Type
from ostinato._dtypes import DType
from ostinato._ir.kernel import Size
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Computed, Expr
from ostinato._symbolic.dim import (
    Atom,
    Axis,
    Dim,
    Extremum,
    Order,
    Position,
    Quotient,
    Terms,
    always,
    bounds,
    known_factor,
    less_than,
    terms,
    without_constant,
)
from ostinato._symbolic.term import Term, first_leaf

_SMALL = 2**30


class Lane(Axis):
    """The index within a vector of `width` lanes. Only the first `extent` are live, and there is at least one."""

    width: int


class Counter(Position):
    """An index that is in a register. Each kernel numbers its own from 0, so what is proved for one serves the next."""

    is_leaf: ClassVar[bool] = True
    number: int

    def _order(self) -> Order:
        return "~", 0, self.number, 0


def lane_of(value: object) -> Lane | None:
    return first_leaf(value, Lane)


def has_lane(value: object) -> bool:
    return lane_of(value) is not None


class Indexer(Builder):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.known: dict[Term, Instruction] = {}
        self._rows: dict[tuple[Instruction, Terms, int], Instruction] = {}
        self._counters: dict[tuple[Dim, Instruction], Counter] = {}
        self._registers: dict[Atom, Instruction] = {}

    def forget(self) -> None:
        self.known.clear()
        self._rows.clear()

    def evaluate(self, *values: Expr) -> list[Instruction]:
        raise NotImplementedError

    def index(self, dim: Dim) -> Instruction:
        """A vector of indices is of int32 where that is enough."""
        low, high = bounds(dim)
        is_narrow = low > -2 * _SMALL and high < 2 * _SMALL and has_lane(dim)
        return self._sum(terms(dim), DType.int32 if is_narrow else self.machine.index)

    def counter(self, extent: Dim, value: Instruction) -> Counter:
        """A scalar as an opaque Dim, of which only the extent is known."""
        counter = self._counters.setdefault((extent, value), Counter(extent, len(self._counters)))
        self._registers[counter] = value
        return counter

    def named(self, dim: Dim, extent: Dim) -> Dim:
        """Computes a scalar index here, and returns an opaque Dim of which only the extent is known."""
        return dim if isinstance(dim, int) else self.counter(extent, self.index(dim))

    def remaining(self, extent: Dim, start: Dim, most: int) -> Dim:
        """`min(extent - start, most)`, the length of one block of an axis, in a form that keeps its known factor."""
        factor = math.gcd(known_factor(extent), most)
        if bounds(extent)[1] <= most or factor == most:
            return extent if bounds(extent)[1] <= most else most
        return self.named(Extremum(False, (extent - start) // factor, most // factor), most // factor + 1) * factor

    def address(self, base: Instruction, offset: Dim, itemsize: int) -> Instruction:
        """Adds the outer loops' terms first, so that they are hoisted out of the inner loops, and the constant last."""
        varying, constant = without_constant(offset)
        if (row := self._rows.get(key := (base, varying, itemsize))) is None:
            for part in self._parts(varying, self.machine.index):
                base = self._advanced(base, part, itemsize)
            row = self._rows[key] = base
        return self._advanced(row, self.constant(constant, self.machine.index), itemsize) if constant else row

    def _advanced(self, base: Instruction, steps: Instruction, itemsize: int) -> Instruction:
        return self.pure(Code.ADVANCE, ADDRESS, base, steps, detail=itemsize)

    def holds(self, mask: Iterable[Dim]) -> Instruction | None:
        """Whether all the conditions hold, or None if there are none."""
        return self.all_of(map(self._condition, mask)) if mask else None

    def all_of(self, conditions: Iterable[Instruction | None]) -> Instruction | None:
        if not (present := list(filter(None, conditions))):
            return None
        present.sort(key=lambda each: (each.type.lanes, each.depth))
        return reduce(lambda a, b: self.apply(Op.AND, a, b), present)

    def live(self, lane: Lane | None) -> Instruction | None:
        if lane is None or lane.extent == lane.width:
            return None
        return self.apply(Op.LESS, self._atom(lane), self.convert(self.index(lane.extent), DType.int32))

    @contextmanager
    def when(self, *mask: Dim) -> Iterator[None]:
        with self.branch(self.holds(condition for condition in mask if not always(condition))):
            yield

    @contextmanager
    def loop(self, extent: Dim) -> Iterator[Dim]:
        with self.when(less_than(0, extent)), self.span(0, extent, extent) as counter:
            yield counter

    @contextmanager
    def span(self, start: Dim, stop: Dim, extent: Dim) -> Iterator[Dim]:
        """A loop that is known not to be empty, over a part of `range(extent)`."""
        if bounds(extent)[1] <= 1:
            yield 0
        else:
            with self.repeat(self.index(start), self.index(stop)) as counter:
                yield self.counter(extent, counter)

    def _condition(self, condition: Dim) -> Instruction:
        """Compares the part that changes most often with the rest, which can then be hoisted or stay scalar."""
        dtype = self.machine.index
        varying = tuple(term for term in terms(condition) if has_lane(term[0]))
        negated = tuple((factors, -c) for factors, c in terms(condition) if (factors, c) not in varying)
        if not varying:
            constant = dict(negated).get((), 0)
            rest = self._sum(terms(condition + constant), dtype)
            return self.apply(Op.LESS_EQUAL, self.constant(constant, dtype), rest)
        least = self._sum(negated, dtype)
        if sum(abs(c) * _magnitude(factors) for factors, c in varying) < _SMALL:
            least = self.apply(Op.MAX, least, self.constant(-_SMALL, dtype))
            least = self.convert(self.apply(Op.MIN, least, self.constant(_SMALL, dtype)), DType.int32)
        return self.apply(Op.LESS_EQUAL, least, self._sum(varying, least.type.dtype))

    def _sum(self, summands: Terms, dtype: DType) -> Instruction:
        parts = self._parts(summands, dtype)
        return reduce(lambda a, b: self.apply(Op.ADD, a, b), parts) if parts else self.constant(0, dtype)

    def _parts(self, summands: Terms, dtype: DType) -> list[Instruction]:
        products = [self._product(factors, coefficient, dtype) for factors, coefficient in summands]
        if len(products) > 1:
            products.sort(key=lambda part: (part.code is Code.CONSTANT, part.type.lanes, part.depth))
        return products

    def _product(self, factors: tuple[Atom, ...], coefficient: int, dtype: DType) -> Instruction:
        if not factors:
            return self.constant(coefficient, dtype)
        if len(factors) == 1:
            value = self.convert(self._atom(factors[0]), dtype)
            return value if coefficient == 1 else self.apply(Op.MULTIPLY, self.constant(coefficient, dtype), value)
        values = [self.convert(self._atom(factor), dtype) for factor in factors]
        if coefficient != 1:
            values.insert(0, self.constant(coefficient, dtype))
        values.sort(key=lambda value: (value.type.lanes, value.depth))
        return reduce(lambda a, b: self.apply(Op.MULTIPLY, a, b), values)

    def _atom(self, atom: Atom) -> Instruction:
        if type(atom) is Counter:
            return self._registers[atom]
        if (value := self.known.get(atom)) is None:
            value = self.known[atom] = self._compound(atom)
        return value

    def _compound(self, atom: Atom) -> Instruction:
        match atom:
            case Size(position):
                table = self.pure(Code.ARGUMENT, ADDRESS, detail=SIZES)
                return self.pure(Code.LOAD, Type(DType.int32), self.address(table, position, 4))
            case Lane(width=width):
                return self.constant(np.arange(width), DType.int32)
            case Computed(_, value):
                return self.evaluate(value)[0]
            case Extremum(greatest, first, second):
                return self.apply(Op.MAX if greatest else Op.MIN, *self._alike(first, second))
            case Quotient(dividend, divisor) if always(dividend):
                operands = self._alike(dividend, divisor)
                dtype = operands[0].type.dtype
                unsigned = (self.convert(operand, DType[f"u{dtype}"], Op.BITCAST) for operand in operands)
                return self.convert(self.apply(Op.DIVIDE, *unsigned), dtype, Op.BITCAST)
            case Quotient(dividend, divisor):
                operands = self._alike(dividend, divisor)
                dtype = operands[0].type.dtype
                rounded_up = self.apply(Op.LESS, self.apply(Op.REMAINDER, *operands), self.constant(0, dtype))
                return self.apply(Op.SUBTRACT, self.apply(Op.DIVIDE, *operands), self.convert(rounded_up, dtype))
        raise TypeError(f"{atom} is not bound in this kernel")

    def _alike(self, *dims: Dim) -> list[Instruction]:
        """Indices in one type that holds them all."""
        is_narrow = has_lane(dims) and all(max(map(abs, bounds(dim))) < 2 * _SMALL for dim in dims)
        return [self._sum(terms(dim), DType.int32 if is_narrow else self.machine.index) for dim in dims]


def _magnitude(factors: tuple[Atom, ...]) -> int:
    return reduce(lambda size, atom: size * max(map(abs, atom.range)), factors, 1)
