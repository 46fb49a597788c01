"""One run: finds the Plan that serves it, and executes its traces on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from ostinato import _errors
from ostinato._devices.device import NEVER_SET, StopFlag
from ostinato._errors import Fail, InvalidArgument, out_of_memory
from ostinato._ir.instructions import Check, Raise
from ostinato._plan.plan import HostCall, Readback
from ostinato._runtime.aliasing import AliasedTensors
from ostinato._runtime.arena import Arena
from ostinato._runtime.binder import bind
from ostinato._runtime.budget import OverBudget
from ostinato._runtime.host_steps import host_step
from ostinato._runtime.host_values import HostValues
from ostinato._runtime.interpreter import Interpreter, Learned, Start, Trace
from ostinato._runtime.loops import Iterations
from ostinato._runtime.recompilation import CannotAlias, further_starts, storing
from ostinato._runtime.runtime import Runtime
from ostinato._runtime.sizing import Sized
from ostinato._runtime.tensor import DeviceTensor
from ostinato._runtime.transfers import Destination, Transfers, are_given
from ostinato._runtime.unrolling import run_unrolled

# The traces of a run, each with what the host learned at its exit.
Path: TypeAlias = list[tuple[Trace, Learned]]

_LONGEST_PATH = 64


class Run:
    """With a negative `graph_id` it launches step by step. Setting `stop` ends it at the next kernel or segment.

    Unless it `waits`, it returns once its work is queued, if its outputs stay on the device. The caller then holds the
    lock of `runtime.unfinished`. `on_success` is told what a run of few traces did, while that still has its arena.
    """

    on_success: Callable[[Arena, Start, Path, Transfers, Mapping[str, Any]], None] | None = None

    _number = -1
    _has_launched = _has_made_room = False
    _aliased: AliasedTensors | None = None
    _start: Start
    _arena: Arena
    _feeds: Mapping[str, Any]
    _host: HostValues
    _transfers: Transfers
    # Tensors that the Plan must store, and not fuse away.
    _kept: frozenset[str] = frozenset()

    def __init__(self, runtime: Runtime, graph_id: int, stop: StopFlag = NEVER_SET, waits: bool = True) -> None:
        self._runtime = runtime
        self._graph_id = graph_id
        self._stop = stop
        self._waits = waits
        self._path: Path = []
        self._failed_guards: dict[Interpreter, Trace] = {}

    def execute(
        self,
        feeds: Mapping[str, Any],
        names: Sequence[str],
        destinations: Sequence[Destination] = (),
        aliased: AliasedTensors | None = None,
    ) -> list[Any]:
        """The aliased tensors are inputs and outputs besides those in `feeds` and `names`."""
        runtime = self._runtime
        runtime.compiled_model.require_unchanged()
        self._aliased = aliased
        try:
            self._feeds, starts = runtime.match(feeds, aliased)
            if self._number < 0:
                self._number = runtime.count(self._graph_id >= 0)
            for start in storing(starts, self._kept) if self._kept else starts:
                if (outputs := self._attempt(start, names, destinations)) is not None:
                    return outputs
            shapes = runtime.shapes(self._feeds, aliased)
            further = further_starts(runtime, shapes, aliased, self._failed_guards, self._kept)
            while (outputs := self._attempt(next(further), names, destinations)) is None:
                pass
            return outputs
        except MemoryError as error:
            raise out_of_memory(error) from error
        except CannotAlias:
            assert aliased is not None
            given = destinations or [None] * len(names)
            all_names, feeds = [*names, *aliased.outputs], {**feeds, **aliased.tensors}
            destinations, aliased = [*given, *aliased.tensors.values()], None
        except OverBudget:
            # What earlier runs left may be all that is in the way.
            runtime.make_room()
            if self._has_made_room or not self._can_restart(destinations):
                raise
            self._has_made_room, all_names = True, list(names)
        return Run.execute(self, feeds, all_names, destinations, aliased)[: len(names)]

    def resume(
        self, start: Start, host: HostValues, trace: Trace, names: Sequence[str], destinations: Sequence[Destination]
    ) -> list[Any] | None:
        """Goes on with a run whose inputs are in an arena. Gives None if a check fails, when it has had no effect."""
        self._start, self._arena, self._host = start, host.arena, host
        self._transfers = Transfers(host.arena, start, names, destinations)
        try:
            trace = self._run_traces(trace)
        except OverBudget:
            host.arena.synchronize()
            if not self._can_restart(destinations):
                raise
            return None
        return self._finish(trace) if trace.exit is None else None

    def _can_restart(self, destinations: Sequence[Destination]) -> bool:
        """Kernels may have written to the caller's tensors, which may also be inputs."""
        return not (self._has_launched and (self._aliased or are_given(destinations)))

    def _attempt(self, start: Start, names: Sequence[str], destinations: Sequence[Destination]) -> list[Any] | None:
        """The outputs, or None if a guard fails."""
        interpreter, runtime = start.interpreter, self._runtime
        trace = interpreter.after(start.origin, runtime.run_numbers(self._number) if interpreter.is_random else ())
        if type(trace.exit) is not Check:
            self._start, self._arena = start, runtime.acquire_arena(interpreter, self._waits)
            try:
                self._put_inputs(names, destinations)
                trace = self._run_traces(trace)
                if trace.exit is None:
                    return self._finish(trace)
            except OverBudget:
                self._arena.synchronize()
                raise
            finally:
                runtime.release_arena(interpreter, self._arena)
        assert isinstance(trace.exit, Check)
        if trace.exit.kind == "requirement":
            raise InvalidArgument(trace.exit.explain(trace.values))
        self._failed_guards[interpreter] = trace
        return None

    def _put_inputs(self, names: Sequence[str], destinations: Sequence[Destination]) -> None:
        arena = self._arena
        arena.stop, self._path = self._stop, []
        if self._aliased:
            arena.aliases = self._aliased.aliases
        self._host = HostValues(arena, self._feeds, self._aliased)
        self._transfers = Transfers(arena, self._start, names, destinations)
        self._transfers.put_inputs(self._feeds, self._start.copied)

    def _run_traces(self, trace: Trace) -> Trace:
        """Goes to the end of the Plan, or to a check that fails."""
        arena = self._arena
        backups: list[tuple[DeviceTensor, DeviceTensor]] = []
        earlier = 0
        while True:
            if self._stop.value:
                arena.terminate()
            if trace.resume and self._aliased and not backups and trace.segments and trace.resume.leads_to_guard:
                backups = self._back_up(self._aliased)
            if trace.exit is None:
                self._transfers.place_outputs(trace)
            for sized in trace.segments:
                self._launch(trace, sized)
                self._has_launched = True
            learned: Learned = ()
            match trace.exit:
                case None:
                    return trace
                case HostCall() | Readback():
                    learned = host_step(arena, trace).perform(self._host, self._compute)
                case Iterations():
                    self._has_launched = True
                    self._repeat(trace, trace.exit)
                case Check():
                    for tensor, backup in backups:
                        arena.copy(backup.memory, tensor.memory, backup.nbytes)
                    arena.synchronize()
                    return trace
                case Raise(exception, message):
                    arena.synchronize()
                    raise getattr(_errors, exception, Fail)(message)
            if self.on_success and len(self._path) < _LONGEST_PATH:
                self._path.append((trace, learned))
            earlier += 1
            trace = self._start.interpreter.after(trace, learned, earlier)

    def _finish(self, trace: Trace) -> list[Any]:
        outputs = self._transfers.take_outputs(trace, self._host)
        self._arena.end_run(outputs)
        if self.on_success and len(self._path) < _LONGEST_PATH:
            self.on_success(self._arena, self._start, [*self._path, (trace, ())], self._transfers, self._feeds)
        if self._aliased:
            for tensor, name in zip(self._aliased.tensors.values(), self._aliased.outputs):
                tensor.shape = trace.shapes[name]
        return outputs

    def _launch(self, trace: Trace, sized: Sized) -> None:
        arena = self._arena
        bound = bind(arena, sized)
        arena.set_sizes(bound.control, sized)
        arena.launch(bound, self._graph_id)

    def _repeat(self, trace: Trace, iterations: Iterations) -> None:
        if self._graph_id < 0:
            self._launch_each(trace, iterations)
        elif self._arena.synchronous:
            self._arena.repeat(bind(self._arena, iterations.first), iterations, self._graph_id)
        else:
            run_unrolled(self._arena, iterations, self._graph_id)

    def _launch_each(self, trace: Trace, iterations: Iterations) -> None:
        for sized in iterations.each:
            self._launch(trace, sized)

    def _compute(self, call: HostCall, compute: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        return compute(*arguments)

    def _back_up(self, aliased: AliasedTensors) -> list[tuple[DeviceTensor, DeviceTensor]]:
        """A guard may yet pass the run to another Plan, which must find the aliased tensors as they were."""
        backups = [
            (tensor, tensor.place.empty(tensor.padded_shape, tensor.dtype)) for tensor in aliased.tensors.values()
        ]
        for tensor, backup in backups:
            self._arena.copy(tensor.memory, backup.memory, backup.nbytes)
        return backups
