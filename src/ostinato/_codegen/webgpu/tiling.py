"""Chooses how a contraction is divided among workgroups and threads."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cache

_CORES = 132


@dataclass(frozen=True)
class Tiling:
    """A thread sums `rows` by `quads` outputs over one of `slices` interleaved shares of the depth.

    A workgroup is `down` by `across` threads for each slice. With several `splits`, as many workgroups share a tile's
    depth, and a second launch adds up their sums.
    """

    rows: int
    quads: int
    down: int
    across: int
    slices: int
    splits: int = 1
    unroll: int = 1
    prefetch: bool = False

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        """In quads."""
        return self.quads * self.across


@cache
def choose(batch: int, rows: int, quads: int, depth: int) -> Tiling:
    """`quads` counts the columns in fours, and `depth` is counted in fours too."""
    return min(_candidates(), key=lambda tiling: _cycles(tiling, batch, rows, quads, depth))


@cache
def _candidates() -> list[Tiling]:
    shapes = itertools.product(
        [(1, 1), (2, 1), (4, 1), (4, 2), (8, 1), (8, 2)], [1, 2, 4, 8, 16], [2, 4, 8, 16], [64, 128, 256], [1, 4, 16]
    )
    return [
        Tiling(*block, down, across, threads // (down * across), splits)
        for block, down, across, threads, splits in shapes
        if down * across <= threads
    ]


def _cycles(tiling: Tiling, batch: int, rows: int, quads: int, depth: int) -> float:
    groups = batch * math.ceil(rows / tiling.height) * math.ceil(quads / tiling.width) * tiling.splits
    turns = math.ceil(depth / (tiling.slices * tiling.splits))
    per_core, warps = math.ceil(groups / _CORES), tiling.threads / 32
    outputs, reads = tiling.rows * tiling.quads, tiling.rows + 4 * tiling.quads
    fetched = 16 * (tiling.height + 4 * tiling.width) * tiling.slices
    busy = per_core * max(warps * 4.5 * outputs, warps * 4 * reads, fetched / 32)
    merge = per_core * warps * outputs * 10 + 100 * outputs + 8 * tiling.slices * math.ceil(outputs / 4)
    return turns * (busy + 300 + 16 * outputs) + merge + 6000 * (tiling.splits > 1)
