"""Counted loops, such as a recurrent layer's. Only the counter changes, so a device iterates without the host."""

from __future__ import annotations

from ostinato._dataclasses import dataclass
from ostinato._ir.instructions import Loop
from ostinato._lazy import cached_property
from ostinato._plan.plan import Instruction, counted
from ostinato._runtime.shape_matcher import Symbols
from ostinato._runtime.sizing import Sized, Stage
from ostinato._symbolic.dim import Dim, Symbol
from ostinato._symbolic.term import find

# A longer loop is cut into stretches of this many, which bounds the sizes that are worked out ahead.
MOST_ITERATIONS = 256


@dataclass(frozen=True, eq=False)
class CountedLoop:
    """A loop of one segment, whose table of sizes has the counter at `position`."""

    stage: Stage
    counter: str
    position: int

    @staticmethod
    def of(loop: Loop[Instruction]) -> CountedLoop | None:
        if (found := counted(loop)) is None:
            return None
        segment, counter = found
        if counter not in segment.sizes:
            return None
        stage = Stage(segment)
        others: list[Dim] = [loop.condition + counter, *(size for size in segment.sizes if size is not counter)]
        if any(symbol.name == counter.name for symbol in find((*others, *stage.symbols), Symbol)):
            return None
        return CountedLoop(stage, counter.name, segment.sizes.index(counter))


@dataclass(frozen=True, eq=False)
class Iterations:
    """Some iterations of a loop, the first of which has `values`."""

    loop: CountedLoop
    values: Symbols
    numbers: range

    @cached_property
    def first(self) -> Sized:
        return self.loop.stage.sized(self.values)

    @cached_property
    def each(self) -> list[Sized]:
        return [self.loop.stage.sized(self.values.extended([(self.loop.counter, number)])) for number in self.numbers]
