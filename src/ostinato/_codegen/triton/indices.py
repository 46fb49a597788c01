"""Writes Dims and masks.

Triton vectorises an access only if it can follow the offset and the mask from `tl.arange`, so both are written in the
forms that its analysis knows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ostinato._codegen.triton.source import SourceWriter, TileAxis, Value, derived
from ostinato._ir.kernel import Axes, Size, free_axes, in_symbols
from ostinato._ir.scalar import Computed, Expr, Mask
from ostinato._symbolic.dim import (
    Atom,
    Axis,
    Dim,
    Extremum,
    Position,
    Quotient,
    always,
    bounds,
    known_factor,
    product,
    terms,
    total,
)
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import Term, find


def divides(block: int, dim: Dim) -> bool:
    return known_factor(in_symbols(dim)) % block == 0


class Indices(SourceWriter):
    """Index arithmetic is 64-bit if `wide`, else 32-bit."""

    def __init__(self, wide: bool) -> None:
        super().__init__()
        self.wide = wide
        self.tile_axes: dict[Axis, TileAxis] = {}

    def value(self, expr: Expr) -> Value:
        raise NotImplementedError

    def widened(self, text: str) -> str:
        return f"tl.cast({text}, tl.int64)" if self.wide else text

    def bind(self, name: str, axes: Axes, place: str | int) -> None:
        """Binds a group of axes to one flat index."""
        self.enter(TileAxis(name, axes, self._number(place)))

    def bind_tile(
        self,
        name: str,
        axes: Axes,
        number: str | int,
        block: int,
        dimension: int,
        slices: int = 1,
        is_inside: bool = False,
    ) -> TileAxis:
        """Binds a group of axes to tile `number`, along one dimension. If it `is_inside`, it needs no bounds mask."""
        name = self.fresh(name)
        exact = always(volume(axes) - (number + 1) * block) if isinstance(number, int) else divides(block, volume(axes))
        tiled = TileAxis(
            name, axes, self._number(number), block, dimension, None if exact or is_inside else f"{name}_inside", slices
        )
        self.line(f"{name} = " + f"{tiled.number} * {block} + " * (tiled.number != "0") + tiled.lanes)
        if tiled.inside:
            self.line(f"{tiled.inside} = {name} < {self.dim(volume(axes))}")
        self.enter(tiled)
        return tiled

    def _number(self, number: str | int) -> str:
        return self.widened(str(number)) if isinstance(number, int) else Value(number).bracketed

    def enter(self, tiled: TileAxis) -> None:
        """Binds a tile's axes to it, and forgets what was computed for any other."""
        if all(self.tile_axes.get(axis) is tiled for axis in tiled.axes):
            return
        self.tile_axes.update(dict.fromkeys(tiled.axes, tiled))
        stale = [key for key in self.known if isinstance(key, Term) and not free_axes(key).isdisjoint(tiled.axes)]
        for key in stale:
            del self.known[key]

    @contextmanager
    def scope(self, header: str | None = None) -> Iterator[None]:
        tile_axes = dict(self.tile_axes)
        with super().scope(header):
            yield
        self.tile_axes = tile_axes

    @contextmanager
    def loop(self, name: str, count: Dim, first: str | int = 0, step: Dim = 1) -> Iterator[str]:
        """Yields the text of the counter."""
        counter = self.fresh(name)
        arguments = (
            f"{first}, {self.dim(count)}, {self.dim(step)}" if step != 1 or str(first) != "0" else self.dim(count)
        )
        with self.scope(f"for {counter} in range({arguments})"):
            yield self.widened(counter)

    def dim(self, dim: Dim) -> Value:
        if isinstance(dim, int):
            return Value(str(dim))
        strides: dict[Axis, Dim] = {}
        products: list[tuple[Dim, list[Value]]] = []
        for factors, coefficient in terms(dim):
            moving = [factor for factor in factors if find(factor, Position)]
            fixed = product(factor for factor in factors if factor not in moving) * coefficient
            if len(moving) == 1 and isinstance(axis := moving[0], Axis):
                strides[axis] = strides.get(axis, 0) + fixed
            else:
                products.append((fixed, list(map(self._atom, moving))))
        for tiled in dict.fromkeys(self.tile_axes[axis] for axis in strides):
            products += [(step, [self._run(tiled, first, last)]) for first, last, step in _dense_runs(tiled, strides)]
        summands = [self._product(*term, values) for fixed, values in products for term in terms(fixed)]
        summands.sort(
            key=lambda value: (max((tiled.dimension or 0 for tiled in value.tile_axes), default=-1), value.text)
        )
        return derived(" + ".join(map(str, summands)).replace("+ -", "- "), *summands)

    def divisor(self, dim: Dim, unit: int = 1) -> str:
        """A Dim, counted in some factor of it. It is never 0, and keeps the factors that the Dim is known to have."""
        if isinstance(dim, int):
            return str(max(dim // unit, 1))
        text = self.dim(dim).bracketed
        text = text if bounds(dim)[0] > 0 else f"tl.maximum({self.dim(dim)}, {known_factor(in_symbols(dim))})"
        return text if unit == 1 else f"({text} // {unit})"

    def conditions(self, mask: Mask) -> list[Value]:
        return [self._condition(condition) for condition in mask]

    def _condition(self, condition: Dim) -> Value:
        moving = total(product(factors) * c for factors, c in terms(condition) if find(factors, Position))
        fixed = condition - moving
        if moving == 0:
            moving, fixed = fixed, 0
        falling = all(coefficient < 0 for _, coefficient in terms(moving))
        left, sign, right = (-moving, "<", fixed + 1) if falling else (moving, ">=", -fixed)
        index = self.dim(left) if isinstance(left, Term) else Value(f"tl.cast({left}, tl.int64)")
        return derived(f"{index} {sign} {self.dim(right)}", index)

    def _product(self, sizes: Sequence[Atom], coefficient: int, indices: Sequence[Value]) -> Value:
        factors = [*indices, *map(self._atom, sizes)]
        texts = [*map(str, factors), *[str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)]
        return derived("-" * (coefficient < 0) + " * ".join(texts), *factors)

    def _run(self, tiled: TileAxis, first: int, last: int) -> Value:
        """The flat index over some consecutive axes of a tile axis."""
        if (tiled, first, last) not in self.known:
            run = self._define_run(
                tiled, volume(tiled.axes[first : last + 1]), volume(tiled.axes[last + 1 :]), first > 0
            )
            self.known[tiled, first, last] = (
                self.assign(f"{tiled.name.rstrip('_0123456789')}{last}", run) if " " in run.text else run
            )
        return self.known[tiled, first, last]

    def _define_run(self, tiled: TileAxis, extent: Dim, inner: Dim, wraps: bool) -> Value:
        """Where a tile never straddles the end of an axis, the division is done once for all its lanes."""
        if tiled.dimension is None or (inner != 1 and divides(tiled.block, inner)):
            return Value(
                self.digit(tiled.number, self.divisor(inner, tiled.block), self.divisor(extent) if wraps else None)
            )
        text = self.digit(tiled.name, self.divisor(inner), self.divisor(extent) if wraps else None)
        if wraps and inner == 1 and divides(tiled.block, extent):
            text = f"{tiled.number} % {self.divisor(extent, tiled.block)} * {tiled.block} + {tiled.lanes}"
        return Value(text, frozenset((tiled,)))

    @staticmethod
    def digit(number: str, weight: str, base: str | None) -> str:
        return number + f" // {weight}" * (weight != "1") + (f" % {base}" if base else "")

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Axis):
            tiled = self.tile_axes[atom]
            return self._run(tiled, tiled.axes.index(atom), tiled.axes.index(atom))
        if atom not in self.known:
            self.known[atom] = self.assign(repr(atom) if isinstance(atom, Size) else "index", self._define(atom))
        return self.known[atom]

    def _define(self, atom: Atom) -> Value:
        match atom:
            case Size(position, value):
                size, factor = self.widened(f"tl.load(sizes + {position})"), known_factor(value)
                return Value(f"tl.multiple_of({size}, {factor & -factor})" if factor and factor % 2 == 0 else size)
            case Computed(value=expr):
                return derived(self.widened(str(self.value(expr))), self.value(expr))
            case Extremum(greatest, first, second):
                a, b = self.dim(first), self.dim(second)
                return derived(f"tl.{'maximum' if greatest else 'minimum'}({a}, {b})", a, b)
            case Quotient(dividend, divisor):
                a, b = self.dim(dividend), self.dim(divisor)
                plain = always(dividend) and bounds(divisor)[0] > 0
                return derived(f"{a.bracketed} // {b.bracketed}" if plain else f"quotient({a}, {b})", a, b)
        raise TypeError(f"{atom} is not in the kernel's table of sizes")


def _dense_runs(tiled: TileAxis, strides: dict[Axis, Dim]) -> list[tuple[int, int, Dim]]:
    """The first axis, last axis and stride of each contiguous run of axes, which needs no division."""
    runs: list[tuple[int, int, Dim]] = []
    for place, axis in enumerate(tiled.axes):
        if axis in strides:
            joins = (
                runs and runs[-1][1] == place - 1 and in_symbols(runs[-1][2]) == in_symbols(strides[axis] * axis.extent)
            )
            runs.append((runs.pop()[0] if joins else place, place, strides[axis]))
    return runs
