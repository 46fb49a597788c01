"""The tiles of a product that fills the card, and their cost model. `python -m benchmarks.tiles` times and fits them.

Each is a pipelined loop. Most leave room for a second block on a multiprocessor, which hides the first one's epilogue,
and lets the next kernel start early.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Problem, Tile
from ostinato._heuristics import FUNCTION_COST

# Rows, columns, bytes of depth, warps and stages.
SHAPES = (
    (64, 64, 128, 4, 3),
    (64, 64, 128, 4, 4),
    (64, 128, 128, 4, 3),
    (64, 128, 128, 4, 4),
    (64, 192, 128, 4, 3),
    (128, 64, 128, 8, 4),
    (128, 128, 128, 8, 3),
    (128, 128, 128, 8, 6),
    (128, 160, 128, 8, 3),
    (128, 160, 128, 8, 5),
    (128, 256, 128, 8, 4),
)
_LEAST_RESULTS, _LEAST_DEPTH_BYTES = 1 << 18, 512
_PIPELINE_BYTES = 96 << 10


class Costs(NamedTuple):
    """In microseconds. Throughputs are for a kilobyte of depth."""

    multiply: float = 0.000154
    multiply_bytes: float = 0.000118
    left_row: float = 0.0104
    gathered_row: float = 0.000917
    right_column: float = 0.00727
    result: float = 3.77e-05
    wide_result: float = 2.14e-05
    operation: float = 5.97e-07
    exposed: float = 1.8
    step: float = 0.0559
    rounding: float = 1.72
    round: float = 0.921
    alone: float = 0.178
    last_wave: float = 0.226
    four_warps: float = 1.11e-05
    spills: float = 5.73e-06
    panels: float = 3.65e-05


FITTED = Costs()


def suit(problem: Problem, chip: Chip) -> bool:
    """Smaller products are bound by latency, and other cards have other limits."""
    results = problem.batch * problem.rows * problem.columns
    is_large = results >= _LEAST_RESULTS and min(problem.rows, problem.columns) >= 64
    is_plain = problem.tensor_cores and problem.vectors and not (problem.prologue or problem.run)
    return chip.capability == 90 and is_large and is_plain and problem.depth * problem.itemsize >= _LEAST_DEPTH_BYTES


def tiles(problem: Problem, chip: Chip) -> Iterator[Tile]:
    for rows, columns, nbytes, warps, stages in SHAPES:
        tile = Tile(rows, columns, nbytes // problem.itemsize, warps, stages, by_columns=problem.overflows_cache)
        fits = not tile.has_panels or (problem.fixed and problem.columns % columns == 0)
        if fits and tile.depth < 2 * problem.depth:
            yield replace(tile, registers=128) if warps == 8 and occupancy(tile, problem.itemsize, chip) > 1 else tile


def deepened(problem: Problem, tile: Tile, chip: Chip) -> Tile:
    """A block that has a multiprocessor to itself hides latency only by its pipeline, so that takes the room of two."""
    stages = min(_PIPELINE_BYTES // ((tile.rows + tile.columns) * tile.depth * problem.itemsize), problem.steps(tile))
    return replace(tile, stages=max(tile.stages, stages)) if problem.blocks(tile) <= chip.multiprocessors else tile


def occupancy(tile: Tile, itemsize: int, chip: Chip) -> int:
    """How many blocks a multiprocessor holds. Eight warps keep to 128 registers each if that lets two fit."""
    shared = tile.stages * (tile.rows + tile.columns) * tile.depth * itemsize + 1024
    by_registers = (3 if tile.rows * tile.columns <= 64 * 128 else 2) if tile.warps == 4 else 2
    return min(chip.shared_bytes // shared, by_registers)


def microseconds(problem: Problem, tile: Tile, chip: Chip, costs: Costs = FITTED) -> float:
    share, steps, area = problem.blocks(tile) / chip.multiprocessors, problem.steps(tile), tile.rows * tile.columns
    kilobytes = steps * tile.depth * problem.itemsize / 1e3
    waves, held = math.ceil(share), occupancy(tile, problem.itemsize, chip)
    multiplying = area * (costs.multiply + costs.spills * (problem.itemsize == 4 and tile.registers * 128 <= area))
    loading = tile.rows * (costs.left_row + costs.gathered_row * problem.gathers) + tile.columns * costs.right_column
    storing = costs.result + costs.wide_result * (problem.itemsize != 2)
    spilling = costs.panels * (tile.has_panels and problem.operations > FUNCTION_COST)
    epilogue = area * (storing + costs.operation * problem.operations + spilling)
    work = kilobytes * (multiplying**4 + loading**4) ** 0.25 + epilogue
    # What another block on the same multiprocessor would hide.
    stalls = (
        costs.round + costs.exposed * epilogue + costs.step * steps,
        kilobytes * costs.rounding * tile.rows / min(32 * tile.warps, 2 * tile.rows) * (problem.itemsize == 4),
        kilobytes * area * (costs.multiply_bytes * (problem.itemsize == 1) + costs.four_warps * (tile.warps == 4)),
    )
    busy = waves - costs.last_wave * (waves - share)
    return busy * work + math.ceil(waves / held) * sum(stalls) + costs.alone * (held == 1)
