"""The loop nests that all kernel forms are built from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeVar

from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.indices import Lane
from ostinato._codegen.vector.loops import Code, Type
from ostinato._ir.kernel import Axes, Read, Store
from ostinato._ir.loops import can_coalesce
from ostinato._ir.scalar import Holds, Index
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Axis,
    Dim,
    Extremum,
    Quotient,
    bounds,
    known_factor,
    less_than,
    power_of_two,
    product,
)
from ostinato._symbolic.term import substitute, walk

T = TypeVar("T")

_NARROWEST = 4


class Vector(NamedTuple):
    """Consecutive indices along an axis, or a single one if there is no lane."""

    start: Dim
    lane: Lane | None

    @property
    def places(self) -> Dim:
        return self.start if self.lane is None else self.start + self.lane

    @property
    def width(self) -> int:
        return 1 if self.lane is None else self.lane.width


def vector(start: Dim, count: Dim, width: int) -> Vector:
    return Vector(start, Lane(count, "lane", width) if width > 1 else None)


def vectors(start: Dim, count: int, width: int, narrows: bool = True) -> list[Vector]:
    """Vectors that cover `count` indices. If it `narrows`, the last is no wider than it need be."""
    whole, rest = divmod(count, width)
    last_width = min(max(power_of_two(rest), _NARROWEST), width) if narrows else width
    last = [vector(start + whole * width, rest, last_width)] if rest else []
    return [vector(start + i * width, width, width) for i in range(whole)] + last


def sweep(code: Emitter, count: Dim, width: int, unroll: int, narrows: bool = True) -> Iterator[list[Vector]]:
    """Covers `range(count)` with a main loop and remainders, and yields from inside each one iteration's vectors."""
    step = width * unroll
    if bounds(count)[1] >= step:
        with code.loop(count // step) as group:
            yield vectors(group * step, step, width)
    if known_factor(count) % step == 0:
        return
    if isinstance(count, int):
        yield vectors(count // step * step, count % step, width, narrows)
        return
    whole = count // width
    if unroll > 1 and bounds(count)[1] >= width:
        first = count // step * unroll
        with code.when(less_than(first, whole)), code.span(first, whole, whole) as index:
            yield [vector(index * width, width, width)]
    if known_factor(count) % width:
        with code.when(less_than(whole * width, count)):
            start = code.named(whole, MAX_SIZE**2) * width
            yield [vector(start, code.named(count - start, width), width)]


@contextmanager
def nest(code: Emitter, axes: Axes) -> Iterator[dict[Axis, Dim]]:
    with ExitStack() as stack:
        yield {axis: stack.enter_context(code.loop(axis.extent)) for axis in axes}


def own_part(code: Emitter) -> tuple[Dim, Dim]:
    """Which part of the work this call does, and how many there are."""
    part, parts = (
        code.counter(MAX_SIZE, code.pure(name, Type(code.machine.index))) for name in (Code.PART, Code.PARTS)
    )
    return part, parts


@contextmanager
def shared(code: Emitter, shape: Sequence[Dim]) -> Iterator[list[Dim]]:
    """Loops over this part's share of the indices of a shape: a contiguous range, in row-major order."""
    sizes = [size for size in shape if size != 1] or [1]
    # Opaque sizes keep the arithmetic short, and spare the prover.
    *outer, inner = (code.named(size, MAX_SIZE**2) for size in sizes)
    count, (part, parts) = code.named(product((*outer, inner)), MAX_SIZE**2), own_part(code)
    first, stop = (code.named(Quotient(count * each, parts), MAX_SIZE**2) for each in (part, part + 1))
    with ExitStack() as stack:
        stack.enter_context(code.when(less_than(first, stop)))
        index: list[Dim] = []
        if outer:
            runs = Quotient(first, inner), Quotient(code.named(stop - 1, MAX_SIZE**2), inner) + 1
            rest = run = stack.enter_context(code.span(*runs, product(sizes[:-1])))
            for size in outer[:0:-1]:
                above = code.named(Quotient(rest, size), MAX_SIZE**2)
                index, rest = [rest - above * size, *index], above
            index = [code.named(place, size) for place, size in zip([rest, *index], sizes)]
            first, stop = Extremum(True, first - run * inner, 0), Extremum(False, stop - run * inner, inner)
        places = iter([*index, stack.enter_context(code.span(first, stop, sizes[-1]))])
        yield [0 if size == 1 else next(places) for size in shape]


def indices_in(value: object) -> list[Dim]:
    """All the offsets, conditions and other Dims that a term computes."""
    found: list[Dim] = []
    for term in walk(value):
        if isinstance(term, Read | Store):
            found += [term.offset, *term.mask]
        elif isinstance(term, Holds | Index):
            found += term.mask if isinstance(term, Holds) else [term.dim]
    return found


def merged(axes: Axes, value: T) -> tuple[Axes, T]:
    """Makes one axis of neighbours that a term uses only together, and drops axes of extent 1."""
    value = substitute(value, {axis: 0 for axis in axes if axis.extent == 1})
    kept: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent != 1):
        if kept and all(can_coalesce(dim, kept[-1], axis) for dim in indices_in(value)):
            outer = kept.pop()
            both = Axis(outer.extent * axis.extent, f"{outer.name}_{axis.name}")
            value, axis = substitute(value, {outer: 0, axis: both}), both
        kept.append(axis)
    return tuple(kept), value
