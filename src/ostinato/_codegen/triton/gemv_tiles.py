"""The tiles of a product of one row with weights, and their cost model.

A thread loads a few vectors of 16 bytes. The more columns those belong to, the less of its work goes into the row,
but the longer a block takes once the dependency wait is over.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Problem, Tile

_MOST_LOADS = 16
# Each lets a multiprocessor hold one more block of some size than the next does.
_REGISTERS = (48, 56, 64, 72, 80, 96, 128, 168, 255)


class Costs(NamedTuple):
    """In microseconds: for each instruction of a block's chain, of a multiprocessor's warps, and for a megabyte."""

    launch: float = 0.7
    chain: float = 0.0012
    issue: float = 0.00014
    megabyte: float = 0.27
    row_kilobyte: float = 0.008
    between_warps: float = 0.14
    block: float = 0.007


FITTED = Costs()


def tiles(problem: Problem) -> Iterator[Tile]:
    """Those whose threads load whole vectors, and have room in their registers for all the weights."""
    if problem.rows > 1 or not problem.weight_bits:
        return
    vector = problem.run or 16 // problem.itemsize
    widths = (1, 2, 4, 8, 16, 32, 64)[problem.paired :]
    for columns, lanes, warps in itertools.product(widths, (8, 16, 32, 64, 128, 256, 512), (1, 2, 4, 8, 16)):
        tile = Tile(1, columns, lanes * vector, warps)
        is_needed = lanes == 8 or tile.depth < 2 * problem.depth
        if is_needed and lanes <= 32 * warps <= columns * lanes and _loads(problem, tile) <= _MOST_LOADS:
            yield replace(tile, registers=_registers(problem, tile))


def microseconds(problem: Problem, tile: Tile, chip: Chip, costs: Costs = FITTED) -> float:
    share, instructions = problem.blocks(tile) / chip.multiprocessors, _instructions(problem, tile)
    matrices = problem.batch * problem.columns * problem.depth
    streaming = costs.megabyte * matrices * problem.weight_bits / 8e6
    rows = _elements(problem, tile) * 32 * tile.warps * problem.itemsize * (1 + problem.prologue) / 1e3
    streaming += costs.row_kilobyte * rows * share
    issuing = costs.issue * instructions * math.ceil(share) * tile.warps + costs.block * share
    between_warps = (tile.warps > 1) * (1 + problem.prologue + bool(problem.run)) * costs.between_warps
    return costs.launch + costs.chain * instructions + between_warps + math.hypot(streaming, issuing)


def _columns(problem: Problem, tile: Tile) -> int:
    """Those of which one thread has weights."""
    return tile.columns * tile.depth // (problem.run or 16 // problem.itemsize) // (32 * tile.warps)


def _loads(problem: Problem, tile: Tile) -> int:
    return _columns(problem, tile) * problem.steps(tile)


def _elements(problem: Problem, tile: Tile) -> float:
    """Those of the row that one thread loads."""
    is_shared = problem.run or tile.spans_depth(problem.itemsize)
    return problem.steps(tile) * tile.depth * (1 if is_shared else tile.columns) / (32 * tile.warps)


def _instructions(problem: Problem, tile: Tile) -> float:
    """Of one thread, as its machine code has them."""
    weights = _loads(problem, tile) * (problem.run or 16 // problem.itemsize)
    row = _elements(problem, tile) * (1 + 6 * problem.prologue) + 4 * problem.run * problem.steps(tile)
    return 60 + 40 * problem.prologue + 2.3 * weights + row + _columns(problem, tile) * (6 if problem.run else 18)


def _registers(problem: Problem, tile: Tile) -> int:
    """Left to itself, the assembler would take twice as many, and halve the weights that are in flight."""
    row = _elements(problem, tile) * (1 if problem.prologue else 0.5) * problem.itemsize / 2
    needed = 24 + (5.5 if problem.run else 4) * _loads(problem, tile) + row + 16 * bool(problem.run)
    return next((each for each in _REGISTERS if each >= needed + min(problem.operations // 4, 16)), 255)
