"""Interprets a Plan's checks and control flow over the values of its symbols, and yields traces of segments to launch.

Nothing here touches a device, so traces are memoised. A run that repeats earlier sizes only looks them up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._ir.instructions import RUN_NUMBERS, Assign, Branch, Check, Loop, Raise, instructions
from ostinato._lazy import cached_property
from ostinato._plan.plan import Block, DeviceOperand, HostCall, Instruction, Plan, Readback, Segment, steps
from ostinato._runtime.borrowing import Borrowable
from ostinato._runtime.formula import Formula, Values, formula, shapes_formula
from ostinato._runtime.loops import MOST_ITERATIONS, CountedLoop, Iterations
from ostinato._runtime.memo import Memo
from ostinato._runtime.shape_matcher import InputCopy, ShapeMatcher, Shapes, Symbols, equality
from ostinato._runtime.sizing import Sized, Stage
from ostinato._symbolic.dim import Dim, Symbol
from ostinato._symbolic.term import find, postorder

Learned: TypeAlias = tuple[tuple[str, int], ...]

_TRACES_REMEMBERED = 2048
# A longer run would fill the memo, and lose its own first traces before it could use them again.
_TRACES_OF_ONE_RUN = _TRACES_REMEMBERED * 7 // 8


@dataclass(eq=False)
class _Node:
    """A node of the control-flow graph: an instruction or a series of checks. `taken` follows if a condition holds."""

    instruction: Instruction | tuple[Check, ...]
    following: _Node | None
    taken: _Node | None = None

    @cached_property
    def stage(self) -> Stage:
        assert isinstance(self.instruction, Segment)
        return Stage(self.instruction)

    @cached_property
    def counted(self) -> CountedLoop | None:
        return CountedLoop.of(self.instruction) if isinstance(self.instruction, Loop) else None

    @cached_property
    def exits_in_body(self) -> bool:
        """Whether it is a loop whose every iteration ends a trace anyway."""
        body = self.instruction.body if isinstance(self.instruction, Loop) else ()
        return any(isinstance(each, Readback | HostCall) for each in body)

    @cached_property
    def formula(self) -> Formula:
        return formula(_dims(self.instruction))

    @cached_property
    def leads_to_guard(self) -> bool:
        ahead = postorder([self], lambda node: filter(None, (node.following, node.taken)))
        series = (node.instruction for node in ahead if isinstance(node.instruction, tuple))
        return any(check.kind == "guard" for checks in series for check in checks)


@dataclass(frozen=True, eq=False)
class Trace:
    """Segments to launch in a straight line, and the `exit` at which the run must act before the interpreter resumes.

    That is a check that failed, a Raise, an instruction that needs tensors, a loop's next iterations, or None at the
    end of the Plan, where `shapes` has those of the outputs.
    """

    values: Symbols
    segments: tuple[Sized, ...] = ()
    exit: Check | Raise | Readback | HostCall | Loop[Instruction] | Iterations | None = None
    resume: _Node | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def has_faults(self) -> bool:
        """Whether one of its kernels checks an index."""
        return any(sized.binding.stage.segment.faults for sized in self.segments)


@dataclass(frozen=True, eq=False)
class Start:
    """A Plan that takes a run's shapes: the empty trace that binds them, and the inputs to copy into slots."""

    interpreter: Interpreter
    origin: Trace
    copied: Sequence[InputCopy]


