"""Orders a graph's tasks into segments and host work between them. A segment ends only when no kernel is ready."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from heapq import heappop, heappush
from itertools import takewhile
from typing import TypeVar

from ostinato._compiler.fusion.layout import Place
from ostinato._compiler.fusion.tasks import CallTask, KernelTask, Task
from ostinato._dataclasses import dataclass
from ostinato._ir.graph import Graph
from ostinato._ir.tensor import Value
from ostinato._symbolic.constraints import Condition
from ostinato._symbolic.index import symbols

T = TypeVar("T")


@dataclass(frozen=True)
class ReadbackTask:
    source: Place
    value: Value
    places: Mapping[str, int]


# A segment's kernels, or one thing that the host does.
Unit = list[KernelTask] | CallTask | ReadbackTask | Condition
# By a buffer's position, what must hold before it is written.
Fits = Mapping[int, Sequence[Condition]]


@dataclass(eq=False)
class _Job:
    """Waits for the jobs that write what it reads, that bind its symbols, and that check the guards it relies on."""

    work: Task | ReadbackTask | Condition
    waits: list[_Job] = field(default_factory=list)


def segmented(graph: Graph, tasks: Iterable[Task], readbacks: Mapping[Value, Place], fits: Fits) -> list[Unit]:
    jobs = _jobs(graph, tasks, readbacks, fits)
    waiting = [len(job.waits) for job in jobs]
    followers: dict[_Job, list[int]] = defaultdict(list)
    # The jobs that are ready, as heaps by number.
    kernels: list[tuple[int, KernelTask]] = []
    hosted: list[tuple[int, CallTask | ReadbackTask | Condition]] = []

    def make_ready(number: int) -> None:
        if isinstance(work := jobs[number].work, KernelTask):
            heappush(kernels, (number, work))
        else:
            heappush(hosted, (number, work))

    def take(ready: list[tuple[int, T]]) -> T:
        number, work = heappop(ready)
        for follower in followers[jobs[number]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                make_ready(follower)
        return work

    for number, job in enumerate(jobs):
        for awaited in job.waits:
            followers[awaited].append(number)
        if not job.waits:
            make_ready(number)
    units: list[Unit] = []
    while hosted or kernels:
        # Conditions come first among the jobs, so each is checked before any call that is ready at the same time.
        if hosted:
            units.append(take(hosted))
            continue
        segment: list[KernelTask] = []
        while kernels:
            segment.append(take(kernels))
        units.append(segment)
    assert not any(waiting), "the graph's tasks wait for one another"
    return units


def _jobs(graph: Graph, tasks: Iterable[Task], readbacks: Mapping[Value, Place], fits: Fits) -> list[_Job]:
    needs: dict[_Job, set[str]] = {}
    writers: dict[int | str, _Job] = {}
    readers: dict[int | str, list[_Job]] = defaultdict(list)
    binders: dict[str, _Job] = {}
    # `guards[n]` is the last guard among the first n conditions. It waits in turn for the guards before it.
    guards: list[list[_Job]] = [[]]

    def add(
        work: Task | ReadbackTask | Condition, reads: Sequence[int | str], names: set[str], conditions: int
    ) -> _Job:
        job = _Job(work, [writers[key] for key in reads if key in writers] + guards[conditions])
        needs[job] = names
        for key in reads:
            readers[key].append(job)
        return job

    def write(job: _Job, keys: Iterable[int | str]) -> None:
        for key in keys:
            job.waits += [reader for reader in readers.pop(key, ()) if reader is not job]
            writers[key] = job

    for count, condition in enumerate(graph.conditions):
        job = add(condition, (), symbols((condition.holds, condition.message)), count)
        guards.append([job] if condition.kind == "guard" else guards[-1])
    early = len(list(takewhile(lambda each: not symbols(each.holds) & graph.sources.keys(), graph.conditions)))
    conditions = dict.fromkeys(condition for each in fits.values() for condition in each)
    fitting = {condition: add(condition, (), symbols(condition.holds), early) for condition in conditions}
    for position, each in fits.items():
        readers[position] += [fitting[condition] for condition in each]
    for task in tasks:
        if isinstance(task, KernelTask):
            buffers = task.kernel.buffers
            names = symbols((task.kernel, *(buffer.size for buffer in buffers)))
            job = add(task, [buffer.position for buffer in buffers], names, task.provenance.conditions)
            write(job, (buffer.position for buffer in task.kernel.written))
        else:
            job = add(task, _keys((*task.arguments, *task.results)), task.call.symbols, task.provenance.conditions)
            write(job, _keys(task.results))
            binders.update({symbol.name: job for symbol in task.call.binds})
    offsets: dict[tuple[Value, int], dict[str, int]] = defaultdict(dict)
    for name, source in graph.sources.items():
        if source.place is not None and name in graph.symbols:
            offsets[source.value, source.conditions][name] = source.place
    for (value, count), places in offsets.items():
        job = add(ReadbackTask(readbacks[value], value, places), _keys([readbacks[value]]), value.symbols, count)
        binders.update(dict.fromkeys(places, job))
    for job, names in needs.items():
        job.waits += [binders[name] for name in names if name in binders]
    return list(needs)


def _keys(places: Iterable[Place | None]) -> list[int | str]:
    return [place if isinstance(place, str) else place.buffer.position for place in places if place is not None]
