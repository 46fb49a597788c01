"""From a graph to a block of the Plan's instructions, with a block inside for each branch and loop."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from typing import TypeVar

from ostinato._codegen.generator import Generator
from ostinato._dtypes import Array
from ostinato._errors import Unsupported
from ostinato._ir import graph as calls
from ostinato._ir.constraints import Condition
from ostinato._ir.dim import Shape, Symbol, product
from ostinato._ir.graph import Graph, Provenance, is_held
from ostinato._ir.kernel import Buffer
from ostinato._ir.tensor import Constant, Tensor, Value
from ostinato._passes.attention import recognise_attention
from ostinato._passes.layout import Buffers, Placement, dense_offset, row_major
from ostinato._passes.merging import merge_contractions
from ostinato._passes.segments import Segments
from ostinato._passes.staging import FetchTask, Stage, stage
from ostinato._passes.tasks import CallTask, KernelTask, Tasks, copy_kernel
from ostinato._plan.plan import (
    Assign,
    Block,
    Branch,
    Check,
    Fetch,
    Held,
    HostCall,
    Instruction,
    Loop,
    Operand,
    Origin,
    Stored,
)

K = TypeVar("K")

# Where a value is: in a buffer, or on the host under a name.
Place = Placement | str

_MOVE = Origin("", "Identity")


class Blocks:
    def __init__(self, generator: Generator, weights: MutableMapping[str, Array]) -> None:
        self.generator = generator
        self.buffers = Buffers()
        self.segments = Segments(generator, self.buffers, weights)
        self._names: dict[Value, str] = {}
        self._names_made = 0

    def place_for(self, value: Value) -> Place:
        """A new place that suits a value."""
        if isinstance(value, Tensor) and not is_held(value):
            return self.buffers.new(value.dtype, value.shape)
        self._names_made += 1
        return f"<held {self._names_made}>"

    def operand(self, value: Value, place: Place) -> Operand:
        if isinstance(place, str):
            return Held(place, value.shape if isinstance(value, Tensor) else None)
        assert isinstance(value, Tensor)
        return Stored(self.segments.location(place.buffer), value.dtype, place.shape)

    def build(
        self, graph: Graph, arguments: Sequence[Place], destinations: Sequence[Place], last: Sequence[KernelTask] = ()
    ) -> Block:
        """Runs a graph on its arguments, leaves its results at the destinations, and then runs the `last` kernels."""
        graph = graph.rewritten(recognise_attention)
        given = dict(zip(graph.parameters, arguments, strict=True))
        outer_names = self._names
        self._names = {value: place for value, place in given.items() if isinstance(place, str)}
        wanted = dict(enumerate(destinations[: len(graph.results)]))
        tasks = Tasks(graph, _placed(given), _placed(wanted), self.buffers, self.generator.max_buffers)
        stages = stage(graph, tasks.tasks, tasks.fetched)
        if last and stages and isinstance(stages[-1], list):
            stages[-1] += last
        elif last:
            stages.append(list(last))
        for buffer in _outliving(stages):
            self.segments.location(buffer)
        block = [instruction for each in stages for instruction in self._instructions(each)]
        moves = {name: graph.results[position] for position, name in wanted.items() if isinstance(name, str)}
        block += self._move(list(moves.values()), list(moves))
        self._names = outer_names
        return (*block, *([graph.refusal] if graph.refusal else ()))

    def _instructions(self, work: Stage) -> Sequence[Instruction]:
        match work:
            case Condition(kind, holds, message):
                return [Check(kind, holds, message)]
            case FetchTask(source, value, places):
                return [Fetch(self.operand(value, source), places)]
            case CallTask(call):
                prelude = [each for value in call.arguments if value for each in self._held_constant(value)]
                arguments = [
                    place or (self._names[value] if value else None)
                    for value, place in zip(call.arguments, work.arguments)
                ]
                results = [place or self.place_for(value) for value, place in zip(call.results, work.results)]
                self._names |= {value: place for value, place in zip(call.results, results) if isinstance(place, str)}
                if isinstance(call, calls.HostCall):
                    return [*prelude, self._host_call(call, arguments, results, work.provenance)]
                present = [place for place in arguments if place is not None]
                if isinstance(call, calls.Branch):
                    return [*prelude, self._branch(call, present, results)]
                assert isinstance(call, calls.Loop)
                return [*prelude, *self._loop(call, present, results, work.provenance)]
        if self.generator.merges_contractions:
            work = merge_contractions(work, self.buffers, self.generator.max_buffers)
        return [self.segments.build(work)]

    def _host_call(
        self, call: calls.HostCall, arguments: Sequence[Place | None], results: Sequence[Place], provenance: Provenance
    ) -> HostCall:
        operands = tuple(
            self.operand(value, place) if value and place else None for value, place in zip(call.arguments, arguments)
        )
        made = tuple(self.operand(value, place) for value, place in zip(call.results, results))
        return HostCall((*provenance.origins, _MOVE)[0], call.function, call.attributes.values, operands, made)

    def _branch(self, call: calls.Branch, arguments: Sequence[Place], results: Sequence[Place]) -> Branch:
        def arm(graph: Graph, arguments: Sequence[Place]) -> Block:
            destinations = [_resized(place, value) for place, value in zip(results, graph.results)]
            return (*self.build(graph, arguments, destinations), *_assign(call.binds, graph.exports))

        count = len(call.then.parameters)
        return Branch(call.condition, arm(call.then, arguments[:count]), arm(call.otherwise, arguments[count:]))

    def _loop(
        self, call: calls.Loop, arguments: Sequence[Place], results: Sequence[Place], provenance: Provenance
    ) -> Block:
        """The carried values live in the loop's results. A round writes the next ones aside, and then moves them in."""
        body, count = call.body, call.carried
        aside = [self.place_for(value) for value in body.results[:count]]
        rows = [_row(stack, call.binds[0]) for stack in results[count:] if isinstance(stack, Placement)]

        def carry(
            values: Sequence[Value | None], sources: Sequence[Place]
        ) -> tuple[list[KernelTask], list[Instruction]]:
            copies, moved = [], []
            for value, source, place in zip(values, sources, results[:count]):
                assert value is not None
                if isinstance(source, Placement) and isinstance(target := _resized(place, value), Placement):
                    copies.append(KernelTask(copy_kernel(source, target), provenance))
                else:
                    moved.append(HostCall(_MOVE, "identity", {}, (Held(str(source)),), (Held(str(place)),)))
            return copies, list(moved)

        first_copies, first_moves = carry(call.arguments, arguments)
        copies, moves = carry(body.results, aside)
        entry = [self.segments.build(first_copies)] if first_copies else []
        # A slot may grow only between segments, and a carried value's not while the round still reads it.
        grows = any(
            isinstance(a, Placement) and isinstance(b, Placement) and a.shape != b.shape for a, b in zip(aside, results)
        )
        for place in aside if grows else ():
            if isinstance(place, Placement):
                self.segments.location(place.buffer)
        block = self.build(body, [*results[:count], *arguments[count:]], [*aside, *rows], () if grows else copies)
        block += (*([self.segments.build(copies)] if grows else ()), *moves, *_assign(call.binds, body.exports))
        return (*entry, *first_moves, *_assign(call.binds, call.start), Loop(call.condition, block))

    def _move(self, values: Sequence[Value], names: Sequence[str]) -> list[Instruction]:
        if not values:
            return []
        prelude = [each for value in values for each in self._held_constant(value)]
        sources = tuple(Held(self._names[value]) for value in values)
        return [*prelude, HostCall(_MOVE, "identity", {}, sources, tuple(map(Held, names)))]

    def _held_constant(self, value: Value) -> list[Instruction]:
        """Strings are kept in the Plan itself, and made when a run first needs them."""
        if not is_held(value) or value in self._names:
            return []
        if not isinstance(value, Constant) or value.data.array.dtype != object:
            raise Unsupported(f"{value} cannot be computed: kernels hold neither strings nor complex numbers")
        name = self._names[value] = str(self.place_for(value))
        attributes = {"strings": tuple(value.data.array.flat), "shape": value.shape}
        return [HostCall(_MOVE, "strings", attributes, (), (Held(name),))]


