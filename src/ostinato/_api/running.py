"""Starts a run in the way that its options, the profiles and the caller's stream call for."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ostinato import _profiler
from ostinato._api.options import RunOptions, integer
from ostinato._devices.device import NEVER_SET
from ostinato._errors import InvalidArgument
from ostinato._log import logging_run, run_log
from ostinato._runtime.aliasing import AliasedTensors
from ostinato._runtime.captured import run_captured
from ostinato._runtime.rerun import leaving_script, rerun
from ostinato._runtime.run import Run
from ostinato._runtime.runtime import Runtime
from ostinato._runtime.tensor import DeviceTensor
from ostinato._runtime.transfers import Destination

if TYPE_CHECKING:
    from ostinato._profiler.run import ProfiledRun
    from ostinato._profiler.session import SessionProfile

_NO_WAIT = "disable_synchronize_execution_providers"
_SHRINK = "memory.enable_memory_arena_shrinkage"


def start_run(
    runtime: Runtime,
    captures: bool,
    profile: SessionProfile | None,
    options: RunOptions | None,
    signature: Hashable,
    feeds: Mapping[str, Any],
    names: Sequence[str],
    destinations: Sequence[Destination] = (),
    aliased: AliasedTensors | None = None,
) -> list[Any]:
    """`signature` is that of the feeds, names and destinations, or None if they have none."""
    graph_id, stop, waits = 0, NEVER_SET, True
    if options is not None:
        if (options.log_severity_level != -1 or options.logid) and not run_log.get():
            with logging_run(options._log()):
                return start_run(runtime, captures, profile, options, signature, feeds, names, destinations, aliased)
        graph_id, stop = _graph_id(options._entries.get("gpu_graph_id", "0")), options._stop
        is_bound = destinations or aliased
        waits = not (is_bound and options._entries.get(_NO_WAIT) == "1" and runtime.place.kind != "cpu")
    if not captures:
        graph_id = -1
    if (device := runtime.capturing) and device.callers_stream.is_capturing():
        return run_captured(runtime, device, feeds, names, destinations, aliased)
    shrinks = options is not None and _SHRINK in options._entries and _is_shrunk(runtime, options)
    profiling = _profiling() if _profiler.is_on or profile else None
    waits = waits or profiling is not None
    key = signature and (signature, options is None, waits)
    if not waits:
        runtime.unfinished.lock.acquire()
    try:
        if profiling:
            outputs = profiling.rerun(runtime, key, feeds, names, destinations, graph_id, stop, profile)
        else:
            outputs = rerun(runtime, key, feeds, names, destinations, graph_id, stop, waits)
        if outputs is None:
            run = profiling.run(runtime, graph_id, stop, profile) if profiling else Run(runtime, graph_id, stop, waits)
            outputs = leaving_script(run, runtime, key, feeds).execute(feeds, names, destinations, aliased)
        if not waits:
            _mark_in_use(runtime, (*feeds.values(), *outputs, *(aliased.tensors.values() if aliased else ())))
        return outputs
    finally:
        if not waits:
            runtime.unfinished.lock.release()
        if shrinks:
            runtime.synchronize()
            runtime.shrink()


def _mark_in_use(runtime: Runtime, tensors: Sequence[object]) -> None:
    unfinished = weakref.ref(runtime.unfinished)
    for each in tensors:
        if type(each) is DeviceTensor:
            each.used_by = unfinished


def _is_shrunk(runtime: Runtime, options: RunOptions) -> bool:
    """Whether the run's list of arenas has this session's."""
    place, listed = runtime.place, options._entries[_SHRINK]
    arenas = [each.strip() for each in listed.split(";") if each.strip()]
    if not all(re.fullmatch("(cpu|gpu)(:[0-9]+)?", each) for each in arenas):
        raise InvalidArgument(f'the run option {_SHRINK} is {listed!r}, but it takes a list such as "cpu:0;gpu:0".')
    own = f"{'cpu' if place.kind == 'cpu' else 'gpu'}:{place.index}"
    return any(own in (each, f"{each}:0") for each in arenas)


class _Profiling(NamedTuple):
    rerun: Callable[..., list[Any] | None]
    run: type[ProfiledRun]


@cache
def _profiling() -> _Profiling:
    from ostinato._profiler.repeats import profiled_rerun
    from ostinato._profiler.run import ProfiledRun

    return _Profiling(profiled_rerun, ProfiledRun)


@lru_cache(maxsize=256)
def _graph_id(text: str) -> int:
    return integer("the run option gpu_graph_id", text, least=-1)
