"""One run: finds the Plan that serves it, and follows that on the device."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from ostinato import _errors
from ostinato._dtypes import Array
from ostinato._errors import Fail, InvalidArgument, RuntimeException
from ostinato._ir.dim import Symbol, evaluate
from ostinato._plan.plan import RUN_NUMBER, Check, Example, Fetch, Held, HostCall, Operand, Refusal, Stored
from ostinato._runtime.arena import Arena
from ostinato._runtime.formula import Values
from ostinato._runtime.route import Learned, Leg, Route, Shapes, Start, explain
from ostinato._runtime.runtime import Runtime
from ostinato._runtime.sizing import Sized, size_class
from ostinato._runtime.tensor import DeviceTensor, Place, on_host

# Where an output goes: into this array or tensor, into a new tensor on this device, or with None into a new array.
Destination: TypeAlias = Array | DeviceTensor | Place | None


class Control(Protocol):
    terminate: bool


class Run:
    """With a negative `graph_id` it launches step by step. Setting `control.terminate` stops it between segments."""

    _start: Start
    _arena: Arena
    _feeds: Mapping[str, Any]
    _held: dict[str, Any]
    # Tensors that the Plan must store, and not fuse away.
    _kept: frozenset[str] = frozenset()

    def __init__(self, runtime: Runtime, graph_id: int, control: Control | None) -> None:
        self._runtime = runtime
        self._graph_id = graph_id
        self._control = control

    def execute(
        self, feeds: Mapping[str, Any], names: Sequence[str], destinations: Sequence[Destination] | None = None
    ) -> list[Any]:
        runtime = self._runtime
        runtime.library.require_unchanged()
        self._feeds, starts = runtime.admit(feeds)
        if self._kept:
            starts = tuple(start for start in starts if self._kept <= start.route.tensors)
        number = runtime.count(self._graph_id >= 0)
        search = None
        while True:
            for start in starts:
                route = start.route
                leg = route.after(start.origin, ((RUN_NUMBER, number),) if route.is_random else ())
                if type(leg.stop) is not Check:
                    self._start, self._arena, self._held = start, runtime.borrow(route), {}
                    try:
                        leg = self._follow(leg)
                        if leg.stop is None:
                            return (
                                self._deliver(leg, names, destinations) if destinations else self._collect(leg, names)
                            )
                    finally:
                        runtime.give_back(route, self._arena)
                search = search or _Search(runtime, self._feeds, self._kept)
                search.refuse(route, leg)
            search = search or _Search(runtime, self._feeds, self._kept)
            starts = search.widen()

    def _launch(self, leg: Leg, sized: Sized) -> None:
        arena = self._arena
        bound = arena.bound.get(sized.binding) or arena.bind(sized.binding)
        arena.set_sizes(bound.port, sized)
        arena.launch(bound, self._graph_id)

    def _follow(self, leg: Leg) -> Leg:
        """Goes to the end of the Plan, or to a check that fails."""
        arena = self._arena
        for name, slot, nbytes in self._start.stored:
            value = self._feeds[name]
            if type(value) is DeviceTensor:
                arena.copy(value.memory, arena.reserve(slot, nbytes), value.nbytes)
            else:
                arena.write(arena.reserve(slot, nbytes), value)
        while True:
            if self._control is not None and self._control.terminate:
                arena.settle()
                raise Fail("Exiting due to terminate flag being set to true.")
            for sized in leg.segments:
                self._launch(leg, sized)
            if leg.stop is None:
                return leg
            learned: Learned = ()
            match leg.stop:
                case Fetch():
                    learned = self._fetch(leg.stop, leg.values)
                case HostCall():
                    learned = self._call(leg.stop, leg.values)
                case Check():
                    arena.settle()
                    return leg
                case Refusal(exception, message):
                    arena.settle()
                    raise getattr(_errors, exception, Fail)(message)
            leg = self._start.route.after(leg, learned)

    def _fetch(self, fetch: Fetch, values: Values) -> Learned:
        elements = np.ravel(self._gather([fetch.source], values)[0])
        return tuple([(name, int(elements[position])) for name, position in fetch.symbols.items()])

    def _call(self, call: HostCall, values: Values) -> Learned:
        arguments = self._gather(call.arguments, values)
        self._arena.settle()
        learned: list[tuple[str, int]] = []
        for operand, result in zip(call.results, self._compute(call, arguments)):
            if operand.shape is not None:
                if np.ndim(result) != len(operand.shape):
                    raise RuntimeException(
                        f"{call.origin.operator} node {call.origin.name!r} gave a tensor of rank {np.ndim(result)}, "
                        f"where the model was compiled for rank {len(operand.shape)}."
                    )
                learned += [(dim.name, size) for dim, size in zip(operand.shape, result.shape) if type(dim) is Symbol]
            if isinstance(operand, Held):
                self._held[operand.name] = result
            else:
                assert isinstance(operand.location, int)
                array = np.asarray(result, operand.dtype.numpy)
                self._arena.write(self._arena.reserve(operand.location, size_class(array.nbytes)[1]), array)
        return tuple(learned)

    def _compute(self, call: HostCall, arguments: list[Any]) -> list[Any]:
        from ostinato._host import call as compute

        return compute(call.function, arguments, call.attributes)

    def _gather(self, operands: Sequence[Operand | None], values: Values) -> list[Any]:
        """Values on the host. The device is waited for only if it has one of them."""
        gathered = [self._at_hand(operand, values) for operand in operands]
        remote = [
            (index, each) for index, each in enumerate(operands) if type(each) is Stored and gathered[index] is None
        ]
        for index, operand in remote:
            array = np.empty([evaluate(size, values) for size in operand.shape], operand.dtype.numpy)
            gathered[index] = self._arena.read(self._arena.memory(operand.location), array)
        if remote:
            self._arena.settle()
        return gathered

    def _at_hand(self, operand: Operand | None, values: Values) -> Any:
        """An operand's value, if the host has it."""
        if operand is None:
            return None
        if isinstance(operand, Held):
            if operand.name in self._held:
                return self._held[operand.name]
            return on_host(self._feeds[self._start.route.fed[operand.name]])
        shape = [evaluate(size, values) for size in operand.shape]
        if isinstance(operand.location, str):
            weight = self._runtime.library.weight(operand.location)
            return weight[: math.prod(shape) * operand.dtype.itemsize].view(operand.dtype.numpy).reshape(shape)
        feed = self._feeds.get(self._start.route.fed.get(operand.location, ""))
        return feed.reshape(shape) if isinstance(feed, np.ndarray) else None

    def _collect(self, leg: Leg, names: Sequence[str]) -> list[Any]:
        results = [self._output(leg, name) for name in names]
        self._arena.settle()
        return results

    def _output(self, leg: Leg, name: str, array: Array | None = None) -> Any:
        operand, arena = self._start.route.plan.outputs[name], self._arena
        if isinstance(operand, Held):
            return copy.deepcopy(self._at_hand(operand, leg.values))
        if array is None:
            array = np.empty(leg.shapes[name], operand.dtype.numpy)
        return arena.read(arena.memory(operand.location), array)

    def _deliver(self, leg: Leg, names: Sequence[str], destinations: Sequence[Destination]) -> list[Any]:
        """Changes no destination unless the run has succeeded and all of them fit."""
        arena, outputs = self._arena, self._start.route.plan.outputs
        arena.settle()
        for name, destination in zip(names, destinations):
            if isinstance(destination, np.ndarray | DeviceTensor):
                _check_fit(name, outputs[name], leg.shapes.get(name, ()), destination)
        results = []
        for name, destination in zip(names, destinations):
            operand = outputs[name]
            if isinstance(operand, Held) or destination is None:
                results.append(self._output(leg, name))
            elif isinstance(destination, np.ndarray):
                results.append(self._output(leg, name, destination))
            else:
                shape = leg.shapes[name]
                tensor = (
                    destination.empty(shape, operand.dtype.numpy) if isinstance(destination, Place) else destination
                )
                tensor.shape = shape
                arena.copy(arena.memory(operand.location), tensor.memory, tensor.nbytes)
                results.append(tensor)
        arena.settle()
        return results


