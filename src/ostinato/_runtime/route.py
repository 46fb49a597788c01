"""A run's way through a Plan, as far as it follows from symbols alone.

Nothing here touches a device, so all of it can be remembered. A run that repeats earlier sizes only looks up its legs.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ostinato._ir.dim import Dim, Symbol, evaluate
from ostinato._ir.term import find
from ostinato._plan.plan import (
    RUN_NUMBER,
    Assign,
    Block,
    Branch,
    Check,
    Fetch,
    HostCall,
    Instruction,
    Loop,
    Operand,
    Plan,
    Refusal,
    Segment,
    Stored,
    instructions,
    steps,
)
from ostinato._runtime.formula import Formula, Values, formula
from ostinato._runtime.shared import Memo
from ostinato._runtime.sizing import Sized, Stage, size_class

Shapes: TypeAlias = Mapping[str, tuple[int, ...] | None]
Learned: TypeAlias = tuple[tuple[str, int], ...]

_LEGS_REMEMBERED = 2048


@dataclass(eq=False)
class _Point:
    """An instruction or a series of checks, linked to what follows. Where a condition holds, `taken` does."""

    instruction: Instruction | tuple[Check, ...]
    following: _Point | None
    taken: _Point | None = None

    @cached_property
    def stage(self) -> Stage:
        assert isinstance(self.instruction, Segment)
        return Stage(self.instruction)

    @cached_property
    def formula(self) -> Formula:
        return formula(_dims(self.instruction))


@dataclass(frozen=True, eq=False)
class Leg:
    """Segments to launch, and then a `stop`.

    That is a check that failed, a refusal, an instruction that needs tensors, a loop's next turn, or None at the end
    of the Plan, where `shapes` has those of the outputs.
    """

    values: Values
    segments: tuple[Sized, ...] = ()
    stop: Check | Refusal | Fetch | HostCall | Loop | None = None
    resume: _Point | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Start:
    """A Plan's inputs at given sizes. Each of `stored` is a name, a slot and the bytes that its class takes."""

    route: Route
    origin: Leg
    stored: tuple[tuple[str, int, int], ...]


class Route:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_random = any(symbol.name == RUN_NUMBER for symbol in find(_dims_in(plan.body), Symbol))
        # The input that a slot, or a name on the host, holds.
        self.fed = {
            each.location if isinstance(each, Stored) else each.name: name for name, each in plan.inputs.items()
        }
        self._entry = _link(plan.body, None)
        self._output_shapes = {name: held.shape for name, held in plan.outputs.items() if isinstance(held, Stored)}
        self._output_sizes = formula(size for shape in self._output_shapes.values() for size in shape)
        self._legs: Memo[tuple[Leg, Learned], Leg] = Memo(_LEGS_REMEMBERED)

    @cached_property
    def tensors(self) -> set[str]:
        """The names of the model's values that lie in memory at some point of a run."""
        return {*self.plan.inputs, *self.plan.outputs, *(name for step in steps(self.plan) for name in step.results)}

    def start(self, shapes: Shapes) -> Start | None:
        """None if the Plan is for other inputs."""
        if shapes.keys() != self.plan.inputs.keys():
            return None
        values: dict[str, int] = {}
        stored = []
        for name, operand in self.plan.inputs.items():
            room = _match(operand, shapes[name], values)
            if room is None:
                return None
            if isinstance(operand, Stored) and isinstance(operand.location, int):
                stored.append((name, operand.location, room * operand.dtype.itemsize))
        return Start(self, Leg(values, resume=self._entry), tuple(stored))

    def after(self, leg: Leg, learned: Learned) -> Leg:
        key = leg, learned
        return self._legs.get(key) or self._legs.remember(key, self._follow(leg.resume, dict(leg.values), learned))

    def _follow(self, point: _Point | None, values: dict[str, int], learned: Learned) -> Leg:
        values.update(learned)
        passed: list[tuple[Stage, Values]] = []
        while point is not None:
            following = point.following
            match instruction := point.instruction:
                case tuple():
                    if min(conditions := point.formula(values)) < 0:
                        failed = next(check for check, value in zip(instruction, conditions) if value < 0)
                        return Leg(values, stop=failed)
                case Segment():
                    passed.append((point.stage, values))
                case Assign(symbols):
                    values = values | dict(zip(symbols, point.formula(values)))
                case Branch() | Loop() if point.formula(values)[0] < 0:
                    pass
                case Branch():
                    following = point.taken
                case Loop():
                    return Leg(values, _sized(passed), instruction, point.taken)
                case Refusal():
                    return Leg(values, stop=instruction)
                case Fetch() | HostCall():
                    return Leg(values, _sized(passed), instruction, following)
            point = following
        sizes = iter(self._output_sizes(values))
        shapes = {name: tuple(itertools.islice(sizes, len(shape))) for name, shape in self._output_shapes.items()}
        return Leg(values, _sized(passed), shapes=shapes)


def explain(check: Check, values: Values) -> str:
    return "".join(part if isinstance(part, str) else str(evaluate(part, values)) for part in check.message)


def _sized(passed: list[tuple[Stage, Values]]) -> tuple[Sized, ...]:
    return tuple([stage.sized(values) for stage, values in passed])


def _match(operand: Operand, shape: tuple[int, ...] | None, values: dict[str, int]) -> int | None:
    """Binds an input's symbols. Returns the most elements in its class of sizes, or None if the shape does not suit."""
    if operand.shape is None:
        return 0
    if shape is None or len(shape) != len(operand.shape):
        return None
    room = 1
    for dim, size in zip(operand.shape, shape):
        if isinstance(dim, Symbol) and dim.low <= size <= dim.high:
            values[dim.name] = size
            room *= size_class(size)[1]
        elif dim == size:
            room *= size
        else:
            return None
    return room


def _link(block: Block, following: _Point | None) -> _Point | None:
    items: list[Instruction | tuple[Check, ...]] = []
    for instruction in block:
        if not isinstance(instruction, Check):
            items.append(instruction)
        elif items and isinstance(items[-1], tuple):
            items[-1] += (instruction,)
        else:
            items.append((instruction,))
    for item in reversed(items):
        if isinstance(item, Branch):
            following = _Point(item, _link(item.otherwise, following), _link(item.then, following))
        else:
            following = _Point(item, following)
            if isinstance(item, Loop):
                following.taken = _link(item.body, following)
    return following


def _dims(instruction: Instruction | tuple[Check, ...]) -> tuple[Dim, ...]:
    """What an instruction evaluates."""
    match instruction:
        case tuple():
            return tuple(check.condition for check in instruction)
        case Check() | Branch() | Loop():
            return (instruction.condition,)
        case Assign(symbols):
            return tuple(symbols.values())
        case Segment():
            return instruction.sizes
    return ()


def _dims_in(block: Block) -> tuple[Dim, ...]:
    return tuple(dim for instruction in instructions(block) for dim in _dims(instruction))
