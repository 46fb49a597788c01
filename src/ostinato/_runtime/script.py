"""A script: the choices that a run made in an arena, for later runs with arguments like its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ostinato._dtypes import Array
from ostinato._plan.plan import DeviceOperand
from ostinato._runtime.arena import Arena
from ostinato._runtime.binder import bind
from ostinato._runtime.borrowing import MOST_COPIED_BYTES
from ostinato._runtime.bound import BoundSegment
from ostinato._runtime.host_steps import HostStep, host_step
from ostinato._runtime.interpreter import Learned, Start, Trace
from ostinato._runtime.run import Path
from ostinato._runtime.shape_matcher import InputCopy
from ostinato._runtime.sizing import Sized
from ostinato._runtime.tensor import DeviceTensor
from ostinato._runtime.transfers import Transfers


class BoundTrace(NamedTuple):
    """The script holds for as long as the host `step` that ends it learns what it did before."""

    trace: Trace
    launches: list[tuple[BoundSegment, Sized]]
    step: HostStep | None
    learned: Learned


class Fresh(NamedTuple):
    """An output that kernels write straight into a new array."""

    position: int
    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Script:
    """It is valid until one of the arena's slots grows. It `is_alone` if all that it does is to launch one segment.

    Small arrays go in through `views` of their slots. Others are `lent` on the CPU, and `written` to a GPU's memory. A
    device's tensor has its address in the signature, so `redirects` places all such inputs and outputs at once. Any
    input that is left is `transferred`.

    Each of `outputs` is a view of its slot, a name on the host, or the place of one that kernels write directly: into
    its destination, or into a `fresh` array. If one is none of these, `outputs` is None and `Transfers` takes them all.
    """

    def __init__(self, arena: Arena, start: Start, path: Path, transfers: Transfers, feeds: Mapping[str, Any]) -> None:
        self.start, self.last = start, path[-1][0]
        self.traces = [_bound_trace(arena, trace, learned) for trace, learned in path]
        self.is_alone = len(path) == 1 and [bool(sized.binding.choices) for sized in self.last.segments] == [True]
        self.views: list[tuple[str, Array]] = []
        self.lent: list[tuple[str, int]] = []
        self.written: list[tuple[str, object]] = []
        self.transferred: list[InputCopy] = []
        for name, slot, nbytes in start.copied:
            if (view := _view(arena, slot, feeds[name])) is not None:
                self.views.append((name, view))
            elif type(arena.borrowed.get(slot)) is np.ndarray and not transfers.is_bound:
                self.lent.append((name, slot))
            elif type(feeds[name]) is np.ndarray and not arena.synchronous:
                self.written.append((name, arena.memory(slot)))
            else:
                self.transferred.append((name, slot, nbytes))
        self.fresh: list[Fresh] = []
        self.outputs = self._outputs(arena, transfers)
        self.redirects: dict[int, int] = {}
        self.saved: list[tuple[int, int]] = []
        is_fixed = all(type(each) is DeviceTensor for each in arena.borrowed.values()) and len(path) == 1
        if self.outputs is None or (transfers.is_bound and not is_fixed):
            self.outputs, self.fresh = None, []
        elif is_fixed:
            self.redirects, self.saved = dict(arena.redirects), transfers.saved
            self.transferred = [each for each in self.transferred if each[1] not in arena.borrowed]

    def _outputs(self, arena: Arena, transfers: Transfers) -> list[Array | str | int] | None:
        outputs: list[Array | str | int] = []
        for position, (name, destination) in enumerate(zip(transfers.names, transfers.destinations)):
            operand = self.start.interpreter.plan.outputs[name]
            if position in transfers.placed and type(destination) is DeviceTensor:
                outputs.append(position)
                continue
            if destination is not None or not arena.waits:
                return None
            if not isinstance(operand, DeviceOperand):
                outputs.append(operand.name)
                continue
            slot, shape, dtype = operand.location, self.last.shapes[name], operand.dtype.numpy
            if isinstance(slot, str) or slot in arena.fed:
                return None
            if position in transfers.placed:
                outputs.append(position)
                self.fresh.append(Fresh(position, slot, shape, dtype))
            elif slot in arena.borrowed or (view := arena.view(slot, shape, dtype)) is None:
                return None
            else:
                outputs.append(view)
        return outputs


def _bound_trace(arena: Arena, trace: Trace, learned: Learned) -> BoundTrace:
    launches = [(bind(arena, sized), sized) for sized in trace.segments]
    return BoundTrace(trace, launches, None if trace.exit is None else host_step(arena, trace), learned)


def _view(arena: Arena, slot: int, feed: Array | DeviceTensor) -> Array | None:
    """A run that does not wait may find the one before it still reading the slot."""
    is_small_array = isinstance(feed, np.ndarray) and feed.nbytes <= MOST_COPIED_BYTES
    return arena.view(slot, feed.shape, feed.dtype) if is_small_array and arena.waits else None