class _Search:
    """What a run has learned from the Plans that refused it."""

    def __init__(self, runtime: Runtime, feeds: Mapping[str, Any], kept: frozenset[str]) -> None:
        self._runtime = runtime
        self._kept = kept
        self._feeds = feeds
        self._tried: set[Route] = set()
        self._refusals: list[Leg] = []
        self._example: Example | None = None

    def refuse(self, route: Route, leg: Leg) -> None:
        assert isinstance(leg.stop, Check)
        if leg.stop.kind == "requirement":
            raise InvalidArgument(explain(leg.stop, leg.values))
        self._tried.add(route)
        self._refusals.append(leg)

    def widen(self) -> tuple[Start, ...]:
        shapes = self._runtime.inputs.shapes(self._feeds)
        values = {name: value for leg in self._refusals for name, value in leg.values.items() if name != RUN_NUMBER}
        reasons = [explain(leg.stop, leg.values) for leg in self._refusals if isinstance(leg.stop, Check)]
        reason = reasons[-1] if reasons else f"no Plan takes inputs of the shapes {shapes}"
        example = Example(shapes, values, tuple(sorted(self._kept))) if self._kept else Example(shapes, values)
        with self._runtime.compiling:
            if starts := self._untried(shapes):
                return starts
            if example == self._example:
                raise Fail(f"the Plan that was compiled for these inputs refuses them: {reason}")
            self._example = example
            self._runtime.compile(example, reason)
            return self._untried(shapes)

    def _untried(self, shapes: Shapes) -> tuple[Start, ...]:
        starts = self._runtime.starts(shapes)
        return tuple(
            each
            for each in starts
            if each.route not in self._tried and (not self._kept or self._kept <= each.route.tensors)
        )


def _check_fit(name: str, operand: Operand, shape: tuple[int, ...], destination: Array | DeviceTensor) -> None:
    if isinstance(operand, Held):
        raise InvalidArgument(
            f"output {name!r} is no numeric tensor, so it cannot fill a buffer. Bind it by name alone."
        )
    fits = destination.can_hold(shape) if isinstance(destination, DeviceTensor) else destination.shape == shape
    if fits and destination.dtype == operand.dtype.numpy:
        return
    growth = getattr(destination, "growth", None)
    room = f", with room for {growth[1]} on axis {growth[0]}" if growth else ""
    raise InvalidArgument(
        f"output {name!r} is {operand.dtype} of shape {list(shape)}, but the buffer bound to it is "
        f"{destination.dtype} of shape {list(destination.shape)}{room}. Bind one that fits."
    )
