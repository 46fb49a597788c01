"""A cost model: the microseconds that a small product's kernel adds to a replay.

The constants are a least-squares fit to kernels that were timed in place on an H100, as the autotuner times them. Its
mean error is a tenth, which is enough to rank tiles.
"""

from __future__ import annotations

import math

from ostinato._codegen.triton.chip import Chip
from ostinato._dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """A tile configuration. If it is `sliced`, a block's warps split the depth between them.

    With one stage the loop is unrolled, and weights are loaded before the dependency wait. A tile of one row uses no
    tensor cores. Blocks go along the rows, or `by_columns`, so that the operand which they keep rereading stays cached.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int = 1
    sliced: bool = False
    by_columns: bool = False
    registers: int = 255

    @property
    def has_panels(self) -> bool:
        """Whether its width is no power of two. It must then divide the product's."""
        return self.columns.bit_count() > 1

    def spans_depth(self, itemsize: int) -> bool:
        """Whether all of a gemv's threads lie along the depth, so that each has weights of every column."""
        return self.depth * itemsize >= 16 * 32 * self.warps


@dataclass(frozen=True)
class Problem:
    """A product's sizes. If `fixed`, only the rows may be fewer. `weight_bits` is 0 if there are no weights."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    weight_bits: int
    tensor_cores: bool
    fixed: bool
    gathers: bool
    parts: int = 1
    prologue: bool = False
    # The quantised weights that a lane takes in one load, or 0 for plain ones.
    run: int = 0
    paired: bool = False
    # Of the epilogue, for each result.
    operations: int = 0
    # Whether the left operand is loaded in whole vectors along the depth.
    vectors: bool = True

    @property
    def overflows_cache(self) -> bool:
        """Whether the right operand is the larger, and would not stay in the L2 cache while the rest streams by."""
        return 128 < self.rows < self.columns and self.streams_right

    @property
    def streams_right(self) -> bool:
        return self.columns * self.depth * self.itemsize > 16 << 20

    def blocks(self, tile: Tile) -> int:
        return self.batch * math.ceil(self.rows / tile.rows) * math.ceil(self.columns / tile.columns) * self.parts

    def steps(self, tile: Tile) -> int:
        return math.ceil(self.depth / tile.depth / self.parts)

    def is_even(self, tile: Tile) -> bool:
        """Whether all the parts have as many steps."""
        return math.ceil(self.depth / tile.depth) % self.parts == 0


def microseconds(problem: Problem, tile: Tile, chip: Chip) -> float:
    share = problem.blocks(tile) / chip.multiprocessors
    # The size of one row or column of the block's operands.
    kilobytes = problem.steps(tile) * tile.depth * problem.itemsize / 1e3
    waves, occupancy = math.ceil(share), _occupancy(problem, tile, kilobytes, chip)
    rounds = math.ceil(waves / occupancy)
    traffic = share * (0.066 + 0.0059 * (tile.rows + tile.columns) * kilobytes)
    return 0.6 + traffic + waves * _work(problem, tile, kilobytes, rounds) + rounds * _latency(problem, tile, kilobytes)


def _registers(tile: Tile, kilobytes: float) -> float:
    in_flight = max(tile.rows, tile.columns) * kilobytes * 250 * (tile.stages == 1)
    return 40 + (1.3 * tile.rows * tile.columns + in_flight) / (32 * tile.warps)


def _occupancy(problem: Problem, tile: Tile, kilobytes: float, chip: Chip) -> int:
    """Occupancy: how many blocks a multiprocessor holds at once."""
    stages = problem.steps(tile) if tile.stages == 1 else tile.stages
    shared = stages * (tile.rows + tile.columns) * tile.depth * problem.itemsize
    return max(1, min(chip.shared_bytes // shared, int(2048 / tile.warps / min(_registers(tile, kilobytes), 255))))


def _work(problem: Problem, tile: Tile, kilobytes: float, rounds: int) -> float:
    """A block's use of its multiprocessor's throughput. Weights that are loaded before the wait are nearly free."""
    left, right = (
        (0.017, 0.0009 if rounds == 1 and problem.weight_bits else 0.009) if tile.stages == 1 else (0.008, 0.009)
    )
    loading = tile.rows * (left + 0.0049 * problem.gathers) + tile.columns * right
    rate = 2.5e-3 if not problem.tensor_cores else 1.7e-4 if tile.rows >= 64 else 3.5e-4
    area = tile.rows * tile.columns
    return kilobytes * max(loading, area * rate) + 3.2e-5 * area * problem.itemsize


def _latency(problem: Problem, tile: Tile, kilobytes: float) -> float:
    """The latency of a block's chain of dependent operations."""
    threads, area, steps = 32 * tile.warps, tile.rows * tile.columns, problem.steps(tile)
    products = 0.042 * kilobytes if tile.rows >= 64 else 0.42 * kilobytes
    rounders = min(threads, 2 * tile.rows) if tile.rows >= 64 else threads
    parts = (
        0.56 + products / tile.warps if tile.sliced else products,
        0.015 * steps if tile.stages == 1 else 0.13 + steps * (0.0064 + 0.11 / (tile.stages - 1)),
        1.3 * kilobytes * tile.rows / rounders * (problem.itemsize == 4 and problem.tensor_cores),
        0.0057 * area / threads + 0.042 * tile.warps + 0.56 * problem.prologue,
        0.015 * max(_registers(tile, kilobytes) - 230, 0),
    )
    return sum(parts)
