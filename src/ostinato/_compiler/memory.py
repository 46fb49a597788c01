"""Assigns each buffer to a slot of the arena.

A buffer that lives within one segment borrows a slot from a pool. Any other has a slot to itself, so the pooled slots
hold nothing live between two segments, and can grow there.

A kernel that takes over a slot must wait for its earlier users. Where branches run side by side, it prefers one whose
users it waits for anyway. Sets of kernels are integers here, with a bit for each.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import reduce
from operator import or_

from ostinato._compiler.context import Context
from ostinato._heuristics import MAX_BRANCH_BYTES, MAX_IDLE_SLOTS, typical
from ostinato._ir.kernel_graph import KernelGraph, Segment
from ostinato._symbolic.dim import bounds

_ALL = -1


def assign_memory(graph: KernelGraph, context: Context) -> KernelGraph:
    slots = {position: slot for slot, position in enumerate(graph.escaping)}
    pool = _Pool(first=len(slots))
    for segment in graph.segments:
        last_use = {buffer.position: node for node in segment.nodes for buffer in node.buffers}
        awaited = _awaited(graph, segment) if context.hardware.overlaps_branches else {}
        users: dict[int, int] = defaultdict(int)
        for number, node in enumerate(segment.nodes):
            local = {b.position: b for b in node.buffers if not b.constant and b.position not in graph.escaping}
            for position, buffer in local.items():
                users[position] |= 1 << number
                if position not in slots:
                    is_large = bounds(buffer.size)[0] * buffer.dtype.itemsize > MAX_BRANCH_BYTES
                    ended = _ALL if is_large else awaited.get(position, _ALL)
                    slots[position] = pool.borrow(typical(buffer.size) * buffer.dtype.itemsize, ended)
            pool.free |= {slots[position]: users.pop(position) for position in local if last_use[position] is node}
        pool.free = dict.fromkeys(pool.free, 0)
    return replace(graph, slots=slots)


def _awaited(graph: KernelGraph, segment: Segment) -> dict[int, int]:
    """By a buffer's position, the kernels that end before any that uses it begins."""
    ancestors: list[int] = []
    awaited: dict[int, int] = {}
    for node, after in zip(segment.nodes, graph.dependencies(segment)):
        ancestors.append(reduce(or_, (ancestors[each] | 1 << each for each in after), 0))
        for buffer in node.buffers:
            awaited[buffer.position] = awaited.get(buffer.position, _ALL) & ancestors[-1]
    return awaited


class _Pool:
    """The pooled slots, numbered from `first`. `free` has the last users of each, in the order of their release."""

    def __init__(self, first: int) -> None:
        self.free: dict[int, int] = {}
        self._first = first
        self._capacities: dict[int, int] = {}

    def borrow(self, nbytes: int, ended: int) -> int:
        """The slot that fits best. Ties go to the one released last, which is likeliest to be in the cache."""
        idle = [slot for slot, users in reversed(self.free.items()) if not users & ~ended]
        if not idle:
            idle = [self._first + len(self._capacities)] if len(self.free) < MAX_IDLE_SLOTS else list(self.free)
        room = {slot: self._capacities.get(slot, 0) - nbytes for slot in idle}
        slot = min(room, key=lambda slot: (room[slot] < 0, abs(room[slot])))
        self.free.pop(slot, None)
        self._capacities[slot] = nbytes + max(room[slot], 0)
        return slot
