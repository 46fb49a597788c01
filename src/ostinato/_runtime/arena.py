"""The memory and the queue that a run has to itself while it lasts."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import numpy as np

from ostinato._devices.device import NEVER_SET, AddressedQueue, DeferredReadQueue, Queue, SynchronousQueue
from ostinato._dtypes import Array
from ostinato._errors import EPFail, Fail, InvalidArgument
from ostinato._plan.plan import Location
from ostinato._runtime.aliasing import Aliases
from ostinato._runtime.backlog import Backlog
from ostinato._runtime.bound import BoundSegment, ControlBlock
from ostinato._runtime.interpreter import Interpreter
from ostinato._runtime.loader import Loader
from ostinato._runtime.loops import Iterations
from ostinato._runtime.memo import Memo
from ostinato._runtime.queued import Queued
from ostinato._runtime.records import Records
from ostinato._runtime.sizing import Sized, Stage
from ostinato._runtime.tensor import DeviceTensor

_BINDINGS_REMEMBERED = 512
_MOST_IN_FLIGHT = 512


class Arena:
    """`in_flight` keeps alive all that the queue may still use, and so is empty when the queue is idle.

    `unchecked` has the control blocks whose fault words have not been read since their segments were launched.
    `prepared` has whatever else is valid only until a slot grows.

    `stop`, `waits`, `aliases` and `borrowed` are those of the current run. A borrowed tensor stands in for a slot,
    which keeps its own memory, so that no record depends on a caller's address.
    """

    def __init__(self, interpreter: Interpreter, loader: Loader, records: Records, queue: Queue[Any, Any, Any]) -> None:
        self.loader = loader
        self.queue = queue
        self.synchronous = self.queue if isinstance(self.queue, SynchronousQueue) else None
        self.addressed = self.queue if isinstance(self.queue, AddressedQueue) else None
        self.redirects = self.addressed.redirects if self.addressed else {}
        self.borrowed: dict[int, Array | DeviceTensor] = {}
        self._saved: list[tuple[int, DeviceTensor]] = []
        self.prepared: Memo[Hashable, Any] = Memo(_BINDINGS_REMEMBERED)
        self.stop, self.waits, self._has_ended = NEVER_SET, True, False
        self._backlog = Backlog()
        self.in_flight: list[object] = []
        self.bound: Memo[Hashable, BoundSegment] = Memo(_BINDINGS_REMEMBERED)
        self.aliases: Aliases | None = None
        self._deferring = self.queue if isinstance(self.queue, DeferredReadQueue) else None
        self._slots = slots = interpreter.plan.slots
        self.fed = interpreter.fed
        self._records = records
        self._account = loader.budget.open_account()
        self._memories: list[object] = [None] * len(slots)
        self._capacities = [-1] * len(slots)
        self._control_blocks: dict[Stage, ControlBlock] = {}
        self.unchecked: set[ControlBlock] = set()

    def reserve(self, slot: int, nbytes: int) -> object:
        """A slot's memory. If it has to grow, its contents and the records that use it are lost."""
        if nbytes > self._capacities[slot]:
            if self._capacities[slot] >= 0:
                self._free(slot)
            with self._account.allocating(nbytes):
                self._memories[slot] = self.loader.device.allocate(nbytes, self._slots[slot])
            self._capacities[slot] = nbytes
        return self._memories[slot]

    def adopt(self, slot: int, memory: object) -> None:
        """Gives a borrowable slot the caller's memory for good. The caller sees to it that each run fits."""
        self._memories[slot], self._capacities[slot] = memory, sys.maxsize

    def memory(self, location: Location) -> object:
        if isinstance(location, str):
            return self.loader.weight(location)
        if self.aliases and self._slots[location].role == "shared":
            return self.aliases.memories[self.fed[location]]
        return self.reserve(location, 0)

    def borrow(self, slot: int, tensor: Array | DeviceTensor, address: int) -> None:
        """Kernels use the tensor in place of a slot, which must not grow again in this run."""
        own: Any = self._memories[slot]
        self.borrowed[slot], self.redirects[own.address] = tensor, address
        self.in_flight.append(tensor)

    def save(self, slot: int, tensor: Any) -> None:
        """Keeps a borrowed tensor's contents in the slot that it stands in for. A fault in this run restores them."""
        self.copy(tensor.memory, self._memories[slot], tensor.nbytes)
        self._saved.append((slot, tensor))

    def contents(self, location: Location) -> object:
        """The memory in which this run has a slot's value, for copying from."""
        if self.borrowed and isinstance(location, int) and (tensor := self.borrowed.get(location)) is not None:
            return tensor.memory if isinstance(tensor, DeviceTensor) else self.loader.device.upload(tensor)
        return self.memory(location)

    def view(self, slot: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        """A slot's own memory as an array, if the host can reach it. It may be used only while the queue is idle."""
        if self.addressed is None or self._slots[slot].role == "shared":
            return None
        return self.addressed.view(self.memory(slot), shape, dtype)

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """For an output."""
        return self.addressed.new_array(shape, dtype) if self.addressed else np.empty(shape, dtype)

    def write(self, memory: object, array: Array) -> None:
        if array.size:
            array = np.ascontiguousarray(array)
            self.in_flight.append(array)
            self.queue.write(memory, array)

    def read(self, memory: object, array: Array) -> Array:
        """The array is full after `synchronize`."""
        if array.size:
            self.in_flight.append(array)
            self.queue.read(memory, array)
        return array

    def read_later(self, memory: object, array: Array) -> Callable[[], None] | None:
        """The array is full after `synchronize`, once the function returned, if any, has been called."""
        if self._deferring is None:
            self.read(memory, array)
            return None
        return self._deferring.read_later(memory, array)

    def copy(self, source: object, destination: object, nbytes: int) -> None:
        if nbytes:
            self.in_flight += source, destination
            self.queue.copy(source, destination, nbytes)

    def clone(self, slot: int) -> object:
        """New memory with a slot's contents."""
        source, nbytes = self.contents(slot), self._capacities[slot]
        if self.aliases and self._slots[slot].role == "shared":
            nbytes = self.aliases.nbytes[self.fed[slot]]
        clone = self.loader.device.allocate(nbytes, self._slots[slot])
        self.copy(source, clone, self.borrowed[slot].nbytes if slot in self.borrowed else nbytes)
        return clone

    def control_block(self, stage: Stage) -> ControlBlock:
        if stage not in self._control_blocks:
            control = self._control_blocks[stage] = ControlBlock(stage.segment, self.loader.device)
            if self.addressed and (code := self.addressed.view(control.fault, (1,), control.code.dtype)) is not None:
                control.code, control.is_visible = code, True
        return self._control_blocks[stage]

    def forget(self, unwanted: Callable[[BoundSegment], bool]) -> None:
        """Drops bound segments, and their records."""
        self._records.drop(lambda bound, _: bound.queue is self.queue and unwanted(bound))
        for key, bound in self.bound.copy().items():
            if unwanted(bound):
                self.bound.pop(key, None)

    def forget_aliases(self, aliases: Aliases) -> None:
        self.forget(lambda bound: bound.aliases is aliases)

    def set_sizes(self, control: ControlBlock, sized: Sized) -> None:
        if control.sizes != sized.sizes:
            self.write(control.table, sized.table)
        control.sizes = sized.sizes

    def launch(self, bound: BoundSegment, graph_id: int, is_alone: bool = False) -> None:
        """Replays, unless the id is negative. Raises Fail once `stop` is set.

        A launch that `is_alone` in its run has nothing queued behind it, and is not timed for the backlog.
        """
        if self._backlog.is_full or len(self.in_flight) > _MOST_IN_FLIGHT:
            self.synchronize()
        if self.stop.value:
            self.terminate()
        if bound.control.faults:
            self.unchecked.add(bound.control)
        if self.synchronous:
            record = self.queue.record(bound.work) if graph_id < 0 else self._records.find(bound, graph_id)
            self.in_flight.append(record)
            if not self.synchronous.run(record, self.stop):
                self.terminate()
        elif graph_id < 0:
            self.in_flight.append(bound)
            if self.waits and not is_alone:
                self._backlog.add(bound)
            self.queue.launch(bound.work)
        else:
            record = self._records.find(bound, graph_id)
            self.in_flight.append(record)
            self.queue.replay(record)
            if self.waits and not is_alone:
                self._backlog.add(bound)

    def repeat(self, bound: BoundSegment, iterations: Iterations, graph_id: int) -> None:
        """Replays a loop's iterations in one call, as only a synchronous queue can."""
        assert self.synchronous
        if len(self.in_flight) > _MOST_IN_FLIGHT:
            self.synchronize()
        control, record = bound.control, self._records.find(bound, graph_id)
        self.set_sizes(control, iterations.first)
        if control.faults:
            self.unchecked.add(control)
        self.in_flight.append(record)
        control.sizes = ()
        if not self.synchronous.repeat(
            record, self.stop, control.table, iterations.loop.position, iterations.numbers.stop
        ):
            self.terminate()

    def terminate(self) -> NoReturn:
        """Ends a run whose `stop` is set, and leaves the arena ready for the next."""
        self.synchronize()
        raise Fail("Exiting due to terminate flag being set to true.")

    def end_run(self, outputs: list[Any]) -> None:
        """Waits for the queue, unless the run leaves that out and has no array to fill."""
        if self.waits or np.ndarray in map(type, outputs):
            self.synchronize()
        elif self.in_flight:
            self.queue.flush()
            queued = self.in_flight[0] if isinstance(self.in_flight[0], Queued) else Queued()
            queued.add(self.in_flight)
            self.in_flight[:], self._has_ended = [queued], True
            if queued.is_full:
                self.synchronize()

    def release(self) -> bool:
        """Forgets the current run. Returns whether another may follow, which it may not if this one was cut short."""
        is_sound, self._has_ended, self.aliases = self._has_ended or not self.in_flight, False, None
        if self.redirects:
            self.redirects.clear()
            self.borrowed.clear()
            self._saved.clear()
        return is_sound

    def synchronize(self) -> None:
        """Waits for the queue, and raises if a kernel has met a fault."""
        if not self.in_flight:
            return
        unchecked = self.unchecked
        for control in unchecked:
            if not control.is_visible:
                self.queue.read(control.fault, control.code)
        if not self.synchronous:
            self.queue.finish()
            if self._backlog.launches:
                self._backlog.clear()
        if unchecked:
            self.unchecked = set()
            if faulty := [control for control in unchecked if control.code[0]]:
                self._report(faulty)
        self.in_flight.clear()

    def check_faults(self) -> None:
        """As `synchronize`, for launches that were not made through this arena."""
        self.unchecked = {control for control in self._control_blocks.values() if control.faults}
        self.in_flight += self.unchecked
        self.synchronize()

    def abandon(self) -> None:
        """Frees the arena: to save memory, or after a failure or an interrupt has left its contents unknown."""
        with contextlib.suppress(EPFail):
            self.queue.finish()
        self.forget(lambda _: True)
        self.prepared.clear()
        self._memories, self._capacities = [None] * len(self._slots), [-1] * len(self._slots)
        self._account.nbytes = 0

    def _report(self, faulty: list[ControlBlock]) -> None:
        first = next(control for control in self._control_blocks.values() if control in faulty)
        message = first.faults[int(first.code[0])]
        for slot, tensor in self._saved:
            self.copy(self._memories[slot], tensor.memory, tensor.nbytes)
        for control in faulty:
            self.write(control.fault, np.zeros(1, np.int32))
        self.synchronize()
        raise InvalidArgument(message)

    def _free(self, slot: int) -> None:
        self.synchronize()
        self.forget(lambda bound: slot in bound.slots)
        self.prepared.clear()
        self._account.nbytes -= self._capacities[slot]
        self._memories[slot], self._capacities[slot] = None, -1
