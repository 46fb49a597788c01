"""Scalar expressions: what is computed for one element.

An expression has one of the compute types (bool, int32, uint32, int64, uint64, float32, float64). Nothing in it is
lazy. Where an access may be out of range it carries a mask, and so a code generator never needs a branch.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from ostinato._dtypes import Array, DType
from ostinato._ir.arithmetic import Arithmetic, sqrt, where
from ostinato._ir.operators import COMPARISONS, Op, compute
from ostinato._lazy import cached_property
from ostinato._symbolic import dim as dims
from ostinato._symbolic.dim import Dim, Position, Symbolic, always, less_than, negation, never
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Term, find, transform

T = TypeVar("T")

# Conditions that must all hold.
Mask = tuple[Dim, ...]

_SHORTENED_WITHOUT_CONSTANTS = Op.CAST, Op.BITCAST, Op.SELECT


class Expr(Term, Arithmetic):
    dtype: DType

    @classmethod
    def apply(cls, op: Op, *operands: Any) -> Expr:
        conditions, values = (operands[:1], operands[1:]) if op is Op.SELECT else ((), operands)
        dtypes = {value.dtype for value in values if isinstance(value, Expr)}
        if len(dtypes) != 1:
            raise TypeError(f"{op.name} needs operands of one type, not {sorted(map(str, dtypes))}")
        (dtype,) = dtypes
        arguments = (*conditions, *(scalar(value, dtype) for value in values))
        return Apply.simplified(DType.bool if op in COMPARISONS else dtype, op, arguments)

    def astype(self, dtype: DType) -> Expr:
        """Converts as storing and loading `dtype` would: a narrow float rounds and a narrow integer wraps."""
        value: Expr = Apply.simplified(dtype.compute, Op.CAST, (self,))
        if dtype is dtype.compute:
            return value
        if dtype.storage.is_float:
            return Expr.apply(Op.ROUND_FLOAT16 if dtype is DType.float16 else Op.ROUND_BFLOAT16, value)
        spare = 32 - 8 * dtype.itemsize
        return value << spare >> spare if dtype.storage.is_signed else value & (0xFFFFFFFF >> spare)

    def bitcast(self, dtype: DType) -> Expr:
        return Apply.simplified(dtype, Op.BITCAST, (self,))


class Const(Expr):
    """A constant, stored as bytes, which tell -0.0 from 0.0 and make NaN equal to itself."""

    bits: bytes

    @property
    def array(self) -> Array:
        return np.frombuffer(self.bits, self.dtype.numpy).reshape(())

    @cached_property
    def value(self) -> Any:
        return self.array.item()

    def __repr__(self) -> str:
        return repr(self.value)


class Index(Expr):
    """A Dim as an int64."""

    dim: Dim

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        return scalar(fields[1], DType.int64)


class Holds(Expr):
    """Whether all of a mask's conditions hold."""

    mask: Mask

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        return holds(fields[1])


class Apply(Expr):
    op: Op
    operands: tuple[Expr, ...]

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        dtype, op, operands = fields
        kinds = set(map(type, operands))
        if kinds == {Const}:
            return _folded(dtype, op, operands)
        shorter = _shortcut(dtype, op, operands) if Const in kinds or op in _SHORTENED_WITHOUT_CONSTANTS else None
        return Apply(dtype, op, operands) if shorter is None else shorter

    def _operands(self) -> tuple[Term, ...]:
        return self.operands

    def __repr__(self) -> str:
        return f"{self.op.name.lower()}({', '.join(map(str, self.operands))})"


class Access(Expr):
    """A read of memory, made only where the mask holds."""

    mask: Mask


class Checked(Expr):
    """`value`. Where `valid` is false, the kernel also writes `code` to its fault word, and the run raises."""

    value: Expr
    valid: Expr
    message: str

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        return fields[1] if fields[2] is TRUE else cls(*fields)

    @property
    def code(self) -> int:
        return zlib.crc32(self.message.encode(errors="replace")) >> 1 | 1


class Computed(Position):
    """An int32 expression as an index. Whoever builds one keeps it within `extent`."""

    value: Expr

    @classmethod
    def simplified(cls, *fields: Any) -> Dim:
        return fields[1].value if isinstance(fields[1], Const) else cls(*fields)


class Accumulator(Expr):
    """The sum of products that a contraction or an attention has just made."""


class Carried(Expr):
    """One of the values that a Fixpoint carries from each step to the next."""

    number: int


def carried(values: Iterable[Expr]) -> tuple[Expr, ...]:
    """What stands for each of a Fixpoint's values."""
    return tuple(Carried(value.dtype, number) for number, value in enumerate(values))


