"""Builds loops whose trip count is symbolic, for Loop, Scan and the recurrent operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import NoReturn

from ostinato._compiler.ops.scope import Scope, parameter
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph, Unsupported
from ostinato._ir.graph import Loop, SymbolicType, type_of
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Const
from ostinato._ir.tensor import Map, Tensor, Value, full
from ostinato._symbolic.constraints import Condition, Unreachable, collecting, current, require
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Dim,
    Extremum,
    Symbol,
    ceil_divide,
    indicator,
    less_than,
    maximum,
    minimum,
    same,
    terms,
)
from ostinato._symbolic.index import symbols

# The largest step of an induction variable. A sum of larger steps might overflow, which a Dim never does.
_LONGEST_STEP = 2**16
# Leaves an int32 room to count a little past the last iteration, so that the body needs no guard against overflow.
_MOST_ITERATIONS = MAX_SIZE - _LONGEST_STEP


@dataclass(frozen=True)
class Iteration:
    """The next carried values, a row for each stacked result, and 1 if the loop may continue or 0 if not."""

    carried: Sequence[Value]
    rows: Sequence[Tensor] = ()
    again: Dim = 1


class RankChange(Unsupported):
    """An iteration changes the rank of a carried value, which a Loop cannot express."""

    def __init__(self, message: str, rows: Sequence[Tensor] = ()) -> None:
        super().__init__(message)
        self.rows = rows


Body = Callable[[Scope, Symbol, Sequence[Value]], Iteration]


def repeat(scope: Scope, count: Dim | None, carried: Sequence[Value], body: Body, proceed: Dim = 1) -> list[Value]:
    """Runs at most `count` iterations, or none unless `proceed` is 1. Returns the carried values, then the stacks.

    `body(inner, counter, carried)` lowers one iteration. It takes any other outer value through `inner.capture`.
    """
    counter = current().new_symbol(high=_MOST_ITERATIONS)
    limit = (_MOST_ITERATIONS if count is None else maximum(count, 0)) * proceed
    state = _State(counter, carried)
    while True:
        inner = scope.nested(counter)
        parameters = state.parameters()
        try:
            with collecting(inner.constraints):
                values = state.values(parameters, counter, inner.capture)
                iteration = body(inner, counter, values)
        except Unreachable:
            _first_iteration_only(inner, state, limit)
        for before, after in zip(values, iteration.carried, strict=True):
            if isinstance(before, Tensor) != isinstance(after, Tensor):
                raise Unsupported(f"a carried value changes from {before} to {after}")
            if len(_shape(before)) != len(_shape(after)):
                raise RankChange(f"a carried value changes from {before} to {after}", iteration.rows)
        if not state.learn(values, iteration.carried):
            break
    if count is None and proceed == iteration.again == 1:
        raise InvalidGraph("it has no trip count, and its condition is always true, so it would never end")

    results = [iteration.carried[position] for position in parameters]
    # A sequence that begins empty has a more precise element type after one iteration.
    kinds = [type_of(old if isinstance(old, Tensor) else new) for old, new in zip(parameters.values(), results)]
    loop = _Builder([carried[position] for position in parameters], list(parameters.values()), results, kinds)
    loop.variables[counter] = 0, counter + 1
    for (position, axis), size in state.free.items():
        loop.variables[size] = _shape(carried[position])[axis], _shape(iteration.carried[position])[axis]
    own = {*inner.constraints.sources, *symbols(tuple(loop.variables))}
    trip_count = None if symbols(iteration.again) & (own - {counter.name}) else _trip_count(iteration.again, counter)
    if trip_count is not None and iteration.again != 1:
        limit = minimum(limit, trip_count)
    condition = less_than(counter, limit)
    if trip_count is None:
        again = Symbol(f"{counter} goes on", 0, 1)
        loop.variables[again] = 1, iteration.again
        condition = minimum(condition, again - 1)
    is_bounded = trip_count is not None and (count is not None or iteration.again != 1)
    is_sized = is_bounded and not any(symbols(row.shape) & own for row in iteration.rows)
    for row in iteration.rows:
        loop.stack(row, limit if is_sized else counter, counter, own, inner)
    start, exports = zip(*loop.variables.values())
    graph = inner.graph(loop.parameters, loop.results, exports=exports)
    arguments = (*loop.arguments, *inner.captures)
    made = Loop(arguments, tuple(loop.variables), tuple(loop.kinds), condition, start, graph, len(parameters)).made()
    last = state.values(dict(zip(parameters, made)), counter if trip_count is None else limit, lambda value: value)
    return [*last, *made[len(parameters) :]]


@dataclass
class _State:
    """The values that a loop carries, by position, and what lowering its body has shown of them.

    `free` has a symbol for each axis that changes size. `steps` has the step of each induction variable, and 0 for a
    loop invariant, such as the weights that TensorFlow passes through. Those need not be carried. `irregular` are the
    values that looked like either until the body was lowered on that assumption.
    """

    counter: Symbol
    first: Sequence[Value]
    free: dict[tuple[int, int], Symbol] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)
    irregular: set[int] = field(default_factory=set)

    def parameters(self) -> dict[int, Value]:
        carried = (position for position in range(len(self.first)) if position not in self.steps)
        return {position: parameter(self._kind(position), f"{self.counter} carries {position}") for position in carried}

    def values(self, carried: Mapping[int, Value], iterations: Dim, capture: Callable[[Value], Value]) -> list[Value]:
        """All the values after a number of iterations, given those that are carried."""
        return [
            carried[position] if position in carried else _advanced(capture(first), self.steps[position] * iterations)
            for position, first in enumerate(self.first)
        ]

    def learn(self, before: Sequence[Value], after: Sequence[Value]) -> bool:
        """Updates the state from one lowering of the body. Returns whether the body must be lowered again."""
        if strayed := {k for k, step in self.steps.items() if not _takes_step(before[k], after[k], step)}:
            self.irregular |= strayed
            self.steps = {position: step for position, step in self.steps.items() if position not in strayed}
            return True
        pairs = {k: pair for k, pair in enumerate(zip(before, after, strict=True)) if k not in self.steps}
        changing = {(position, axis) for position, pair in pairs.items() for axis in _changing_axes(*pair)}
        if new := sorted(changing - self.free.keys()):
            self.free |= {(k, axis): Symbol(f"{self.counter} carries {k}.shape[{axis}]") for k, axis in new}
            return True
        regular = sorted(pairs.keys() - self.irregular)
        steps = {position: step for position in regular if (step := _step(*pairs[position])) is not None}
        self.steps |= steps
        self.free = {place: size for place, size in self.free.items() if place[0] not in steps}
        return bool(steps)

    def _kind(self, position: int) -> SymbolicType:
        if not isinstance(kind := type_of(self.first[position]), tuple):
            return kind
        return kind[0], tuple(self.free.get((position, axis), size) for axis, size in enumerate(kind[1]))


@dataclass
class _Builder:
    """`variables` gives each of the loop's symbols its first value and its next."""

    arguments: list[Value]
    parameters: list[Value]
    results: list[Value]
    kinds: list[SymbolicType]
    variables: dict[Symbol, tuple[Dim, Dim]] = field(default_factory=dict)

    def stack(self, row: Tensor, rows: Dim, counter: Symbol, own: set[str], inner: Scope) -> None:
        """A size of the row that the body finds out is kept in a variable, and must be the same in every round."""
        shape = list(row.shape)
        for axis, size in enumerate(row.shape):
            if symbols(size) & own:
                kept = shape[axis] = current().new_symbol()
                self.variables[kept] = 0, size
                with collecting(inner.constraints):
                    require(maximum(-counter, same(kept, size)), "stacked rows have sizes ", kept, " and ", size)
        self.results.append(row)
        self.kinds.append((row.dtype, (rows, *shape)))