def _placed(places: Mapping[K, Place]) -> dict[K, Placement]:
    return {key: place for key, place in places.items() if isinstance(place, Placement)}


def _outliving(stages: Sequence[Stage]) -> list[Buffer]:
    """The buffers that the host, a call or more than one segment uses."""
    uses: Counter[Buffer] = Counter()
    for work in stages:
        if isinstance(work, list):
            uses.update(dict.fromkeys((buffer for task in work for buffer in task.kernel.buffers), 1))
        elif not isinstance(work, Condition):
            places = (work.source,) if isinstance(work, FetchTask) else (*work.arguments, *work.results)
            uses.update({place.buffer: 2 for place in places if place})
    return [buffer for buffer, count in uses.items() if count > 1 and not buffer.constant]


def _resized(place: Place, value: Value) -> Place:
    """The same memory, holding a value of another shape."""
    if isinstance(place, str) or not isinstance(value, Tensor):
        return place
    buffer = dataclasses.replace(place.buffer, size=value.size)
    return Placement(buffer, value.shape, dense_offset(value.shape, row_major(value.rank)))


def _row(stack: Placement, counter: Symbol) -> Placement:
    shape = stack.shape[1:]
    return Placement(stack.buffer, shape, counter * product(shape) + dense_offset(shape, row_major(len(shape))))


def _assign(symbols: Sequence[Symbol], values: Shape) -> Block:
    return (Assign({symbol.name: value for symbol, value in zip(symbols, values)}),) if values else ()
