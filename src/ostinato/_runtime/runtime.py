"""A model on a device: what all the runs of a session share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ostinato._devices.device import Device
from ostinato._library.library import Library
from ostinato._locks import new_lock
from ostinato._plan.plan import Example, HostCall, instructions
from ostinato._runtime.arena import Arena
from ostinato._runtime.feeds import Inputs
from ostinato._runtime.records import Records
from ostinato._runtime.resident import Resident
from ostinato._runtime.route import Route, Shapes, Start
from ostinato._runtime.shared import Memo
from ostinato._runtime.tensor import Place

_SHAPES_REMEMBERED = 2048
# 2**31 over the golden ratio, so that nearby seeds start far apart.
_SEED_STRIDE = 1327217885


class Runtime:
    def __init__(self, library: Library, device: Device[Any, Any, Any], max_records: int, seed: int = 0) -> None:
        self.library = library
        self.place = Place(device)
        self.inputs = Inputs(library.signature, self.place)
        self.records = Records(max_records)
        self._resident = Resident(library, device)
        self._idle: dict[Route, list[Arena]] = {}
        self._routes: tuple[Route, ...] = ()
        self._starts: Memo[object, tuple[Start, ...]] = Memo(_SHAPES_REMEMBERED)
        self._runs = self._replays = 0
        self._first_number = seed * _SEED_STRIDE
        self._counting = new_lock()
        self.compiling = new_lock()
        self._add_routes()

    def admit(self, feeds: Mapping[str, Any]) -> tuple[Mapping[str, Any], tuple[Start, ...]]:
        """The feeds, checked, and a start on each Plan that takes their shapes."""
        # Taken before the routes are: `_add_routes` replaces it after them, so what is stale goes into a stale memo.
        memo = self._starts
        try:
            # All that checking looks at.
            key = tuple([(name, x.shape, x.dtype, type(x) is np.ndarray or x.place) for name, x in feeds.items()])
            return feeds, memo[key]
        except KeyError:
            pass
        except (AttributeError, TypeError):
            key = ()
        accepted = self.inputs.accept(feeds)
        shapes = self.inputs.shapes(accepted)
        by_shape = tuple(shapes.items())
        if (starts := memo.get(by_shape)) is None:
            starts = memo.remember(by_shape, self.starts(shapes))
        if key and len(accepted) == len(feeds) and all(value is feeds.get(name) for name, value in accepted.items()):
            memo.remember(key, starts)
        return accepted, starts

    def starts(self, shapes: Shapes) -> tuple[Start, ...]:
        return tuple([start for route in self._routes if (start := route.start(shapes))])

    def compile(self, example: Example, reason: str) -> None:
        """The caller holds `compiling`, so that threads which meet the same new input compile it once."""
        plan = self.library.compile(example, reason)
        self._add_routes()
        for route in self._routes:
            if route.plan is plan and example.kept:
                # A tensor that it was asked to store and does not is one that its runs never compute.
                route.tensors |= set(example.kept)

    def count(self, replayed: bool) -> int:
        """Counts a run, and returns its number for random operators."""
        with self._counting:
            self._replays += replayed
            self._runs += 1
            return (self._first_number + self._runs - 1) % 2**31

    def borrow(self, route: Route) -> Arena:
        try:
            return self._idle[route].pop()
        except IndexError:
            return Arena(route.plan.slots, self._resident, self.records)

    def give_back(self, route: Route, arena: Arena) -> None:
        if arena.in_flight:
            arena.abandon()
        else:
            self._idle[route].append(arena)

    def stats(self) -> dict[str, Any]:
        calls = (each for plan in self.library.plans for each in instructions(plan.body) if isinstance(each, HostCall))
        with self._counting:
            replays, eager_runs = self._replays, self._runs - self._replays
        return {
            "compiles": self.library.compiles,
            "captures": self.records.captures,
            "replays": replays,
            "eager_runs": eager_runs,
            "records": len(self.records),
            "host_nodes": list(dict.fromkeys(call.origin.name for call in calls if call.origin.name)),
        }

    def _add_routes(self) -> None:
        if added := [Route(plan) for plan in self.library.plans[len(self._routes) :]]:
            self._idle.update({route: [] for route in added})
            # A probe never finishes a run, so it comes last.
            self._routes = tuple(sorted((*self._routes, *added), key=lambda route: not route.plan.complete))
            self._starts = Memo(_SHAPES_REMEMBERED)
