"""The requirements and guards that lowering places on symbolic sizes.

A requirement is something that the model needs of any input. A guard is the compiler's choice: an input that fails it
gets another Plan. Both are collected in order. Each may add to the `Facts` that a second lowering starts from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import field
from typing import Any, Generic, Literal, NoReturn, TypeVar

from ostinato._dataclasses import dataclass
from ostinato._symbolic.clashes import origins_of
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Dim,
    Polynomial,
    Range,
    Shape,
    Symbol,
    always,
    bounds,
    evaluate,
    known_factor,
    maximum,
    minimum,
    negation,
    never,
    same,
    terms,
)
from ostinato._symbolic.index import symbols
from ostinato._symbolic.term import find, transform, walk

Value = TypeVar("Value")

Message = tuple["str | Dim", ...]


@dataclass(frozen=True)
class Condition:
    kind: Literal["requirement", "guard"]
    holds: Dim
    message: Message
    adds_facts: bool = True


@dataclass(frozen=True)
class SymbolSource(Generic[Value]):
    """What binds a symbol during a run: a call, or a tensor's element once the first `conditions` have been checked."""

    value: Value
    place: int | None = None
    conditions: int = 0


class Unreachable(Exception):
    """The last condition can never hold, so there is nothing more to lower."""


class NeedsDynamicBroadcast(Exception):
    """Free sizes differ while guards are being avoided, so lowering must restart with `dynamic_broadcast`."""


@dataclass
class Facts:
    """Ranges and equalities of the input symbols: those that a run's inputs alone decide. They outlive one lowering.

    Lowering `avoids_guards` once the example has failed the guards of several Plans. Guards on signs and broadcasting
    can fail in exponentially many patterns, so it then prefers the slower forms that need none.
    """

    example: Mapping[str, int]
    avoids_guards: bool = False
    dynamic_broadcast: bool = False
    ranges: dict[str, Range] = field(default_factory=dict)
    equals: dict[str, Dim] = field(default_factory=dict)
    # For each symbol that stands for an element of an input: the input's name and the element's row-major offset.
    elements: dict[str, tuple[str, int]] = field(default_factory=dict)

    def symbol(self, name: str, low: int = 0, high: int = MAX_SIZE) -> Dim:
        if name in self.equals:
            return self.refine(self.equals[name])
        low, high = self.ranges.setdefault(name, (low, high))
        return low if low == high else Symbol(name, low, high)

    def refine(self, dim: Dim) -> Dim:
        def newest(term: object) -> object:
            return self.symbol(term.name) if isinstance(term, Symbol) and term.name in self.ranges else term

        return transform(dim, newest)

    def depends_only_on_inputs(self, dim: Dim) -> bool:
        return symbols(dim) <= self.ranges.keys()

    def learn_range(self, condition: Dim) -> bool:
        """If a condition has one symbol, trims from that symbol's range the ends at which the condition cannot hold."""
        found = find(condition, Symbol)
        if len(found) != 1:
            return False
        name, (low, high) = found[0].name, found[0].range

        def possible(first: int, last: int) -> bool:
            return bounds(condition, {name: (first, last)})[1] >= 0

        rise = 0 if possible(low, low) else _search(lambda step: possible(low, low + step), high - low)
        fall = 0 if possible(high, high) else _search(lambda step: possible(high - step, high), high - low - rise)
        self.ranges[name] = low + rise, high - fall
        return bool(rise or fall)

    def learn_equality(self, difference: Dim) -> bool:
        """Solves `difference == 0` for a symbol that is a plain sum of others."""
        if not all(isinstance(term, Symbol | Polynomial) for term in walk(difference)):
            return False
        age = list(self.ranges)
        for symbol in sorted(find(difference, Symbol), key=lambda symbol: -age.index(symbol.name)):
            for value in (symbol - difference, symbol + difference):
                if symbol.name not in symbols(value) and all(c > 0 for _, c in terms(value)):
                    self.equals[symbol.name] = value
                    return True
        return False


