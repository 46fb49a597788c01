"""Winograd's schemes along one axis. F(m, r) makes m outputs of an r-tap filter with m + r - 1 multiplications."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ostinato._dtypes import Array
from ostinato._ir.scalar import Expr

Transform = Callable[..., Sequence[Expr]]


class Scheme(NamedTuple):
    """The outputs are `outputs(weights @ filter * inputs(patch))`."""

    size: int
    inputs: Transform
    weights: Array
    outputs: Transform

    @property
    def side(self) -> int:
        return len(self.weights)

    @property
    def taps(self) -> int:
        return self.side - self.size + 1


def _inputs_of_four(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, wide_even, wide_odd = c * -4 + e, b * -4 + d, e - c, d - b
    middle = [even + odd, even - odd, wide_odd * 2 + wide_even, wide_odd * -2 + wide_even]
    return [a * 4 + (c * -5 + e), *middle, b * 4 + (d * -5 + f)]


def _outputs_of_four(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    return [a + (b + c) + (d + e), (d - e) * 2 + (b - c), (d + e) * 4 + (b + c), (d - e) * 8 + (b - c) + f]


def _toom_cook(size: int, points: Sequence[float]) -> Scheme:
    """Interpolates at some points and at infinity. Powers of two as points leave only the weights to be rounded."""
    others = [np.delete(points, place) for place in range(len(points))]
    inputs = [np.poly(roots)[::-1] for roots in (*others, np.array(points))]
    norms = [*(np.prod(point - roots) for point, roots in zip(points, others)), 1]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    weights = powers(len(points) + 2 - size) / np.array(norms)[:, None]
    return Scheme(size, partial(_times, inputs), weights, partial(_times, list(powers(size).T)))


def _times(matrix: Sequence[Array], *values: Expr) -> list[Expr]:
    return [reduce(operator.add, (x * float(factor) for x, factor in zip(values, row) if factor)) for row in matrix]


# These two are applied along both axes of an image, so their common terms are worth spelling out.
F2_3 = Scheme(
    2,
    lambda a, b, c, d: [a - c, b + c, c - b, b - d],
    np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    lambda a, b, c, d: [a + b + c, b - c - d],
)
F4_3 = Scheme(
    4,
    _inputs_of_four,
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
    _outputs_of_four,
)
F4_4 = _toom_cook(4, [0, 1, -1, 2, -2, 0.5])
F4_5 = _toom_cook(4, [0, 1, -1, 2, -2, 0.5, -0.5])