def _first_iteration_only(inner: Scope, state: _State, limit: Dim) -> NoReturn:
    """Ends the Plan with the part of the body that lowered, so that a run reports why, or supplies an example."""
    counter, parameters = state.counter, state.parameters()
    graph = inner.graph(list(parameters.values()), [])
    arguments = (*(state.first[position] for position in parameters), *inner.captures)
    sizes = (_shape(state.first[position])[axis] for position, axis in state.free)
    Loop(arguments, (counter, *state.free.values()), (), less_than(counter, limit), (0, *sizes), graph, 0).made()
    current().note(Condition("requirement", -1 - counter, ("its body cannot be compiled for these inputs",)))
    raise Unreachable


def _trip_count(again: Dim, counter: Symbol) -> Dim | None:
    """The trip count if `again` alone ends the loop, provided that it falls monotonically as the counter rises."""
    if counter.name not in symbols(again):
        return 1 + MAX_SIZE * indicator(again - 1)
    if isinstance(again, Extremum):
        first, second = _trip_count(again.first, counter), _trip_count(again.second, counter)
        return None if first is None or second is None else (maximum if again.greatest else minimum)(first, second)
    fall = -dict(terms(again)).get((counter,), 0)
    start = again + fall * counter
    return 1 + maximum(ceil_divide(start, fall), 0) if fall > 0 and counter.name not in symbols(start) else None


def _step(before: Value, after: Value) -> int | None:
    if after is before:
        return 0
    if isinstance(before, Tensor) and isinstance(after, Map) and type_of(before) == type_of(after):
        element = before[before.axes] if before.dtype in (DType.int32, DType.int64) else None
        match after.body:
            case Apply(_, Op.ADD, (x, Const(value=step)) | (Const(value=step), x)) if x is element:
                return step if abs(step) <= _LONGEST_STEP else None
            case Apply(_, Op.SUBTRACT, (x, Const(value=step))) if x is element:
                return -step if abs(step) <= _LONGEST_STEP else None
    return None


def _takes_step(before: Value, after: Value, step: int) -> bool:
    return _step(before, after) == step or after is _advanced(before, step)


def _advanced(value: Value, distance: Dim) -> Value:
    return value + full(value.dtype, (), distance) if isinstance(value, Tensor) and distance != 0 else value


def _shape(value: Value) -> Sequence[Dim]:
    return value.shape if isinstance(value, Tensor) else ()


def _changing_axes(before: Value, after: Value) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(_shape(before), _shape(after))) if old != new]
