"""Ensembles of decision trees, whichever operator describes them."""

from __future__ import annotations

import math

import numpy as np

from ostinato._compiler.ops.ml.tables import entry, padded
from ostinato._compiler.ops.ml.walks import Splits, walked
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import equal, where
from ostinato._ir.operators import Op, identity
from ostinato._ir.scalar import Computed, Expr
from ostinato._ir.tensor import Load, Map, Tensor, constant, contents_of, reduce_over
from ostinato._symbolic.constraints import require
from ostinato._symbolic.dim import Shape
from ostinato._symbolic.term import find

# One walk goes through at most this many trees, with about this many nodes in all, which then stay in the cache.
_WALK_TREES = 4
_WALK_NODES = 256
# A sample's walks are best a multiple of as many as a processor makes in lockstep.
_LOCKSTEP = 8


@dataclass(frozen=True)
class Forest:
    """The first four have an entry for each branching node. The leaves are numbered after those nodes.

    `children` is [nodes, 2], with the true branch second. `weights` is [leaves, targets], with NaN for no weight.
    """

    features: Array
    thresholds: Array
    tests: Array
    children: Array
    roots: Array
    weights: Array

    def combined(self, x: Tensor, op: Op) -> Tensor:
        """[samples, targets]: the weights of the leaves that each sample reaches. A target that has none gets 0."""
        needed = int(self.features.max(initial=-1)) + 1
        if self.features.min(initial=0) < 0:
            raise InvalidGraph("a node tests a feature with a negative number")
        require(x.shape[1] - needed, f"the trees use {needed} features, but the input has ", x.shape[1])
        x, features = _unselected(x, self.features)
        splits = Splits.of(features, self.thresholds, self.tests, self.children, self.roots, x.dtype)
        nothing, owners = identity(op, x.dtype), self._targets_of_trees(splits)
        if owners is None:
            result = self._by_leaves(x, op, splits, np.where(np.isnan(self.weights), nothing, self.weights))
        else:
            weights = np.fmax.reduce(self.weights, axis=1)
            result = self._by_targets(x, op, splits, np.where(np.isnan(weights), nothing, weights), owners)
        return (where(equal(result, nothing), 0, result) if math.isinf(nothing) else result).stored_as(x.dtype)

    def _targets_of_trees(self, splits: Splits) -> Array | None:
        """The one target that each tree has weights for, if all have but one, as in gradient boosting."""
        has_weight = ~np.isnan(self.weights)
        if has_weight.shape[1] == 1:
            return np.zeros(len(self.roots), int)
        owners = splits.shared_by_leaves(np.where(has_weight.sum(axis=1) == 1, has_weight.argmax(axis=1), -1))
        return owners if (owners >= 0).all() else None

    def _by_targets(self, x: Tensor, op: Op, splits: Splits, weights: Array, owners: Array) -> Tensor:
        """Each target's trees are dealt among as many walks, which combine the weights as they go."""
        targets, most = self.weights.shape[1], int(np.bincount(owners, minlength=1).max())
        length = _WALK_NODES * len(owners) // max(len(splits.children), 1) if splits.trees is not None else 1
        multiple = _LOCKSTEP // math.gcd(_LOCKSTEP, targets)
        count = max(min(math.ceil(most / min(max(length, 1), _WALK_TREES) / multiple) * multiple, most), 1)
        walks = [part for k in range(targets) for part in np.array_split(np.flatnonzero(owners == k), count)]
        parts = walked(x, splits, walks, weights.astype(x.dtype.numpy).astype(x.dtype.compute.numpy), op)

        def part(index: Shape, offset: Shape) -> Expr:
            return parts[index[0], index[1] * count + offset[0], 0]

        return reduce_over(op, parts.dtype, (x.shape[0], targets), [count], part)

    def _by_leaves(self, x: Tensor, op: Op, splits: Splits, weights: Array) -> Tensor:
        """A walk for each tree finds the number of a leaf, which has a row of weights."""
        trees, table = len(self.roots), constant(padded(weights.astype(x.dtype.numpy)))
        leaves = walked(x, splits, np.arange(trees)[:, None], np.arange(len(weights), dtype=np.int32), Op.ADD)

        def weight(index: Shape, offset: Shape) -> Expr:
            return entry(table, leaves[index[0], offset[0], 0], index[1])

        return reduce_over(op, x.dtype.compute, (x.shape[0], weights.shape[1]), [trees], weight)


def _unselected(x: Tensor, features: Array) -> tuple[Tensor, Array]:
    """Where `x` is some columns of another matrix, as for a member of a bagging ensemble, the trees read that one."""
    match x:
        case Map(body=Load(mask=(), tensor=source, index=(row, Computed() as column))) if row == x.axes[0]:
            for load in find(column, Load):
                is_plain = load.index == x.axes[1:] and column.value is load.astype(DType.int32)
                is_alike = (source.dtype, source.shape[0], load.tensor.shape) == (x.dtype, x.shape[0], x.shape[1:])
                if is_plain and is_alike and not load.mask and (columns := contents_of(load.tensor)) is not None:
                    return source, columns[features].astype(int)
    return x, features
