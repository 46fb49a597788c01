"""Walks down decision trees, without a branch.

The trees become tables of slots, and every step is `slot = following[slot] + (ordinal > threshold[slot])`. A node has
a pair of slots, with a copy of each child's test. The slot of a leaf has its weight, and the test of the next tree's
root. So one walk goes through several trees, and walks in lockstep end at about the same time, however unbalanced
each tree is. Slot 0 is where all end, and it follows itself.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ostinato._compiler.ops.ml.tables import entry, highest, ordinal, ordinal_type, ordinals, padded
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import not_equal
from ostinato._ir.operators import Op, identity
from ostinato._ir.primitives import fixpoint
from ostinato._ir.scalar import Computed, Expr, scalar
from ostinato._ir.tensor import Tensor, constant, full, tabulate
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Dim, Shape

# How a feature may compare with a threshold. A node's test is the set of these for which it takes its true branch.
LESS, EQUAL, GREATER, MISSING = 1, 2, 4, 8

# The limit on steps is a multiple of this, so that the single trees of an ensemble have the same.
_STEPS = 128
# Of more features than this, only those that are tested are turned into ordinals.
_FEW_FEATURES = 64


@dataclass(frozen=True)
class Splits:
    """Trees whose nodes all go to their second child if a feature's ordinal exceeds a threshold.

    Where `is_missing_high`, NaN has the highest ordinal, and elsewhere the lowest. Leaves are numbered after the nodes,
    and no root is a leaf.
    """

    features: Array
    is_missing_high: Array
    thresholds: Array
    children: Array
    roots: Array

    @staticmethod
    def of(features: Array, thresholds: Array, tests: Array, children: Array, roots: Array, dtype: DType) -> Splits:
        """From the fields of a Forest."""
        with np.errstate(over="ignore"):
            thresholds = thresholds.astype(dtype.numpy)
        # All numbers compare alike with NaN: only as unequal.
        is_unequal = tests & (LESS | GREATER) == LESS | GREATER
        with_nan = is_unequal * (LESS | EQUAL) | (tests & MISSING > 0) * (GREATER | MISSING)
        tests = np.where(np.isnan(thresholds), with_nan, tests)
        limits = ordinals(np.where(np.isnan(thresholds), dtype.numpy.type(np.inf), thresholds))
        less, same, greater, missing = (tests & outcome > 0 for outcome in (LESS, EQUAL, GREATER, MISSING))
        # New nodes: the second of each test for equality, for what is not less, and one above each leaf that is a root.
        (twice,), (lone,) = np.nonzero((less == greater) & (less != same)), np.nonzero(roots >= len(tests))
        second, above, count = np.cumsum([len(tests), len(twice), len(lone)])
        roots, children = (np.where(each < second, each, each + count - second) for each in (roots, children))

        def pairs(first: Array) -> Array:
            return np.where(np.column_stack([first, greater]), children[:, 1:], children[:, :1])

        children = np.concatenate([pairs(less), pairs(same)[twice], np.column_stack([roots[lone]] * 2)])
        children[twice, 1], roots[lone] = np.arange(second, above), np.arange(above, count)
        return Splits(
            np.concatenate([features, features[twice], np.resize(features[:1], len(lone))]),
            np.concatenate([missing != less, np.zeros(count - second, bool)]),
            np.concatenate([limits - (less != same), limits[twice], np.zeros(len(lone), limits.dtype)]),
            children,
            roots,
        )

    @cached_property
    def levels(self) -> list[Array]:
        """The nodes, by the length of the longest path to them."""
        count = len(self.children)
        parents = np.bincount(self.children.ravel(), minlength=count)[:count]
        levels, level = [], np.flatnonzero(parents == 0)
        while level.size:
            levels.append(level)
            below, arrivals = np.unique(self.children[level][self.children[level] < count], return_counts=True)
            parents[below] -= arrivals
            level = below[parents[below] == 0]
        if parents.any():
            raise InvalidGraph("its nodes form a cycle")
        return levels

    @cached_property
    def trees(self) -> Array | None:
        """The tree that each node is in, or -1. It is None if trees share a node."""
        count = len(self.children)
        below, trees = np.minimum(self.children, count), np.full(count + 1, -1)
        trees[self.roots] = np.arange(len(self.roots))
        for level in self.levels:
            np.maximum.at(trees, below[level], trees[level, None])
        agrees = (below == count) | (trees[below] == trees[:count, None]) | (trees[:count, None] < 0)
        return trees[:count] if agrees.all() and np.array_equal(trees[self.roots], range(len(self.roots))) else None

    def shared_by_leaves(self, marks: Array) -> Array:
        """For each tree, the mark that all of its leaves have, or -1."""
        marks = np.concatenate([np.full(len(self.children), -1), marks])
        for level in reversed(self.levels):
            first, second = marks[self.children[level]].T
            marks[level] = np.where(first == second, first, -1)
        return marks[self.roots]


def walked(x: Tensor, splits: Splits, walks: Iterable[Array], weights: Array, op: Op) -> Tensor:
    """[samples, walks, 1]: the weights of the leaves that a sample reaches in each walk's trees, combined.

    A walk may have several trees only if `splits.trees` is known.
    """
    dtype, count, routes = DType.of(weights), len(splits.children), list(walks)
    # The roots in each walk, and then `count`, which stands for the end.
    stops = [np.append(splits.roots[route], count) for route in routes]
    next_root = np.full(len(splits.roots) + 1, count)
    next_root[np.concatenate(routes)] = np.concatenate([each[1:] for each in stops])
    after = next_root[np.full(count, -1) if splits.trees is None else splits.trees]
    is_leaf, first_pair = splits.children >= count, 1 + len(routes)
    nodes = np.concatenate(
        [[count], [each[0] for each in stops], np.where(is_leaf, after[:, None], splits.children).ravel()]
    )
    gains = np.full(len(nodes), nothing := identity(op, dtype), weights.dtype)
    gains[first_pair:][is_leaf.ravel()] = weights[splits.children[is_leaf] - count]

    values, places = _ordinals(x, splits)
    tables = (
        np.append(places, 0).astype(np.int32)[nodes],
        np.append(splits.thresholds, splits.thresholds.dtype.type(highest(x.dtype)))[nodes],
        np.where(nodes < count, first_pair + 2 * nodes, 0).astype(np.int32),
        gains,
    )
    columns, thresholds, following, gained = (constant(padded(table)) for table in tables)

    def start(index: Shape) -> list[Expr]:
        return [scalar(1 + index[1], DType.int32), scalar(nothing, dtype)]

    def step(index: Shape, slot: Expr, total: Expr) -> tuple[list[Expr], Expr]:
        value = values[index[0], Computed.simplified(values.shape[1], entry(columns, slot))]
        child = entry(following, slot) + (value > entry(thresholds, slot)).astype(DType.int32)
        return [child, Expr.apply(op, total, entry(gained, slot))], not_equal(slot, 0)

    limit = (len(splits.levels) * max(map(len, routes)) // _STEPS + 1) * _STEPS
    return fixpoint((x.shape[0], len(routes)), start, step, limit, kept=slice(1, None))


def _ordinals(x: Tensor, splits: Splits) -> tuple[Tensor, Array]:
    """The features that are tested, once for each way that NaN goes, and the column that each node tests."""
    dtype, (samples, width), high = ordinal_type(x.dtype), x.shape, highest(x.dtype)
    if not splits.thresholds.any():
        return full(dtype, (samples, 1), 0), np.zeros_like(splits.features)
    if isinstance(width, int) and width <= _FEW_FEATURES:
        sides, places = np.unique(splits.is_missing_high, return_inverse=True)
        missing = constant(sides.astype(dtype.numpy) * high)
        whole = tabulate(dtype, (samples, len(sides), width), lambda i, side, k: ordinal(x[i, k], missing[side]))
        return whole.reshape((samples, len(sides) * width)), places * width + splits.features
    tested, places = np.unique(2 * splits.features + splits.is_missing_high, return_inverse=True)
    tested = np.resize(tested, 1 << (len(tested) - 1).bit_length())
    features, missing = constant((tested // 2).astype(np.int32)), constant((tested % 2).astype(dtype.numpy) * high)

    def element(sample: Dim, column: Dim) -> Expr:
        return ordinal(x[sample, Computed.simplified(width, features[column])], missing[column])

    return tabulate(dtype, (samples, len(tested)), element), places