@dataclass
class Constraints:
    """The conditions of one graph. Those of a branch or a loop's body may not hold outside it, so they add no facts.

    A loop's body hoists its guards on input symbols into the `enclosing` graph, which tests them once and learns from
    them.
    """

    facts: Facts
    adds_facts: bool = True
    conditions: list[Condition] = field(default_factory=list)
    # How many of the first conditions the facts were derived from.
    premises: int = 0
    sources: dict[str, SymbolSource[Any]] = field(default_factory=dict)
    readbacks: dict[tuple[object, int], Symbol] = field(default_factory=dict)
    prefix: str = ""
    subject: str = ""
    # The shapes of the subject's inputs, by name.
    operands: Mapping[str, Shape] = field(default_factory=dict)
    enclosing: Constraints | None = None
    in_loop: bool = False
    _noted: set[Dim] = field(default_factory=set)
    _limits: dict[Dim, int] = field(default_factory=dict)
    _symbols_made: int = 0

    def enter(self, subject: str, operands: Mapping[str, Shape] | None = None) -> None:
        """Names the node that is lowered next."""
        self.subject, self.operands, self._symbols_made = self.prefix + subject, operands or {}, 0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A scope for lowering other nodes in the middle of the current one."""
        before = self.prefix, self.subject, self.operands, self._symbols_made
        self.prefix = f"{self.subject}, "
        try:
            yield
        finally:
            self.prefix, self.subject, self.operands, self._symbols_made = before

    def nested(self, counter: Symbol | None = None) -> Constraints:
        """The constraints of a graph that this node runs: a branch, or the body of the loop that has the counter."""
        self._symbols_made += counter is None
        inner = Constraints(self.facts, adds_facts=False, in_loop=self.in_loop, _noted=set(self._noted))
        inner.prefix = f"{self.subject}, graph {self._symbols_made}, "
        if counter is not None:
            # A body may be lowered several times over, and its symbols keep their names.
            inner.prefix = f"{counter.name[1:-1].replace('value', 'loop', 1)}, "
            inner.enclosing, inner.in_loop = self, True
        return inner

    def new_symbol(self, low: int = 0, high: int = MAX_SIZE) -> Symbol:
        """A symbol that is bound during the run. Its name is the same in each of a model's Plans."""
        self._symbols_made += 1
        return Symbol(f"<value {self._symbols_made} of {self.subject}>", low, high)

    def is_known(self, condition: Dim) -> bool:
        return condition in self._noted or always(condition) or always(self.facts.refine(condition))

    def note(self, condition: Condition, difference: Dim | None = None) -> None:
        if self.is_known(condition.holds):
            return
        self._noted.add(condition.holds)
        facts, refined = self.facts, self.facts.refine(condition.holds)
        if (
            self.enclosing
            and condition.kind == "guard"
            and facts.depends_only_on_inputs(refined)
            and not never(refined)
        ):
            return self.enclosing.note(condition, difference)
        self.conditions.append(Condition(condition.kind, condition.holds, (f"{self.subject}: ", *condition.message)))
        if never(refined):
            raise Unreachable
        if not facts.depends_only_on_inputs(refined):
            # A guard that is tested in the middle of a run may fail, so no later condition can be assumed from the
            # start.
            self.adds_facts &= condition.kind != "guard"
        elif self.adds_facts and (
            facts.learn_range(refined) or (difference is not None and facts.learn_equality(facts.refine(difference)))
        ):
            self.premises = len(self.conditions)

    def limit(self, size: Dim, most: int, *message: str | Dim) -> None:
        """Requires a size to stay within a limit that no realistic input approaches. It adds no facts."""
        if isinstance(size, int):
            return self.note(Condition("requirement", most - size, message))
        factor = known_factor(size)
        if bounds(size)[1] > most and most // factor < self._limits.get(size // factor, math.inf):
            self._limits[size // factor] = most // factor
            self.conditions.append(Condition("requirement", most - size, (f"{self.subject}: ", *message), False))

    def in_example(self, dim: Dim) -> int | None:
        example = self.facts.example
        return evaluate(dim, example) if symbols(dim) <= example.keys() else None


_current: ContextVar[Constraints] = ContextVar("constraints")


def current() -> Constraints:
    return _current.get()


@contextmanager
def collecting(constraints: Constraints) -> Iterator[Constraints]:
    token = _current.set(constraints)
    try:
        yield constraints
    finally:
        _current.reset(token)


def require(condition: Dim, *message: str | Dim) -> None:
    """A run for which the condition does not hold raises InvalidArgument, with the Dims' values in the message."""
    if not always(condition):
        current().note(Condition("requirement", condition, message))


def require_same(a: Dim, b: Dim, what: str) -> Dim:
    """Requires two sizes to be equal, and gives the simpler."""
    if a != b:
        current().note(Condition("requirement", same(a, b), (f"{what} must be equal, but are ", a, " and ", b)), a - b)
    return simplest([a, b])


def decide(condition: Dim, *, usually: bool) -> bool:
    """Decides a condition by proof. Failing that, it guards on the outcome in the example, or else on `usually`."""
    return _decide(condition, usually, None)


def decide_same(a: Dim, b: Dim, *, usually: bool) -> bool:
    return a == b or _decide(same(a, b), usually, a - b)


def assume(condition: Dim) -> bool:
    """As `decide`, for a likely condition. The caller's fallback must be correct whether the condition holds or not."""
    return not is_unsettled(condition) and decide(condition, usually=True)


def assume_same(a: Dim, b: Dim) -> bool:
    return not is_unsettled(same(a, b)) and decide_same(a, b, usually=True)


def is_unsettled(condition: Dim) -> bool:
    """Whether a condition may change between iterations, in a loop where a guard has already failed.

    A guard on such a condition could not be relied on to hold for a whole run.
    """
    constraints = current()
    if not constraints.in_loop or constraints.facts.depends_only_on_inputs(condition):
        return False
    is_known = constraints.is_known(condition) or constraints.is_known(negation(condition))
    return not is_known and constraints.in_example(condition) is not None


def specialize(dim: Dim) -> int:
    """A Dim's value, under a guard if need be. Each value compiles a new Plan, so use it only for ranks and axes."""
    if isinstance(dim, int):
        return dim
    if isinstance(known := current().facts.refine(dim), int):
        return known
    value = current().in_example(dim)
    if value is None:
        need_example("the value of ", dim)
    decide_same(dim, value, usually=True)
    return value


def need_example(*what: str | Dim) -> NoReturn:
    """Ends the Plan with a guard that always fails, so that the first run recompiles with its inputs as the example."""
    current().note(Condition("guard", -1, ("compiling needs an example input, to learn ", *what)))
    raise AssertionError("a condition that never holds raises Unreachable")


def may_differ(a: Dim, b: Dim) -> bool:
    """Whether two sizes need a dynamic broadcast, which is correct whether they are equal or not."""
    constraints = current()
    facts = constraints.facts
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return False
    if facts.dynamic_broadcast:
        return not constraints.is_known(same(a, b))
    if facts.avoids_guards and constraints.in_example(a - b):
        raise NeedsDynamicBroadcast
    return is_unsettled(same(a, b))


def clash(a: Dim, b: Dim) -> Message:
    """Says that two sizes do not broadcast, and which inputs of the node and of the model they belong to."""
    constraints = current()
    origins = origins_of((a, b), constraints.operands, constraints.facts.ranges)
    clauses = [(size, f" is {origin}") for size, origin in zip((a, b), origins) if origin]
    named = (part for joint, clause in zip((": ", ", and "), clauses) for part in (joint, *clause))
    return "sizes ", a, " and ", b, " do not broadcast", *named


def broadcast_size(a: Dim, b: Dim) -> Dim:
    """The size that two sizes broadcast to. Symbolic sizes are assumed equal, unless the example shows otherwise."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not current().is_known(same(a, b)):
        require(maximum(same(a, b), same(a, 1), same(b, 1)), *clash(a, b))
    if may_differ(a, b):
        fixed = [size for size in (a, b) if never(same(size, 1))]
        # The greater of the two, unless one is 0.
        return fixed[0] if fixed else minimum(maximum(a, b), MAX_SIZE * minimum(a, b))
    if decide_same(a, b, usually=True):
        return simplest([a, b])
    return b if decide_same(a, 1, usually=True) else a


def _decide(condition: Dim, usually: bool, difference: Dim | None) -> bool:
    if isinstance(condition, int):
        return condition >= 0
    constraints = current()
    if constraints.is_known(condition):
        return True
    if constraints.is_known(negation(condition)):
        return False
    seen = constraints.in_example(condition)
    choice = usually if seen is None else seen >= 0
    subject, relation = (condition, (">=", "<")) if difference is None else (difference, ("==", "!="))
    message = (f"compiled for {subject} {relation[not choice]} 0, but it is ", subject)
    constraints.note(
        Condition("guard", condition if choice else negation(condition), message), difference if choice else None
    )
    return choice


def simplest(equals: Iterable[Dim]) -> Dim:
    return min(equals, key=lambda dim: (len(walk(dim)), str(dim)))


def _search(reached: Callable[[int], bool], limit: int) -> int:
    """Binary search for the first step, up to `limit`, at which a monotonic predicate is true."""
    low = 0
    while low < limit:
        middle = (low + limit) // 2
        low, limit = (low, middle) if reached(middle) else (middle + 1, limit)
    return low
