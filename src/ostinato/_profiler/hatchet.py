"""A tree profile in Proton's format: `[root, devices]`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._profiler.entries import Path
from ostinato._profiler.phase import Measure, Phase, Times
from ostinato._profiler.table import costs_of, details, device_metrics, device_properties, kernel_paths, node_path


@dataclass
class _Frame:
    name: str
    measures: dict[str, Measure] = field(default_factory=dict)
    children: dict[str, _Frame] = field(default_factory=dict)

    def add(self, path: Path, measures: Mapping[str, Measure]) -> None:
        frame = self
        for name in path:
            frame = frame.children.get(name) or frame.children.setdefault(name, _Frame(name))
        for name, measure in measures.items():
            frame.measures[name] = frame.measures[name].joined(measure) if name in frame.measures else measure
            if measure.kind == "sum":
                # Only what the root lists as 0 rolls up.
                self.measures[name] = Measure("sum", 0)

    def json(self) -> dict[str, Any]:
        return {
            "frame": {"name": self.name, "type": "function"},
            "metrics": {name: plain(measure.value) for name, measure in self.measures.items()},
            "children": [child.json() for child in self.children.values()],
        }


def hatchet(phases: Iterable[Phase]) -> list[Any]:
    root = _Frame("ROOT", dict.fromkeys(("time (ns)", "count", "flops", "bytes"), Measure("sum", 0)))
    devices: dict[str, dict[str, Any]] = {}
    for phase in phases:
        for (path, binding), times in phase.kernels.items():
            plan, description = phase.sources[binding]
            device = device_metrics(description)
            listed = devices.setdefault(device["device_type"], {})
            listed[device["device_id"]] = device_properties(description)
            costs = costs_of(binding).by_kernel(np.asarray(times.costs))
            kernels = zip(kernel_paths(plan, binding), binding.choices, costs)
            for number, (own, choice, (flops, nbytes)) in enumerate(kernels):
                sums = {"flops": Measure("sum", flops), "bytes": Measure("sum", nbytes)}
                root.add(path + own, _timing(times, number) | sums | _properties(device | details(choice.step)))
        for (path, origin), times in phase.calls.items():
            host = {"device_id": "0", "device_type": "CPU", "operator": origin.operator}
            root.add((*path, *node_path(origin), "<host>"), _timing(times, 0) | _properties(host))
        for (path, name), measure in phase.measures.items():
            root.add(path, {name: measure})
    return [root.json(), devices]


def plain(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _timing(times: Times, number: int) -> dict[str, Measure]:
    return {
        "time (ns)": Measure("sum", int(times.total[number])),
        "count": Measure("sum", times.count),
        "min_time (ns)": Measure("min", int(times.least[number])),
        "max_time (ns)": Measure("max", int(times.most[number])),
    }


def _properties(values: Mapping[str, str]) -> dict[str, Measure]:
    return {name: Measure("property", value) for name, value in values.items()}
