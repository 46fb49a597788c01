"""The compiler, end to end: from a model to a Plan for one target."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping

from ostinato._codegen.generator import generator_for
from ostinato._dtypes import Array
from ostinato._ir.graph import Kind
from ostinato._ir.index import symbols
from ostinato._locks import new_lock
from ostinato._model.model import ContainerType, Model
from ostinato._ops.lowering import Lowered, lower_model
from ostinato._passes.blocks import Blocks
from ostinato._passes.layout import Place
from ostinato._plan.plan import Block, Check, Example, Fetch, Held, Instruction, Operand, Plan, Stored, Target

# Compiling is bound by the interpreter, so threads gain nothing by doing it at once, and terms keep one order.
_lock = new_lock()


def compile_model(
    model: Model, target: Target, weights: MutableMapping[str, Array], example: Example | None = None
) -> Plan:
    """Adds the Plan's weights to `weights`, as bytes that may still be views of the model's own."""
    with _lock:
        lowered = lower_model(model, example)
        graph = lowered.graph
        blocks = Blocks(generator_for(target), weights)
        arguments = [blocks.buffers.place_for(value) for value in graph.parameters]
        results = {value: blocks.buffers.place_for(value) for value in graph.results}
        blocks.reserve(arguments, "input")
        blocks.reserve([results[value] for value in graph.results[: len(lowered.outputs)]], "output")
        blocks.reserve(results.values())
        body = blocks.build(graph, arguments, [results[value] for value in graph.results])
        inputs = {name: _input(kind, place, blocks) for (name, kind), place in zip(lowered.inputs.items(), arguments)}
        outputs = {name: blocks.operand(value, results[value]) for name, value in zip(lowered.outputs, graph.results)}
        body = tuple(_fetching_inputs(body, lowered, inputs))
        return Plan(target, inputs, outputs, blocks.segments.slots.table(), body, complete=bool(graph.results))


def _input(kind: Kind, place: Place, blocks: Blocks) -> Operand:
    if isinstance(kind, ContainerType):
        return Held(str(place))
    if isinstance(place, str):
        return Held(place, kind[1])
    return Stored(blocks.segments.location(place.buffer), *kind)


def _fetching_inputs(body: Block, lowered: Lowered, inputs: Mapping[str, Operand]) -> Iterator[Instruction]:
    """Binds the symbols for inputs' elements as late as can be: after the checks that say that they exist."""
    pending = {name: source for name, source in lowered.elements.items() if name in lowered.graph.symbols}

    def fetch(names: set[str]) -> Iterator[Fetch]:
        due = {name: pending.pop(name) for name in sorted(names & pending.keys())}
        for source in dict.fromkeys(source for source, _ in due.values()):
            yield Fetch(inputs[source], {name: place for name, (own, place) in due.items() if own == source})

    for instruction in body:
        is_check = isinstance(instruction, Check)
        yield from fetch(symbols((instruction.condition, instruction.message)) if is_check else set(pending))  # type: ignore[union-attr]
        yield instruction
    yield from fetch(set(pending))
