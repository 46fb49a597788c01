"""What a profile is made from: one entry for each run, and one for each scope."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import NamedTuple, TypeAlias

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Description
from ostinato._dtypes import Array
from ostinato._ir.instructions import Origin
from ostinato._plan.plan import Plan
from ostinato._runtime.sizing import Sized

Path: TypeAlias = tuple[str, ...]
Metrics: TypeAlias = Mapping[str, int | float | str]

# A tensor's name, and "sum", "min" or "max".
Reduction: TypeAlias = tuple[str, str]


class Launched(NamedTuple):
    """A segment's timestamps: a start and an end for each launch. `kernels` numbers those that are not of metrics.

    The stamps may be those of several `runs`, end to end.
    """

    plan: Plan
    sized: Sized
    stamps: Array
    kernels: tuple[int, ...] | None
    runs: int = 1


class Reading(NamedTuple):
    reduction: Reduction
    elements: int
    value: Array


class Called(NamedTuple):
    origin: Origin
    start: int
    end: int


@dataclass(slots=True)
class Entry:
    """Times are the host's `perf_counter_ns`. `stack` is Python's, if some profile wants it."""

    scopes: Path
    stack: Path
    thread: int
    start: int
    end: int = 0


@dataclass(slots=True, kw_only=True)
class RunEntry(Entry):
    device: Description
    replayed: bool
    launched: list[Launched] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    called: list[Called] = field(default_factory=list)
    stamps: int = 0


@dataclass(slots=True, kw_only=True)
class ScopeEntry(Entry):
    metrics: Metrics


@dataclass(slots=True, eq=False)
class StampLog:
    """A row of stamps for each repeated run of a segment. They are all there once `deliver` has been called."""

    plan: Plan
    device: Description
    rows: Array
    used: int = 0
    deliver: Callable[[], None] | None = None


def intervals(launches: Sequence[Launched]) -> tuple[Array, Array]:
    """When each kernel began and ended, with a row for each launch of one record.

    Under dependent launch a kernel starts early and waits, so it is taken to begin once those before it have ended.
    """
    stamps = np.concatenate([launch.stamps for launch in launches]).view(np.int64)
    stamps = stamps.reshape(-1, len(launches[0].stamps) // launches[0].runs)
    ends = np.maximum.accumulate(stamps[:, 1::2], axis=1)
    begins = np.minimum(stamps[:, 0::2], ends)
    np.maximum(begins[:, 1:], ends[:, :-1], out=begins[:, 1:])
    kernels = launches[0].kernels
    return (begins, ends) if kernels is None else (begins[:, kernels], ends[:, kernels])
