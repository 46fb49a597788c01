"""A run whose arguments are like an earlier one's. It takes the steps that the earlier run chose, and chooses nothing.

Arguments are alike if they have the same `signature`. Any step that may vary between such runs is `Run`'s own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ostinato._devices.device import StopFlag, address_of
from ostinato._errors import out_of_memory
from ostinato._plan.plan import HostCall, Plan, Readback
from ostinato._runtime.arena import Arena
from ostinato._runtime.borrowing import is_dense
from ostinato._runtime.host_values import HostValues, owned
from ostinato._runtime.interpreter import Start
from ostinato._runtime.run import Path, Run
from ostinato._runtime.runtime import Repeated, Runtime
from ostinato._runtime.script import Script
from ostinato._runtime.sizing import Sized
from ostinato._runtime.tensor import DeviceTensor
from ostinato._runtime.transfers import Destination, Transfers

# Launches a segment of a Plan in an arena, in place of the run: how a profile watches one.
Launcher: TypeAlias = Callable[[Arena, Plan, Sized], None]

_ndarray = np.ndarray


def signature(
    feeds: Mapping[str, Any], names: Sequence[str], destinations: Sequence[Destination] = ()
) -> tuple[Hashable, ...] | None:
    """All that a run's choices depend on, other than the values in its tensors. None unless it feeds only tensors."""
    try:
        found: list[Any] = [*names]
        for name, x in feeds.items():
            found += name, x.shape, x.dtype, type(x) is _ndarray or x.location
    except AttributeError:
        return None
    for each in destinations:
        found.append((each.shape, each.dtype, each.location) if type(each) is DeviceTensor else type(each))
    return tuple(found)


def rerun(
    runtime: Runtime,
    key: Hashable,
    feeds: Mapping[str, Any],
    names: Sequence[str],
    destinations: Sequence[Destination],
    graph_id: int,
    stop: StopFlag,
    waits: bool,
    launcher: Launcher | None = None,
) -> list[Any] | None:
    """The outputs, or None if a `Run` has to do it. The key holds the signature, and how the run waits and stops."""
    repeated = runtime.repeated.get(key)
    if repeated is None or (interpreter := repeated.interpreter) is None:
        return None
    runtime.compiled_model.require_unchanged()
    arena = runtime.acquire_arena(interpreter, waits)
    try:
        script: Script | None = arena.prepared.get(repeated)
        if script is None or (launcher and not script.is_alone):
            arena.end_run([])
            return None
        arena.stop = stop
        return _follow(script, runtime, arena, feeds, names, destinations, graph_id, launcher)
    except MemoryError as error:
        raise out_of_memory(error) from error
    finally:
        runtime.release_arena(interpreter, arena)


def _follow(
    script: Script,
    runtime: Runtime,
    arena: Arena,
    feeds: Mapping[str, Any],
    names: Sequence[str],
    destinations: Sequence[Destination],
    graph_id: int,
    launcher: Launcher | None,
) -> list[Any] | None:
    host = transfers = None
    for name, view in script.views:
        view[...] = feeds[name]
    for name, slot in script.lent:
        if is_dense(array := feeds[name]):
            arena.borrow(slot, array, address_of(array))
        else:
            arena.write(arena.memory(slot), array)
    if script.redirects:
        arena.redirects |= script.redirects
        arena.in_flight += feeds, destinations
        for slot, position in script.saved:
            arena.save(slot, destinations[position])
    for name, memory in script.written:
        arena.write(memory, feeds[name])
    if script.transferred or script.outputs is None:
        transfers = Transfers(arena, script.start, names, destinations)
        transfers.put_inputs(feeds, script.transferred)
    placed: Any = destinations
    for trace, launches, step, learned in script.traces:
        if not launches and arena.stop.value:
            arena.terminate()
        if step is None and script.fresh:
            placed = {}
            for position, slot, shape, dtype in script.fresh:
                array = placed[position] = arena.new_array(shape, dtype)
                arena.borrow(slot, array, address_of(array))
        elif transfers and step is None and script.outputs is None:
            transfers.place_outputs(trace)
        for bound, sized in launches:
            if launcher:
                launcher(arena, script.start.interpreter.plan, sized)
            else:
                if bound.control.sizes is not sized.sizes:
                    arena.set_sizes(bound.control, sized)
                arena.launch(bound, graph_id, script.is_alone)
        if step:
            host = host or HostValues(arena, runtime.inputs.with_texts(feeds))
            if (found := step.perform(host)) != learned:
                following = script.start.interpreter.after(trace, found)
                rest = Run(runtime, graph_id, arena.stop, arena.waits)
                if (resumed := rest.resume(script.start, host, following, names, destinations)) is not None:
                    runtime.count(graph_id >= 0)
                return resumed
    # Whatever is done between the last launch and the wait takes none of a GPU's time.
    runtime.count(graph_id >= 0)
    if script.outputs is None:
        assert transfers
        outputs = transfers.take_outputs(script.last, host or HostValues(arena, runtime.inputs.with_texts(feeds)))
        arena.end_run(outputs)
        return outputs
    outputs = []
    arena.end_run(outputs)
    for each in script.outputs:
        if isinstance(each, _ndarray):
            outputs.append(each.copy())
        elif isinstance(each, int):
            outputs.append(placed[each])
        else:
            host = host or HostValues(arena, runtime.inputs.with_texts(feeds))
            outputs.append(owned(host.named(each)))
    return outputs


def leaving_script(run: Run, runtime: Runtime, key: Hashable, feeds: Mapping[str, Any]) -> Run:
    """Has a run leave a script, if its arguments have come before. A decoder's never do, and it pays for none."""
    if repeated := runtime.repeated.get(key):
        run.on_success = partial(_write_script, repeated, feeds)
    elif key:
        runtime.repeated.remember(key, Repeated())
    return run


def _write_script(
    repeated: Repeated,
    given: Mapping[str, Any],
    arena: Arena,
    start: Start,
    path: Path,
    transfers: Transfers,
    feeds: Mapping[str, Any],
) -> None:
    is_straight = all(isinstance(trace.exit, HostCall | Readback | None) for trace, _ in path)
    is_unconverted = feeds.keys() == given.keys() and all(
        feeds[name] is x or (x.dtype == object and feeds[name].dtype == object) for name, x in given.items()
    )
    if is_straight and is_unconverted and not start.interpreter.is_random:
        arena.prepared.pop(repeated, None)
        arena.prepared.remember(repeated, Script(arena, start, path, transfers, feeds))
        repeated.interpreter = start.interpreter
