"""Takes a loop's counter out of its variants' limits, so that one binding serves all of its iterations."""

from __future__ import annotations

from dataclasses import replace

from ostinato._ir.instructions import Loop
from ostinato._plan.plan import Instruction, Variant, counted
from ostinato._symbolic.dim import Dim, always
from ostinato._symbolic.index import symbols
from ostinato._symbolic.term import substitute


def with_invariant_limits(loop: Loop[Instruction]) -> Loop[Instruction]:
    """A size that rises with the counter is limited as it will be in the last iteration."""
    if (found := counted(loop)) is None:
        return loop
    segment, counter = found
    name, last = counter.name, loop.condition + counter
    if name in symbols(last):
        return loop
    # A case's scratch memory exists only while its own limits hold.
    if name in symbols(tuple(segment.needs.values())):
        return loop

    def at_last(size: Dim) -> Dim:
        rises = name in symbols(size) and always(substitute(size, {counter: counter + 1}) - size)
        return substitute(size, {counter: last}) if rises else size

    def hoisted(variants: tuple[Variant, ...]) -> tuple[Variant, ...]:
        return tuple(
            replace(each, limits=tuple((at_last(size), most) for size, most in each.limits)) for each in variants
        )

    steps = tuple(replace(step, variants=hoisted(step.variants)) for step in segment.steps)
    return Loop(loop.condition, (replace(segment, steps=steps), *loop.body[1:]))
