"""Runs a program on a device one launch at a time, and reads each named tensor back as soon as it is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ostinato._compiler.context import Context, Observer
from ostinato._compiler.emit import emit
from ostinato._debug.comparison import Recording
from ostinato._debug.subject import Subject
from ostinato._devices.device import Device
from ostinato._dtypes import Array
from ostinato._ir.interpreter import read_view
from ostinato._ir.kernel_graph import KernelGraph, View, memory_type
from ostinato._runtime.binder import bind
from ostinato._runtime.compiled.model import CompiledModel
from ostinato._runtime.interpreter import Trace
from ostinato._runtime.loops import Iterations
from ostinato._runtime.run import Run
from ostinato._runtime.runtime import Runtime
from ostinato._runtime.sizing import Sized
from ostinato._storage.bundle import Bundle
from ostinato._storage.cache import Cache
from ostinato._storage.plan_cache import PlanCache
from ostinato._storage.signature import signature_of
from ostinato._symbolic.dim import evaluate

_MAX_RECORDS = 64


class DeviceProgram:
    """A program of the last stage, with the Plan that it is emitted as. Its random numbers are the oracle's."""

    def __init__(self, subject: Subject, program: KernelGraph, device: Device[Any, Any, Any]) -> None:
        self._subject, self._program, self._device = subject, program, device
        weights: dict[str, Array] = {}
        plan, signature = emit(program, Context(subject.target), weights, Observer(), ()), signature_of(subject.model)
        plans, bundle = PlanCache.in_memory(()), Bundle()
        bundle.add(plans.store(signature, Bundle([plan], weights), lambda: None))
        self._compiled_model = CompiledModel(signature, subject.target, bundle, None, plans, Cache.of_user())

    def record(self, recording: Recording) -> None:
        """If the run raises, the recording has what was stored until then."""
        nodes = (node for segment in self._program.segments for node in segment.nodes)
        views = {name: view for node in nodes for name, view in node.results.items()}
        recording.outputs = self._execute(_SteppedRun(self._runtime(), views, recording))

    def replay(self) -> dict[str, Any]:
        return self._execute(Run(self._runtime(), 0))

    def _runtime(self) -> Runtime:
        return Runtime(self._compiled_model, self._device, _MAX_RECORDS, seed=0)

    def _execute(self, run: Run) -> dict[str, Any]:
        names = list(self._program.outputs)
        return dict(zip(names, run.execute(self._subject.feeds, names)))


class _SteppedRun(Run):
    def __init__(self, runtime: Runtime, views: Mapping[str, View], recording: Recording) -> None:
        super().__init__(runtime, graph_id=-1)
        self._views, self._recording = views, recording

    def _repeat(self, trace: Trace, iterations: Iterations) -> None:
        self._launch_each(trace, iterations)

    def _launch(self, trace: Trace, sized: Sized) -> None:
        arena, choices = self._arena, sized.binding.choices
        bound = bind(arena, sized)
        arena.set_sizes(bound.control, sized)
        finishers = {name: choice for choice in choices for name in choice.step.results}
        for choice, launch in zip(choices, bound.work.launches, strict=True):
            arena.launch(replace(bound, work=replace(bound.work, launches=[replace(launch, after=())])), -1)
            for name, operand in choice.step.results.items():
                if finishers[name] is choice:
                    view = self._views[name]
                    memory = np.empty(evaluate(view.buffer.size, sized.values), memory_type(view.buffer.dtype))
                    arena.read(arena.memory(operand.location), memory)
                    arena.synchronize()
                    self._recording.add(name, read_view(view, memory, sized.values))
