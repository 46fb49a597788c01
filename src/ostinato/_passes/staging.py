"""Orders a graph's work into segments and what the host does between them. It cuts only when nothing else can run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ostinato._ir.constraints import Condition
from ostinato._ir.graph import Graph
from ostinato._ir.index import symbols
from ostinato._ir.tensor import Value
from ostinato._passes.layout import Placement
from ostinato._passes.tasks import CallTask, KernelTask, Task


@dataclass(frozen=True)
class FetchTask:
    source: Placement
    value: Value
    places: Mapping[str, int]


Stage = list[KernelTask] | CallTask | FetchTask | Condition


@dataclass(eq=False)
class _Job:
    """Waits for the jobs that write what it reads, that bind its symbols, and that check the guards it relies on."""

    work: Task | FetchTask | Condition
    waits: list[_Job] = field(default_factory=list)


def stage(graph: Graph, tasks: Iterable[Task], fetched: Mapping[Value, Placement]) -> list[Stage]:
    pending = _jobs(graph, tasks, fetched)
    done: set[_Job] = set()
    stages: list[Stage] = []

    def take(kernels: bool) -> list[_Job]:
        nonlocal pending
        taken = []
        for job in pending:
            if isinstance(job.work, KernelTask) == kernels and done.issuperset(job.waits):
                # A condition is checked as soon as it can be, before any call that might depend on it.
                done.add(job)
                taken.append(job)
                if isinstance(job.work, CallTask | FetchTask):
                    break
        pending = [job for job in pending if job not in done]
        return taken

    while pending:
        if hosted := take(kernels=False):
            stages += [job.work for job in hosted if not isinstance(job.work, KernelTask)]
            continue
        segment = [job.work for job in take(kernels=True) if isinstance(job.work, KernelTask)]
        assert segment, "the graph's tasks wait for one another"
        stages.append(segment)
    return stages


def _jobs(graph: Graph, tasks: Iterable[Task], fetched: Mapping[Value, Placement]) -> list[_Job]:
    checks = [_Job(condition) for condition in graph.conditions]
    # The last guard among the first so many conditions, which in turn waits for those before it.
    guards: list[list[_Job]] = [[]]
    for condition, job in zip(graph.conditions, checks):
        guards.append([job] if condition.kind == "guard" else guards[-1])
    needs = {job: symbols((each.holds, each.message)) for each, job in zip(graph.conditions, checks)}
    for job, before in zip(checks, guards):
        job.waits += before
    writers: dict[int, _Job] = {}
    binders: dict[str, _Job] = {}

    def add(job: _Job, reads: Iterable[int], names: set[str], conditions: int) -> _Job:
        job.waits += [writers[position] for position in reads if position in writers] + guards[conditions]
        needs[job] = names
        return job

    for task in tasks:
        if isinstance(task, KernelTask):
            buffers, written = task.kernel.buffers, task.kernel.written
            names = symbols((task.kernel, tuple(buffer.size for buffer in buffers)))
        else:
            buffers = tuple(argument.buffer for argument in task.arguments if argument)
            written, names = frozenset(result.buffer for result in task.results if result), task.call.symbols
        job = add(_Job(task), (buffer.position for buffer in buffers), names, task.provenance.conditions)
        writers.update({buffer.position: job for buffer in written})
        if isinstance(task, CallTask):
            binders.update({symbol.name: job for symbol in task.call.binds})
            # Values that stay on the host have no buffer to tell who made them.
            calls = {getattr(argument, "call", None) for argument in task.call.arguments}
            job.waits += [other for other in needs if isinstance(other.work, CallTask) and other.work.call in calls]
    for value, placement in fetched.items():
        own = {name: source for name, source in graph.sources.items() if source.value is value}
        for conditions in sorted({source.conditions for source in own.values()}):
            places = {name: s.place for name, s in own.items() if s.conditions == conditions and s.place is not None}
            fetch = _Job(FetchTask(placement, value, places))
            add(fetch, [placement.buffer.position], symbols(placement.shape), conditions)
            binders.update(dict.fromkeys(places, fetch))
    for job, names in needs.items():
        job.waits += [binders[name] for name in names if name in binders]
    return list(needs)
