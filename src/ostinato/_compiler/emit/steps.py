"""From a schedule's cases to a fixed sequence of steps, each with a variant for every case.

The runtime picks each step's variant by its limits. A case therefore has the same limits in all the steps, and an
empty grid in those that it has no launch for.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ostinato._codegen.backend import Backend
from ostinato._dtypes import DType
from ostinato._heuristics import typical
from ostinato._ir.instructions import Origin
from ostinato._ir.kernel import Buffer, in_symbols
from ostinato._ir.schedule import Case, Launch, Limits, Packings, Schedule
from ostinato._plan.plan import Program, Variant
from ostinato._symbolic.dim import Dim, Symbol, evaluate
from ostinato._symbolic.term import find

_NAMED_OPERATORS = 4
_UNNAMED = frozenset({"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class Steps(NamedTuple):
    """The variants of each step. The one numbered `main` does most of the work at any size."""

    name: str
    variants: list[tuple[Variant, ...]]
    main: int
    packings: Packings


class _Emitted(NamedTuple):
    """A case's limits with the back end's own, and the variants of each of its steps, by number."""

    limits: Limits
    steps: dict[int, list[Variant]]


def steps_of(schedule: Schedule, name: str, backend: Backend) -> Steps:
    main, count = max(case.main for case in schedule.cases), len(schedule.parameters)
    scratch = [Buffer(count + place, DType.uint8, 0, False) for place in range(len(schedule.scratch_bytes))]

    @cache
    def variant(launch: Launch, tile: Hashable, large: bool) -> Variant:
        own = {buffer.position: buffer for buffer in launch.kernel.buffers + launch.scratch}
        arguments = [own.get(buffer.position, buffer) for buffer in (*schedule.parameters, *scratch)]
        made = backend.emit(launch, tile, "_".join(filter(None, (name, launch.stage))), arguments, large)
        limits = tuple((in_symbols(size), most) for size, most in made.limits)
        return Variant(made.program, tuple(map(in_symbols, made.grid)), limits)

    def emitted(case: Case, large: bool) -> _Emitted:
        steps = {
            number: [variant(launch, tile, large) for tile in (launch.tiles[:1] if large else launch.tiles)]
            for number, launch in enumerate(case.launches, main - case.main)
        }
        added = (limit for variants in steps.values() for each in variants for limit in each.limits)
        return _Emitted(tuple(dict.fromkeys((*case.limits, *added))), steps)

    cases: list[_Emitted] = []
    for case in schedule.cases:
        cases.append(emitted(case, large=False))
        if case.is_final and cases[-1].limits != case.limits:
            cases.append(emitted(case, large=True))
    reached = _reachable(cases)
    numbers = sorted({number for case in reached for number in case.steps})
    return Steps(name, [_step(reached, number) for number in numbers], numbers.index(main), schedule.packings)


def likely_programs(steps: Steps, likely: Mapping[str, int]) -> Iterator[Program]:
    """Those that a run launches where symbols have these values, and any others are of a typical size."""

    def size(dim: Dim) -> int:
        return evaluate(dim, {each.name: likely.get(each.name, typical(each)) for each in find(dim, Symbol)})

    for variants in steps.variants:
        chosen = next((each for each in variants if all(size(dim) <= most for dim, most in each.limits)), None)
        if chosen and 0 not in chosen.grid:
            yield chosen.program


def kernel_name(origins: Sequence[Origin]) -> str:
    """An identifier, after the operators that a kernel fuses."""
    operators = list(dict.fromkeys(origin.operator for origin in origins))
    named = [operator for operator in operators if operator not in _UNNAMED] or operators
    name = "_".join(re.sub("[^a-z0-9]", "", operator.lower()) for operator in named[:_NAMED_OPERATORS])
    return f"{name or 'copy'}_kernel"


def _reachable(cases: Sequence[_Emitted]) -> list[_Emitted]:
    """Drops the cases that an earlier one always shadows, which the autotuner might mistake for its candidates."""
    kept: list[_Emitted] = []
    for case in cases:
        if not any(set(earlier.limits) <= set(case.limits) for earlier in kept):
            kept.append(case)
    return kept


def _step(cases: Sequence[_Emitted], number: int) -> tuple[Variant, ...]:
    program = next(case.steps[number][0].program for case in cases if number in case.steps)
    idle = [Variant(program, (0,))]
    return tuple(replace(each, limits=case.limits) for case in cases for each in case.steps.get(number, idle))
