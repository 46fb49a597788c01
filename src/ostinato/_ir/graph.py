"""The Graph, and the calls that it makes: to a branch, a loop's body or a host function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, replace
from typing import Any

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.instructions import Origin, Raise
from ostinato._ir.tensor import Tensor, Value
from ostinato._lazy import cached_property
from ostinato._symbolic.constraints import Condition, SymbolSource, current
from ostinato._symbolic.dim import Dim, Shape, Symbol
from ostinato._symbolic.index import symbols
from ostinato._symbolic.term import postorder
from ostinato._types import ContainerType

# A tensor's element type and symbolic shape, or the type of a container.
SymbolicType = tuple[DType, Shape] | ContainerType


@dataclass(frozen=True)
class Provenance:
    """The ONNX nodes that a value comes from, how many of its graph's conditions it may rely on, and its names."""

    origins: tuple[Origin, ...] = ()
    conditions: int = 0
    names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """`exports` are Dims that it returns to its caller. A graph whose end is unreachable has no results."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    exports: Shape = ()
    conditions: tuple[Condition, ...] = ()
    sources: Mapping[str, SymbolSource[Value]] = field(default_factory=dict)
    provenance: Mapping[Value, Provenance] = field(default_factory=dict)
    compile_error: Raise | None = None

    @cached_property
    def values(self) -> list[Value]:
        """The values that the results and conditions need, each after its operands and the sources of its symbols."""

        def binders(names: Iterable[str]) -> list[Value]:
            return [self.sources[name].value for name in sorted(names) if name in self.sources]

        roots = (*binders(self._own_symbols), *self.results)
        return postorder(roots, lambda value: (*value.operands, *binders(value.symbols)))

    @cached_property
    def symbols(self) -> set[str]:
        """Every symbol that it uses, its own and its caller's."""
        return self._own_symbols.union(*(value.symbols for value in self.values))

    @property
    def _own_symbols(self) -> set[str]:
        return symbols((self.exports, *((condition.holds, condition.message) for condition in self.conditions)))

    def rewritten(self, rule: Callable[[Value, Value], Value]) -> Graph:
        """Replaces each value by `rule(rebuilt, value)`, where `rebuilt` is the value with its new operands.

        If the rule changes nothing, it returns the same Graph object.
        """
        new: dict[Value, Value] = {}
        provenance: dict[Value, Provenance] = {}
        for value in self.values:
            rebuilt = value.with_operands(new)
            provenance.setdefault(rebuilt, self.provenance.get(value, Provenance()))
            new[value] = rule(rebuilt, value)
            if new[value] is not rebuilt:
                _inherit(provenance, rebuilt, new[value])
        if all(value is replacement for value, replacement in new.items()):
            return self
        sources = {name: replace(s, value=new[s.value]) for name, s in self.sources.items() if s.value in new}
        return replace(self, results=tuple(new[r] for r in self.results), sources=sources, provenance=provenance)

    def map_graphs(self, rewrite: Callable[[Graph], Graph]) -> Graph:
        """Rewrites the graphs of its branches and loops, at any depth, and then this one."""

        def with_graphs_rewritten(value: Value, original: Value) -> Value:
            if not isinstance(value, Call):
                return value
            fields: list[Any] = [each.map_graphs(rewrite) if isinstance(each, Graph) else each for each in value.fields]
            return type(value)(*fields)

        is_flat = not any(isinstance(value, Call) and value.graphs for value in self.values)
        return rewrite(self if is_flat else self.rewritten(with_graphs_rewritten))


class Call(Value):
    """Has a result for each of `kinds`. It binds the symbols in `binds`, which their shapes may use."""

    arguments: tuple[Value | None, ...]
    binds: tuple[Symbol, ...]
    kinds: tuple[SymbolicType, ...]

    @property
    def graphs(self) -> list[Graph]:
        return [field for field in self.fields if isinstance(field, Graph)]

    @property
    def results(self) -> list[Value]:
        return [
            ContainerValue(kind, self, position) if isinstance(kind, ContainerType) else Result(*kind, self, position)
            for position, kind in enumerate(self.kinds)
        ]

    @cached_property
    def symbols(self) -> set[str]:
        inner = (graph.symbols - graph.sources.keys() for graph in self.graphs)
        return symbols(self.fields).union(*inner) - symbols(self.binds)

    def _is_constant(self) -> bool:
        return False

    def made(self) -> list[Value]:
        """Registers the call with the graph that is being lowered, and returns its results."""
        current().sources.update({symbol.name: SymbolSource(self) for symbol in self.binds})
        return self.results


class Result(Tensor):
    call: Call
    position: int


class ContainerValue(Value):
    """A sequence, a map or an optional, which stays on the host. It is a call's result, or a parameter by name."""

    type: ContainerType
    call: Call | None
    position: int | str

    def _is_constant(self) -> bool:
        return False


class Branch(Call):
    """Runs `then` if the condition holds and `otherwise` if not, and binds its symbols to that graph's exports.

    The arguments are for `then`'s parameters, followed by `otherwise`'s.
    """

    condition: Dim
    then: Graph
    otherwise: Graph


class Loop(Call):
    """Runs `body` while the condition holds. Its symbols begin as `start`, and each iteration's exports replace them.

    The first symbol counts the iterations. The first `carried` results begin as the first arguments, and each
    iteration's results replace them. The other results are the body's, stacked along a new first axis. Its size
    is the first symbol itself where it is not known beforehand.
    """

    condition: Dim
    start: Shape
    body: Graph
    carried: int


@dataclass(frozen=True, eq=False)
class Attributes:
    values: Mapping[str, object]


class HostCall(Call):
    """A function of `ostinato._runtime.host`. It binds its symbols to the sizes that its results turn out to have."""

    function: str
    attributes: Attributes


def type_of(value: Value) -> SymbolicType:
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    assert isinstance(value, ContainerValue)
    return value.type


def is_host_value(value: Value) -> bool:
    """Whether a value stays on the host, because kernels cannot hold it."""
    return isinstance(value, ContainerValue) or (isinstance(value, Tensor) and not value.dtype.is_numeric)


def _inherit(provenance: dict[Value, Provenance], old: Value, new: Value) -> None:
    """Gives a replacement the origins of all the values that it replaces."""
    made = postorder([new], lambda value: () if value in provenance else value.operands)
    kept = {value for value in made if value in provenance}
    replaced = postorder([old], lambda value: (operand for operand in value.operands if operand not in kept))
    origins = tuple(dict.fromkeys(origin for value in [old, *replaced] for origin in provenance[value].origins))
    for value in made:
        own = replace(provenance[old], origins=origins) if value is new else replace(provenance[old], names=())
        provenance.setdefault(value, own)
