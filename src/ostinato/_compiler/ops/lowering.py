"""From a model to a graph of primitives, with symbolic sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ostinato._compiler.ops.registry import NEWEST_OPSETS
from ostinato._compiler.ops.scope import Scope, check_known, parameter
from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph
from ostinato._heuristics import LIKELY_REQUESTS
from ostinato._ir.graph import Call, Graph, SymbolicType, is_host_value
from ostinato._ir.tensor import Tensor, Value
from ostinato._onnx.model import Declaration, Model, Node
from ostinato._plan.plan import Example
from ostinato._symbolic.constraints import (
    Condition,
    Constraints,
    Facts,
    NeedsDynamicBroadcast,
    Unreachable,
    collecting,
    decide_same,
    need_example,
)
from ostinato._symbolic.dim import Dim, Symbol, evaluate
from ostinato._symbolic.index import symbols
from ostinato._types import ContainerType

# What one lowering learns, such as that two sizes are equal, makes the next one simpler. Two lowerings are usual.
# The first few of a deep model may be cut short.
_MOST_LOWERINGS, _MOST_RESTARTS = 4, 2
_DEEP = 256
_FAMILY = 8
# This many Plans are specialised to how their example broadcasts. The next one broadcasts dynamically.
_SPECIALISED = 3


@dataclass(frozen=True)
class Lowered:
    """`inputs` have a symbol for each free axis. The graph's parameters are the same inputs, refined by the facts.

    `elements` gives the input and the offset of each symbol that stands for an input's element. The graph's first
    results are `outputs`, and the rest are the values that the example asks to keep.
    """

    graph: Graph
    inputs: Mapping[str, SymbolicType]
    elements: Mapping[str, tuple[str, int]]
    outputs: tuple[str, ...]


def lower_model(model: Model, example: Example | None, equals: Mapping[str, Symbol] | None = None) -> Lowered:
    """`equals` maps some of the inputs' symbols to a symbol of an earlier input that the caller knows to be equal."""
    for node in model.graph.nodes:
        try:
            check_known(node)
        except InvalidGraph as error:
            raise InvalidGraph(f"{node}: {error}") from None
    try:
        return _lower(model, example, equals or {}, dynamic_broadcast=False)
    except NeedsDynamicBroadcast:
        return _lower(model, example, equals or {}, dynamic_broadcast=True)


def lower_generally(model: Model) -> Lowered:
    """With no guards on broadcasting, so that its shapes hold for more inputs."""
    return _lower(model, None, {}, dynamic_broadcast=True)


def serves(lowered: Lowered, example: Example) -> bool:
    """Whether a model that was lowered without an example takes this one, as far as its shapes can tell."""
    if not lowered.graph.results or example.kept or example.refusals or example.shapes.keys() != lowered.inputs.keys():
        return False
    for name, kind in lowered.inputs.items():
        if not isinstance(kind, ContainerType) and len(kind[1]) != len(example.shapes[name] or ()):
            return False
    values = _example_values(lowered.inputs, example)
    return all(evaluate(guard, values) >= 0 for guard in guards_of(lowered.graph) if symbols(guard) <= values.keys())


def likely_sizes(lowered: Lowered, example: Example | None) -> list[dict[str, int]]:
    """The inputs' sizes in the example. Without one, there is a guess at a small request and another at a large one."""
    if example and example.shapes:
        return [_example_values(lowered.inputs, example)]
    shapes = [kind[1] for kind in lowered.inputs.values() if not isinstance(kind, ContainerType)]
    axes = {size.name: axis for shape in shapes for axis, size in enumerate(shape) if isinstance(size, Symbol)}
    return [{name: other if axis else batch for name, axis in axes.items()} for batch, other in LIKELY_REQUESTS]


