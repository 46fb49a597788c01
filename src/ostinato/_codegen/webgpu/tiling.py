"""Chooses how a contraction is divided among workgroups and threads."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from ostinato._dtypes import Array
from ostinato._plan.webgpu import SOFTWARE

# A workgroup has 16 KiB of memory, in vectors.
WORKGROUP_VECTORS = 1024

# WebGPU does not say how many workgroups run side by side, so this goes by the kind of adapter.
_CORES = {"discrete": 132, "integrated": 16}
_USUAL_CORES = 32


@dataclass(frozen=True)
class Tiling:
    """A thread sums `rows` by `quads` outputs over one of `slices` interleaved shares of the depth.

    A workgroup has `down` by `across` threads for each slice. It brings `staged` quads of each slice's depth at a time
    into its own memory, or with 0 reads straight from the buffers. With several `splits`, as many workgroups share a
    tile's depth, and a second launch adds up their sums.
    """

    rows: int
    quads: int
    down: int
    across: int
    slices: int
    splits: int = 1
    staged: int = 0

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

    @property
    def staged_vectors(self) -> int:
        """The left operand has a spare row, which spreads its writes over the memory's banks."""
        return self.staged * self.slices * (self.height + 1 + 4 * self.width)


@lru_cache(maxsize=1 << 10)
def choose(architecture: str, batch: int, rows: int, quads: int, depth: int, grain: int, may_split: bool) -> Tiling:
    """`quads` counts the columns in fours, and `depth` is counted in fours too. A `grain` of 2 is for 4-bit weights."""
    if architecture == SOFTWARE:
        # A barrier costs a processor far more than it saves, and short code compiles sooner.
        return Tiling(min(rows, 4), 1, 1, 16, 1) if quads >= 16 else Tiling(min(rows, 4), 1, 8, 2, 1)
    table = _candidates()
    times = _microseconds(Tiling(*table.T), _CORES.get(architecture, _USUAL_CORES), batch, rows, quads, depth, grain)
    return Tiling(*table[np.where(may_split | (Tiling(*table.T).splits == 1), times, np.inf).argmin()].tolist())


@cache
def _candidates() -> Array:
    blocks = (1, 1), (2, 1), (4, 1), (4, 2), (8, 1), (8, 2)
    options = itertools.product(blocks, (1, 2, 4, 8, 16), (2, 4, 8, 16), (64, 128, 256), (1, 2, 4, 8, 16), range(5))
    rows = [
        (*block, down, across, threads // (down * across), *rest) for block, down, across, threads, *rest in options
    ]
    every = Tiling(*np.array(rows).T)
    return np.array(dataclasses.astuple(every)).T[(every.slices > 0) & (every.staged_vectors <= WORKGROUP_VECTORS)]


def _microseconds(tiling: Tiling, cores: int, batch: int, rows: int, quads: int, depth: int, grain: int) -> Array:
    """Estimates a launch for tilings whose fields are arrays. The costs are a fit to timings on an H200."""

    def parts(whole: Any, size: Any) -> Array:
        return np.ceil(whole / size)

    is_staged, steps = tiling.staged > 0, np.where(tiling.staged, tiling.staged, grain)
    outputs, span = tiling.rows * tiling.quads, steps * tiling.slices
    per_core = parts(batch * parts(rows, tiling.height) * parts(quads, tiling.width) * tiling.splits, cores)
    warps, turns = per_core * tiling.threads / 32, parts(depth, span * tiling.splits)
    operands = tiling.rows + 4 * tiling.quads
    moves = parts(tiling.height * span, tiling.threads) + parts(4 * tiling.width * span, tiling.threads)
    registers = 40 + 4 * (outputs + operands + is_staged * moves)
    rounds = parts(per_core, np.clip(65536 // (tiling.threads * registers), 1, np.minimum(2048 // tiling.threads, 14)))

    arithmetic = steps * (outputs + 4 * (grain - 1) * tiling.quads * ~is_staged) * (2.43 * warps + 9.6 * rounds)
    reading = np.where(is_staged, 2.1 * warps * moves, 0.63 * warps * operands + 253 * rounds)
    fetching = per_core * span * (0.079 * (tiling.height + 4 * tiling.width) + 0.73 * tiling.width * (tiling.width < 4))
    merging = 3.21 * warps * outputs * (tiling.slices > 1) + 5.87 * rounds * parts(outputs, 4) * tiling.slices
    second_launch = (tiling.splits > 1) * (2310 + 0.0046 * tiling.splits * batch * rows * quads)
    return (3450 + 1030 * is_staged + turns * (arithmetic + reading + fetching) + merging + second_launch) / 1000
