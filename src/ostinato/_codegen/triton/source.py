"""Lines of Python, and the values that they name."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager

from ostinato._dataclasses import dataclass
from ostinato._symbolic.dim import Axis


@dataclass(frozen=True, eq=False)
class TileAxis:
    """A group of axes, flattened, of which the generated code holds `block` consecutive indices.

    With a `dimension` they lie along that dimension of the tile, as `number * block + lanes`. Without one the block is
    a single index. `inside` names the bounds mask, if a lane can be past the end of the group.
    """

    name: str
    axes: tuple[Axis, ...]
    number: str
    block: int = 1
    dimension: int | None = None
    inside: str | None = None
    slices: int = 1

    @property
    def lanes(self) -> str:
        count = self.block // self.slices
        lanes = f"tl.arange(0, {count})[{'None, :' if self.dimension else ':, None'}]"
        return lanes if self.slices == 1 else f"tl.arange(0, {self.slices})[:, None, None] * {count} + {lanes}"


@dataclass(frozen=True)
class Value:
    """The text of a scalar or of a two-dimensional tile, and the tile axes along which it varies."""

    text: str
    tile_axes: frozenset[TileAxis] = frozenset()

    def __str__(self) -> str:
        return self.text

    @property
    def bracketed(self) -> str:
        return f"({self.text})" if " " in self.text else self.text


def derived(text: str, *operands: Value) -> Value:
    return Value(text, frozenset().union(*(operand.tile_axes for operand in operands)))


def shape_of(tile_axes: Collection[TileAxis]) -> tuple[int, ...]:
    lanes = {tiled.dimension: tiled.block // tiled.slices for tiled in tile_axes}
    return (
        (*(tiled.slices for tiled in tile_axes if tiled.slices > 1), lanes.get(0, 1), lanes.get(1, 1))
        if tile_axes
        else ()
    )


class SourceWriter:
    """`known` caches the values that have been computed and are still in scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: dict[Hashable, Value] = {}
        self._depth = 1
        self._names: set[str] = set()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text if text else "")

    def fresh(self, name: str) -> str:
        numbered = (f"{name}_{number}" if number else name for number in itertools.count())
        self._names.add(name := next(each for each in numbered if each not in self._names))
        return name

    def assign(self, name: str, value: Value | str) -> Value:
        name = self.fresh(name)
        self.line(f"{name} = {value}")
        return derived(name, value) if isinstance(value, Value) else Value(name)

    @contextmanager
    def scope(self, header: str | None = None) -> Iterator[None]:
        """What is computed inside is forgotten at the end. A header, such as a loop's, indents the lines."""
        known, depth = dict(self.known), self._depth
        if header:
            self.line(f"{header}:")
            self._depth += 1
        yield
        self.known, self._depth = known, depth
