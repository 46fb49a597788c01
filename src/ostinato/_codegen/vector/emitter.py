"""Lowers scalar expressions. One that uses a `Lane` becomes a vector."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ostinato._codegen.vector.accesses import Accessor, Emitted, as_expr, uniform
from ostinato._codegen.vector.indices import Lane, lane_of
from ostinato._codegen.vector.loops import (
    ADDRESS,
    FAULT,
    NOTHING,
    Code,
    Instruction,
    Type,
    Variable,
)
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer, Read
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Checked, Const, Expr, Holds, Index
from ostinato._symbolic.dim import Dim
from ostinato._symbolic.term import postorder


@dataclass(frozen=True)
class MutableExpr:
    """A mutable variable that is read and written as expressions."""

    code: Emitter
    variable: Variable
    lane: Lane | None

    def get(self) -> Expr:
        return as_expr(self.code.ordered(Code.GET, type=self.variable.type, detail=self.variable), self.lane)

    def set(self, value: Expr) -> None:
        result = self.code.splat(self.code.evaluate(value)[0], self.variable.type.lanes)
        self.code.ordered(Code.SET, result, detail=self.variable)

    def add_product(self, a: Expr, b: Expr) -> None:
        """The commonest statement of all. Where nothing could simplify, it is emitted without building its terms."""
        code, type = self.code, self.variable.type
        if not type.dtype.is_float or isinstance(a, Const) or not isinstance(b, Emitted):
            self.set(self.get() + a * b)
            return
        before = code.ordered(Code.GET, type=type, detail=self.variable)
        after = code.apply(Code.MULTIPLY_ADD, code.known.get(a) or code.evaluate(a)[0], b.value, before)
        code.ordered(Code.SET, after, detail=self.variable)


def read(buffer: Buffer, offset: Dim) -> Expr:
    return Read(buffer.dtype.compute, (), buffer, offset)


class Emitter(Accessor):
    def variable(self, initial: Expr, lane: Lane | None) -> MutableExpr:
        mutable = MutableExpr(self, Variable(Type(initial.dtype, 1 if lane is None else lane.width)), lane)
        mutable.set(initial)
        return mutable

    def evaluate(self, *values: Expr) -> list[Instruction]:
        """Interleaves the values' instructions, which gives the processor independent work."""
        orders = [postorder([value], self._inputs) if self._inputs(value) else [value] for value in values]
        for term in itertools.chain.from_iterable(itertools.zip_longest(*orders)):
            if term is not None and term not in self.known:
                self.known[term] = self._lower(term)
        return [self.known[value] for value in values]

    def fixed(self, value: Expr) -> Expr:
        """Emits a value at this point, and returns it as an expression."""
        return as_expr(self.evaluate(value)[0], lane_of(value))

    def _inputs(self, term: Expr) -> Sequence[Expr]:
        if term in self.known:
            return ()
        if type(term) is Apply:
            return _fused(term) or term.operands
        return (term.value, term.valid) if type(term) is Checked else ()

    def _lower(self, term: Expr) -> Instruction:
        match term:
            case Read():
                return self.load(term)
            case Apply():
                return self._operation(term)
            case Emitted(_, value):
                return value
            case Const(dtype, bits):
                return self.pure(Code.CONSTANT, Type(dtype), detail=bits)
            case Index(dtype, dim):
                return self.convert(self.index(dim), dtype)
            case Holds(_, mask):
                return self.holds(uniform(mask)) or self.constant(True, DType.bool)
            case Checked():
                self._check(term)
                return self.known[term.value]
        raise TypeError(f"{type(term).__name__} is not bound in this kernel")

    def _operation(self, term: Apply) -> Instruction:
        if fused := _fused(term):
            return self.apply(Code.MULTIPLY_ADD, *(self.known[operand] for operand in fused))
        operands = [self.known[operand] for operand in term.operands]
        if term.op in (Op.CAST, Op.BITCAST):
            return self.convert(operands[0], term.dtype, term.op)
        if term.op is Op.ROUND_FLOAT16 and self.machine.has_float16:
            return self.convert(self.convert(operands[0], DType.float16), term.dtype)
        if term.op is Op.SELECT and (narrow := _before_widening(operands[1:])):
            return self.convert(self.apply(Op.SELECT, operands[0], *narrow), term.dtype)
        return self.apply(term.op, *operands)

    def _check(self, term: Checked) -> None:
        lane = lane_of(term)
        failed = self.all_of([self.apply(Op.NOT, self.known[term.valid]), self.live(lane)])
        assert failed
        word = self.pure(Code.ARGUMENT, ADDRESS, detail=FAULT)
        # Storing it again would change nothing, so it is merged and hoisted as a load is.
        self.pure(Code.STORE, NOTHING, word, self.constant(term.code, DType.int32), self.reduce(Op.OR, failed))


def _before_widening(values: Sequence[Instruction]) -> list[Instruction] | None:
    """What they were all cast from, if that is one narrow type. A choice among those may never need to be widened."""
    sources = [value.operands[0] for value in values if value.code is Op.CAST]
    dtypes = {source.type.dtype for source in sources}
    return sources if len(sources) == len(values) and len(dtypes) == 1 and dtypes.pop().itemsize < 4 else None


def _fused(term: Apply) -> tuple[Expr, Expr, Expr] | None:
    """The operands of a multiply-add. A difference is never fused, so that a value minus its own maximum is 0."""
    match term.op, term.operands:
        case _ if not term.dtype.is_float:
            return None
        case Op.ADD, (c, Apply(_, Op.MULTIPLY, (a, b))) | (Apply(_, Op.MULTIPLY, (a, b)), c):
            return a, b, c
    return None
