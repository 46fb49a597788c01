"""The distinct elements of a tensor, and the least of each row."""

from __future__ import annotations

import numpy as np

from ostinato._dtypes import Array, DType
from ostinato._ir.operators import widen
from ostinato._runtime.host.registry import hosted


@hosted
def unique(x: Array, *, axis: int | None, ascending: int) -> tuple[Array, Array, Array, Array]:
    # Slices are compared by the ranks of their elements, since NumPy cannot compare slices of strings.
    ranks = np.unique(_comparable(x), return_inverse=True)[1].reshape(x.shape)
    found = np.unique(ranks, axis=axis, return_index=True, return_inverse=True, return_counts=True)
    _, first, inverse, counts = found
    order = np.arange(len(first)) if ascending else np.argsort(first)
    return x.take(first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]


@hosted
def least(items: Array, *, count: int) -> Array:
    """The `count` least of each row, in order."""
    is_few = 0 < count <= items.shape[-1] // 2
    return np.sort(np.partition(items, count - 1)[..., :count] if is_few else items)[..., :count]


@hosted
def least_by_input(items: Array, count: Array) -> Array:
    return least(items, count=count.item())


def _comparable(x: Array) -> Array:
    """A browser has no ml_dtypes to convert bfloat16 with."""
    if DType.of(x) is DType.bfloat16:
        return widen(x, DType.bfloat16)
    return x.astype(np.float32) if x.dtype.kind == "V" else x
