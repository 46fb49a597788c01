"""Lowers the nodes of one graph, in order."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from ostinato._compiler.ops.registry import LOWERINGS, Lowering, find_lowering
from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph, Unsupported
from ostinato._ir.graph import ContainerValue, Graph, Provenance, SymbolicType, is_host_value, type_of
from ostinato._ir.instructions import RUN_NUMBERS, Origin
from ostinato._ir.tensor import Literal, Map, Parameter, Tensor, Value, constant
from ostinato._onnx import model
from ostinato._onnx.limits import MAX_ELEMENTS, MAX_RANK
from ostinato._symbolic.constraints import Constraints
from ostinato._symbolic.dim import MAX_SIZE, Symbol
from ostinato._symbolic.index import symbols
from ostinato._symbolic.term import postorder
from ostinato._types import ContainerType

V = TypeVar("V", bound=Value)

# Many nodes may produce one value, as with constants and shapes. A value keeps this many names, and a view this many
# origins.
_MAX_NAMES = 8
_MAX_KEY_SIZE = 16


class Scope:
    """The named values of a graph. What a subgraph takes from outside becomes a parameter, unless it is constant."""

    def __init__(self, opsets: Mapping[str, int], constraints: Constraints, outer: Scope | None = None) -> None:
        self.opsets, self.constraints, self.outer = opsets, constraints, outer
        self.values: dict[str, Value] = {}
        self.captures: dict[Value, Value] = {}
        self.provenance: dict[Value, Provenance] = {}
        self._literals: dict[Hashable, list[Value]] = {}
        self.depth: int = outer.depth + 1 if outer else 0
        # The iteration counters of the enclosing loops.
        self.counters: tuple[Symbol, ...] = outer.counters if outer else ()
        # The origins of the node that is being lowered, in this graph or an enclosing one.
        self.origins: tuple[Origin, ...] = outer.origins if outer else ()

    def nested(self, counter: Symbol | None = None) -> Scope:
        """A scope for a subgraph of the current node: a branch, or the body of the loop that has this counter."""
        inner = Scope(self.opsets, self.constraints.nested(counter), self)
        inner.counters += () if counter is None else (counter,)
        return inner

    def lower(self, graph: model.Graph, nodes: Iterable[model.Node] | None = None) -> list[Value]:
        """The graph's outputs, once its inputs are among the values. `nodes` lets a caller watch its progress."""
        for name, weight in graph.weights.items():
            if name not in self.values:
                self.values[name] = constant(weight)
        for node in nodes or graph.nodes:
            try:
                self._lower_node(node)
            except (InvalidGraph, Unsupported) as error:
                raise type(error)(f"{node}: {error}") from None
        return [self.look_up(output.name) for output in graph.outputs]

    def look_up(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if self.outer is None:
            raise InvalidGraph(f"nothing in the model gives the value {name!r}")
        return self.capture(self.outer.look_up(name))

    def capture(self, value: V) -> V:
        """An outer value as this graph sees it."""
        if self.outer is None or self.outer.constraints is self.constraints or value.is_constant:
            return value
        if not value.operands and not isinstance(value, Parameter | ContainerValue):
            return value
        if value not in self.captures:
            self.captures[value] = parameter(type_of(value), f"capture {self.depth}.{len(self.captures)}")
        return cast(V, self.captures[value])

    def graph(self, parameters: Sequence[Value], results: Sequence[Value], **rest: Any) -> Graph:
        self._trace(results, self.outer.origins if self.outer else (), len(self.constraints.conditions))
        return Graph(
            (*parameters, *self.captures.values()),
            tuple(results),
            conditions=tuple(self.constraints.conditions),
            sources=self.constraints.sources,
            provenance=self.provenance,
            **rest,
        )

    def _lower_node(self, node: model.Node) -> None:
        constraints = self.constraints
        inputs = [self.look_up(name) if name else None for name in node.inputs]
        constraints.enter(str(node), {name: x.shape for name, x in zip(node.inputs, inputs) if isinstance(x, Tensor)})
        conditions, sources = len(constraints.conditions), len(constraints.sources)
        while inputs and inputs[-1] is None:
            inputs.pop()
        present = [value for value in inputs if value is not None]
        # A view has no kernel, so its nodes are attributed to whatever uses it.
        views = (self.provenance.get(value) for value in present if isinstance(value, Map) and value.is_view)
        origins = self.origins = (
            _origin(node),
            *(origin for view in views if view for origin in view.origins[:_MAX_NAMES]),
        )
        try:
            results = self._results(node, inputs)
        finally:
            if len(constraints.sources) > sources:
                self._trace([each.value for each in list(constraints.sources.values())[sources:]], origins, conditions)
        if any(node.outputs[len(results) :]):
            raise Unsupported(f"it has {len(node.outputs)} outputs, but only {len(results)} are supported")
        named = {name: result for name, result in zip(node.outputs, results) if name}
        for result in named.values():
            self._keep_to_limits(result, present)
        self._trace(list(named.values()), origins, len(constraints.conditions))
        self.values.update(named)
        for name, result in named.items():
            known = self.provenance[result]
            self.provenance[result] = Provenance(known.origins, known.conditions, (*known.names, name)[:_MAX_NAMES])

    def _keep_to_limits(self, result: Value, inputs: Sequence[Value]) -> None:
        if not isinstance(result, Tensor) or any(isinstance(x, Tensor) and x.shape == result.shape for x in inputs):
            return
        if result.rank > MAX_RANK:
            raise InvalidGraph(f"its result has rank {result.rank}, and the limit on rank is {MAX_RANK}.")
        constraints = self.constraints
        # A check in the body would stop a device from running the loop without the host, unless the body needs the host
        # anyway.
        if constraints.in_loop and symbols(result.shape) and not constraints.sources:
            return
        for size in result.shape:
            constraints.limit(size, MAX_SIZE, "an axis comes to ", size, f", and the limit is {MAX_SIZE}")
        size = result.size
        constraints.limit(size, MAX_ELEMENTS, "its result has ", size, f" elements, and the limit is {MAX_ELEMENTS}")

    def _results(self, node: model.Node, inputs: list[Value | None]) -> list[Value]:
        """Memoises nodes whose inputs are literals, since exporters repeat their shape arithmetic in every layer."""
        key = _literal_key(node, inputs)
        if key in self._literals:
            return self._literals[key]
        on_host = any(value is not None and is_host_value(value) for value in inputs)
        returned = self._call(self._lowering(node, on_host), node, inputs)
        results = [returned] if isinstance(returned, Value) else list(returned)
        if key and all(
            isinstance(result, Literal) and set(RUN_NUMBERS).isdisjoint(result.symbols) for result in results
        ):
            self._literals[key] = results
        return results

    def _lowering(self, node: model.Node, on_host: bool) -> Lowering:
        check_known(node)
        lowering = find_lowering(node.domain, node.operator, self.opsets[node.domain], on_host)
        if lowering is None:
            raise Unsupported(f"it is not supported at opset {self.opsets[node.domain]}. Export at a newer one.")
        if on_host and not lowering.on_host:
            raise Unsupported("it is not supported on strings, complex numbers, sequences, maps or optionals")
        return lowering

    def _call(self, lowering: Lowering, node: model.Node, inputs: list[Value | None]) -> Any:
        keywords: dict[str, Any] = {
            name: Subgraph(value, self) if isinstance(value, model.Graph) else value
            for name, value in node.attributes.items()
            # ONNX leaves these to the tools that wrote them.
            if not name.startswith("__")
        }
        declared = lowering.signature.parameters
        facts = {"outputs": len(node.outputs), "opset": self.opsets[node.domain], "scope": self}
        facts["wanted"] = tuple(map(bool, node.outputs))
        keywords |= {name: fact for name, fact in facts.items() if name in declared}
        lowering.check_call(tuple([value is not None for value in inputs]), tuple(keywords))
        try:
            return lowering.function(*inputs, **keywords)
        except (TypeError, ValueError, LookupError, ZeroDivisionError) as error:
            given = ", ".join(map(str, inputs))
            raise InvalidGraph(f"it cannot take these inputs and attributes: {given} ({error})") from error

    def _trace(self, results: Sequence[Value], origins: tuple[Origin, ...], conditions: int) -> None:
        """Gives a provenance to the results and their transitive operands, where they have none yet."""
        made = Provenance(tuple(dict.fromkeys(origins)), conditions)
        for value in postorder(results, lambda value: () if value in self.provenance else value.operands):
            self.provenance.setdefault(value, made if value.operands or isinstance(value, Map) else Provenance())


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, with the scope of the node that has it."""

    graph: model.Graph
    outer: Scope

    def inline(self, *arguments: Value) -> list[Value]:
        """Lowers it as a part of the graph around it."""
        scope = Scope(self.outer.opsets, self.outer.constraints, self.outer)
        scope.provenance = self.outer.provenance
        with self.outer.constraints.aside():
            return self.lower_in(scope, arguments)

    def lower_in(self, scope: Scope, arguments: Sequence[Value]) -> list[Value]:
        inputs = [declared.name for declared in self.graph.inputs]
        if len(arguments) != len(inputs):
            raise InvalidGraph(f"its subgraph takes {len(inputs)} inputs, but is given {len(arguments)}")
        scope.values.update(zip(inputs, arguments))
        return scope.lower(self.graph)


def parameter(kind: SymbolicType, name: str, is_input: bool = False) -> Value:
    return ContainerValue(kind, None, name) if isinstance(kind, ContainerType) else Parameter(*kind, name, is_input)


def check_known(node: model.Node) -> None:
    if (node.domain, node.operator) not in LOWERINGS:
        if node.domain == "com.microsoft.nchwc":
            raise InvalidGraph(
                "onnxruntime has laid this model out for one kind of processor, which the file does not name. "
                "Use the model from before that, or save it at ORT_ENABLE_EXTENDED."
            )
        domain = f" of domain {node.domain!r}" if node.domain else ""
        raise InvalidGraph(f"the operator {node.operator!r}{domain} is unknown or not supported")


def _literal_key(node: model.Node, inputs: Sequence[Value | None]) -> Hashable:
    """The memo key of a node with literal inputs and small attributes, or None for any other node."""
    if not all(value is None or isinstance(value, Literal) for value in inputs):
        return None
    attributes: list[Hashable] = []
    for name, value in node.attributes.items():
        if isinstance(value, np.ndarray) and value.size <= _MAX_KEY_SIZE and value.dtype != object:
            attributes.append((name, value.dtype, value.shape, value.tobytes()))
        elif all(isinstance(item, int | float | str) for item in (value if isinstance(value, tuple) else (value,))):
            attributes.append((name, repr(value)))
        else:
            return None
    return (node.domain, node.operator, tuple(map(bool, node.outputs)), *attributes, *inputs)


def _origin(node: model.Node) -> Origin:
    """PyTorch's newer exporter lists the enclosing modules by their full names. Others put a path in the name."""
    module = tuple(part for part in node.name.split("/")[:-1] if part)
    try:
        listed = node.metadata.get("pkg.torch.onnx.name_scopes")
        scopes = ast.literal_eval(listed[:4096]) if listed else []
        names = [name for name in scopes[:-1] if name]
        module = tuple(name.removeprefix(f"{outer}.") for outer, name in zip(["", *names], names)) or module
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, MemoryError, RecursionError):
        pass
    return Origin(node.name, node.operator, module)
