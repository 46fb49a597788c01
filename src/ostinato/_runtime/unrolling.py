"""Runs a counted loop on a GPU in few replays. Launching each iteration from the host takes longer than a small one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.device import TABLE_ALIGNMENT
from ostinato._plan.plan import Slot
from ostinato._runtime.arena import Arena
from ostinato._runtime.binder import bind
from ostinato._runtime.bound import BoundSegment
from ostinato._runtime.loops import Iterations
from ostinato._runtime.sizing import Sized
from ostinato._symbolic.dim import MAX_SIZE

# A run cannot stop within a record, so that has at most this many launches, and operations with 64 for a byte.
_MOST_LAUNCHES, _MOST_WORK, _BYTE_COST = 256, 1 << 33, 64


@dataclass(eq=False)
class _Unrolled(BoundSegment):
    """Its iterations each read a table of their own, `stride` entries apart. `first` is what the first holds now."""

    tables: object
    stride: int
    first: tuple[int, ...] = ()


def run_unrolled(arena: Arena, iterations: Iterations, graph_id: int) -> None:
    """Records have a power of two of iterations each, so a few serve every length."""
    sized, position = iterations.first, iterations.loop.position
    bound, most, numbers = bind(arena, sized), _most_iterations(sized), iterations.numbers
    while numbers and bound.work.launches:
        count = 1 << min(len(numbers), most).bit_length() - 1
        key = bound, count
        unrolled = arena.bound.get(key) or arena.bound.remember(key, _unrolled(arena, bound, count, len(sized.sizes)))
        assert isinstance(unrolled, _Unrolled)
        if (first := (*sized.sizes[:position], numbers[0], *sized.sizes[position + 1 :])) != unrolled.first:
            tables = np.zeros((count, unrolled.stride), np.int32)
            tables[:, : len(first)], tables[:, position] = first, numbers[:count]
            arena.write(unrolled.tables, tables)
            unrolled.first = first
        arena.launch(unrolled, graph_id)
        numbers = numbers[count:]


def _most_iterations(sized: Sized) -> int:
    steps, most = [choice.step for choice in sized.binding.choices], sized.binding.most
    work = sum(most(step.flops) + _BYTE_COST * most(step.bytes) for step in steps)
    return max(min(_MOST_LAUNCHES // max(len(steps), 1), _MOST_WORK // max(work, 1)), 1)


def _unrolled(arena: Arena, bound: BoundSegment, count: int, entries: int) -> _Unrolled:
    nbytes, body = -(-4 * entries // TABLE_ALIGNMENT) * TABLE_ALIGNMENT, bound.work.launches
    tables = arena.loader.device.allocate(count * nbytes, Slot("input", readers=MAX_SIZE))
    copies = ((number, launch) for number in range(count) for launch in body)
    launches = [
        replace(launch, sizes=tables, sizes_offset=number * nbytes, after=(place - 1,) if place else ())
        for place, (number, launch) in enumerate(copies)
    ]
    work = replace(bound.work, launches=launches)
    return _Unrolled(bound.queue, work, bound.control, bound.slots, bound.aliases, tables, nbytes // 4, body=bound)
