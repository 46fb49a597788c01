"""Chooses the tiles of a contraction, by a model of its time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.variants import Limits, ladder, power_of_two
from ostinato._dtypes import DType
from ostinato._ir.dim import Dim, bounds, ceil_divide
from ostinato._ir.index import volume
from ostinato._ir.kernel import Contraction

_RUNGS = (16, 64, 128, 256, 1024, 4096, 32768)
# Stands for a depth or a number of columns that is not known.
_USUAL = 128


@dataclass(frozen=True)
class Tile:
    """`splits` blocks share the depth. With one stage there is no loop, and weights are loaded before the wait."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    prefetch: bool = False
    sliced: bool = False


@dataclass(frozen=True)
class Problem:
    """`fixed` says that only the number of rows may be less than this."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    tensor_cores: bool
    fixed: bool

    def tiles(self, tile: Tile) -> int:
        return self.batch * math.ceil(self.rows / tile.rows) * math.ceil(self.columns / tile.columns)


def tiles_for(kernel: Contraction, dtype: DType, chip: Chip) -> list[tuple[Limits, Tile]]:
    batch, rows, columns, depth = map(volume, (kernel.batch, kernel.rows, kernel.columns, kernel.depth))
    fixed = all(isinstance(size, int) for size in (batch, columns, depth))
    rest = _usual(columns), _usual(depth), dtype.itemsize, dtype is not DType.float32 or chip.tf32, fixed
    if isinstance(rows, int) and not isinstance(batch, int):
        return ladder(batch, (16, 256), lambda count: choose(Problem(count, max(rows, 1), *rest), chip))
    count = batch if isinstance(batch, int) else 8
    return ladder(rows, _RUNGS, lambda most: choose(Problem(max(count, 1), most, *rest), chip))


def scratch_for(kernel: Contraction, tiles: Sequence[tuple[Limits, Tile]]) -> tuple[int, int]:
    """The bytes of partial sums, and of counters, that the tiles which split the depth need."""
    partials = counters = 0
    for limits, tile in tiles:
        if tile.splits > 1:
            rows = limits[0][1] if limits else bounds(volume(kernel.rows))[1]
            count = bounds(volume(kernel.batch) * ceil_divide(volume(kernel.columns), tile.columns))[1]
            count *= math.ceil(rows / tile.rows)
            partials = max(partials, 4 * count * tile.splits * tile.rows * tile.columns)
            counters = max(counters, 4 * count)
    return partials, counters


def _usual(size: Dim) -> int:
    return max(size if isinstance(size, int) else min(bounds(size)[1], _USUAL), 1)


@lru_cache(maxsize=1 << 10)
def choose(problem: Problem, chip: Chip) -> Tile:
    return min(candidates(problem, chip), key=lambda tile: microseconds(problem, tile, chip))


def candidates(problem: Problem, chip: Chip) -> Iterator[Tile]:
    def sides(size: int, most: int) -> list[int]:
        return [side for side in (16, 32, 64, 128, 256) if side <= min(max(power_of_two(size), 16), most)]

    widest, deepest = (256, 256 // problem.itemsize) if problem.tensor_cores else (64, 32)
    splits = (1, 2, 3, 4, 6, 8, 9, 12) if problem.fixed else (1,)
    shapes = sides(problem.rows, min(widest, 128)), sides(problem.columns, widest), sides(problem.depth, deepest)
    for rows, columns, depth, split in itertools.product(*shapes, splits):
        steps, spare = divmod(math.ceil(problem.depth / depth), split)
        stage = (rows + columns) * depth * problem.itemsize
        stages = min(
            steps + 1,
            8,
            chip.shared_bytes // 2 // stage if rows * columns <= 64 * 64 else 4,
            chip.shared_bytes // stage,
        )
        tile = Tile(rows, columns, depth, 8 if rows * columns > 64 * 128 else 4, stages, split)
        if spare or stages < 2 or (split > 1 and problem.tiles(tile) * split > 2 * chip.multiprocessors):
            continue
        yield tile
        if problem.fixed and problem.tensor_cores and steps <= 8 and steps * stage <= 64 * 1024:
            yield Tile(rows, columns, depth, tile.warps, 1, split)


def microseconds(problem: Problem, tile: Tile, chip: Chip) -> float:
    steps = math.ceil(problem.depth / tile.depth / tile.splits)
    area, depth = tile.rows * tile.columns, steps * tile.depth
    waves = math.ceil(problem.tiles(tile) * tile.splits / chip.multiprocessors)
    loading = (tile.rows + tile.columns) * depth * problem.itemsize / 60e3
    rate = (5e6 if tile.rows >= 64 else 2e6) / problem.itemsize if problem.tensor_cores else 1e5
    block = max(loading, area * depth / rate) + 0.05 * steps + area / 8e3 + 0.2
    return waves * block + (tile.splits > 1) * (1.5 + tile.splits * area * 4 / 60e3) + 0.3 * (tile.stages > 1)
