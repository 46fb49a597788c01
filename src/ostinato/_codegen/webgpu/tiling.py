"""Chooses how a contraction is divided among workgroups and threads."""

from __future__ import annotations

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

    A workgroup has `down` by `across` threads for each slice. If `staged`, it brings `steps` quads of each slice's
    depth at a time into its own memory. Otherwise each thread reads `steps` runs at a time straight from the buffers.
    With several `splits`, as many workgroups share a tile's depth, and a second launch adds up their sums.
    """

    rows: int
    quads: int
    down: int
    across: int
    slices: int
    splits: int = 1
    steps: int = 1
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
        return self.staged * self.steps * self.slices * (self.height + 1 + 4 * self.width)


@lru_cache(maxsize=1 << 10)
def choose(architecture: str, batch: int, rows: int, quads: int, depth: int, grain: int, may_split: bool) -> Tiling:
    """`quads` counts the columns in fours, and `depth` is counted in fours too. A `grain` of 2 is for 4-bit weights."""
    if architecture == SOFTWARE:
        # A barrier costs a processor far more than it saves, and short code compiles sooner.
        return Tiling(min(rows, 4), 1, 1, 16, 1) if quads >= 16 else Tiling(min(rows, 4), 1, 8, 2, 1)
    table = candidates(rows, quads, depth, grain, may_split)
    times = microseconds(Tiling(*table), _CORES.get(architecture, _USUAL_CORES), batch, rows, quads, depth, grain)
    return Tiling(*table[:, times.argmin()].tolist())


def candidates(rows: int, quads: int, depth: int, grain: int, may_split: bool) -> Array:
    """A column for each tiling that is not much larger than its problem, and a row for each field."""
    every = Tiling(*_tilings())
    span = every.steps * every.slices * every.splits * np.where(every.staged, 1, grain)
    fits = (
        (every.height < 2 * rows) & (every.width < 2 * quads) & (span < 2 * depth) & (may_split | (every.splits == 1))
    )
    # Some tiling must serve a problem with fewer parts than a workgroup has threads.
    return _tilings()[:, fits | ((every.threads == 32) & (every.rows * every.quads * every.steps * every.splits == 1))]


@cache
def _tilings() -> Array:
    sides = 1, 2, 4, 8, 16, 32
    options = (
        (1, 2, 4, 8),
        (1, 2),
        sides,
        sides,
        (*sides, 64, 128, 256),
        (1, 2, 3, 4, 6, 8, 16),
        (1, 2, 3, 4, 6, 8),
        (0, 1),
    )
    table = np.array(np.meshgrid(*options, indexing="ij"), np.int32).reshape(len(options), -1)
    every = Tiling(*table)
    fits = np.where(
        every.staged, every.staged_vectors <= WORKGROUP_VECTORS, every.steps * (every.rows + 4 * every.quads) <= 32
    )
    return table[:, fits & (every.threads >= 32) & (every.threads <= 256)]


def microseconds(tiling: Tiling, cores: int, batch: int, rows: int, quads: int, depth: int, grain: int) -> Array:
    """Estimates a launch for tilings whose fields are arrays.

    The costs, in nanoseconds, are a fit to timings on an H100 with the weights out of its cache. A turn takes about as
    long as the slowest of issuing its instructions, reading its operands, the cache's traffic and the wait for memory.
    """

    def parts(whole: Any, size: Any) -> Array:
        return np.ceil(whole / size)

    staged, packed = tiling.staged, grain > 1
    steps = tiling.steps * np.where(staged, 1, grain)
    outputs, operands, span = tiling.rows * tiling.quads, tiling.rows + 4 * tiling.quads, steps * tiling.slices
    per_core = parts(batch * parts(rows, tiling.height) * parts(quads, tiling.width) * tiling.splits, cores)
    warps, turns = per_core * tiling.threads / 32, parts(depth, span * tiling.splits)
    right_moves = staged * parts(4 * tiling.width * span, tiling.threads)
    moves = right_moves + staged * parts(tiling.height * span, tiling.threads)
    registers = 40 + 4 * (outputs + np.where(staged, operands + moves, operands * tiling.steps))
    rounds = parts(per_core, np.clip(65536 // (tiling.threads * registers), 1, np.minimum(2048 // tiling.threads, 14)))

    unpacking = packed * np.where(staged, 68 * right_moves, 79 * steps * tiling.quads)
    instructions = 16 * steps * outputs + 27 * moves + unpacking
    issuing = 0.64 * parts(warps, 4) * instructions
    reads = steps * (tiling.rows + tiling.quads if packed else operands)
    reading = warps * np.where(staged, 1.8 * steps * operands + 4.5 * moves, 6.1 * reads)
    traffic = 0.086 * per_core * span * (tiling.height + (tiling.width + 8.5) * (1 if packed else 4))
    waiting = rounds * (np.where(staged, 425, 550) + 0.55 * instructions)
    turn = (issuing**4 + reading**4 + traffic**4 + waiting**4) ** 0.25
    merging = (tiling.slices > 1) * rounds * parts(outputs, 4) * (60 + 5 * tiling.slices)
    work = turns * turn + merging + 11 * warps * outputs / tiling.slices + 1.5 * instructions
    streaming = batch * depth * quads * (2.8 if packed else 18) / 1000 * _CORES["discrete"] / cores
    second_launch = (tiling.splits > 1) * (2450 + 0.0032 * tiling.splits * batch * rows * quads)
    return (3450 + (work**1.4 + streaming**1.4) ** (1 / 1.4) + second_launch) / 1000
