"""Builds the vector-loop form, with value numbering and loop-invariant code motion as instructions are added.

A printer then needs no optimiser, which would take longer than all the rest of a compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import field

import numpy as np
from numpy.typing import ArrayLike

from ostinato._codegen.vector.loops import NOTHING, Block, Code, If, Instruction, Loop, Machine, Type
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.operators import COMPARISONS, Op
from ostinato._symbolic.memo import memoized

_MAY_FAULT = frozenset({Code.LOAD, Code.LOAD_PAIRS, Code.GATHER, Code.STORE})


@dataclass
class _Scope:
    """`homes` says, for each depth at which an instruction's operands may be ready, to which scope it is hoisted.

    One that may fault stays within the scope at depth `guarded`.
    """

    block: Block
    homes: list[int]
    guarded: int
    added: list[tuple[object, ...]] = field(default_factory=list)

    def inner(self, statement: Loop | If) -> _Scope:
        """An instruction leaves an `If` only to leave a loop."""
        depth = len(self.homes)
        if isinstance(statement, Loop):
            return _Scope(statement.body, [*self.homes, depth], self.guarded)
        return _Scope(statement.body, [*(depth if home == depth - 1 else home for home in self.homes), depth], depth)


class Builder:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.body: Block = []
        self._scopes = [_Scope(self.body, [0], 0)]
        self._available: dict[tuple[object, ...], Instruction] = {}
        self._integers: dict[tuple[int, DType], Instruction] = {}

    def pure(self, code: Op | Code, type: Type, *operands: Instruction, detail: object = None) -> Instruction:
        """Adds an instruction whose result depends on its operands alone."""
        key = code, type, operands, detail
        if (instruction := self._available.get(key)) is not None:
            return instruction
        current = self._scopes[-1]
        ready = current.guarded if code in _MAY_FAULT else 0
        for operand in operands:
            if operand.depth > ready:
                ready = operand.depth
        depth = current.homes[ready] if operands else 0
        instruction = self._available[key] = Instruction(code, type, operands, detail, depth)
        scope = self._scopes[depth]
        scope.block.append(instruction)
        scope.added.append(key)
        return instruction

    def ordered(self, code: Code, *operands: Instruction, type: Type = NOTHING, detail: object = None) -> Instruction:
        """Adds an instruction that is neither merged nor hoisted."""
        instruction = Instruction(code, type, operands, detail, len(self._scopes) - 1)
        self._scopes[-1].block.append(instruction)
        return instruction

    def constant(self, values: ArrayLike, dtype: DType) -> Instruction:
        if type(values) is not int:
            return self._constant(np.asarray(values).astype(dtype.numpy).tobytes(), dtype)
        if (known := self._integers.get((values, dtype))) is None:
            known = self._integers[values, dtype] = self._constant(_bits_of(values, dtype), dtype)
        return known

    def _constant(self, bits: bytes, dtype: DType) -> Instruction:
        return self.pure(Code.CONSTANT, Type(dtype, len(bits) // dtype.itemsize), detail=bits)

    def splat(self, value: Instruction, lanes: int) -> Instruction:
        if value.type.lanes != 1 or lanes <= 1:
            return value
        if value.code is Code.CONSTANT:
            return self.pure(Code.CONSTANT, Type(value.type.dtype, lanes), detail=value.detail * lanes)
        return self.pure(Code.SPLAT, Type(value.type.dtype, lanes), value)

    def apply(self, code: Op | Code, *operands: Instruction) -> Instruction:
        """An operation lane by lane, on any mix of scalars and vectors."""
        type = operands[-1].type
        for operand in operands:
            if operand.type.lanes != type.lanes:
                lanes = max([each.type.lanes for each in operands])
                operands = tuple([self.splat(each, lanes) for each in operands])
                type = operands[-1].type
                break
        return self.pure(code, Type(DType.bool, type.lanes) if code in COMPARISONS else type, *operands)

    def convert(self, value: Instruction, dtype: DType, op: Op = Op.CAST) -> Instruction:
        return value if value.type.dtype is dtype else self.pure(op, Type(dtype, value.type.lanes), value)

    def reduce(self, op: Op, value: Instruction) -> Instruction:
        return value if value.type.lanes == 1 else self.pure(Code.REDUCE, Type(value.type.dtype), value, detail=op)

    @contextmanager
    def repeat(self, start: Instruction, stop: Instruction) -> Iterator[Instruction]:
        loop = Loop(Instruction(Code.COUNTER, start.type, depth=len(self._scopes)), start, stop)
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
        self._scopes.append(self._scopes[-1].inner(statement))
        yield
        for key in self._scopes.pop().added:
            del self._available[key]
        self._scopes[-1].block.append(statement)
        self.forget()


@memoized
def _bits_of(number: int, dtype: DType) -> bytes:
    return np.asarray(number).astype(dtype.numpy).tobytes()
