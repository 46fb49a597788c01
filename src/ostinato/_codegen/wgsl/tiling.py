"""Chooses how a contraction is divided among workgroups and threads."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._plan.webgpu import SOFTWARE
from ostinato._symbolic.memo import memoized

# A workgroup has 16 KiB of memory, in vectors.
WORKGROUP_VECTORS = 1024

# WebGPU does not say how many workgroups run side by side, so this goes by the kind of adapter.
_CORES = {"discrete": 132, "integrated": 16}
_USUAL_CORES = 32


@dataclass(frozen=True)
class Tiling:
    """A thread sums `rows` by `vec4s` outputs over one of `slices` interleaved shares of the depth.

    A workgroup has `down` by `across` threads for each slice. It stages `staged` vec4s of each slice's depth at a time
    in workgroup memory, or with 0 reads straight from the buffers. Where the depth is split, each of the `splits` parts
    has workgroups of its own.
    """

    rows: int
    vec4s: int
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
        """In vec4s."""
        return self.vec4s * self.across

    @property
    def staged_vectors(self) -> int:
        """The left operand is padded by a row, which avoids bank conflicts when it is written."""
        return self.staged * self.slices * (self.height + 1 + 4 * self.width)


def cores_of(architecture: str) -> int:
    return _CORES.get(architecture, _USUAL_CORES)


@memoized
def choose(
    architecture: str, batch: int, rows: int, vec4s: int, depth: int, grains: tuple[int, int], splits: int
) -> tuple[Tiling, float]:
    """The best tiling, and its microseconds. The depth is in vec4s too, and `grains` are those of `Operands`."""
    if architecture == SOFTWARE:
        # On a CPU a barrier costs far more than it saves, and short code compiles sooner.
        return Tiling(min(rows, 4), 1, *((1, 16) if vec4s >= 16 else (8, 2)), 1, splits), 0.0
    table = _candidates(splits)
    table = table[:, Tiling(*table).height < 2 * rows]
    times = _nanoseconds(Tiling(*table), cores_of(architecture), batch, rows, vec4s, depth, *grains)
    return Tiling(*table[:, times.argmin()].tolist()), times.min() / 1e3


@cache
def _candidates(splits: int) -> Array:
    """A column for each tiling, and a row for each field."""
    sides = 1, 2, 4, 8, 16
    options = (1, 2, 4, 8), (1, 2), sides, sides, (*sides, 32, 64, 128), (splits,), range(5)
    table = np.array(np.meshgrid(*options, indexing="ij")).reshape(len(options), -1)
    every = Tiling(*table)
    return table[:, (every.threads >= 64) & (every.threads <= 256) & (every.staged_vectors <= WORKGROUP_VECTORS)]


def _nanoseconds(
    tiling: Tiling, cores: int, batch: int, rows: int, vec4s: int, depth: int, grain: int, block_grain: int
) -> Array:
    """Estimates the time of a launch, for tilings whose fields are arrays.

    The costs are a fit to timings on an H100, with the weights out of its cache. An iteration of the loop takes about
    as long as the slowest of issuing its instructions, reading its operands, the cache's traffic and the wait for
    memory.
    """

    def parts(whole: Any, size: Any) -> Array:
        return np.ceil(whole / size)

    is_staged, is_packed = tiling.staged > 0, block_grain > 0
    by_blocks = is_packed & (tiling.rows == 1)
    steps = np.where(is_staged, tiling.staged, np.where(by_blocks, block_grain, grain))
    outputs, operands, span = tiling.rows * tiling.vec4s, tiling.rows + 4 * tiling.vec4s, steps * tiling.slices
    per_core = parts(batch * parts(rows, tiling.height) * parts(vec4s, tiling.width) * tiling.splits, cores)
    warps, iterations = per_core * tiling.threads / 32, parts(depth, span * tiling.splits)
    right_moves = is_staged * parts(4 * tiling.width * span, tiling.threads)
    moves = right_moves + is_staged * parts(tiling.height * span, tiling.threads)
    registers = 24 + 4 * (outputs + operands + moves)
    waves = parts(per_core, np.clip(65536 // (tiling.threads * registers), 1, np.minimum(2048 // tiling.threads, 14)))

    unpacking = is_packed * np.where(is_staged, 73 * right_moves, np.where(by_blocks, 42, 113) * steps * tiling.vec4s)
    instructions = 16 * steps * outputs + moves * np.where(depth % (span * tiling.splits), 50, 14) + unpacking
    issuing = 0.68 * parts(warps, 4) * instructions
    reads = steps * (tiling.rows + tiling.vec4s if is_packed else operands)
    reading = warps * np.where(is_staged, 1.82 * steps * operands + 4.75 * moves, 6.3 * reads)
    traffic = 0.24 * per_core * span * (tiling.height + (tiling.width + 1.7) * (1 if is_packed else 4))
    waiting = waves * (np.where(is_staged, 433, 487) + 0.52 * instructions)
    iteration = np.sqrt(np.hypot(np.hypot(issuing**2, reading**2), np.hypot(traffic**2, waiting**2)))
    merging = (tiling.slices > 1) * waves * parts(outputs, 4) * (200 + 8.4 * tiling.slices)
    work = iterations * iteration + merging + 6.4 * warps * outputs / tiling.slices + 1.9 * instructions
    streaming = (0 if is_packed else 2.3) * batch * depth * vec4s / cores
    return 3470 + (work**1.4 + streaming**1.4) ** (1 / 1.4)
