"""Takes a loop's counter out of its variants' limits, so that one binding serves all of its iterations."""

from __future__ import annotations

from dataclasses import replace

from ostinato._ir.instructions import Assign, Loop
from ostinato._plan.plan import Instruction, Segment, Variant
from ostinato._symbolic.dim import Dim, Symbol, always
from ostinato._symbolic.index import symbols
from ostinato._symbolic.term import substitute


def with_invariant_limits(loop: Loop[Instruction]) -> Loop[Instruction]:
    """A size that rises with the counter is limited as it will be in the last iteration."""
    match loop.body:
        case Segment() as segment, Assign(assigned) as advance if len(assigned) == 1:
            ((name, following),) = assigned.items()
        case _:
            return loop
    counter = following - 1
    last = loop.condition + counter
    if not isinstance(counter, Symbol) or counter.name != name or name in symbols(last):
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
    return Loop(loop.condition, (replace(segment, steps=steps), advance))
