"""Which keys a query may see, where an attention's mask follows from the indices, as a causal or windowed one does.

A logit of -inf hides a key. So does a very low one, the least float32 or bfloat16, but only from a query that
sees some other key. A small reduction finds out whether all the queries of a text do.

Positions are taken not to overflow their type.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from ostinato._dtypes import Array, DType
from ostinato._heuristics import MAX_MASK_TERMS
from ostinato._ir.arithmetic import clamp, greater, lesser, where
from ostinato._ir.operators import Op, compute, widen
from ostinato._ir.scalar import TRUE, Accumulator, Apply, Computed, Const, Expr, Holds, Index, masked, position, scalar
from ostinato._ir.tensor import Constant, Load, Map, reduce_over
from ostinato._symbolic.dim import Axis, Dim, Shape, negation
from ostinato._symbolic.index import at, loops, stride
from ostinato._symbolic.term import find, substitute

Test: TypeAlias = Callable[[Array], Array]
# Int64 expressions, none of which is negative where a value passes a test. None if no value passes.
Slacks: TypeAlias = list[Expr] | None

_INTEGERS = (DType.int32, DType.int64)
# The difference of two numbers within this fits an int64.
_FAR = 1 << 61
# Only a product of a query and a key that is about to overflow could make up for this. Masks such as -1e9, or the
# least float16, are within reach of real products. A key whose logit is above half of this is seen.
_VERY_LOW = -3e38


def key_range(score: Expr, axes: Shape) -> tuple[Dim, Dim] | None:
    """The first key that may have any weight, and the end of those. `axes` are those of the logits."""
    *_, query, key = axes
    if not isinstance(query, Axis) or not isinstance(key, Axis):
        return None
    count = key.extent
    if not (found := _Mask(query, key, -math.inf).range(score)):
        if not (found := _Mask(query, key, _VERY_LOW).range(score)):
            return None
        sees_some = _all_see_a_key(score, axes[:-2], query, key, (found[0], found[1] - 1))
        found = where(sees_some, found[0], 0), where(sees_some, found[1], count)
    return Computed.simplified(count + 1, found[0]), Computed.simplified(count + 1, found[1])


def leading_keys(condition: Expr, outcome: Expr, query: Axis, key: Axis) -> Expr | None:
    """As an int32, the number of keys before a comparison of positions changes from `outcome`, if it does so once."""
    match condition:
        case Holds(mask=(bound,)):
            slack = scalar(bound if outcome is TRUE else negation(bound), DType.int64)
        case Apply(_, Op.LESS | Op.LESS_EQUAL as op, (a, b)) if a.dtype in _INTEGERS:
            low, high = (a, b) if outcome is TRUE else (b, a)
            slack = _widened(high) - _widened(low) - int((op is Op.LESS) == (outcome is TRUE))
        case _:
            return None
    if _Mask(query, key, -math.inf).slope(slack, key) != -1:
        return None
    return clamp(substitute(slack, {key: 0}) + 1, 0, key.extent).astype(DType.int32)


def _all_see_a_key(score: Expr, batch: Shape, query: Axis, key: Axis, tried: Sequence[Expr]) -> Expr:
    """Whether, at a point of the batch, every query sees one of the keys that are `tried` for it."""
    bias = substitute(score, {Accumulator(DType.float32): scalar(0, DType.float32)})
    logits = (substitute(bias, {key: position(each, key.extent)}) for each in tried)
    sees = masked(functools.reduce(operator.or_, (each > _VERY_LOW / 2 for each in logits)), (key.extent - 1,))
    used = find(sees, Axis)
    shape = [axis.extent if isinstance(axis, Axis) and axis in used else 1 for axis in batch]

    def element(_: Shape, offset: Shape) -> Expr:
        return substitute(sees, {query: offset[0]}).astype(DType.int32)

    return reduce_over(Op.MIN, DType.int32, shape, [query.extent], element)[batch] > 0


class _Mask:
    """Looks into the maps and constants that a score loads. Past a number of terms, it gives up and knows nothing."""

    def __init__(self, query: Axis, key: Axis, hidden: float) -> None:
        self._query, self._key, self._hidden, self._left = query, key, hidden, MAX_MASK_TERMS

    def range(self, score: Expr) -> tuple[Expr, Expr] | None:
        """As int32, the first key and the end of those that are not hidden. Neither falls as the query rises."""
        count = self._key.extent
        firsts: list[Expr] = []
        ends: list[Expr] = []
        for slack in dict.fromkeys(self.slacks(score, self._is_visible) or ()):
            along, across = self.slope(slack, self._key), self.slope(slack, self._query)
            if along is not None and across is not None and abs(along) == 1 and along * across <= 0:
                at_first = masked(substitute(slack, {self._key: 0}), (count - 1,))
                (firsts if along == 1 else ends).append(-at_first if along == 1 else at_first + 1)

        def tightest(values: list[Expr], combine: Callable[[Expr, Expr], Expr], default: Dim) -> Expr:
            bound = clamp(functools.reduce(combine, values), 0, count) if values else scalar(default, DType.int32)
            return bound.astype(DType.int32)

        return (tightest(firsts, greater, 0), tightest(ends, lesser, count)) if firsts or ends else None

    def slacks(self, value: Expr, test: Test) -> Slacks:
        self._left -= 1
        if isinstance(value, Const):
            return [] if test(value.array) else None
        if self._left < 0 or self._key not in find(value, Axis):
            return []
        if value.dtype is DType.bool:
            passes = test(np.array([False, True]))
            if passes[0] == passes[1]:
                return [] if passes[0] else None
            if (found := self._of_condition(value, bool(passes[1]))) is not None:
                return found
        match value:
            case Load(_, (), Map() as tensor, index):
                return self.slacks(at(tensor.body, tensor.axes, index), test)
            case Load(_, (), Constant() as tensor, index):
                return self._band(test(widen(tensor.data.array, tensor.dtype)), index)
            case Apply(_, Op.SELECT, (condition, chosen, otherwise)):
                return _either(
                    _both(self._when(condition, True), self.slacks(chosen, test)),
                    _both(self._when(condition, False), self.slacks(otherwise, test)),
                )
            case Apply(dtype, op, operands) if len(free := [x for x in operands if not isinstance(x, Const)]) == 1:

                def composed(array: Array) -> Array:
                    return test(compute(op, dtype, *(x.array if isinstance(x, Const) else array for x in operands)))

                return self.slacks(free[0], composed)
            case Apply(dtype, Op.ADD, (a, b)) if dtype.is_float and not test(np.array(self._hidden, dtype.numpy)):
                # Another bias might make up for a finite one.
                if self._hidden == -math.inf or not all(find(each, Load) or find(each, Axis) for each in (a, b)):
                    return _both(self.slacks(a, self._is_visible), self.slacks(b, self._is_visible))
        return []

    def slope(self, value: Expr, axis: Axis) -> int | None:
        """How much an integer rises at each step along an axis, if that is a constant."""
        self._left -= 1
        if axis not in find(value, Axis):
            return 0
        match value if self._left >= 0 and value.dtype in _INTEGERS else None:
            case Index(dim=dim):
                return step if isinstance(step := stride(dim, axis), int) else None
            case Load(_, (), Map() as tensor, index):
                return self.slope(at(tensor.body, tensor.axes, index), axis)
            case Load(_, (), Constant() as tensor, index) if len(moving := _places_using(index, axis)) == 1:
                rises = np.unique(np.diff(tensor.data.array.astype(np.int64), axis=moving[0]))
                return int(rises[0]) if len(rises) == 1 and stride(index[moving[0]], axis) == 1 else None
            case Apply(_, Op.CAST, (x,)):
                return self.slope(x, axis)
            case Apply(_, Op.MIN | Op.MAX, (x, Const() as limit)) if abs(limit.value) == _FAR:
                return self.slope(x, axis)
            case Apply(_, Op.NEGATE, (x,)):
                return _scaled(self.slope(x, axis), -1)
            case Apply(_, Op.MULTIPLY, (x, Const() as factor) | (Const() as factor, x)):
                return _scaled(self.slope(x, axis), factor.value)
            case Apply(_, Op.ADD | Op.SUBTRACT as op, (a, b)):
                first, second = self.slope(a, axis), _scaled(self.slope(b, axis), 1 if op is Op.ADD else -1)
                return None if first is None or second is None else first + second
        return None

    def _is_visible(self, logits: Array) -> Array:
        return np.asarray(~(logits <= self._hidden))

    def _when(self, condition: Expr, outcome: bool) -> Slacks:
        return self.slacks(condition, lambda array: array == outcome)

    def _of_condition(self, condition: Expr, outcome: bool) -> Slacks:
        """None if it is no conjunction, and no comparison of positions."""
        match condition:
            case Holds(mask=mask) if outcome or len(mask) == 1:
                return [scalar(each if outcome else negation(each), DType.int64) for each in mask]
            case Apply(_, Op.AND | Op.OR as op, (a, b)):
                join = _both if outcome == (op is Op.AND) else _either
                return join(self._when(a, outcome), self._when(b, outcome))
            case Apply(_, Op.LESS | Op.LESS_EQUAL as op, (a, b)) if a.dtype in _INTEGERS:
                low, high = (a, b) if outcome else (b, a)
                gap = int((op is Op.LESS) == outcome)
                found = [_widened(high) - _widened(each) - gap for each in _at_most(low)]
                return [slack for slack in found if self.slope(slack, self._key)] or None
        return None

    def _band(self, passes: Array, index: tuple[Dim, ...]) -> Slacks:
        """The diagonals of a constant between which lie all the elements that pass."""
        places = _places_using(index, self._query) + _places_using(index, self._key)
        if not passes.any():
            return None
        if len(places) != 2 or len(set(places)) != 2 or len(_places_using(index, self._query)) != 1:
            return []
        matrix = np.asarray(np.moveaxis(passes, places, (0, 1)).any(axis=tuple(range(2, passes.ndim))))
        (rows,), (height, width) = np.nonzero(matrix.any(axis=1)), matrix.shape
        lowest = int((matrix.argmax(axis=1)[rows] - rows).min())
        highest = int((width - 1 - matrix[:, ::-1].argmax(axis=1)[rows] - rows).max())
        diagonal = index[places[1]] - index[places[0]]
        found = [diagonal - lowest] * (lowest > 1 - height) + [highest - diagonal] * (highest < width - 1)
        return [scalar(each, DType.int64) for each in found]


def _both(first: Slacks, second: Slacks) -> Slacks:
    return None if first is None or second is None else first + second


def _either(first: Slacks, second: Slacks) -> Slacks:
    if first is None or second is None:
        return second if first is None else first
    return [slack for slack in first if slack in second]


def _at_most(value: Expr) -> list[Expr]:
    """Numbers that are no greater than a value. For a distance, those are the differences both ways."""
    spelled = value
    if isinstance(value, Load) and isinstance(value.tensor, Map) and not value.mask:
        spelled = at(value.tensor.body, value.tensor.axes, value.index)
    match spelled:
        case Apply(_, Op.ABS, (difference,)):
            return [difference, -difference]
    return [value]


def _widened(value: Expr) -> Expr:
    return clamp(value, -_FAR, _FAR) if value.dtype is DType.int64 else value.astype(DType.int64)


def _scaled(slope: int | None, factor: int) -> int | None:
    return None if slope is None else slope * factor


def _places_using(index: tuple[Dim, ...], axis: Axis) -> list[int]:
    return [place for place, i in enumerate(index) if axis in loops([i])]