def _lower(model: Model, example: Example | None, equals: Mapping[str, Symbol], dynamic_broadcast: bool) -> Lowered:
    fed = [i for i in model.graph.inputs if i.name not in model.graph.weights or (example and i.name in example.shapes)]
    kinds = {declared.name: _input_type(declared, example) for declared in fed}
    inputs = {name: kind for name, kind in kinds.items() if kind is not None}
    avoids_guards = example is not None and example.refusals >= _SPECIALISED
    facts = Facts(_example_values(inputs, example), avoids_guards, dynamic_broadcast, equals=dict(equals))
    premises: list[Condition] = []
    for remaining in reversed(range(_MOST_LOWERINGS + _MOST_RESTARTS * (len(model.graph.nodes) >= _DEEP))):
        constraints = Constraints(facts, conditions=list(premises))
        scope = Scope({**NEWEST_OPSETS, **model.opsets}, constraints)
        scope.values.update({name: parameter(_refined(kind, facts), name, True) for name, kind in inputs.items()})
        parameters = list(scope.values.values())
        results: list[Value] = []
        nodes = _until_settled(model.graph.nodes, constraints) if remaining >= _MOST_LOWERINGS else None
        with collecting(constraints), suppress(Unreachable, _Restart):
            for name in kinds.keys() - inputs.keys():
                constraints.enter(f"input {name!r}")
                need_example("its rank")
            if not dynamic_broadcast:
                _assume_alike(fed, scope)
            results = scope.lower(model.graph, nodes)
        if not (constraints.premises and remaining):
            break
        used = constraints.conditions[: constraints.premises]
        premises = [each for each in used if each.adds_facts and facts.depends_only_on_inputs(each.holds)]
    named = dict(zip((output.name for output in model.graph.outputs), results))
    kept = (scope.values.get(name) for name in (example.kept if example and results else ()))
    graph = scope.graph(
        parameters, [*named.values(), *(value for value in kept if value is not None and not is_host_value(value))]
    )
    if not results and not guards_of(graph):
        raise InvalidGraph(_cannot_run(graph))
    return Lowered(graph, inputs, facts.elements, tuple(named))


class _Restart(Exception):
    """Lowering has learned facts, and the rest of the model is unlikely to add to them."""


def _until_settled(nodes: Sequence[Node], constraints: Constraints) -> Iterator[Node]:
    """The first layers of a deep model usually yield all the facts. Starting over saves lowering the rest twice."""
    premises = learned_at = 0
    for place, node in enumerate(nodes):
        if constraints.premises != premises:
            premises, learned_at = constraints.premises, place
        if premises and max(len(nodes) // 16, learned_at * 3 // 2) <= place <= len(nodes) // 2:
            raise _Restart
        yield node


def _assume_alike(inputs: Sequence[Declaration], scope: Scope) -> None:
    """Guards that many inputs of one declared type, such as the layers of a cache, have the same sizes.

    No operator relates their sizes, but they are usually equal, and assuming so lets their layers share kernels.
    """
    families: dict[object, list[Tensor]] = defaultdict(list)
    for declared in inputs:
        if isinstance(value := scope.values[declared.name], Tensor) and value.rank > 2:
            families[declared.type, value.rank].append(value)
    scope.constraints.enter("inputs that are declared alike")
    for first, *others in (family for family in families.values() if len(family) >= _FAMILY):
        for size, alike in (pair for other in others for pair in zip(first.shape, other.shape)):
            decide_same(size, alike, usually=True)


def _input_type(declared: Declaration, example: Example | None) -> SymbolicType | None:
    """Declared names of axes are often wrong, so each free axis has a symbol of its own."""
    if declared.type is None:
        raise InvalidGraph(f"the input {declared.name!r} has no type")
    if isinstance(declared.type, ContainerType):
        return declared.type
    shape = declared.type.shape
    seen = example.shapes.get(declared.name) if example else None
    # As in onnxruntime, an input that is declared a scalar takes any shape.
    if shape is None or (seen and not shape):
        if seen is None:
            return None
        shape = (None,) * len(seen)
    sizes = (size if isinstance(size, int) else Symbol(f"{declared.name}.shape[{k}]") for k, size in enumerate(shape))
    return declared.type.dtype, tuple(sizes)


def _refined(kind: SymbolicType, facts: Facts) -> SymbolicType:
    if isinstance(kind, ContainerType):
        return kind
    dtype, shape = kind
    return dtype, tuple(facts.symbol(size.name) if isinstance(size, Symbol) else size for size in shape)


def _example_values(inputs: Mapping[str, SymbolicType], example: Example | None) -> dict[str, int]:
    if example is None:
        return {}
    values = dict(example.values)
    for name, kind in inputs.items():
        if not isinstance(kind, ContainerType):
            pairs = zip(kind[1], example.shapes.get(name) or ())
            values.update({size.name: seen for size, seen in pairs if isinstance(size, Symbol)})
    return values


def guards_of(graph: Graph) -> list[Dim]:
    """A graph's guards, with those of its branches and loops."""
    inner = (each for value in graph.values if isinstance(value, Call) for each in value.graphs)
    own = [condition.holds for condition in graph.conditions if condition.kind == "guard"]
    return own + [guard for each in inner for guard in guards_of(each)]


def _cannot_run(graph: Graph) -> str:
    if not graph.conditions:
        return "the model has no outputs"
    return "no input can run this model. " + "".join(map(str, graph.conditions[-1].message))
