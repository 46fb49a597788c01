"""Accesses with a short stride, made as whole vectors whose lanes are shuffled in registers."""

from __future__ import annotations

from collections.abc import Sequence

from ostinato._codegen.vector.builder import Builder
from ostinato._codegen.vector.loops import Code, Instruction, Type
from ostinato._symbolic.dim import Dim

# Past this stride, the shuffles cost as much as moving each element by itself.
LONGEST_STRIDE = 4


def is_short(step: Dim | None) -> bool:
    return isinstance(step, int) and 0 < abs(step) <= LONGEST_STRIDE


def shuffled(code: Builder, sources: Sequence[Instruction], picks: Sequence[int]) -> Instruction:
    """The lanes at `picks` among those of all the sources. With more than two sources, there are as many as in each."""
    dtype, width = sources[0].type
    first, *others = sorted({pick // width for pick in picks})
    result, order = sources[first], [pick % width for pick in picks]
    if len(picks) == 1:
        return code.pure(Code.LANE, Type(dtype), result, detail=order[0])
    for source in others or ([] if order == list(range(width)) else [first]):
        order = [width + pick % width if pick // width == source else kept for pick, kept in zip(picks, order)]
        result = code.pure(Code.SHUFFLE, Type(dtype, len(picks)), result, sources[source], detail=tuple(order))
        order = list(range(len(picks)))
    return result


def interleaved(code: Builder, vectors: Sequence[Instruction]) -> list[Instruction]:
    """As many vectors, which hold a lane of each in turn."""
    width = vectors[0].type.lanes
    picks = [source * width + lane for lane in range(width) for source in range(len(vectors))]
    return [shuffled(code, vectors, picks[first : first + width]) for first in range(0, len(picks), width)]


def transposed(code: Builder, vectors: Sequence[Instruction]) -> Sequence[Instruction]:
    """Of a square. Each step interleaves the first half of the vectors with the second."""
    half = len(vectors) // 2
    for _ in range(half.bit_length()):
        vectors = [each for pair in zip(vectors[:half], vectors[half:]) for each in interleaved(code, pair)]
    return vectors


def windows(step: int, count: int, width: int) -> tuple[list[int], list[int]]:
    """Where the vectors that hold `count` elements of this stride start, and each element's lane among them all.

    The last is shifted back, so that none reaches past the elements if those span a vector.
    """
    places = [step * i for i in range(count)]
    low, high = min(places), max(places)
    starts = [max(min(start, high + 1 - width), low) for start in range(low, high + 1, width)]
    numbers = [(place - low) // width for place in places]
    return starts, [number * width + place - starts[number] for number, place in zip(numbers, places)]
