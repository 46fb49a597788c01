"""Replaces each call of a model's own functions with the function's body."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph
from ostinato._onnx.limits import MAX_CALL_DEPTH, check_nesting, check_node_count
from ostinato._onnx.model import Attribute, Declaration, Graph, Node
from ostinato._onnx.subgraphs import map_subgraphs, subgraphs


@dataclass(frozen=True)
class Reference:
    """In a function's body, an attribute whose value is that of the call's attribute of this name."""

    name: str


@dataclass(frozen=True, eq=False)
class Function:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    defaults: Mapping[str, Attribute]
    nodes: tuple[Node, ...]


def inlined(graph: Graph, functions: Mapping[tuple[str, str], Function]) -> Graph:
    """`functions` is keyed by domain and operator."""
    inliner = _Inliner(functions)
    inliner.measure(graph.nodes, (), 0)
    return inliner.graph(graph, 0, 0)


class _Inliner:
    def __init__(self, functions: Mapping[tuple[str, str], Function]) -> None:
        self._functions = functions
        self._sizes: dict[Function, int] = {}
        self._visited = itertools.count(1)

    def measure(self, nodes: Iterable[Node], callers: tuple[Function, ...], depth: int) -> int:
        """Counts the nodes that inlining will visit, so that a file that multiplies them is refused at once."""
        size = 0
        for node in nodes:
            size += 1 + sum(self.measure(graph.nodes, callers, depth + 1) for graph in subgraphs(node))
            if function := self._functions.get((node.domain, node.operator)):
                if function in callers:
                    raise InvalidGraph(f"the function {node.operator!r} calls itself, which ONNX does not allow.")
                _check_depths(node, len(callers), depth)
                if function not in self._sizes:
                    self._sizes[function] = self.measure(function.nodes, (*callers, function), depth)
                size += self._sizes[function]
            check_node_count(size)
        return size

    def graph(self, graph: Graph, calls: int, depth: int) -> Graph:
        check_nesting("subgraphs", depth)
        return replace(graph, nodes=tuple(self._nodes(graph.nodes, calls, depth)))

    def _nodes(self, nodes: Iterable[Node], calls: int, depth: int) -> Iterator[Node]:
        for node in nodes:
            # A graph that is passed as an attribute can multiply nodes where `measure` does not see it.
            check_node_count(serial := next(self._visited))
            if function := self._functions.get((node.domain, node.operator)):
                _check_depths(node, calls, depth)
                yield from self._nodes(_Call(node, function, serial).body(), calls + 1, depth)
            else:
                yield map_subgraphs(node, lambda graph: self.graph(graph, calls, depth + 1))


def _check_depths(call: Node, calls: int, depth: int) -> None:
    check_nesting("subgraphs", depth)
    if calls >= MAX_CALL_DEPTH:
        raise InvalidGraph(
            f"calls of {call.operator!r} are nested more than {MAX_CALL_DEPTH} deep, which is the limit."
        )


class _Call:
    """Rewrites a function's body in the names and the attributes of one call."""

    def __init__(self, node: Node, function: Function, serial: int) -> None:
        if len(node.inputs) > len(function.inputs) or len(node.outputs) > len(function.outputs):
            raise InvalidGraph(f"{node} has more inputs or outputs than the function that it calls.")
        self._node, self._function, self._serial = node, function, serial
        self._attributes = {**function.defaults, **node.attributes}

    def body(self) -> Iterator[Node]:
        names = dict(itertools.zip_longest(self._function.inputs, self._node.inputs, fillvalue=""))
        for formal, actual in zip(self._function.outputs, self._node.outputs):
            if actual and formal in names:
                yield Node(f"{self._node.name}/{formal}", "", "Identity", (names[formal],), (actual,), {})
            elif actual:
                names[formal] = actual
        for node in self._function.nodes:
            yield self._rewritten(node, names)

    def _rewritten(self, node: Node, names: Mapping[str, str]) -> Node:
        # A graph that the call passes in already has the caller's names, so references are resolved afterwards.
        node = map_subgraphs(node, lambda graph: self._rewritten_graph(graph, names))
        attributes: dict[str, Any] = {
            name: self._attributes.get(value.name) if isinstance(value, Reference) else value
            for name, value in node.attributes.items()
        }
        return replace(
            node,
            name=f"{self._node.name}/{node.name.lstrip('/')}",
            inputs=tuple(self._name(name, names) for name in node.inputs),
            outputs=tuple(self._name(name, names) for name in node.outputs),
            attributes={name: value for name, value in attributes.items() if value is not None},
            metadata={**self._node.metadata, **node.metadata},
        )

    def _rewritten_graph(self, graph: Graph, outer: Mapping[str, str]) -> Graph:
        own = {each.name for each in graph.inputs}.union(graph.weights, *(node.outputs for node in graph.nodes))
        names = {formal: actual for formal, actual in outer.items() if formal not in own}
        return replace(
            graph,
            inputs=tuple(Declaration(self._name(each.name, names), each.type) for each in graph.inputs),
            outputs=tuple(Declaration(self._name(each.name, names), each.type) for each in graph.outputs),
            weights={self._name(name, names): weight for name, weight in graph.weights.items()},
            nodes=tuple(self._rewritten(node, names) for node in graph.nodes),
        )

    def _name(self, name: str, names: Mapping[str, str]) -> str:
        return name and names.get(name, f"{self._node.operator}#{self._serial}/{name}")
