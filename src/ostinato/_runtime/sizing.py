"""Classes of sizes, and what a segment needs to serve one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument
from ostinato._lazy import cached_property
from ostinato._plan.plan import Program, Segment, Step
from ostinato._runtime.formula import Formula, Values, formula
from ostinato._runtime.memo import Memo
from ostinato._symbolic.dim import MAX_SIZE, Dim, Range, Symbol, bounds_within
from ostinato._symbolic.term import find

_CLASSES_REMEMBERED = 1024
# A product of up to eight sizes varies less than this over their classes.
_LOOSENESS = 256
_FEW_BYTES = 1 << 22


@lru_cache(maxsize=1 << 12)
def size_class(size: int) -> Range:
    """The sizes that share a record with this one: up to a power of two as far as 64, then two classes an octave."""
    if size <= 1:
        return size, size
    top = 1 << (size - 1).bit_length()
    if top <= 64:
        return top // 2 + 1, top
    middle = top // 4 * 3
    return (top // 2 + 1, middle) if size <= middle else (middle + 1, top)


@dataclass(frozen=True)
class Choice:
    """How a step is launched, by a variant with these `limits`. `after` numbers other choices of its binding."""

    step: Step
    program: Program
    grid: tuple[int, ...]
    after: tuple[int, ...]
    limits: tuple[tuple[Dim, int], ...]


@dataclass(frozen=True, eq=False)
class Binding:
    """A segment for a class of sizes, less the steps that have nothing to do there. `needs` is bytes by slot."""

    stage: Stage
    choices: tuple[Choice, ...]
    needs: Mapping[int, int]
    # The upper bound of a Dim over the class.
    most: Callable[[Dim], int]


@dataclass(frozen=True, eq=False)
class Sized:
    """A segment at exact sizes."""

    binding: Binding
    sizes: tuple[int, ...]
    values: Values

    @cached_property
    def table(self) -> Array:
        return np.array(self.sizes, np.int32)


@dataclass(frozen=True)
class _Loose:
    """Sizes that the classes of their symbols say next to nothing about, as of the difference of two large numbers.

    Each has classes of its own, which are powers of two.
    """

    dims: tuple[Dim, ...]
    compute: Formula

    def tops(self, values: Values) -> tuple[int, ...]:
        return tuple([1 << (size - 1).bit_length() if size > 0 else 0 for size in self.compute(values)])


class Stage:
    """A segment, ready to be given sizes."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        variants = [variant for step in segment.steps for variant in step.variants]
        self._needs = {need for sizes in segment.needs.values() for need in sizes}
        launches = (dim for each in variants for dim in (*each.grid, *(dim for dim, _ in each.limits)))
        self._bounded = tuple(dict.fromkeys((*launches, *self._needs)))
        self.symbols = find(self._bounded, Symbol)
        self._sizes = formula(segment.sizes)
        self._bindings: Memo[tuple[Range, ...], Binding | _Loose] = Memo(_CLASSES_REMEMBERED)
        self._tightened: Memo[object, Binding] = Memo(_CLASSES_REMEMBERED)

    def sized(self, values: Values) -> Sized:
        sizes = self._sizes(values)
        if sizes and not -MAX_SIZE - 1 <= min(sizes) <= max(sizes) <= MAX_SIZE:
            size, dim = max(zip(sizes, self.segment.sizes), key=lambda pair: abs(pair[0]))
            raise InvalidArgument(f"the size {dim} comes to {size}, which does not fit 32 bits. Run smaller inputs.")
        try:
            binding = self._binding(tuple([size_class(values[symbol.name]) for symbol in self.symbols]), values)
        except InvalidArgument:
            # The top of the class may pass a limit that these very sizes keep to.
            binding = self._binding(tuple([(values[symbol.name],) * 2 for symbol in self.symbols]), values)
        return Sized(binding, sizes, values)

    def _binding(self, classes: tuple[Range, ...], values: Values) -> Binding:
        found = self._bindings.get(classes) or self._bindings.remember(classes, self._classify(classes))
        if isinstance(found, Binding):
            return found
        key = classes, (tops := found.tops(values))
        return self._tightened.get(key) or self._tightened.remember(
            key, self._bind(self._bounds(classes), dict(zip(found.dims, tops)))
        )

    def _bounds(self, classes: tuple[Range, ...]) -> Callable[[Dim], Range]:
        return bounds_within({symbol.name: _within(symbol, *found) for symbol, found in zip(self.symbols, classes)})

    def _classify(self, classes: tuple[Range, ...]) -> Binding | _Loose:
        range_of = self._bounds(classes)

        def is_loose(dim: Dim, past: int = 0) -> bool:
            low, high = range_of(dim)
            return high > max(low * _LOOSENESS, past)

        if not any(is_loose(need, _FEW_BYTES) for need in self._needs):
            return self._bind(range_of, {})
        dims = tuple(filter(is_loose, self._bounded))
        return _Loose(dims, formula(dims))

    def _bind(self, range_of: Callable[[Dim], Range], tops: Mapping[Dim, int]) -> Binding:
        def most(dim: Dim) -> int:
            high = range_of(dim)[1]
            return min(high, tops.get(dim, high))

        needs = {slot: max([0, *map(most, sizes)]) for slot, sizes in self.segment.needs.items()}
        return Binding(self, _choose(self.segment.steps, most), needs, most)


def _within(symbol: Symbol, low: int, high: int) -> Range:
    narrowed = max(low, symbol.low), min(high, symbol.high)
    return narrowed if narrowed[0] <= narrowed[1] else (low, high)


def _choose(steps: tuple[Step, ...], most: Callable[[Dim], int]) -> tuple[Choice, ...]:
    choices: list[Choice] = []
    # To follow a step that is left out is to follow those that it would have.
    stand_ins: list[tuple[int, ...]] = []
    for step in steps:
        variant = next((v for v in step.variants if all(most(dim) <= limit for dim, limit in v.limits)), None)
        if variant is None:
            dim, limit = next(pair for pair in step.variants[-1].limits if most(pair[0]) > pair[1])
            raise InvalidArgument(
                f"kernel {step.name} takes {dim} up to {limit}, but these inputs make it {most(dim)}. "
                "Run smaller inputs."
            )
        grid = tuple(map(most, variant.grid))
        after = tuple(sorted({number for earlier in step.after for number in stand_ins[earlier]}))
        if all(size > 0 for size in grid):
            stand_ins.append((len(choices),))
            choices.append(Choice(step, variant.program, grid, after, variant.limits))
        else:
            stand_ins.append(after)
    return tuple(choices)
