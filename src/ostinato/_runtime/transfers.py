"""Takes a run's tensors into and out of an arena. Each is borrowed if kernels can use it as it lies, or else copied."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ostinato._devices.device import NEVER_SET, address_of
from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument
from ostinato._ir.instructions import HostOperand
from ostinato._plan.plan import DeviceOperand, Plan
from ostinato._runtime.arena import Arena
from ostinato._runtime.borrowing import MOST_COPIED_BYTES, Span, Written, is_dense
from ostinato._runtime.host_values import HostValues, owned
from ostinato._runtime.interpreter import Start, Trace
from ostinato._runtime.results import mismatch
from ostinato._runtime.shape_matcher import InputCopy
from ostinato._runtime.tensor import DeviceTensor, Place, on_host

# Where an output goes: into this array or tensor, into a new tensor on this device, or with None into a new array.
Destination: TypeAlias = Array | DeviceTensor | Place | None
# The destinations that are memory of the caller's.
_GIVEN = np.ndarray, DeviceTensor


class Transfers:
    """For one attempt at a run. `placed` has the outputs that kernels write directly, by their place in `names`.

    `saved` has the slot and the place of each of those that a fault would have to restore.
    """

    def __init__(self, arena: Arena, start: Start, names: Sequence[str], destinations: Sequence[Destination]) -> None:
        self._arena, self._start, self.names = arena, start, names
        self.destinations = destinations or [None] * len(names)
        self.is_bound = bool(destinations or arena.aliases)
        self._written: Written | None = None
        self.placed: dict[int, Array | DeviceTensor] = {}
        self.saved: list[tuple[int, int]] = []

    def put_inputs(self, feeds: Mapping[str, Any], inputs: Sequence[InputCopy]) -> None:
        arena, borrowable = self._arena, self._start.interpreter.borrowable.inputs
        for name, slot, nbytes in inputs:
            value, memory = feeds[name], arena.reserve(slot, nbytes)
            if type(value) is not DeviceTensor and (nbytes <= MOST_COPIED_BYTES or not arena.synchronous):
                arena.write(memory, value)
                continue
            span = self._usable(value) if slot in borrowable else None
            if span and not (self.is_bound and self._callers_outputs().overlaps(*span)):
                arena.borrow(slot, value, span[0])
            elif type(value) is DeviceTensor and value.is_dense:
                arena.copy(value.memory, memory, value.nbytes)
            else:
                arena.write(memory, on_host(value))

    def place_outputs(self, trace: Trace) -> None:
        """Before the last trace is launched. If that fails, the caller's own memory must be left as it is.

        On a GPU, saving that memory beforehand takes one wait fewer than filling it afterwards.
        """
        arena, interpreter = self._arena, self._start.interpreter
        if not arena.addressed:
            return
        may_fault = arena.waits and bool(arena.unchecked or trace.has_faults)
        may_stop = arena.stop is not NEVER_SET and bool(arena.synchronous or trace.segments[1:])
        may_fail = may_stop or (may_fault and arena.synchronous is not None)
        if self.is_bound:
            may_fail = may_fail or bool(self._misfit(trace)) or not self._callers_outputs().is_disjoint
        for sized in trace.segments:
            needs, slots = sized.binding.needs, interpreter.borrowable.outputs.get(id(sized.binding.stage.segment), {})
            for position, (name, destination) in enumerate(zip(self.names, self.destinations)):
                if (slot := slots.get(name)) is None or slot in arena.borrowed:
                    continue
                if destination is None:
                    is_wanted = needs[slot] > MOST_COPIED_BYTES and arena.synchronous is not None
                else:
                    is_wanted = not (may_fail and isinstance(destination, _GIVEN))
                if is_wanted:
                    self._place(position, slot, needs[slot], trace.shapes[name])
                if may_fault and position in self.placed and isinstance(destination, DeviceTensor):
                    arena.save(slot, destination)
                    self.saved.append((slot, position))

    def take_outputs(self, trace: Trace, host: HostValues) -> list[Any]:
        """Arrays are full once the arena is synchronised."""
        arena, placed = self._arena, self.placed
        if self.is_bound:
            # No output is copied into the caller's memory unless every one fits and the run has succeeded.
            problem = self._misfit(trace)
            if problem or (arena.unchecked and arena.waits and self._copies_to_caller()):
                arena.synchronize()
            if problem:
                raise InvalidArgument(problem)
        return [
            placed[position] if position in placed else self._copy(trace, name, destination, host)
            for position, (name, destination) in enumerate(zip(self.names, self.destinations))
        ]

    def _place(self, position: int, slot: int, need: int, shape: tuple[int, ...]) -> None:
        operand = self._start.interpreter.plan.outputs[self.names[position]]
        assert isinstance(operand, DeviceOperand)
        tensor = self._tensor_for(self.destinations[position], shape, operand)
        if (span := self._usable(tensor)) and tensor.shape == shape:
            self._arena.reserve(slot, need)
            self._arena.borrow(slot, tensor, span[0])
            self.placed[position] = tensor

    def _usable(self, tensor: Array | DeviceTensor) -> Span | None:
        """Where a tensor lies, if kernels can use it there. An empty one will not do: a gather reads its first row."""
        arena = self._arena
        if isinstance(tensor, DeviceTensor):
            is_usable = arena.addressed and tensor.is_aligned and tensor.is_dense and tensor.nbytes
            return tensor.span if is_usable else None
        if arena.synchronous and tensor.nbytes > MOST_COPIED_BYTES and is_dense(tensor):
            return (start := address_of(tensor)), start + tensor.nbytes
        return None

    def _callers_outputs(self) -> Written:
        if self._written is None:
            spans = [_span(each) for each in self.destinations if isinstance(each, _GIVEN)]
            self._written = Written([*spans, *(self._arena.aliases.spans if self._arena.aliases else ())])
        return self._written

    def _copies_to_caller(self) -> bool:
        copied = (each for position, each in enumerate(self.destinations) if position not in self.placed)
        return any(isinstance(each, _GIVEN) for each in copied)

    def _misfit(self, trace: Trace) -> str:
        return misfit(self._start.interpreter.plan, trace, self.names, self.destinations)

    def _tensor_for(
        self, destination: Destination, shape: tuple[int, ...], operand: DeviceOperand
    ) -> Array | DeviceTensor:
        if destination is None:
            return self._arena.new_array(shape, operand.dtype.numpy)
        return destination.empty(shape, operand.dtype.numpy) if isinstance(destination, Place) else destination

    def _copy(self, trace: Trace, name: str, destination: Destination, host: HostValues) -> Any:
        arena, operand = self._arena, self._start.interpreter.plan.outputs[name]
        if isinstance(operand, HostOperand):
            return owned(host.named(operand.name))
        memory, shape = arena.contents(operand.location), trace.shapes[name]
        if destination is None:
            return arena.read(memory, arena.new_array(shape, operand.dtype.numpy))
        tensor = self._tensor_for(destination, shape, operand)
        if isinstance(tensor, np.ndarray):
            return arena.read(memory, tensor)
        tensor.shape = shape
        if tensor.is_dense:
            arena.copy(memory, tensor.memory, tensor.nbytes)
        else:
            array = arena.read(memory, np.empty(shape, tensor.dtype))
            arena.synchronize()
            arena.write(tensor.memory, tensor.padded(array))
        return tensor


def are_given(destinations: Sequence[Destination]) -> bool:
    """Whether any is memory of the caller's."""
    return any(isinstance(each, _GIVEN) for each in destinations)


def misfit(plan: Plan, trace: Trace, names: Sequence[str], destinations: Sequence[Destination]) -> str:
    """Why an output does not fit the memory that the caller gave for it, or "" if all do."""
    given = ((name, each) for name, each in zip(names, destinations) if isinstance(each, _GIVEN))
    problems = (mismatch(name, plan.outputs[name], trace.shapes.get(name), each) for name, each in given)
    return next(filter(None, problems), "")


def _span(tensor: Array | DeviceTensor) -> Span:
    return tensor.span if isinstance(tensor, DeviceTensor) else byte_bounds(tensor)
