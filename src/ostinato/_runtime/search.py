"""Finds or compiles a Plan for a run that the others have refused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ostinato._errors import Fail
from ostinato._plan.plan import RUN_NUMBER, Check, Example
from ostinato._runtime.route import Leg, Route, Shapes, Start, explain
from ostinato._runtime.runtime import Runtime


def further_starts(
    runtime: Runtime, shapes: Shapes, refusals: Mapping[Route, Leg], kept: frozenset[str]
) -> Iterator[Start]:
    """The caller adds to `refusals` as each fails a guard, and what they learned goes into the next compile."""
    compiled = None
    while True:
        with runtime.compiling:
            # Another thread may have compiled what this run needs.
            starts = [start for start in storing(runtime.starts(shapes), kept) if start.route not in refusals]
            if not starts:
                values = {name: value for leg in refusals.values() for name, value in leg.values.items()}
                values.pop(RUN_NUMBER, None)
                example, reason = Example(shapes, values, tuple(sorted(kept))), _reason(refusals, shapes)
                if example == compiled:
                    raise Fail(f"the Plan that was compiled for these inputs refuses them: {reason}")
                runtime.compile(compiled := example, reason)
        yield from starts


def storing(starts: tuple[Start, ...], kept: frozenset[str]) -> tuple[Start, ...]:
    """Those whose Plans do not fuse these tensors away."""
    return tuple(start for start in starts if kept <= start.route.tensors) if kept else starts


def _reason(refusals: Mapping[Route, Leg], shapes: Shapes) -> str:
    for leg in refusals.values():
        if isinstance(leg.stop, Check):
            return explain(leg.stop, leg.values)
    return f"no Plan takes inputs of the shapes {shapes}"
