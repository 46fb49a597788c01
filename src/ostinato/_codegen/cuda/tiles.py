"""The tiles that a product could have, ranked by a model of their time."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.costs import LAUNCH, Problem, Tile, microseconds
from ostinato._codegen.cuda.factors import Codes, Product
from ostinato._codegen.cuda.variants import Contenders, ladder, power_of_two
from ostinato._dtypes import DType
from ostinato._ir.dim import Dim, bounds, ceil_divide
from ostinato._ir.index import volume

_RUNGS = (1, 16, 64, 128, 256, 1024, 4096, 32768)
# Stands for a depth or a number of columns that is not known.
_USUAL = 128


def tiles_for(product: Product, chip: Chip, fed_rows: int) -> Contenders[Tile]:
    batch, rows, problem = volume(product.batch), volume(product.rows), _problem(product, chip)
    if isinstance(rows, int) and not isinstance(batch, int):
        return ladder(batch, (16, 256), lambda count: choose(replace(problem, batch=count), chip), chip)
    return ladder(rows, _RUNGS, lambda most: choose(replace(problem, rows=most, fed=most <= fed_rows), chip), chip)


def fed_rows(product: Product, chip: Chip) -> int:
    """The last of the first rungs on which computing the left operand in every block costs less than a launch."""
    problem = _problem(product, chip)

    def least(rows: int, fed: bool) -> float:
        posed = replace(problem, rows=rows, fed=fed)
        return min((microseconds(posed, tile, chip) for tile in choose(posed, chip)[:1]), default=math.inf)

    if product.batch or not problem.fixed or not problem.weight_bits or product.left.dtype is not DType.float32:
        return 0
    return max(itertools.takewhile(lambda rows: least(rows, True) < least(rows, False) + LAUNCH, (1, 16)), default=0)


def _problem(product: Product, chip: Chip) -> Problem:
    batch, rows, columns, depth = map(volume, (product.batch, product.rows, product.columns, product.depth))
    bits = 8 * product.weights.dtype.itemsize if product.weights else 0
    return Problem(
        batch=max(batch, 1) if isinstance(batch, int) else 8,
        rows=_usual(rows),
        columns=_usual(columns),
        depth=_usual(depth),
        itemsize=product.dtype.itemsize,
        weight_bits=4 if isinstance(product.right, Codes) else bits,
        tensor_cores=product.dtype is not DType.float32 or chip.tf32,
        fixed=all(isinstance(size, int) for size in (batch, columns, depth)),
        gathers=bool(product.left.mask),
    )


def scratch_for(product: Product, tiles: Contenders[Tile]) -> tuple[int, int]:
    """The bytes of partial sums, and of counters, that the tiles which split the depth need."""
    partials = counters = 0
    for limits, tile in ((limits, tile) for limits, rivals in tiles for tile in rivals if tile.splits > 1):
        rows = limits[0][1] if limits else bounds(volume(product.rows))[1]
        count = bounds(volume(product.batch) * ceil_divide(volume(product.columns), tile.columns))[1]
        count *= math.ceil(rows / tile.rows)
        partials = max(partials, 4 * count * tile.splits * tile.rows * tile.columns)
        counters = max(counters, 4 * count)
    return partials, counters


def _usual(size: Dim) -> int:
    return max(size if isinstance(size, int) else min(bounds(size)[1], _USUAL), 1)


@lru_cache(maxsize=1 << 10)
def choose(problem: Problem, chip: Chip) -> list[Tile]:
    """The likeliest first. Of tiles with one shape only two are kept, so that rivals differ."""
    tiles = list(_for_one_row(problem)) or _for_tensor_cores(problem, chip)
    shapes: dict[object, list[Tile]] = defaultdict(list)
    for tile in (ranked := sorted(tiles, key=lambda tile: microseconds(problem, tile, chip))):
        shapes[tile.rows, tile.columns, tile.splits, tile.stages == 1].append(tile)
    kept = {tile for alike in shapes.values() for tile in alike[: 6 if alike[0].rows == 1 else 2]}
    return [tile for tile in ranked if tile in kept]


def _for_one_row(problem: Problem) -> Iterator[Tile]:
    """Those whose threads load whole vectors, and have room in their registers for all the weights."""
    if problem.rows > 1 or not problem.weight_bits:
        return
    for columns, depth, warps in itertools.product((1, 2, 4, 8, 16, 32), (64, 128, 256, 512, 1024, 2048), (1, 2, 4, 8)):
        tile = Tile(1, columns, depth, warps, fed=problem.fed)
        nbytes, steps = columns * depth * problem.itemsize / (32 * warps), problem.steps(tile)
        if 16 <= nbytes <= 64 and steps * nbytes <= 256 and depth <= max(power_of_two(problem.depth), 64):
            yield tile


def _for_tensor_cores(problem: Problem, chip: Chip) -> Iterator[Tile]:
    for tile in _shapes(problem, chip):
        steps, stage = problem.steps(tile), (tile.rows + tile.columns) * tile.depth * problem.itemsize
        fits = steps <= 12 and steps * stage <= min(tile.warps * 24 * 1024, chip.shared_bytes * 3 // 4)
        # A block that is fed holds its rows whole, in registers.
        holds = tile.splits == 1 and not tile.sliced and tile.rows * steps * tile.depth <= 96 * 32 * tile.warps
        if problem.fixed and problem.tensor_cores and fits and (holds or not problem.fed):
            yield tile
        if not problem.fed and (steps > 1 or not problem.fixed or not problem.tensor_cores):
            depths = {min(steps + 1, 8, chip.shared_bytes // share // stage) for share in (1, 2, 4)}
            yield from (replace(tile, stages=stages) for stages in sorted(depths) if stages >= min(steps + 1, 3))


def _shapes(problem: Problem, chip: Chip) -> Iterator[Tile]:
    def sides(size: int, most: int) -> list[int]:
        return [side for side in (16, 32, 64, 128, 256) if side <= min(max(power_of_two(size), 16), most)]

    widest, deepest = (256, 512 // problem.itemsize) if problem.tensor_cores else (64, 32)
    depths = sides(problem.depth, deepest)[-4:]
    splits = (1, 2, 3, 4, 6, 8, 9, 12) if problem.fixed else (1,)
    shapes = sides(problem.rows, min(widest, 128)), sides(problem.columns, widest), depths, (2, 4, 8), splits
    for rows, columns, depth, warps, split in itertools.product(*shapes):
        tile, area = Tile(rows, columns, depth, warps, splits=split, fed=problem.fed), rows * columns
        is_even = math.ceil(problem.depth / depth) % split == 0
        is_staffed = {2: area <= 512 and not problem.fed, 4: area <= 128 * 128, 8: area >= 64 * 64 or problem.fed}[
            warps
        ]
        if is_even and is_staffed and (split == 1 or problem.blocks(tile) <= 2 * chip.multiprocessors):
            yield tile
            if area <= 512 and depth >= 32 * warps and problem.weight_bits > 4 and problem.tensor_cores:
                yield replace(tile, sliced=True)
