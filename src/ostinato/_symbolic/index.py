"""Index arithmetic: the loop axes that an index uses, its strides, and conversions to and from flat offsets."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

from ostinato._symbolic.dim import (
    Axis,
    Dim,
    Extremum,
    Position,
    Quotient,
    Shape,
    Symbol,
    of_terms,
    product,
    terms,
    total,
)
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Term, depth, find, substitute, terms_in

T = TypeVar("T")

# Indices that do not simplify grow with each view that they pass through. Past this `nesting`, the value is stored.
MAX_NESTING = 4

_NAMED: Any = Axis | Symbol
_NESTED: Any = Quotient | Extremum | Position


def axes_of(shape: Shape, prefix: str = "i") -> Shape:
    """An index that runs over a shape. It is 0 where the size is 1, so that such an axis leaves no trace."""
    return _axes_of(tuple(shape), prefix)


@memoized
def _axes_of(shape: Shape, prefix: str) -> Shape:
    return tuple(0 if size == 1 else Axis(size, f"{prefix}{position}") for position, size in enumerate(shape))


def loops(index: Sequence[Dim]) -> tuple[Axis, ...]:
    """The axes that an index uses, in order."""
    return _loops(tuple(index))


@memoized
def _loops(index: Shape) -> tuple[Axis, ...]:
    return tuple(find(index, Axis))


def symbols(value: object) -> set[str]:
    """The names of the symbols in a term or a tuple, those in the extents of its axes too."""
    return set().union(*map(_symbols_of, terms_in(value)))


@memoized
def _symbols_of(term: Term) -> frozenset[str]:
    if isinstance(term, Axis):
        return frozenset(symbol.name for symbol in find(term.extent, Symbol))
    if isinstance(term, Symbol):
        return frozenset([term.name])
    return frozenset().union(*map(_symbols_of, find(term, _NAMED)))


def nesting(index: Sequence[Dim]) -> int:
    """The nesting depth of divisions, clamps and lookups in an index."""
    return depth(tuple(index), _NESTED, lambda term: term.varies and not term.is_leaf)


def at(value: T, axes: Sequence[Dim], index: Sequence[Dim]) -> T:
    """Substitutes an index for `axes` in a term or a tuple."""
    return substitute(value, {axis: i for axis, i in zip(axes, index, strict=True) if axis != 0 and axis is not i})


def extents(axes: Sequence[Axis]) -> Shape:
    return tuple([axis.extent for axis in axes])


def volume(axes: Sequence[Axis]) -> Dim:
    return product(extents(axes))


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major offset of an index."""
    flat: Dim = 0
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    return flat


def unravel(flat: Dim, shape: Sequence[Dim]) -> Shape:
    """The index at a row-major offset."""
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        if size == 1 or 0 in shape:
            index.append(0)
            continue
        upto = flat // product(shape[axis + 1 :])
        index.append(upto - outer * size)
        outer = upto
    return tuple(index)


def point_at(flat: Dim, axes: Sequence[Axis]) -> dict[Any, Any]:
    """A substitution that gives each axis its value at a row-major offset."""
    return dict(zip(axes, unravel(flat, extents(axes))))


@memoized
def reindex(index: Shape, shape: Shape, source: Shape) -> Shape:
    """The index in `source` of the element that has `index` in `shape`, both in row-major order.

    Runs of axes with equal products are converted separately, so that other axes stay out of the divisions.
    """
    ends = {size: end for end, size in enumerate(accumulate(source, operator.mul), 1)}
    result: Shape = ()
    start = 0
    for end, size in enumerate(accumulate(shape, operator.mul), 1):
        if size != 0 and ends.get(size, 0) > len(result):
            result += unravel(ravel(index[start:end], shape[start:end]), source[len(result) : ends[size]])
            start = end
    return result + unravel(ravel(index[start:], shape[start:]), source[len(result) :])


@memoized
def stride(offset: Dim, axis: Axis) -> Dim | None:
    """How far an offset moves for each step along an axis, or None if the steps differ."""
    parts = []
    for factors, coefficient in terms(offset):
        others = list(factors)
        if axis in factors:
            others.remove(axis)
            parts.append(product(others) * coefficient)
        for other in others:
            if other is axis or (other.children and axis in find(other, Axis)):
                return None
    return parts[0] if len(parts) == 1 else total(parts)


@memoized
def along(offset: Dim, axis: Axis) -> tuple[Dim, Dim | None]:
    """An offset where an axis is 0, and its `stride` along that axis."""
    step = stride(offset, axis)
    if step is None:
        return substitute(offset, {axis: 0}), None
    return of_terms(tuple([term for term in terms(offset) if axis not in term[0]])), step