def scalar(value: Any, dtype: DType) -> Expr:
    """A number or a Dim as an expression of a compute type. An expression stays as it is."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Symbolic):
        return Index(DType.int64, value).astype(dtype)
    # As keys, 0.0 and -0.0 are the same.
    return _integer(value, dtype) if type(value) is int else _number(value, dtype)


def _number(value: Any, dtype: DType) -> Expr:
    with np.errstate(all="ignore"):
        return Const(dtype, np.asarray(value).astype(dtype.numpy).tobytes())


_integer = memoized(_number)


TRUE, FALSE = scalar(True, DType.bool), scalar(False, DType.bool)


def undecided(mask: Iterable[Dim]) -> Mask | None:
    """The conditions of a mask that are left to test, or None if it cannot hold."""
    if not mask:
        return ()
    kept = tuple(dict.fromkeys(condition for condition in mask if not always(condition)))
    return None if any(map(never, kept)) else kept


def holds(mask: Iterable[Dim]) -> Expr:
    kept = undecided(mask)
    if kept is None:
        return FALSE
    return Holds(DType.bool, kept) if kept else TRUE


def masked(value: T, mask: Mask) -> T:
    """An expression that touches no memory and raises no fault outside the mask, where its value is arbitrary."""

    def restrict(term: Term) -> Term:
        if isinstance(term, Access):
            return term.simplified(term.dtype, (*mask, *term.mask), *term.fields[2:])
        if isinstance(term, Checked):
            return dataclasses.replace(term, valid=term.valid | ~holds(mask))
        return term

    return transform(value, restrict) if mask else value


def keeping_checks(value: Expr, index: tuple[Dim, ...], mask: Mask) -> Expr:
    """Attaches the bounds checks in `index` to a looked-up element, even if simplification has dropped the index."""
    for check in find(index, Checked):
        if not any(kept.message == check.message for kept in find(value, Checked)):
            value = Checked.simplified(value.dtype, value, check.valid | ~holds(mask), check.message)
    return value


def within(mask: Iterable[Dim], inside: Expr, outside: Expr | float) -> Expr:
    """Selects by conditions on the index. Each side may read out of range where it is not selected."""
    kept, outside = undecided(mask), scalar(outside, inside.dtype)
    if not kept:
        return outside if kept is None else inside
    if outside.children:
        outside = masked(outside, (dims.maximum(*map(negation, kept)),))
    return where(holds(kept), masked(inside, kept), outside)


def inside_of(index: Iterable[Dim], shape: Iterable[Dim]) -> Mask:
    """The conditions under which an index is in range."""
    return tuple(condition for i, size in zip(index, shape, strict=True) for condition in (i, less_than(i, size)))


def position(value: Expr, extent: Dim, fault: str | None = None) -> Dim:
    """An integer expression as an index. One that is out of range becomes 0, and raises `fault` if one is given."""
    known = value.dim if isinstance(value, Index) else value.value if isinstance(value, Const) else None
    if known is not None and holds(inside_of([known], [extent])) is TRUE:
        return known
    valid = (value >= 0) & (value < extent)
    safe = where(valid, value, 0).astype(DType.int32)
    return Computed.simplified(extent, Checked.simplified(DType.int32, safe, valid, fault) if fault else safe)


@memoized
def _folded(dtype: DType, op: Op, operands: tuple[Const, ...]) -> Const:
    return Const(dtype, compute(op, dtype, *(operand.array for operand in operands)).tobytes())


def _shortcut(dtype: DType, op: Op, operands: tuple[Expr, ...]) -> Expr | None:
    """An algebraic simplification, if one applies. It may change the sign of a zero or the last bit of a power."""
    match op, operands:
        case Op.CAST | Op.BITCAST, (x,) if x.dtype is dtype:
            return x
        case Op.CAST, (Apply(DType.int64, Op.CAST, (x,)),) if x.dtype in (DType.int32, DType.bool):
            return x.astype(dtype)
        case Op.SELECT, (Const(value=condition), chosen, otherwise):
            return chosen if condition else otherwise
        case Op.SELECT, (_, chosen, otherwise) if chosen is otherwise:
            return chosen
        case (Op.ADD, (x, Const(value=0)) | (Const(value=0), x)) | (Op.SUBTRACT, (x, Const(value=0))):
            return x
        case (Op.MULTIPLY, (x, Const(value=1)) | (Const(value=1), x)) | (Op.DIVIDE | Op.POWER, (x, Const(value=1))):
            return x
        case Op.POWER, (x, Const(value=2)):
            return x * x
        case Op.POWER, (x, Const(value=3)):
            return x * x * x
        case Op.POWER, (x, Const(value=0.5)):
            return sqrt(x)
        case Op.AND | Op.OR, (x, Const() as known) | (Const() as known, x) if dtype is DType.bool:
            return x if known.value == (op is Op.AND) else known
        case Op.LESS, (Index(dim=index), Const(value=0)) if always(index):
            return FALSE
    return None
