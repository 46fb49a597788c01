"""Matches the shapes of a run's inputs to a Plan's."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain, compress
from typing import TypeAlias

from ostinato._ir.dim import Range, Symbol, bounds
from ostinato._plan.plan import Plan, Stored
from ostinato._runtime.sizing import size_class

Shapes: TypeAlias = Mapping[str, tuple[int, ...] | None]

# An input's name, its slot, and the bytes that its class of sizes takes.
Room: TypeAlias = tuple[str, int, int]


class Entrance:
    """A decoder has new shapes on every run, for dozens of caches that are all alike. Each kind is checked once."""

    def __init__(self, plan: Plan) -> None:
        self._inputs = plan.inputs.keys()
        tensors = {name: each.shape for name, each in plan.inputs.items() if each.shape is not None}
        ranges = [tuple(map(bounds, shape)) for shape in tensors.values()]
        self._names = list(tensors)
        self._ranges = list(dict.fromkeys(ranges))
        self._kinds = [self._ranges.index(each) for each in ranges]
        self._symbols = [dim.name for dim in chain(*tensors.values()) if isinstance(dim, Symbol)]
        self._is_symbol = [isinstance(dim, Symbol) for dim in chain(*tensors.values())]
        self._copied = [
            (name, each.location, each.dtype.itemsize, number)
            for number, name in enumerate(tensors)
            if isinstance(each := plan.inputs[name], Stored) and isinstance(each.location, int)
            if name not in plan.shared
        ]

    def match(self, shapes: Shapes) -> tuple[dict[str, int], list[Room]] | None:
        """The symbols' values and the inputs to copy in, or None if the Plan is for other inputs."""
        if shapes.keys() != self._inputs:
            return None
        given = [shapes[name] or () for name in self._names]
        pairs = list(zip(self._kinds, given))
        elements = {pair: _most_elements(self._ranges[pair[0]], pair[1]) for pair in set(pairs)}
        if min(elements.values(), default=0) < 0:
            return None
        values = dict(zip(self._symbols, compress(chain.from_iterable(given), self._is_symbol)))
        return values, [(name, slot, elements[pairs[number]] * width) for name, slot, width, number in self._copied]


def _most_elements(ranges: tuple[Range, ...], shape: tuple[int, ...]) -> int:
    """In a shape's class of sizes, or -1 if it is out of range."""
    if len(shape) != len(ranges):
        return -1
    elements = 1
    for (low, high), size in zip(ranges, shape):
        if not low <= size <= high:
            return -1
        elements *= min(size_class(size)[1], high)
    return elements
