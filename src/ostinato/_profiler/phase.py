"""The data of a profile's phase. Entries are added in batches, and matched with nodes only when it is read."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Description
from ostinato._dtypes import Array
from ostinato._ir.instructions import Origin
from ostinato._lazy import cached_property
from ostinato._plan.plan import Plan
from ostinato._profiler.entries import Entry, Launched, Path, Reading, Reduction, RunEntry, ScopeEntry, intervals
from ostinato._profiler.table import CAPTURED, costs_of
from ostinato._runtime.sizing import Binding, Sized


@dataclass(frozen=True, eq=False)
class Settings:
    """`tensors` gives each metric's tensor and its reduction, which may be "mean"."""

    uses_stack: bool = False
    is_trace: bool = False
    tensors: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    # Whether each tensor was in the model of some run. A profile sees all sessions, so one model may well lack it.
    _found: dict[str, bool] = field(default_factory=dict)

    @cached_property
    def reductions(self) -> list[Reduction]:
        return [reduction_for(tensor, kind) for tensor, kind in self.tensors.values()]

    def notice(self, present: Container[str]) -> None:
        is_first = not self._found
        for tensor, _ in self.reductions:
            self._found[tensor] = self._found.get(tensor, False) or tensor in present
        if is_first and (complaint := self.complaint()):
            warnings.warn(complaint, stacklevel=6)

    def complaint(self) -> str:
        missing = [tensor for tensor, found in self._found.items() if not found]
        advice = "Name an input, an output or a node's result. An engine must be compiled with ostinato.kept_tensors."
        return f"tensor_metrics names {missing}, which no profiled run has had. {advice}" if missing else ""

    def path(self, entry: Entry) -> Path:
        path = entry.stack + entry.scopes if self.uses_stack else entry.scopes
        return (*path, CAPTURED) if isinstance(entry, RunEntry) and entry.replayed else path

    def measures(self, readings: Sequence[Reading]) -> list[tuple[str, Measure]]:
        return [
            (metric, Measure(kind, reading.value.item(), reading.elements))
            for reading in readings
            for metric, (tensor, kind) in self.tensors.items()
            if reading.reduction == reduction_for(tensor, kind)
        ]


def reduction_for(tensor: str, kind: str) -> Reduction:
    return tensor, "sum" if kind == "mean" else kind


class Measure(NamedTuple):
    """A metric's value so far. Its kind is a reduction, "exclusive" or "property"."""

    kind: str
    total: Any
    elements: int = 1

    def joined(self, later: Measure) -> Measure:
        if "property" in (self.kind, later.kind):
            return later
        pair = self.total, later.total
        total = min(pair) if self.kind == "min" else max(pair) if self.kind == "max" else sum(pair)
        return Measure(self.kind, total, self.elements + later.elements)

    @property
    def value(self) -> Any:
        return self.total / self.elements if self.kind == "mean" else self.total


def scope_measures(entry: ScopeEntry) -> list[tuple[str, Measure]]:
    """As in Proton, "(exc)" keeps a metric on its node, "(pty)" keeps the last value, and neither stays in the name."""
    return [
        (name.replace("(exc)", "").replace("(pty)", "").strip(), Measure(_kind(name, value), value))
        for name, value in entry.metrics.items()
    ]


def _kind(name: str, value: object) -> str:
    return "property" if "(pty)" in name or isinstance(value, str) else "exclusive" if "(exc)" in name else "sum"


class Times:
    """Nanoseconds, for each kernel of a binding."""

    def __init__(self, kernels: int) -> None:
        self.count = 0
        self.total = np.zeros(kernels, np.int64)
        self.least = np.full(kernels, np.iinfo(np.int64).max)
        self.most = np.zeros(kernels, np.int64)
        self.costs: Array | float = 0.0

    def add(self, durations: Array) -> None:
        self.count += len(durations)
        self.total += durations.sum(0)
        np.minimum(self.least, durations.min(0), out=self.least)
        np.maximum(self.most, durations.max(0), out=self.most)


class Phase:
    """A trace keeps its entries. A tree keeps totals, so it grows with the paths and not with the runs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.entries: list[Entry] = []
        self.kernels: dict[tuple[Path, Binding], Times] = {}
        self.sources: dict[Binding, tuple[Plan, Description]] = {}
        self.calls: dict[tuple[Path, Origin], Times] = {}
        self.measures: dict[tuple[Path, str], Measure] = {}

    def absorb(self, entries: Sequence[Entry]) -> None:
        if self.settings.is_trace:
            self.entries += entries
            return
        batches: defaultdict[tuple[Path, Binding, object, int], list[Launched]] = defaultdict(list)
        for entry in entries:
            path = self.settings.path(entry)
            if isinstance(entry, ScopeEntry):
                self._measure(path, scope_measures(entry))
            elif isinstance(entry, RunEntry):
                for launch in entry.launched:
                    batch = batches[path, launch.sized.binding, launch.kernels, len(launch.stamps) // launch.runs]
                    if not batch:
                        self.sources[launch.sized.binding] = launch.plan, entry.device
                    batch.append(launch)
                if entry.readings:
                    self._measure((*path, "<metric>"), self.settings.measures(entry.readings))
                for origin, start, end in entry.called:
                    outside = path[:-1] if entry.replayed else path
                    self.calls.setdefault((outside, origin), Times(1)).add(np.array([[end - start]]))
        for (path, binding, *_), launches in batches.items():
            self._time(path, binding, launches)

    def _measure(self, path: Path, measures: Sequence[tuple[str, Measure]]) -> None:
        for name, measure in measures:
            earlier = self.measures.get((path, name))
            self.measures[path, name] = earlier.joined(measure) if earlier else measure

    def _time(self, path: Path, binding: Binding, launches: Sequence[Launched]) -> None:
        times = self.kernels.setdefault((path, binding), Times(len(binding.choices)))
        begins, ends = intervals(launches)
        times.add(ends - begins)
        costs = costs_of(binding)
        counts: Counter[Sized] = Counter()
        for launch in launches:
            counts[launch.sized] += launch.runs
        for sized, count in counts.items():
            times.costs = times.costs + count * costs.distinct(sized.values)
