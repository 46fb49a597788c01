"""What the host does between two segments: it reads sizes back, or calls a host function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ostinato._dtypes import Array
from ostinato._plan.plan import DeviceOperand, HostCall, Operand, Readback
from ostinato._runtime.arena import Arena
from ostinato._runtime.host_values import HostValues, shapes_of
from ostinato._runtime.interpreter import Learned, Trace
from ostinato._runtime.results import sizes_found
from ostinato._runtime.sizing import size_class


class HostStep:
    """The exit of a trace whose segments have been launched, bound to an arena until one of its slots grows."""

    def __init__(self, arena: Arena, trace: Trace) -> None:
        assert isinstance(trace.exit, Readback | HostCall)
        self._exit, self._values = trace.exit, trace.values
        self._operands = (trace.exit.source,) if isinstance(trace.exit, Readback) else trace.exit.arguments
        self._shapes = shapes_of(self._operands, trace.values)
        views = [_view(arena, *each) for each in zip(self._operands, self._shapes)]
        self._views = [view for view in views if view is not None] if all(v is not None for v in views) else None
        self._result_shapes: list[tuple[int, ...]] | None = None
        self._learned: Learned = ()
        if isinstance(call := trace.exit, HostCall):
            self._compute = arena.loader.host_function(call)
            self._tensors = [number for number, each in enumerate(call.results) if each.shape is not None]

    def perform(self, host: HostValues, observe: Callable[..., list[Any]] | None = None) -> Learned:
        """`observe(call, compute, *arguments)` stands in for `compute(*arguments)`, so that it can time it."""
        arena, call = host.arena, self._exit
        if self._views is None:
            arguments = host.gather(self._operands, self._shapes)
        else:
            arena.synchronize()
            arguments = [*map(np.ndarray.copy, self._views)]
        if isinstance(call, Readback):
            return tuple([(name, int(arguments[0].item(position))) for name, position in call.symbols.items()])
        if arena.in_flight:
            arena.synchronize()
        results = observe(call, self._compute, *arguments) if observe else self._compute(*arguments)
        if self._tensors and (shapes := [np.shape(results[each]) for each in self._tensors]) != self._result_shapes:
            self._learned, self._result_shapes = sizes_found(call, results, self._values), shapes
        for operand, result in zip(call.results, results):
            if isinstance(operand, DeviceOperand):
                assert isinstance(operand.location, int)
                array = np.asarray(result, operand.dtype.numpy)
                arena.write(arena.reserve(operand.location, size_class(array.nbytes)[1]), array)
            else:
                host.held[operand.name] = result
        return self._learned


def host_step(arena: Arena, trace: Trace) -> HostStep:
    """A single number is read back in the same way by every trace that gets there, as by a loop's iterations."""
    is_fixed = type(trace.exit) is Readback and trace.exit.source.shape in ((), (1,))
    key = id(trace.exit) if is_fixed else trace
    step: HostStep = arena.prepared.get(key) or arena.prepared.remember(key, HostStep(arena, trace))
    return step


def _view(arena: Arena, operand: Operand | None, shape: tuple[int, ...]) -> Array | None:
    """A computed operand, if the host can read it in its slot."""
    if not isinstance(operand, DeviceOperand) or isinstance(operand.location, str) or operand.location in arena.fed:
        return None
    return arena.view(operand.location, shape, operand.dtype.numpy)
