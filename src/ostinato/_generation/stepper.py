"""Works out the runs of a model over tensors that stay on the device, in less time than a session would take."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ostinato import _profiler
from ostinato._api.running import start_run
from ostinato._devices.device import Queue
from ostinato._generation.errors import InvalidArgument
from ostinato._ir.instructions import Check
from ostinato._plan.plan import DeviceOperand, Plan, Program, Segment
from ostinato._runtime.aliasing import AliasedTensors, Aliases
from ostinato._runtime.arena import Arena
from ostinato._runtime.formula import Formula, formula
from ostinato._runtime.interpreter import Interpreter, Trace
from ostinato._runtime.recompilation import further_starts
from ostinato._runtime.records import Records
from ostinato._runtime.runtime import Runtime
from ostinato._runtime.shape_matcher import Shapes, equality
from ostinato._runtime.tensor import DeviceTensor

MAX_RECORDS = 64


class Call(NamedTuple):
    """A run that is ready to queue. Without an arena, its Plan needs the host, and it takes the general path."""

    stepper: Stepper
    shapes: Shapes
    trace: Trace
    arena: Arena | None


class Stepper:
    """A model with a tensor for each input and output. `updated` names the output that overwrites an input.

    An input that has no tensor has no elements.
    """

    def __init__(
        self,
        runtime: Runtime,
        queue: Queue[Any, Any, Any],
        tensors: Mapping[str, DeviceTensor],
        updated: Mapping[str, str],
    ) -> None:
        self.runtime, self._queue = runtime, queue
        self._tensors = {name: tensor for name, tensor in tensors.items() if name not in updated}
        shared = {name: tensors[name] for name in sorted(updated)}
        outputs = tuple(updated[name] for name in shared)
        self._aliased = AliasedTensors(shared, outputs, Aliases(shared, updated)) if updated else None
        self.records = Records(MAX_RECORDS, runtime.compiled_model.log)
        self._arenas: dict[Interpreter, Arena | None] = {}
        self._checks: dict[Arena, Formula | None] = {}

    def call(self, shapes: Shapes) -> Call:
        """Compiles a Plan if none takes these shapes."""
        failed: dict[Interpreter, Trace] = {}
        starts = iter(self.runtime.starts(shapes, self._aliased))
        further = further_starts(self.runtime, shapes, self._aliased, failed, frozenset())
        while True:
            start = next(starts, None) or next(further)
            interpreter = start.interpreter
            # No length comes twice, so the trace is not worth remembering.
            trace = interpreter.after(start.origin, self.runtime.run_numbers(0) * interpreter.is_random, sys.maxsize)
            if not isinstance(trace.exit, Check):
                break
            if trace.exit.kind == "requirement":
                raise InvalidArgument(trace.exit.explain(trace.values))
            failed[interpreter] = trace
        if interpreter not in self._arenas:
            self._arenas[interpreter] = self._new_arena(interpreter)
        for name, tensor in self._tensors.items():
            if name in trace.shapes and not tensor.can_hold(trace.shapes[name]):
                raise InvalidArgument(
                    f"the model gives {name} the shape {list(trace.shapes[name])}, where its settings call for "
                    f"{list(tensor.shape)} or fewer positions. See that vocab_size is the model's."
                )
        is_straight = trace.exit is None and not interpreter.is_random and not _profiler.is_on
        return Call(self, shapes, trace, self._arenas[interpreter] if is_straight else None)

    def calls_between(self, first: Shapes, last: Shapes, steps: int) -> list[Call]:
        """Those from one to the other, where some sizes grow by one a step. It gives none unless that is quick.

        The shapes are matched only at the ends, which settles the equalities and the ranges of sizes in between.
        """
        start, end = self.call(first), self.call(last)
        if start.arena is None or start.arena is not end.arena or not (checks := self._checks[start.arena]):
            return []
        values, stage = start.trace.values, start.trace.segments[0].binding.stage
        growing = [(name, value) for name, value in values.items() if end.trace.values[name] != value]
        calls = []
        for step in range(steps + 1):
            moved = values.extended([(name, value + step) for name, value in growing])
            if min(checks(moved)) < 0:
                break
            calls.append(Call(self, {}, Trace(moved, (stage.sized(moved),)), start.arena))
        return calls

    def load(self, calls: Iterable[Call]) -> None:
        """Builds the kernels of all these in one batch. Their memory is reserved too, as growing drops records."""
        programs: dict[str, Program] = {}
        needs: Counter[tuple[Arena, int]] = Counter()
        for arena, binding in {(call.arena, sized.binding) for call in calls for sized in call.trace.segments}:
            programs |= {choice.program.key: choice.program for choice in binding.choices}
            needs |= Counter({(arena, slot): nbytes for slot, nbytes in binding.needs.items() if arena})
        self.runtime.loader.kernels(list(programs.values()))
        for (arena, slot), nbytes in needs.items():
            arena.reserve(slot, nbytes)

    def run_and_wait(self, shapes: Shapes) -> None:
        """As a session would, on a queue of the runtime's."""
        aliased, inputs = self._aliased, self._tensors.keys() & shapes.keys()
        updated = aliased.tensors if aliased else {}
        for name, tensor in updated.items():
            tensor.shape = shapes[name] or ()
        feeds: dict[str, Any] = {name: replace(self._tensors[name], shape=shapes[name] or ()) for name in inputs}
        feeds |= {name: np.empty(shapes[name] or (), np.int32) for name in shapes.keys() - inputs - updated.keys()}
        outputs = {name: replace(tensor) for name, tensor in self._tensors.items() if name not in inputs}
        start_run(self.runtime, True, None, None, None, feeds, list(outputs), list(outputs.values()), aliased)

    def _new_arena(self, interpreter: Interpreter) -> Arena | None:
        """None unless the tensors can stand in for their slots."""
        plan, borrowable = interpreter.plan, interpreter.borrowable
        usable = borrowable.inputs.union(*(slots.values() for slots in borrowable.outputs.values()))
        arena = Arena(interpreter, self.runtime.loader, self.records, self._queue)
        arena.waits, arena.aliases = False, self._aliased.aliases if self._aliased else None
        for name, tensor in self._tensors.items():
            operand = plan.inputs.get(name) or plan.outputs.get(name)
            slot = operand.location if isinstance(operand, DeviceOperand) else None
            if not isinstance(slot, int) or slot not in usable:
                return None
            arena.adopt(slot, tensor.memory)
        self._checks[arena] = _checks_of(plan)
        return arena


def _checks_of(plan: Plan) -> Formula | None:
    """The conditions, other than equalities, of a Plan that is nothing but checks and one segment."""
    if [type(each) for each in plan.body if not isinstance(each, Check)] != [Segment]:
        return None
    return formula((0, *(each.condition for each in plan.body if isinstance(each, Check) and not equality(each))))
