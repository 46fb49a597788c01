"""From a scheduled KernelGraph to a Plan: source for each launch, weights packed for it, and slots for buffers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence

from ostinato._compiler.context import Context, Observer
from ostinato._compiler.emit.costs import bytes_moved, flops
from ostinato._compiler.emit.loops import with_invariant_limits
from ostinato._compiler.emit.steps import Steps, kernel_name, likely_programs, steps_of
from ostinato._compiler.emit.weights import Weight, store_weights
from ostinato._dtypes import Array
from ostinato._heuristics import REREADS
from ostinato._ir import kernel_graph as ir
from ostinato._ir.instructions import Branch, Loop, instructions
from ostinato._ir.kernel import Buffer, Pointwise, Rowwise, Scan, Serial
from ostinato._ir.kernel_graph import KernelGraph, KernelNode, View
from ostinato._ir.scalar import Checked
from ostinato._ir.schedule import Schedule
from ostinato._plan import plan
from ostinato._plan.plan import DeviceOperand, Location, Plan, Slot, Step, Variant
from ostinato._symbolic.dim import Dim
from ostinato._symbolic.term import find


def emit(
    graph: KernelGraph,
    context: Context,
    weights: MutableMapping[str, Array],
    observer: Observer,
    likely: Sequence[Mapping[str, int]],
) -> Plan:
    """Adds the Plan's weights to `weights`. `likely` has guesses at some symbols' values in the first run."""
    nodes = [node for each in instructions(graph.body) if isinstance(each, ir.Segment) for node in each.nodes]
    written = _written(nodes, context, observer, likely)
    packed = (
        Weight(buffer, written[node.schedule].packings.get(position))
        for node in nodes
        for position, buffer in enumerate(node.arguments)
        if buffer.constant
    )
    emitter = _Emitter(graph, written, store_weights(packed, graph.buffers.contents, weights), weights)
    body = emitter.block(graph.body)
    inputs = {name: emitter.operand(each) for name, each in graph.inputs.items()}
    outputs = {name: emitter.operand(each) for name, each in graph.outputs.items()}
    return Plan(context.target, inputs, outputs, emitter.slots(), body)


def _written(
    nodes: Sequence[KernelNode], context: Context, observer: Observer, likely: Sequence[Mapping[str, int]]
) -> dict[Schedule | None, Steps]:
    """All the source comes before the weights, so that kernels are built while those are packed."""
    firsts = {node.schedule: node for node in reversed(nodes)}
    written: dict[Schedule | None, Steps] = {}
    for schedule in dict.fromkeys(node.schedule for node in nodes):
        assert schedule is not None
        written[schedule] = steps_of(schedule, kernel_name(firsts[schedule].origins), context.backend)
        if observer.offer:
            for program in (each for guess in likely for each in likely_programs(written[schedule], guess)):
                observer.offer(program)
        observer.progress(len(written) / len(firsts))
    return written


class _Emitter:
    def __init__(
        self,
        graph: KernelGraph,
        steps: Mapping[Schedule | None, Steps],
        keys: dict[Weight, str],
        weights: MutableMapping[str, Array],
    ) -> None:
        self._graph, self._steps, self._keys, self._weights = graph, steps, keys, weights
        self._readers: Counter[int] = Counter()
        self._shared = {graph.slots[position] for position, role in graph.roles.items() if role == "shared"}

    def slots(self) -> tuple[Slot, ...]:
        roles = {self._graph.slots[position]: role for position, role in self._graph.roles.items() if role != "kept"}
        count = len(set(self._graph.slots.values()))
        return tuple(Slot(roles.get(slot, "scratch"), self._readers[slot]) for slot in range(count))

    def block(self, block: ir.Block) -> plan.Block:
        return tuple(self._instruction(each) for each in block)

    def operand(self, operand: ir.Operand) -> plan.Operand:
        return self._tensor(operand) if isinstance(operand, View) else operand

    def _tensor(self, view: View) -> DeviceOperand:
        return DeviceOperand(self._location(view.buffer), view.dtype, view.shape)

    def _instruction(self, instruction: ir.Instruction) -> plan.Instruction:
        match instruction:
            case ir.Segment():
                return self._segment(instruction)
            case Branch(condition, then, otherwise):
                return Branch(condition, self.block(then), self.block(otherwise))
            case Loop(condition, body):
                return with_invariant_limits(Loop(condition, self.block(body)))
            case ir.Readback(source, symbols):
                return plan.Readback(self.operand(source), symbols)
            case ir.HostCall(origin, function, attributes, arguments, results):
                given = tuple(None if each is None else self.operand(each) for each in arguments)
                return plan.HostCall(origin, function, attributes, given, tuple(map(self.operand, results)))
        return instruction

    def _segment(self, segment: ir.Segment) -> plan.Segment:
        steps: list[Step] = []
        last_steps: list[int] = []
        needs: dict[int, dict[Dim, None]] = defaultdict(dict)
        for node, after in zip(segment.nodes, self._graph.dependencies(segment)):
            steps += self._launch(node, tuple(last_steps[number] for number in after), len(steps))
            last_steps.append(len(steps) - 1)
            for buffer in (buffer for buffer in node.arguments if buffer in node.written):
                needs[self._graph.memory_of(buffer)][buffer.size * buffer.dtype.itemsize] = None
        sizes = {slot: tuple(amounts) for slot, amounts in needs.items() if slot not in self._shared}
        faults = {check.code: check.message for node in segment.nodes for check in find(node.kernel, Checked)}
        return plan.Segment(tuple(steps), segment.sizes, sizes, faults)

    def _launch(self, node: KernelNode, after: tuple[int, ...], first: int) -> Iterator[Step]:
        """A node's steps, numbered from `first`. Each follows the one before, and all take the same buffers."""
        name, stages, main, packings = self._steps[node.schedule]
        locations = tuple(self._location(buffer, packings.get(k)) for k, buffer in enumerate(node.arguments))
        results = {value: self._tensor(view) for value, view in node.results.items()}
        readers = 1 if isinstance(node.kernel, Pointwise | Rowwise | Scan | Serial) else REREADS
        read = [self._graph.memory_of(b) for b in node.arguments if not b.constant and b not in node.written]
        self._readers.update(dict.fromkeys(read, readers))
        for number, variants in enumerate(stages):
            skipped = (Variant(variants[0].program, (0,), node.skipped_within),) if node.skipped_within else ()
            costs = (flops(node.kernel), bytes_moved(node.kernel)) if number == main else (0, 0)
            follows = (first + number - 1,) if number else after
            yield Step(
                name, skipped + variants, locations, follows, node.origins, *costs, results if number >= main else {}
            )

    def _location(self, buffer: Buffer, pack: Callable[[Array], Array] | None = None) -> Location:
        if not buffer.constant:
            return self._graph.memory_of(buffer)
        if (weight := Weight(buffer, pack)) not in self._keys:
            self._keys |= store_weights([weight], self._graph.buffers.contents, self._weights)
        return self._keys[weight]
