"""The tiles that a product could have, ranked by a model of their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.factors import Codes, Product
from ostinato._codegen.cuda.variants import Contenders, ladder, power_of_two
from ostinato._dtypes import DType
from ostinato._ir.dim import Dim, bounds, ceil_divide
from ostinato._ir.index import volume

_RUNGS = (1, 16, 64, 128, 256, 1024, 4096, 32768)
# Stands for a depth or a number of columns that is not known.
_USUAL = 128
# In microseconds: what the least of kernels adds to a replay.
_LAUNCH = 1.6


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
    rounds: bool = True
    fed: bool = False


@dataclass(frozen=True)
class Problem:
    """`fixed` says that only the number of rows may be less than this. `weight_bits` is 0 if there are no weights."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    weight_bits: int
    tensor_cores: bool
    fixed: bool
    gathers: bool
    fed: bool = False

    def tiles(self, tile: Tile) -> int:
        return self.batch * math.ceil(self.rows / tile.rows) * math.ceil(self.columns / tile.columns)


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
    return max(itertools.takewhile(lambda rows: least(rows, True) < least(rows, False) + _LAUNCH, (1, 16)), default=0)


def _problem(product: Product, chip: Chip) -> Problem:
    batch, rows, columns, depth = map(volume, (product.batch, product.rows, product.columns, product.depth))
    return Problem(
        max(batch, 1) if isinstance(batch, int) else 8,
        *map(_usual, (rows, columns, depth)),
        itemsize=product.dtype.itemsize,
        weight_bits=4
        if isinstance(product.right, Codes)
        else 8 * product.weights.dtype.itemsize
        if product.weights
        else 0,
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
    def suited(tiles: Iterator[Tile]) -> list[Tile]:
        return [replace(tile, fed=True) for tile in tiles if _can_feed(problem, tile)] if problem.fed else list(tiles)

    tiles = suited(_for_one_row(problem)) or suited(_for_tensor_cores(problem, chip))
    return sorted(tiles, key=lambda tile: microseconds(problem, tile, chip))


def _can_feed(problem: Problem, tile: Tile) -> bool:
    """A block must hold its rows whole, in registers and in tiles that end with the depth."""
    is_plain = tile.stages == tile.splits == 1 and not tile.sliced
    return is_plain and problem.depth % tile.depth == 0 and tile.rows * problem.depth <= 96 * 32 * tile.warps


def _for_one_row(problem: Problem) -> Iterator[Tile]:
    """Those whose threads have room in their registers for all the weights."""
    if problem.rows > 1 or not problem.weight_bits:
        return
    for columns, depth, warps in itertools.product((1, 2, 4, 8, 16, 32), (64, 128, 256, 512, 1024, 2048), (1, 2, 4, 8)):
        steps, each = math.ceil(problem.depth / depth), columns * depth / (32 * warps)
        fits = steps <= 16 and steps * each * max(problem.weight_bits, 16) <= 96 * 32 and each * problem.itemsize <= 64
        if fits and each * problem.itemsize >= 16 and depth <= max(power_of_two(problem.depth), 64):
            yield Tile(1, columns, depth, warps, 1)


def _for_tensor_cores(problem: Problem, chip: Chip) -> Iterator[Tile]:
    def sides(size: int, most: int) -> list[int]:
        return [side for side in (16, 32, 64, 128, 256) if side <= min(max(power_of_two(size), 16), most)]

    widest, deepest = (256, 512 // problem.itemsize) if problem.tensor_cores else (64, 32)
    splits = (1, 2, 3, 4, 6, 8, 9, 12) if problem.fixed else (1,)
    shapes = sides(problem.rows, min(widest, 128)), sides(problem.columns, widest), sides(problem.depth, deepest)
    for rows, columns, depth, split in itertools.product(*shapes, splits):
        steps, spare = divmod(math.ceil(problem.depth / depth), split)
        stage, area = (rows + columns) * depth * problem.itemsize, rows * columns
        tile = Tile(rows, columns, depth, 4, 1, split)
        if spare or (split > 1 and problem.tiles(tile) * split > 2 * chip.multiprocessors):
            continue
        for warps in (
            (8,)
            if area > 128 * 128
            else (4, 8)
            if area >= 64 * 64
            else (4, 8)
            if problem.fed
            else (4,)
            if area > 512
            else (2, 4)
        ):
            tile = replace(tile, warps=warps)
            shapes_of_warps = [tile]
            if rows <= 32 and area <= 512 and depth >= 32 * warps and problem.weight_bits > 4 and problem.tensor_cores:
                shapes_of_warps.append(replace(tile, sliced=True))
            for each in shapes_of_warps:
                for stages in {min(steps + 1, 8, chip.shared_bytes // share // stage) for share in (1, 2, 4)} - {0, 1}:
                    yield replace(each, stages=stages)
                    if (
                        0 < problem.weight_bits * problem.columns * problem.depth * problem.batch < 2**27
                        and chip.has_dependent_launch
                    ):
                        yield replace(each, stages=stages, prefetch=True)
                roomy = steps * stage <= min(warps * 24 * 1024, chip.shared_bytes * 3 // 4)
                if problem.fixed and problem.tensor_cores and steps <= 12 and roomy:
                    yield each


def microseconds(problem: Problem, tile: Tile, chip: Chip) -> float:
    steps = math.ceil(problem.depth / tile.depth / tile.splits)
    area, depth = tile.rows * tile.columns, steps * tile.depth
    waves = math.ceil(problem.tiles(tile) * tile.splits / chip.multiprocessors)
    if tile.rows == 1:
        return waves * (tile.columns * depth * problem.weight_bits / 8 / 60e3 + 0.03 + 0.05 * tile.fed) + steps * 0.01
    loading = (tile.rows + tile.columns) * depth * problem.itemsize / 60e3
    rate = (5e6 if tile.rows >= 64 else 2e6) / problem.itemsize if problem.tensor_cores else 1e5
    block = max(loading, area * depth / rate) + 0.05 * steps + area / 8e3 + 0.2 + 0.4 * tile.fed
    return waves * block + (tile.splits > 1) * (1.5 + tile.splits * area * 4 / 60e3) + 0.3 * (tile.stages > 1)