class Interpreter:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.is_random = any(symbol.name in RUN_NUMBERS for symbol in find(_dims_in(plan.body), Symbol))
        # The input that a slot, or a name on the host, holds.
        self.fed = {
            each.location if isinstance(each, DeviceOperand) else each.name: name for name, each in plan.inputs.items()
        }
        self.borrowable = Borrowable(plan)
        entry = _link(plan.body, None)
        self._matchers = [*_fast_path(plan, entry), (ShapeMatcher(plan), entry)]
        shapes = {name: each.shape for name, each in plan.outputs.items() if isinstance(each, DeviceOperand)}
        distinct = {shape: number for number, shape in enumerate(dict.fromkeys(shapes.values()))}
        self._distinct_shapes = shapes_formula(distinct)
        self._shape_numbers = {name: distinct[shape] for name, shape in shapes.items()}
        self._traces: Memo[tuple[Trace, Learned], Trace] = Memo(_TRACES_REMEMBERED)

    @cached_property
    def tensors(self) -> set[str]:
        """The names of the model's values that lie in memory at some point of a run."""
        return {*self.plan.inputs, *self.plan.outputs, *(name for step in steps(self.plan) for name in step.results)}

    def start(self, shapes: Shapes, capacities: Values | None = None) -> Start | None:
        """None if the Plan is for other inputs."""
        for matcher, entry in self._matchers:
            if matched := matcher.match(shapes):
                values, copied = matched
                values.update(capacities or ())
                return Start(self, Trace(values, resume=entry), copied)
        return None

    def after(self, trace: Trace, learned: Learned, earlier: int = 0) -> Trace:
        """The next trace, given the symbols that were read at this one's exit. `earlier` counts the run's traces."""
        key = trace, learned
        if (found := self._traces.get(key)) is None:
            values = trace.values.extended(learned) if learned else trace.values
            found = self._interpret(trace.resume, values)
            if earlier < _TRACES_OF_ONE_RUN:
                found = self._traces.remember(key, found)
        return found

    def _interpret(self, node: _Node | None, values: Symbols) -> Trace:
        passed: list[tuple[Stage, Values]] = []
        while node is not None:
            following = node.following
            match instruction := node.instruction:
                case tuple():
                    if min(conditions := node.formula(values), default=0) < 0:
                        failed = next(check for check, value in zip(instruction, conditions) if value < 0)
                        return Trace(values, exit=failed)
                case Segment():
                    passed.append((node.stage, values))
                case Assign(symbols):
                    values = values.extended(zip(symbols, node.formula(values)))
                case Branch() | Loop() if node.formula(values)[0] < 0:
                    pass
                case Branch():
                    following = node.taken
                case Loop() if node.exits_in_body:
                    following = node.taken
                case Loop() if loop := node.counted:
                    first = values[loop.counter]
                    numbers = range(first, first + min(node.formula(values)[0] + 1, MOST_ITERATIONS))
                    later = values.extended([(loop.counter, numbers.stop)])
                    return Trace(later, _sized(passed), Iterations(loop, values, numbers), node)
                case Loop():
                    return Trace(values, _sized(passed), instruction, node.taken)
                case Raise():
                    return Trace(values, exit=instruction)
                case Readback() | HostCall():
                    return Trace(values, _sized(passed), instruction, following)
            node = following
        distinct = self._distinct_shapes(values)
        shapes = {name: distinct[number] for name, number in self._shape_numbers.items()}
        return Trace(values, _sized(passed), shapes=shapes)


def _sized(passed: list[tuple[Stage, Values]]) -> tuple[Sized, ...]:
    return tuple([stage.sized(values) for stage, values in passed])


def _fast_path(plan: Plan, entry: _Node | None) -> list[tuple[ShapeMatcher, _Node]]:
    """A matcher that enforces the equalities among the first checks, and an entry node that skips those checks."""
    if entry is None or not isinstance(entry.instruction, tuple):
        return []
    sizes = {size.name for each in plan.inputs.values() for size in each.shape or () if isinstance(size, Symbol)}
    pairs = {check: pair for check in entry.instruction if (pair := equality(check)) and sizes.issuperset(pair)}
    others = tuple(check for check in entry.instruction if check not in pairs)
    return [(ShapeMatcher(plan, pairs.values()), _Node(others, entry.following))] if pairs else []


def _link(block: Block, following: _Node | None) -> _Node | None:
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
            following = _Node(item, _link(item.otherwise, following), _link(item.then, following))
        else:
            following = _Node(item, following)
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
