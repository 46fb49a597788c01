"""The candidate tiles of a product, ranked by the cost model."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton import costs, gemv_tiles, large_tiles
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Problem, Tile
from ostinato._codegen.triton.factors import QuantizedWeights, factors_of
from ostinato._codegen.triton.indices import divides
from ostinato._dtypes import DType
from ostinato._heuristics import operation_count, typical
from ostinato._ir.kernel import NextSum, Product, WithPrologue
from ostinato._symbolic.dim import power_of_two
from ostinato._symbolic.index import stride, volume
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import find, substitute

# From this depth on, the parts of a split may have unequal numbers of steps.
_DEEP = 8192
# A longer pipeline would leave no room for the kernel before or after, and so keep the two from overlapping.
_MOST_SHARED = 128 << 10


def best_time(kernel: Product | WithPrologue, bucket: Bucket, chip: Chip) -> float:
    problem, factors = problem_of(kernel, bucket, chip), factors_of(kernel, chip)
    is_plain = not factors.batch and problem.fixed and problem.weight_bits and factors.left.dtype is DType.float32
    best = ranked(problem, chip)[:1] if is_plain or not problem.prologue else []
    return min((microseconds(problem, tile, chip) for tile in best), default=math.inf)


def problem_of(kernel: Product | WithPrologue, bucket: Bucket, chip: Chip) -> Problem:
    factors = factors_of(kernel, chip)
    batch, columns, depth = map(volume, (factors.batch, factors.columns, factors.depth))
    inner = factors.depth[-1]
    aligned = substitute(inner.extent, {size: factors.vector * size for size in factors.unaligned})
    bits = 8 * factors.weights.dtype.itemsize if factors.weights else 0
    return Problem(
        batch=bucket.batch,
        rows=bucket.rows,
        columns=bucket.width,
        depth=bucket.depth,
        itemsize=factors.dtype.itemsize,
        weight_bits=factors.right.kernel.bits if isinstance(factors.right, QuantizedWeights) else bits,
        tensor_cores=factors.dtype is not DType.float32 or chip.tf32,
        fixed=all(isinstance(size, int) for size in (batch, columns, depth)),
        gathers=bool(factors.left.mask),
        parts=typical(volume(factors.parts)),
        prologue=isinstance(kernel, WithPrologue),
        run=factors.right.run if isinstance(factors.right, QuantizedWeights) else 0,
        paired=bool(find(factors.stores, NextSum)),
        operations=operation_count(factors.stores),
        vectors=stride(factors.left.offset, inner) == 1 and divides(factors.vector, aligned),
    )


def microseconds(problem: Problem, tile: Tile, chip: Chip) -> float:
    if tile.rows == 1:
        return gemv_tiles.microseconds(problem, tile, chip)
    return (large_tiles if large_tiles.suit(problem, chip) else costs).microseconds(problem, tile, chip)


@memoized
def ranked(problem: Problem, chip: Chip) -> list[Tile]:
    """The fastest first. Only two tiles of each shape are kept, so that the autotuner's candidates differ."""
    if large_tiles.suit(problem, chip):
        tiles = [tile for tile in large_tiles.tiles(problem, chip) if problem.is_even(tile)]
        tiles.sort(key=lambda tile: microseconds(problem, tile, chip))
        return [large_tiles.deepened(problem, tile, chip) for tile in tiles]
    if gemv := gemv_tiles.ranked(replace(problem, parts=1), chip):
        return gemv * (problem.parts == 1)
    tiles = list(_for_tensor_cores(problem, chip))
    shapes: dict[object, list[Tile]] = defaultdict(list)
    for tile in (ordered := sorted(tiles, key=lambda tile: microseconds(problem, tile, chip))):
        shapes[tile.rows, tile.columns, tile.stages == 1].append(tile)
    kept = {tile for alike in shapes.values() for tile in alike[:2]}
    return [tile for tile in ordered if tile in kept]


def _for_tensor_cores(problem: Problem, chip: Chip) -> Iterator[Tile]:
    for tile in _shapes(problem, chip):
        steps, stage = problem.steps(tile), (tile.rows + tile.columns) * tile.depth * problem.itemsize
        fits = steps <= 12 and steps * stage <= min(tile.warps * 24 * 1024, chip.shared_bytes * 3 // 4)
        # A block with a prologue holds its rows whole, in registers.
        holds = not tile.sliced and tile.rows * steps * tile.depth <= 96 * 32 * tile.warps
        if (
            problem.fixed
            and problem.tensor_cores
            and fits
            and problem.is_even(tile)
            and (holds or not problem.prologue)
        ):
            yield tile
        if not problem.prologue and (steps > 1 or not problem.fixed or not problem.tensor_cores):
            most = min(chip.shared_bytes, max(_MOST_SHARED, 3 * stage))
            shares = most, chip.shared_bytes // 2, chip.shared_bytes // 4
            depths = {min(steps + 1, 8, nbytes // stage) for nbytes in shares}
            yield from (replace(tile, stages=stages) for stages in sorted(depths) if stages >= min(steps + 1, 3))


def _shapes(problem: Problem, chip: Chip) -> Iterator[Tile]:
    def sides(size: int, most: int, least: int = 16) -> list[int]:
        return [side for side in (16, 32, 64, 128, 256) if least <= side <= min(max(power_of_two(size), least), most)]

    widest, deepest = (256, 512 // problem.itemsize) if problem.tensor_cores else (64, 32)
    # What comes from memory, and not from the L2 cache, should come in whole lines.
    is_streamed = problem.streams_right and problem.tensor_cores and problem.depth * problem.itemsize >= 128
    depths = sides(problem.depth, deepest, max((128 if is_streamed else 32) // problem.itemsize, 16))[-4:]
    shapes = sides(problem.rows, min(widest, 128)), sides(problem.columns, widest), depths, (2, 4, 8)
    for rows, columns, depth, warps in itertools.product(*shapes):
        tile, area = Tile(rows, columns, depth, warps, by_columns=problem.overflows_cache), rows * columns
        suits = {2: area <= 512 and not problem.prologue, 4: area <= 128 * 128, 8: area >= 64 * 64 or problem.prologue}
        if (
            (problem.is_even(tile) or problem.depth >= _DEEP)
            and suits[warps]
            and (problem.parts == 1 or problem.blocks(tile) <= 2 * chip.multiprocessors)
        ):
            yield tile
            if area <= 512 and depth >= 32 * warps and problem.weight_bits > 4 and problem.tensor_cores:
                yield replace(tile, sliced=True)
