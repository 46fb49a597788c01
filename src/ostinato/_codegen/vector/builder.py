"""Builds the vector-loop form, with value numbering and loop-invariant code motion as instructions are added.

A printer then needs no optimiser, which would take longer than all the rest of a compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field

import numpy as np
from numpy.typing import ArrayLike

from ostinato._codegen.vector.loops import ADDRESS, NOTHING, Block, Code, If, Instruction, Loop, Machine, Type
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.operators import COMPARISONS, Op

_MAY_FAULT = frozenset({Code.LOAD, Code.LOAD_PAIRS, Code.GATHER, Code.STORE})


@dataclass
class _Scope:
    block: Block
    is_loop: bool
    added: list[tuple[object, ...]] = field(default_factory=list)


class Builder:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.body: Block = []
        self._scopes = [_Scope(self.body, is_loop=False)]
        self._depths: dict[Instruction, int] = {}
        self._available: dict[tuple[object, ...], Instruction] = {}
        self._integers: dict[tuple[int, DType], Instruction] = {}

    def depth(self, value: Instruction) -> int:
        """How many loops and conditionals enclose a value."""
        return self._depths[value]

    def pure(self, code: Op | Code, type: Type, *operands: Instruction, detail: object = None) -> Instruction:
        """Adds an instruction whose result depends on its operands alone."""
        key = code, type, operands, detail
        if (instruction := self._available.get(key)) is not None:
            return instruction
        depth = self._lifted(max(map(self._depths.__getitem__, operands)), code in _MAY_FAULT) if operands else 0
        instruction = self._available[key] = self._place(Instruction(code, type, operands, detail), depth)
        self._scopes[depth].added.append(key)
        return instruction

    def ordered(self, code: Code, *operands: Instruction, type: Type = NOTHING, detail: object = None) -> Instruction:
        """Adds an instruction that is neither merged nor hoisted."""
        return self._place(Instruction(code, type, operands, detail), len(self._scopes) - 1)

    def constant(self, values: ArrayLike, dtype: DType) -> Instruction:
        if type(values) is not int:
            return self._constant(values, dtype)
        if (values, dtype) not in self._integers:
            self._integers[values, dtype] = self._constant(values, dtype)
        return self._integers[values, dtype]

    def _constant(self, values: ArrayLike, dtype: DType) -> Instruction:
        array = np.asarray(values).astype(dtype.numpy)
        return self.pure(Code.CONSTANT, Type(dtype, array.size), detail=array.tobytes())

    def splat(self, value: Instruction, lanes: int) -> Instruction:
        if value.type.lanes != 1 or lanes <= 1:
            return value
        if value.code is Code.CONSTANT:
            return self.pure(Code.CONSTANT, Type(value.type.dtype, lanes), detail=value.detail * lanes)
        return self.pure(Code.SPLAT, Type(value.type.dtype, lanes), value)

    def apply(self, code: Op | Code, *operands: Instruction) -> Instruction:
        """An operation lane by lane, on any mix of scalars and vectors."""
        last = operands[-1].type
        lanes = max([operand.type.lanes for operand in operands])
        if lanes > 1:
            operands = tuple([each if each.type.lanes == lanes else self.splat(each, lanes) for each in operands])
        if code in COMPARISONS:
            return self.pure(code, Type(DType.bool, lanes), *operands)
        return self.pure(code, last if last.lanes == lanes or last == ADDRESS else Type(last.dtype, lanes), *operands)

    def convert(self, value: Instruction, dtype: DType, op: Op = Op.CAST) -> Instruction:
        return value if value.type.dtype is dtype else self.pure(op, Type(dtype, value.type.lanes), value)

    def reduce(self, op: Op, value: Instruction) -> Instruction:
        return value if value.type.lanes == 1 else self.pure(Code.REDUCE, Type(value.type.dtype), value, detail=op)

    @contextmanager
    def repeat(self, start: Instruction, stop: Instruction) -> Iterator[Instruction]:
        loop = Loop(Instruction(Code.COUNTER, start.type), start, stop)
        self._depths[loop.counter] = len(self._scopes)
        with self._inside(loop):
            yield loop.counter

    def repeat_while(self, limit: int, iteration: Callable[[], Instruction]) -> None:
        """Repeats what `iteration` adds while the scalar that it gives holds: from 1 to `limit` times."""
        start, stop = (self.constant(each, self.machine.index) for each in (0, limit))
        loop = Loop(Instruction(Code.COUNTER, start.type), start, stop)
        with self._inside(loop):
            loop.proceeds = iteration()

    @contextmanager
    def branch(self, condition: Instruction | None) -> Iterator[None]:
        """Runs what is added inside only if a scalar condition holds. None always holds."""
        if condition is None:
            yield
        else:
            with self._inside(If(condition)):
                yield

    def forget(self) -> None:
        """Called whenever a value that was computed earlier may have gone out of scope or changed."""

    @contextmanager
    def _inside(self, statement: Loop | If) -> Iterator[None]:
        self.forget()
        self._scopes.append(_Scope(statement.body, isinstance(statement, Loop)))
        yield
        for key in self._scopes.pop().added:
            del self._available[key]
        self._scopes[-1].block.append(statement)
        self.forget()

    def _lifted(self, depth: int, may_fault: bool) -> int:
        """The scope for an instruction whose operands are ready at `depth`. It leaves an `If` only to leave a loop."""
        if may_fault:
            depth = max(depth, *(index for index, scope in enumerate(self._scopes) if not scope.is_loop))
        while depth + 1 < len(self._scopes) and not self._scopes[depth + 1].is_loop:
            depth += 1
        return depth

    def _place(self, instruction: Instruction, depth: int) -> Instruction:
        self._scopes[depth].block.append(instruction)
        self._depths[instruction] = depth
        return instruction
