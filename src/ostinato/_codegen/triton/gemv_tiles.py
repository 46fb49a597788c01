"""The tiles of a product of one row with weights, and their cost model.

A thread loads a few vectors of 16 bytes. The more columns those belong to, the less of its work goes into the row,
but the longer a block takes once the dependency wait is over. The rules follow the layers of four decoders, timed in
place on an H200.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Problem, Tile
from ostinato._symbolic.dim import power_of_two

_MOST_LOADS = 16
_LANES = (8, 16, 32, 64, 128, 256, 512)
# Each lets a multiprocessor hold one more block of some size than the next does.
_REGISTERS = (48, 56, 64, 72, 80, 96, 128, 168, 255)


def ranked(problem: Problem, chip: Chip) -> list[Tile]:
    """The nearest to the ideal first. There are none if the product is no gemv, or its depth fits no block."""
    if problem.rows > 1 or not problem.weight_bits:
        return []
    lanes, columns, warps = (_ideal_for_quantized if problem.run else _ideal)(problem, chip)

    def distances(tile: Tile) -> list[float]:
        ratios = _lanes(problem, tile) / lanes, tile.warps / warps, tile.columns / columns
        return [abs(math.log2(ratio)) for ratio in ratios]

    return sorted(_tiles(problem), key=distances)


def microseconds(problem: Problem, tile: Tile, chip: Chip) -> float:
    """Streaming the weights overlaps with issuing a multiprocessor's instructions, but not with one thread's chain."""
    share, instructions = problem.blocks(tile) / chip.multiprocessors, _instructions(problem, tile)
    megabytes = problem.batch * problem.columns * problem.depth * problem.weight_bits / 8e6
    issuing = 0.00013 * instructions * math.ceil(share) * tile.warps
    return 0.9 + 0.0007 * instructions + math.hypot(0.23 * megabytes, issuing)


def _ideal(problem: Problem, chip: Chip) -> tuple[int, int, int]:
    """The lanes along the depth, the columns and the warps. A prologue's reduction is quicker over few warps."""
    vectors = power_of_two(math.ceil(problem.depth / _vector(problem)))
    fewest = min(max(4 * vectors // _MOST_LOADS, 32), 512)
    if problem.prologue and vectors in (128, 256) and _share(problem, chip) >= 64:
        return 128, 8, 4
    if problem.prologue:
        return min(fewest, vectors), 4, fewest // 32
    is_wide = _share(problem, chip) >= 20
    if vectors <= 128 and not is_wide:
        return min(32, vectors), 4, 4
    lanes = min(max(fewest, 256), vectors)
    return lanes, 8 if is_wide else 4, max(lanes // 32, 1)


def _ideal_for_quantized(problem: Problem, chip: Chip) -> tuple[int, int, int]:
    """Instructions are the limit, so few lanes may be idle, and a thread takes as many columns as fill the card."""
    runs = problem.depth // problem.run
    covers = [(lanes, steps) for steps in (1, 2, 3) for lanes in _LANES[2:-1] if lanes * steps >= runs]
    lanes, steps = min(covers, key=lambda cover: math.prod(cover) * (1 + cover[1] / 8), default=(_LANES[-1], 4))
    share, own = _share(problem, chip), 8 if steps == 1 else 4
    warps = max(lanes // 32, 8 if 3 * own * 256 / lanes <= share < 256 else 4)
    own = _MOST_LOADS if steps == 1 and share >= 96 else own
    return lanes, min(own * 32 * warps // lanes, power_of_two(math.ceil(share / 3.6))), warps


def _share(problem: Problem, chip: Chip) -> float:
    """The columns of one multiprocessor."""
    return problem.batch * problem.columns / chip.multiprocessors


def _tiles(problem: Problem) -> Iterator[Tile]:
    """Those whose threads load whole vectors, and have room in their registers for all the weights."""
    widths = (1, 2, 4, 8, 16, 32, 64)[problem.paired :]
    for columns, lanes, warps in itertools.product(widths, _LANES, (1, 2, 4, 8, 16)):
        tile = Tile(1, columns, lanes * _vector(problem), warps)
        is_needed = lanes == _LANES[0] or tile.depth < 2 * problem.depth
        if is_needed and lanes <= 32 * warps <= columns * lanes and _loads(problem, tile) <= _MOST_LOADS:
            yield replace(tile, registers=_registers(problem, tile))


def _vector(problem: Problem) -> int:
    """The weights of one load."""
    return problem.run or 16 // problem.itemsize


def _lanes(problem: Problem, tile: Tile) -> int:
    return tile.depth // _vector(problem)


def _columns(problem: Problem, tile: Tile) -> int:
    """Those of which one thread has weights."""
    return tile.columns * _lanes(problem, tile) // (32 * tile.warps)


def _loads(problem: Problem, tile: Tile) -> int:
    return _columns(problem, tile) * problem.steps(tile)


def _elements(problem: Problem, tile: Tile) -> float:
    """Those of the row that one thread loads."""
    is_shared = problem.run or tile.spans_depth(problem.itemsize)
    return problem.steps(tile) * tile.depth * (1 if is_shared else tile.columns) / (32 * tile.warps)


def _instructions(problem: Problem, tile: Tile) -> float:
    """Of one thread, as its machine code has them."""
    weights = _loads(problem, tile) * _vector(problem)
    row = _elements(problem, tile) * (1 + 6 * problem.prologue) + 4 * problem.run * problem.steps(tile)
    return 60 + 40 * problem.prologue + 2.3 * weights + row + _columns(problem, tile) * (6 if problem.run else 18)


def _registers(problem: Problem, tile: Tile) -> int:
    """Left to itself, the assembler would take twice as many, and halve the weights that are in flight."""
    row = _elements(problem, tile) * problem.itemsize / 4 * (1 + problem.prologue * (1 if problem.run else 2))
    weights = max(30 + 5 * _loads(problem, tile), 52) if problem.run else 24 + 4 * _loads(problem, tile)
    return next((each for each in _REGISTERS if each >= weights + row + min(problem.operations // 4, 16)), 255)
