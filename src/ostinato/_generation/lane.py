"""Queues the calls of several models in order, and joins two of them into one record."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ostinato._devices.device import Queue
from ostinato._dtypes import Array
from ostinato._generation.stepper import Call
from ostinato._runtime.arena import Arena
from ostinato._runtime.binder import bind
from ostinato._runtime.bound import BoundSegment, ControlBlock
from ostinato._runtime.tensor import DeviceTensor


class Lane:
    """Only `wait` waits for the device, unless a call needs the host."""

    def __init__(self, queue: Queue[Any, Any, Any]) -> None:
        self.queue = queue
        self._arenas: set[Arena] = set()
        self._copied: list[object] = []

    def write(self, tensor: DeviceTensor, array: Array) -> None:
        """To the tensor's start. The array must not change before `wait`."""
        if array.size:
            self._copied.append((tensor, array))
            self.queue.write(tensor.memory, array)

    def read(self, tensor: DeviceTensor, array: Array) -> Array:
        """From the tensor's start. The array is full after `wait`, before which nothing may write the tensor."""
        self._copied.append((tensor, array))
        self.queue.read(tensor.memory, array)
        return array

    def run(self, call: Call, following: Call | None = None) -> None:
        """A `following` call joins the first one's record. It must be one that cannot meet a fault."""
        if (arena := call.arena) is None:
            self.wait()
            call.stepper.run_and_wait(call.shapes)
        elif following and _can_join(call, following):
            self._arenas.add(arena)
            bound, tail = _joined(call, following)
            arena.set_sizes(bound.control, call.trace.segments[0])
            arena.set_sizes(tail, following.trace.segments[0])
            return arena.launch(bound, 0)
        else:
            self._arenas.add(arena)
            for sized in call.trace.segments:
                bound = bind(arena, sized)
                arena.set_sizes(bound.control, sized)
                arena.launch(bound, 0)
        if following:
            self.run(following)

    def capture(self, call: Call, following: Call) -> None:
        """Makes the record of a run that is yet to come."""
        if _can_join(call, following):
            call.stepper.records.find(_joined(call, following)[0], 0)

    def flush(self) -> None:
        """Starts what is queued. WebGPU would keep it until the next wait, and never free it if none came."""
        self.queue.flush()

    def wait(self) -> None:
        """Raises if a kernel has met a fault."""
        if self._copied and not any(arena.in_flight for arena in self._arenas):
            self.queue.finish()
        while self._arenas:
            self._arenas.pop().synchronize()
        self._copied.clear()


def _can_join(call: Call, following: Call) -> bool:
    return bool(call.arena and following.arena) and len(call.trace.segments) == len(following.trace.segments) == 1


def _joined(call: Call, following: Call) -> tuple[BoundSegment, ControlBlock]:
    """The launches of both as the first one's segment, and the second one's table of sizes."""
    assert call.arena and following.arena
    first, second = pair = bind(call.arena, call.trace.segments[0]), bind(following.arena, following.trace.segments[0])
    if (joined := call.arena.bound.get(pair)) is None:
        count = len(first.work.launches)
        launches = [
            replace(each, sizes=second.work.sizes, after=tuple(count + i for i in each.after) or tuple(range(count)))
            for each in second.work.launches
        ]
        work = replace(first.work, launches=[*first.work.launches, *launches])
        joined = call.arena.bound.remember(pair, replace(first, work=work))
    return joined, second.control
