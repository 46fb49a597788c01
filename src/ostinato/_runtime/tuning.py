"""Finds the fastest of a step's rival kernels, by timing each in its place among the other steps.

A kernel that is timed alone finds its weights in the cache and overlaps with nothing, and so ranks wrongly.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ostinato._devices.device import Launch, Work
from ostinato._dtypes import Array
from ostinato._library.progress import report
from ostinato._library.verdicts import Field
from ostinato._plan.plan import TUNED, Location, Slot
from ostinato._runtime.sizing import Choice, Sized

if TYPE_CHECKING:
    from ostinato._runtime.arena import Arena

_FINALISTS = 4
_REPLAYS, _SECONDS = 25, 0.02
# The place of each field's kernel among its rivals.
Lineup = Mapping[Field, int]


def tuned(arena: Arena, sized: Sized) -> Sequence[Choice]:
    """A binding's choices, each the best of its rivals. The arena must hold what the segment reads."""
    choices, verdicts = sized.binding.choices, arena.resident.library.verdicts
    if TUNED not in arena.resident.device.description.target.features:
        return choices
    if undecided := {choice.field for choice in choices if choice.rivals and verdicts.get(choice.field) is None}:
        decided = {choice.field: verdicts.get(choice.field) or 0 for choice in choices if choice.rivals}
        winners = _Contest(arena, sized).hold(sorted(undecided), decided)
        for field in undecided:
            verdicts.put(field, winners[field])
    return [choice.rivals[verdicts.get(choice.field) or 0] if choice.rivals else choice for choice in choices]


class _Contest:
    """It runs on copies of the slots, since a segment may update a tensor in place."""

    def __init__(self, arena: Arena, sized: Sized) -> None:
        self._arena, self._choices, device = arena, sized.binding.choices, arena.resident.device
        self._fields = [choice.field for choice in self._choices]
        self._memories: dict[Location, object] = {}
        for location in {location for choice in self._choices for location in choice.step.buffers}:
            self._memories[location] = arena.memory(location) if isinstance(location, str) else arena.clone(location)
        self._table = device.allocate(sized.table.nbytes, Slot("scratch"))
        self._fault = device.allocate(4, Slot("scratch"))
        self._stamps = device.allocate(16 * len(self._choices), Slot("scratch"))
        arena.write(self._table, sized.table)
        arena.resident.kernels([each.program for choice in self._choices for each in choice.rivals or (choice,)])

    def hold(self, fields: Sequence[Field], lineup: Lineup) -> Lineup:
        """Heats try all the fields at once. Finals try one at a time, and so count what a kernel costs the next."""
        scores = self._heats(fields, lineup)
        ranked = {field: sorted(scores[field], key=scores[field].__getitem__) for field in fields}
        lineup = {**lineup, **{field: places[0] for field, places in ranked.items()}}
        for done, field in enumerate(fields):
            report("Tuning kernels", done, len(fields))
            lineups = [{**lineup, field: place} for place in ranked[field][:_FINALISTS]]
            lineup = min(lineups, key=lambda each: self._nanoseconds(each).sum())
        report("Tuning kernels", len(fields), len(fields))
        return lineup

    def _heats(self, fields: Sequence[Field], lineup: Lineup) -> dict[Field, dict[int, float]]:
        scores: dict[Field, dict[int, float]] = {field: defaultdict(float) for field in fields}
        for place in range(max(map(len, fields))):
            running = {field: place for field in fields if place < len(field)}
            for field, nanoseconds in zip(self._fields, self._nanoseconds({**lineup, **running})):
                if field in running:
                    scores[field][place] += nanoseconds
        return scores

    def _nanoseconds(self, lineup: Lineup) -> Array:
        """What each launch adds to a replay: the time from the end of the one before to its own."""
        arena = self._arena
        choices = [each.rivals[lineup[field]] if field else each for field, each in zip(self._fields, self._choices)]
        launches = [
            Launch(kernel, choice.grid, tuple(self._memories[each] for each in choice.step.buffers), choice.after)
            for kernel, choice in zip(arena.resident.kernels([choice.program for choice in choices]), choices)
        ]
        arena.in_flight.append(self)
        record = arena.queue.record(Work(launches, self._table, self._fault, self._stamps))
        samples, stop = list[Array](), time.perf_counter() + _SECONDS
        while len(samples) < 3 or (len(samples) < _REPLAYS and time.perf_counter() < stop):
            arena.in_flight.append(record)
            arena.queue.replay(record)
            stamps = arena.read(self._stamps, np.empty(2 * len(launches), np.int64))
            arena.settle()
            samples.append(np.diff(stamps[1::2], prepend=stamps[0]))
        # The clock is too coarse for a median, so this is the mean of the quicker half.
        return np.mean(sorted(samples, key=np.sum)[: len(samples) // 2], axis=0)
