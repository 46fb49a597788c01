"""Graphs, and the calls that leave one for a while: into a branch, a loop's body or the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ostinato._ir.constraints import Condition
from ostinato._ir.dim import Dim, Symbol
from ostinato._ir.tensor import Tensor, Value
from ostinato._ir.term import postorder
from ostinato._model.model import ValueType
from ostinato._plan.plan import Origin, Refusal


@dataclass(frozen=True)
class Provenance:
    """The nodes that a value does the work of, and how many of its graph's conditions it may rely on."""

    origins: tuple[Origin, ...] = ()
    conditions: int = 0


@dataclass(frozen=True, eq=False)
class Graph:
    """`fetches` binds symbols, by name, to elements of tensors. A graph that ends early has no results."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    conditions: tuple[Condition, ...] = ()
    fetches: Mapping[str, tuple[Tensor, int]] = field(default_factory=dict)
    provenance: Mapping[Value, Provenance] = field(default_factory=dict)
    # The calls that bind symbols, which are wanted even if none of their results is.
    binders: tuple[Call, ...] = ()
    refusal: Refusal | None = None

    @property
    def roots(self) -> tuple[Value, ...]:
        return (*(tensor for tensor, _ in self.fetches.values()), *self.binders, *self.results)

    @cached_property
    def values(self) -> list[Value]:
        """All that the roots need, operands first."""
        return postorder(self.roots, lambda value: value.operands)

    def rewritten(self, rule: Callable[[Value], Value]) -> Graph:
        """Puts `rule(value)` in the place of each value, operands first."""
        new: dict[Value, Value] = {}
        provenance: dict[Value, Provenance] = {}
        for value in self.values:
            rebuilt = value.with_operands(new)
            provenance.setdefault(rebuilt, self.provenance.get(value, Provenance()))
            new[value] = rule(rebuilt)
            if new[value] is not rebuilt:
                _inherit(provenance, rebuilt, new[value])
        return replace(
            self,
            results=tuple(new[result] for result in self.results),
            fetches={name: (new[tensor], place) for name, (tensor, place) in self.fetches.items()},  # type: ignore[misc]
            binders=tuple(new[call] for call in self.binders),  # type: ignore[misc]
            provenance=provenance,
        )


class Call(Value):
    """Has `Result`s or `Handle`s for results. It binds the symbols in `binds`, which their shapes may use."""

    arguments: tuple[Value | None, ...]
    binds: tuple[Symbol, ...]

    @cached_property
    def is_constant(self) -> bool:
        return False


class Result(Tensor):
    call: Call
    position: int


class Handle(Value):
    """A sequence, a map or an optional, which stays on the host. It is a call's result, or a parameter by name."""

    type: ValueType
    call: Call | None
    position: int | str

    @cached_property
    def is_constant(self) -> bool:
        return False


class Branch(Call):
    """Hands its arguments to `then` if the condition holds, else to `otherwise`. `kinds` stand for its results."""

    condition: Dim
    then: Graph
    otherwise: Graph
    kinds: tuple[Value, ...]


class Loop(Call):
    """Runs `body` while `counter` is less than `limit` and its first carried value, a bool, is true.

    The body's first parameters are carried: they start as the first arguments, then are its results of the last
    round, and in the end are the loop's. The other parameters are the other arguments throughout.
    """

    counter: Symbol
    limit: Dim
    body: Graph
    carried: int


@dataclass(frozen=True, eq=False)
class Attributes:
    values: Mapping[str, object]


class HostCall(Call):
    """A function of `ostinato._host`. `kinds` stand for its results."""

    function: str
    attributes: Attributes
    kinds: tuple[Value, ...]


def _inherit(provenance: dict[Value, Provenance], old: Value, new: Value) -> None:
    """Gives a replacement the origins of all that it stands for."""
    made = postorder([new], lambda value: () if value in provenance else value.operands)
    kept = {value for value in made if value in provenance}
    reach = _between(old, kept)
    origins = tuple(dict.fromkeys(origin for value in reach for origin in provenance[value].origins))
    for value in made:
        provenance.setdefault(value, Provenance(origins if value is new else (), provenance[old].conditions))


def _between(top: Value, bottom: set[Value], depth: int = 32) -> list[Value]:
    """The values under `top`, itself included, that stand on `bottom` and are not in it, nearest first."""
    found, level = {top: None}, [top]
    for _ in range(depth):
        level = [o for value in level for o in value.operands if o not in bottom and o not in found and o.operands]
        found.update(dict.fromkeys(level))
    return list(found)
