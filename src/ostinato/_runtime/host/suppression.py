"""Greedy suppression of overlapping boxes. It is native code, but in a browser NumPy takes all groups at once.

A group is one class of one image. The groups take their candidates by rank, in windows that double, so a group that
reaches its limit early never looks at most of its boxes. Lists of candidates are rows of a matrix, padded with -1.

That takes some hundred calls of NumPy for a window. With few groups or few candidates, taking them in turn is quicker.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from ostinato._dtypes import Array
from ostinato._runtime.host.registry import hosted

# This many candidates are settled among themselves at a time, with a bit of a word for each.
_BLOCK = 64
# This many pairs of boxes are compared at a time, so that the temporaries stay in the cache.
_PAIRS = 1 << 15
# Up to this many groups, or this many candidates, are taken in turn, with this many in a window.
_FEW_GROUPS, _FEW_CANDIDATES, _WINDOW = 4, 1024, 96
_MOST_SCORES = 1 << 32


@hosted
def non_max_suppression(
    boxes: Array, scores: Array, most: Array | None, overlap: Array | None, floor: Array | None, *, centred: int
) -> Array:
    limit, allowed = 0 if most is None else most.item(), 0 if overlap is None else overlap.item()
    if not 0 <= allowed <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, but is {allowed}")
    if scores.size > _MOST_SCORES:
        raise ValueError(f"there are {scores.size} scores, and the limit is {_MOST_SCORES}. Run smaller batches.")
    if limit <= 0 or not scores.size:
        return np.zeros((0, 3), np.int64)
    return _implementation()(boxes, scores, limit, allowed, None if floor is None else floor.item(), centred)


@cache
def _implementation() -> Callable[..., Array]:
    if sys.platform == "emscripten":
        return in_numpy
    from ostinato._devices.cpu.suppression import suppress

    return suppress


def in_numpy(boxes: Array, scores: Array, limit: int, allowed: float, floor: float | None, centred: int) -> Array:
    _, classes, count = scores.shape
    groups, places = _ranked(scores, floor)
    images = groups // classes
    boxes, numbers = boxes.reshape(-1, 4), images * count + places
    if len(groups) <= _FEW_CANDIDATES or scores.size // count <= _FEW_GROUPS:
        kept = _in_turn(_table(boxes[numbers], centred), groups, limit, allowed)
    else:
        kept = _Boxes(_table(boxes, centred), numbers, allowed).survivors(groups, limit)
    return np.stack([images[kept], groups[kept] % classes, places[kept]], axis=1).astype(np.int64)


def _ranked(scores: Array, floor: float | None) -> tuple[Array, Array]:
    """The group and the box of each candidate: by group, then best first, then by box.

    The three make one integer, since NumPy sorts those ten times as fast as it sorts indices stably.
    """
    flat, count = scores.ravel().astype(np.float32, copy=False), scores.shape[-1]
    passing = np.arange(flat.size) if floor is None else np.flatnonzero(flat > floor)
    # Subtracting from 0 leaves no negative zero, and NaN ranks last.
    bits = np.fmin(0 - flat[passing], np.float32(np.inf)).view(np.int32)
    order = (bits ^ (bits >> 31 | np.int32(-(2**31)))).view(np.uint32)
    groups, size = passing // count, np.uint64(count)
    keys = (groups.astype(np.uint64) << np.uint64(32) | order) * size + (passing - groups * count).astype(np.uint64)
    keys.sort()
    return groups, (keys - keys // size * size).astype(np.intp)


def _table(boxes: Array, centred: int) -> Array:
    """A column for each box: its low corner, its high corner and its area."""
    first, second = np.ascontiguousarray(boxes.T).reshape(2, 2, -1)
    corners = (first - second / 2, first + second / 2) if centred else (first, second)
    low, high = np.minimum(*corners), np.maximum(*corners)
    sides = high - low
    return np.concatenate([low, high, sides[:1] * sides[1:]])


def _ratios(a: Array, b: Array) -> Array:
    """Intersection over union, for columns of tables that broadcast. Boxes that are apart give 0 or less."""
    shared, side = np.minimum(a[2], b[2]), np.minimum(a[3], b[3])
    shared -= np.maximum(a[0], b[0])
    side -= np.maximum(a[1], b[1])
    # If only the other side is negative, so is the ratio.
    shared *= side > 0
    shared *= side
    union = a[4] + b[4]
    union -= shared
    shared /= union
    return shared


def _in_turn(table: Array, groups: Array, limit: int, allowed: float) -> Array:
    """The survivors among candidates that each have a column. A window may span groups."""
    kept: list[int] = []
    start, group, own = 0, -1, 0
    while start < len(groups):
        window = np.arange(start, min(start + _WINDOW, len(groups)))
        start += _WINDOW
        if own:
            overlaps = _ratios(table[:, window, None], table.take(kept[-own:], axis=1)) > allowed
            window = window[~overlaps.any(axis=1) | (groups[window] != group)]
        boxes, theirs = table.take(window, axis=1), groups[window]
        rows, is_out = (_ratios(boxes[:, :, None], boxes) > allowed) & (theirs[:, None] == theirs), 0
        masks = np.packbits(rows, axis=1, bitorder="little")
        for place, (candidate, its_group) in enumerate(zip(window.tolist(), theirs.tolist())):
            if its_group != group:
                group, own = its_group, 0
            if own < limit and not is_out >> place & 1:
                is_out |= int.from_bytes(masks[place], "little")
                kept.append(candidate)
                own += 1
        if own == limit:
            start = max(start, int(groups.searchsorted(group, "right")))
    return np.array(kept, np.intp)


class _Boxes:
    """Candidate `i` has column `numbers[i]` of the table."""

    def __init__(self, table: Array, numbers: Array, allowed: float) -> None:
        # The last column is for padding, and overlaps nothing.
        self._table = np.append(table, np.full((5, 1), np.nan, table.dtype), axis=1)
        self._numbers, self._allowed = np.append(numbers, -1), allowed

    def survivors(self, groups: Array, limit: int) -> Array:
        """The candidates that no earlier survivor of their group overlaps, up to the limit for each group."""
        edges = np.flatnonzero(np.diff(groups, prepend=-1, append=-1))
        starts, ends = edges[:-1], edges[1:]
        kept, chosen, width = np.zeros((len(starts), 0), np.intp), [starts[:0]], min(2 * limit, _BLOCK)
        while len(starts):
            window = starts[:, None] + np.arange(min(width, (ends - starts).max()))
            pending = self._without_overlaps(np.where(window < ends[:, None], window, -1), kept)
            while pending.size:
                settled = self._settled(pending[:, :_BLOCK])
                kept = _compacted(np.hstack([kept, settled]))[:, :limit]
                is_open = (kept >= 0).sum(axis=1, keepdims=True) < limit
                pending = self._without_overlaps(np.where(is_open, pending[:, _BLOCK:], -1), settled)
            starts, width = starts + width, 2 * width
            goes_on = (starts < ends) & ((kept >= 0).sum(axis=1) < limit)
            chosen.append(kept[~goes_on].ravel())
            starts, ends, kept = starts[goes_on], ends[goes_on], _compacted(kept[goes_on])
        found = np.concatenate(chosen)
        return np.sort(found[found >= 0])

    def _without_overlaps(self, pending: Array, kept: Array) -> Array:
        pending = _compacted(pending)
        for first in range(0, kept.shape[1] if pending.size else 0, _BLOCK):
            overlaps = self._overlaps(kept[:, first : first + _BLOCK], pending)
            pending = _compacted(np.where(overlaps.any(axis=1), -1, pending))
        return pending

    def _settled(self, block: Array) -> Array:
        """Each pass settles at least one more candidate of each row, and most need only a few."""
        earlier = _words(self._overlaps(block, block) & np.tri(block.shape[1], k=-1, dtype=bool))
        stands = block >= 0
        while not np.array_equal(stands, following := (earlier & _words(stands)[:, None] == 0) & (block >= 0)):
            stands = following
        return _compacted(np.where(stands, block, -1))

    def _overlaps(self, first: Array, second: Array) -> Array:
        """For each row, a matrix of whether a candidate of `first` overlaps one of `second` too much."""
        ours, theirs = (self._table.take(self._numbers[each], axis=1) for each in (first, second))
        result = np.empty((*first.shape, second.shape[1]), bool)
        step = max(_PAIRS // max(result[0].size, 1), 1)
        for row in range(0, len(result), step):
            a, b = ours[:, row : row + step, :, None], theirs[:, row : row + step, None, :]
            np.greater(_ratios(a, b), self._allowed, out=result[row : row + step])
        return result


def _compacted(candidates: Array) -> Array:
    """With each row's padding at its end, and no column that is all padding."""
    is_used = candidates >= 0
    counts = is_used.sum(axis=1)
    result = np.full((len(candidates), counts.max(initial=0)), -1, np.intp)
    result[np.arange(result.shape[1]) < counts[:, None]] = candidates[is_used]
    return result


def _words(flags: Array) -> Array:
    """The last axis as the bits of a word."""
    padded = np.zeros((*flags.shape[:-1], _BLOCK), bool)
    padded[..., : flags.shape[-1]] = flags
    return np.packbits(padded).view(np.uint64).reshape(flags.shape[:-1])
