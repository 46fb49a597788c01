"""Loop transformations: splits an axis that is divided, coalesces contiguous axes, and inverts an index."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

from ostinato._ir.kernel import Axes, Kernel, Reduction
from ostinato._ir.scalar import Computed
from ostinato._symbolic.dim import Axis, Dim, Quotient, Shape, Symbol, Symbolic, exact_quotient, terms
from ostinato._symbolic.index import extents, loops, ravel, stride, unravel, volume
from ostinato._symbolic.term import find, substitute, walk

T = TypeVar("T")
K = TypeVar("K", bound=Kernel)


def simplify_loops(kernel: K) -> K:
    """Rewrites a kernel with the fewest axes that keep its offsets affine."""
    for group in _groups(kernel):
        axes, split = _split(kernel.fields[group], kernel)
        kernel = _with_axes(split, group, axes)
        for position in reversed(range(len(axes) - 1)):
            outer, inner = axes[position : position + 2]
            if all(can_coalesce(dim, outer, inner) for dim in _indices(kernel)):
                merged = Axis(outer.extent * inner.extent, inner.name)
                axes = (*axes[:position], merged, *axes[position + 2 :])
                kernel = _with_axes(substitute(kernel, {outer: 0, inner: merged}), group, axes)
    return kernel


def invert(index: Shape, axes: Shape, target: Shape) -> Shape | None:
    """Solves for `axes` in terms of `target`, if `index` maps their points one to one onto those of `target`."""
    pieces, (index, axes) = _split(loops(axes), (index, axes))
    solved: dict[Axis, Dim] = {}
    for position, goal in zip(index, target, strict=True):
        digits = _digits(position)
        if digits is None or volume(digits) != volume(loops([goal])) or solved.keys() & digits:
            return None
        solved.update(zip(digits, unravel(goal, extents(digits))))
    return substitute(axes, solved) if solved.keys() == set(pieces) else None


def can_coalesce(dim: Dim, outer: Axis, inner: Axis) -> bool:
    """Whether an index depends on two axes only through their row-major offset, so that one axis can replace them.

    What it looks up counts as a constant. The caller asks about the indices of those lookups too.
    """
    dim = substitute(dim, {lookup: Symbol(f"lookup{k}") for k, lookup in enumerate(find(dim, Computed))})
    step = stride(dim, inner)
    return step is not None and not loops([step]) and stride(dim, outer) == step * inner.extent


def _groups(kernel: Kernel) -> list[int]:
    """The places of the groups of axes among a kernel's fields."""
    return [k for k, field in enumerate(kernel.fields) if isinstance(field, tuple) and field and type(field[0]) is Axis]


def _with_axes(kernel: K, group: int, axes: Axes) -> K:
    form: Callable[..., K] = type(kernel)
    return form(*kernel.fields[:group], axes, *kernel.fields[group + 1 :])


def _split(axes: Axes, value: T) -> tuple[Axes, T]:
    """Splits in two each axis that is divided by a factor of its extent, perhaps after adding a constant."""
    for quotient in find(value, Quotient):
        axis, divisor = quotient.dividend - dict(terms(quotient.dividend)).get((), 0), quotient.divisor
        count = exact_quotient(axis.extent, divisor) if isinstance(axis, Axis) and axis in axes else None
        if isinstance(axis, Axis) and count is not None and count != 1:
            outer, inner = Axis(count, f"{axis.name}0"), Axis(divisor, f"{axis.name}1")
            pieces = itertools.chain.from_iterable((outer, inner) if each is axis else (each,) for each in axes)
            return _split(tuple(pieces), substitute(value, {axis: outer * divisor + inner}))
    return axes, value


def _indices(kernel: Kernel) -> set[Dim]:
    """The offsets and conditions of a kernel."""
    holders = (term for term in walk(kernel) if not isinstance(term, Symbolic | Reduction | Kernel))
    return {child for holder in holders for child in holder.children if isinstance(child, Symbolic)}


def _digits(position: Dim) -> Axes | None:
    """The axes whose row-major offset a position is, or None if it is no such offset."""
    digits: Axes = ()
    remaining = list(loops([position]))
    while following := [axis for axis in remaining if stride(position, axis) == volume(digits)]:
        digits = (following[0], *digits)
        remaining.remove(following[0])
    return digits if position == ravel(digits, extents(digits)) else None
