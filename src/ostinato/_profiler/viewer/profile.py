"""A profile as a table from paths to metrics, and the .hatchet file that holds it as a tree."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import field
from pathlib import Path
from typing import Any, TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidArgument, NoSuchFile

TIME, COUNT, FLOPS, BYTES = "time (ns)", "count", "flops", "bytes"
SHORTEST, LONGEST = "min_time (ns)", "max_time (ns)"
REPLAY = "<captured_at>"
_DEEPEST = 250

Route: TypeAlias = tuple[str, ...]
Metrics: TypeAlias = dict[str, Any]


@dataclass
class Profile:
    """Each frame has its own values only, and its route leaves the root out. The `inclusive` metrics roll up."""

    frames: dict[Route, Metrics] = field(default_factory=dict)
    inclusive: set[str] = field(default_factory=lambda: {TIME, COUNT, FLOPS, BYTES})
    devices: dict[str, dict[str, Metrics]] = field(default_factory=dict)

    def add(self, route: Route, metrics: Metrics) -> None:
        held = self.frames.setdefault(route, {})
        for name, value in metrics.items():
            held[name] = _combined(name, held[name], value, name in self.inclusive) if name in held else value

    def like(self, frames: Iterable[tuple[Route, Metrics]]) -> Profile:
        made = Profile({}, self.inclusive, self.devices)
        for route, metrics in frames:
            made.add(route, metrics)
        return made


def is_number(value: object) -> bool:
    """One that can be summed and drawn. Any other value, NaN included, is shown as text."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e100


def _combined(name: str, first: Any, second: Any, is_total: bool) -> Any:
    """The file does not say how its other numbers were reduced, so those that differ are kept side by side."""
    if is_number(first) and is_number(second):
        if is_total or name in (SHORTEST, LONGEST):
            return first + second if is_total else min(first, second) if name == SHORTEST else max(first, second)
        return first if first == second else [first, second]
    if isinstance(first, list):
        return first + (second if isinstance(second, list) else [second])
    return second if is_number(first) else first


def merged(profiles: Iterable[Profile]) -> Profile:
    """Workers number their devices alike, so one that differs from its namesake is kept under a new number."""
    total = Profile()
    for profile in profiles:
        total.inclusive |= profile.inclusive
        for route, metrics in profile.frames.items():
            total.add(route, metrics)
        for kind, devices in profile.devices.items():
            known = total.devices.setdefault(kind, {})
            for number, properties in devices.items():
                if known.setdefault(number, properties) != properties and properties not in known.values():
                    known[next(str(n) for n in range(len(known) + 1) if str(n) not in known)] = properties
    return total


def filtered(profile: Profile, include: re.Pattern[str] | None, exclude: re.Pattern[str] | None) -> Profile:
    """The patterns are searched for in each route, joined by slashes."""

    def wanted(route: str) -> bool:
        return bool((not include or include.search(route)) and not (exclude and exclude.search(route)))

    return profile.like((route, metrics) for route, metrics in profile.frames.items() if wanted("/".join(route)))


def per_call(profile: Profile) -> Profile:
    """Each kernel called once, for its mean time. Profiles of different lengths, replayed or not, then compare."""

    def mean(metrics: Metrics) -> Metrics:
        totals = [name for name, value in metrics.items() if name in profile.inclusive and is_number(value)]
        return metrics | {name: metrics[name] / metrics[COUNT] for name in totals}

    frames = profile.frames.items()
    alike = profile.like((tuple(name for name in route if name != REPLAY), metrics) for route, metrics in frames)
    return profile.like((route, mean(metrics)) for route, metrics in alike.frames.items() if metrics.get(COUNT))


def read_profile(path: Path) -> Profile:
    """The suffix may be left out, as it is when a profile is started."""
    named = path.with_name(f"{path.name}.hatchet") if path.name else path
    path = named if not path.is_file() and named.is_file() else path
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise NoSuchFile(f"cannot open the profile {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise InvalidArgument(f"{path} is not a .hatchet profile, or is cut short: it is not valid JSON.") from None
    return parse_profile(data, str(path))


def parse_profile(data: Any, name: str) -> Profile:
    match data:
        case {"traceEvents": _} | [{"ph": _}, *_]:
            raise InvalidArgument(f"{name} is a Chrome trace. Open it in Perfetto, or profile with data='tree'.")
        case [{"metrics": dict(listed)} as root, *rest] if len(rest) < 2:
            profile = Profile(devices=_devices(rest[0] if rest else {}, name))
            profile.inclusive |= {metric for metric, value in listed.items() if _rolls_up(metric, value)}
            _read_frame(root, None, profile, name)
            return profile
    raise InvalidArgument(f"{name} is not a .hatchet profile, which is a list of a root frame and its devices.")


def _rolls_up(metric: str, value_at_root: object) -> bool:
    return value_at_root == 0 and "(exc)" not in metric and "(pty)" not in metric


def _devices(devices: Any, name: str) -> dict[str, dict[str, Metrics]]:
    def is_table(value: Any) -> bool:
        return isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())

    if not (is_table(devices) and all(map(is_table, devices.values()))):
        raise InvalidArgument(f"{name} is damaged: its devices are not listed by type and number.")
    return devices


def _read_frame(node: Any, parent: Route | None, profile: Profile, name: str) -> None:
    match node:
        case {"frame": {"name": str(frame)}, "metrics": dict(metrics), "children": list(children)}:
            route = () if parent is None else (*parent, frame)
        case _:
            under = "/".join(parent or ("the root",))
            raise InvalidArgument(f"{name} is damaged: a frame under {under} lacks its name, metrics or children.")
    if len(route) > _DEEPEST:
        raise InvalidArgument(f"{name} nests more than {_DEEPEST} frames deep.")
    for metric in metrics.keys() & {TIME, COUNT, FLOPS, BYTES}:
        if not is_number(value := metrics[metric]) or value < 0:
            raise InvalidArgument(f"{name} is damaged: {metric!r} of {frame!r} is {value!r:.40}.")
    profile.add(route, metrics)
    for child in children:
        _read_frame(child, route, profile, name)


def to_hatchet(profile: Profile) -> list[Any]:
    def new_node(name: str) -> dict[str, Any]:
        return {"frame": {"name": name, "type": "function"}, "metrics": {}, "children": []}

    nodes: dict[Route, dict[str, Any]] = {(): new_node("ROOT")}
    nodes[()]["metrics"] = dict.fromkeys(sorted(profile.inclusive), 0)
    for route, metrics in profile.frames.items():
        for depth, name in enumerate(route):
            if route[: depth + 1] not in nodes:
                nodes[route[: depth + 1]] = new_node(name)
                nodes[route[:depth]]["children"].append(nodes[route[: depth + 1]])
        nodes[route]["metrics"] |= metrics
    return [nodes[()], profile.devices]
