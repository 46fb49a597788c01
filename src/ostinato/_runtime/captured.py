"""A run inside a caller's own capture, such as `torch.cuda.graph`. Its kernels become nodes of the caller's graph.

The graph may be replayed at any later time, so it gets an arena that no other run resizes or writes sizes to.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ostinato._devices.device import CapturingDevice
from ostinato._errors import Fail, InvalidArgument
from ostinato._ir.instructions import Check
from ostinato._runtime.aliasing import AliasedTensors
from ostinato._runtime.arena import Arena
from ostinato._runtime.binder import bind
from ostinato._runtime.host_values import HostValues
from ostinato._runtime.interpreter import Start, Trace
from ostinato._runtime.runtime import Runtime
from ostinato._runtime.tensor import DeviceTensor
from ostinato._runtime.transfers import Destination, Transfers, misfit


def run_captured(
    runtime: Runtime,
    device: CapturingDevice,
    feeds: Mapping[str, Any],
    names: Sequence[str],
    destinations: Sequence[Destination],
    aliased: AliasedTensors | None,
) -> list[Any]:
    """Whatever it refuses, it refuses before it has called the device, so the capture stays valid."""
    _require_resident(feeds, names, destinations, aliased)
    start, trace = _straight_trace(runtime, feeds, aliased)
    if problem := misfit(start.interpreter.plan, trace, names, destinations):
        raise InvalidArgument(problem)
    key = start.interpreter, frozenset(runtime.shapes(feeds, aliased).items())
    with runtime.unfinished.lock, device.beside_capture():
        if (arena := runtime.unfinished.captured.get(key)) is None:
            arena = Arena(start.interpreter, runtime.loader, runtime.records, device.capturing_queue())
            arena.waits = False
            runtime.unfinished.captured[key] = arena
        try:
            arena.aliases = aliased.aliases if aliased else None
            transfers = Transfers(arena, start, names, destinations)
            transfers.put_inputs(feeds, start.copied)
            transfers.place_outputs(trace)
            for sized in trace.segments:
                bound = bind(arena, sized)
                arena.set_sizes(bound.control, sized)
                arena.launch(bound, -1)
            outputs = transfers.take_outputs(trace, HostValues(arena, feeds))
            # This waits only for the table of sizes.
            arena.queue.finish()
        finally:
            arena.release()
    runtime.count(replayed=False)
    return outputs


def _require_resident(
    feeds: Mapping[str, Any], names: Sequence[str], destinations: Sequence[Destination], aliased: AliasedTensors | None
) -> None:
    if not destinations and not aliased:
        _refuse("its outputs go to the host. Use run_with_iobinding, with every tensor bound on the device")
    for name, tensor in (*feeds.items(), *zip(names, destinations), *(aliased.tensors.items() if aliased else ())):
        if type(tensor) is not DeviceTensor:
            _refuse(f"{name!r} is not bound to memory on the device. Bind a tensor that is already there")
        if tensor.growth:
            _refuse(f"{name!r} is growable, and a replay would not change its length. Bind a tensor of fixed shape")


def _straight_trace(runtime: Runtime, feeds: Mapping[str, Any], aliased: AliasedTensors | None) -> tuple[Start, Trace]:
    for start in runtime.match(feeds, aliased)[1]:
        if start.interpreter.is_random:
            _refuse("the model draws random numbers, and every replay would draw the same")
        trace = start.interpreter.after(start.origin, ())
        if isinstance(trace.exit, Check):
            if trace.exit.kind == "requirement":
                raise InvalidArgument(trace.exit.explain(trace.values))
            continue
        if trace.exit is not None or len(trace.segments) > 1:
            _refuse("the model needs the host between kernels, for control flow, a host node or a size in its data")
        if not all(sized.binding in runtime.loader.loaded for sized in trace.segments):
            break
        return start, trace
    _refuse("the session has not yet run these shapes. Run them once before the capture")


def _refuse(cause: str) -> NoReturn:
    raise Fail(f"the session's stream is being captured, and this run cannot be: {cause}.")
