"""What is shown of a profile: a tree of totals, and its kernels by time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import field
from enum import StrEnum

from ostinato._dataclasses import dataclass
from ostinato._profiler.viewer.profile import (
    BYTES,
    COUNT,
    FLOPS,
    LONGEST,
    REPLAY,
    SHORTEST,
    TIME,
    Metrics,
    Profile,
    Route,
    is_number,
)

# Proton counts operations apart for each width of operand.
_OPERATIONS = re.compile(rf"{FLOPS}(8|16|32|64)?")


class Grouping(StrEnum):
    path = "path"
    name = "name"
    operator = "operator"


@dataclass
class Frame:
    """Totals over a subtree or a group of kernels. Times are in nanoseconds, and `baseline` is the other profile's.

    `metrics` has the numbers that the program added, and `details` the rest. Under a roofline, a kernel is `bound` by
    "memory" or "arithmetic", and has `attained` a fraction of that peak.
    """

    name: str
    place: str = ""
    time: float = 0
    baseline: float = 0
    count: float = 0
    flops: float = 0
    bytes: float = 0
    bound: str = ""
    attained: float = 0
    metrics: dict[str, float] = field(default_factory=dict)
    details: Metrics = field(default_factory=dict)
    children: list[Frame] = field(default_factory=list)

    @property
    def change(self) -> float:
        return self.time - self.baseline

    def descendants(self) -> Iterator[Frame]:
        yield self
        for child in self.children:
            yield from child.descendants()

    def rate(self, amount: float) -> float:
        """Per second."""
        return amount / self.time * 1e9 if self.time else 0

    def add(self, metrics: Metrics) -> None:
        self.time += metrics.get(TIME, 0)
        self.count += metrics.get(COUNT, 0)
        self.bytes += metrics.get(BYTES, 0)
        for name, value in metrics.items():
            if not is_number(value) or name in (SHORTEST, LONGEST):
                self.details.setdefault(name, value if is_number(value) else str(value))
            elif _OPERATIONS.fullmatch(name):
                self.flops += value
            elif name not in (TIME, COUNT, BYTES):
                self.metrics[name] = self.metrics.get(name, 0) + value


def tree(profile: Profile, baseline: Profile | None = None) -> Frame:
    """Children stand in the order in which they first ran."""
    frames: dict[Route, Frame] = {(): Frame("all")}

    def lineage(route: Route) -> list[Frame]:
        for depth, name in enumerate(route):
            if route[: depth + 1] not in frames:
                frames[route[: depth + 1]] = Frame(name)
                frames[route[:depth]].children.append(frames[route[: depth + 1]])
        return [frames[route[:depth]] for depth in range(len(route) + 1)]

    for route, metrics in profile.frames.items():
        *above, own = lineage(route)
        own.add(metrics)
        rising = {name: value for name, value in metrics.items() if name in profile.inclusive and is_number(value)}
        for frame in above:
            frame.add(rising)
    for route, metrics in baseline.frames.items() if baseline else ():
        for frame in lineage(route):
            frame.baseline += metrics.get(TIME, 0)
    return frames[()]


def kernels(profile: Profile, baseline: Profile | None = None, by: Grouping = Grouping.path) -> list[Frame]:
    """The largest in time first, or with a baseline the largest in change."""
    groups: dict[Route, Frame] = {}
    routes: dict[Route, set[Route]] = {}

    def group(route: Route, metrics: Metrics) -> Frame:
        name = str(metrics.get("operator", route[-1])) if by is Grouping.operator else route[-1]
        key = route if by is Grouping.path else (name,)
        routes.setdefault(key, set()).add(route)
        return groups.setdefault(key, Frame(name))

    for route, metrics in _timed(profile):
        group(route, metrics).add(metrics)
    for route, metrics in _timed(baseline) if baseline else ():
        group(route, metrics).baseline += metrics[TIME]
    for key, frame in groups.items():
        first, *others = routes[key]
        frame.place = f"{len(others) + 1} places" if others else "/".join(name for name in first[:-1] if name != REPLAY)
        frame.details = {} if others else frame.details
    return sorted(groups.values(), key=lambda frame: -abs(frame.change))


def _timed(profile: Profile) -> list[tuple[Route, Metrics]]:
    return [(route, metrics) for route, metrics in profile.frames.items() if route and metrics.get(TIME)]
