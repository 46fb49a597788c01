"""A recurrent cell on tensor cores: a block sums a tile of each gate, and so has all that its stores need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.factors import common_type, round_to_tf32
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.products import converted, dot, operand
from ostinato._codegen.triton.source import TileAxis, Value
from ostinato._dtypes import DType
from ostinato._heuristics import typical
from ostinato._ir.kernel import Cell, Read
from ostinato._ir.schedule import Packings
from ostinato._symbolic.dim import ceil_divide, evaluate, power_of_two
from ostinato._symbolic.index import volume

# Of the weights that one warp holds in its registers.
_WARP_BYTES = 32 << 10


def tiles(kernel: Cell, bucket: Bucket, chip: Chip) -> list[Tile]:
    """A step is bound by latency, so the best tile is the smallest of which no multiprocessor gets two."""
    depth, dtype = max(power_of_two(evaluate(kernel.depth.extent, {})), 16), _operand_type(kernel)
    if dtype is DType.float32 and not chip.tf32:
        return [Tile(16, 16, min(depth, 32), 4, 3)]
    few = Tile(16, 16, min(depth, 1024 // dtype.itemsize), 4, 2, sliced=depth >= 64)
    many = Tile(64, 16, min(depth, 256 // dtype.itemsize), 4, 4)
    if 8 * depth * dtype.itemsize * len(kernel.sums) <= _WARP_BYTES:
        small = [Tile(8, 8, depth, 1, 2), Tile(16, 8, depth, 1, 2), Tile(32, 8, depth, 2, 2)]
    else:
        small = [Tile(8, 4, few.depth, 4, 2, sliced=True)]

    def blocks(tile: Tile) -> int:
        others = ceil_divide(kernel.column.extent, tile.columns) * volume(kernel.batch)
        return typical(ceil_divide(bucket.rows, tile.rows) * others)

    spread = [tile for tile in small if blocks(tile) <= chip.multiprocessors]
    return spread + ([few, many] if bucket.rows <= 32 else [many, few])


def packings(kernel: Cell, chip: Chip) -> Packings:
    """Constant weights are rounded to TF32 beforehand."""
    weights = (right.buffer for right in kernel.rights if right.buffer.constant and right.buffer.dtype is DType.float32)
    return {buffer.position: lambda array: round_to_tf32(array.copy()) for buffer in weights if chip.tf32}


def _operand_type(kernel: Cell) -> DType:
    return common_type({right.buffer.dtype for right in kernel.rights})


def body(kernel: Cell, tile: Tile) -> Body:
    counts = {
        "batch": volume(kernel.batch),
        "row_tile": ceil_divide(volume(kernel.rows), tile.rows),
        "column_tile": ceil_divide(kernel.column.extent, tile.columns),
    }
    return Body(kernel, counts, partial(_write, kernel, tile), tile.warps, tile.stages)


def _write(kernel: Cell, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    """If one tile holds the whole depth, constant weights are loaded before the dependency wait."""
    code.bind("batch", kernel.batch, block.place["batch"])
    rows = code.bind_tile("row", kernel.rows, block.place["row_tile"], tile.rows, 0)
    columns = code.bind_tile("column", (kernel.column,), block.place["column_tile"], tile.columns, 1)
    slices, steps = tile.warps if tile.sliced else 1, ceil_divide(kernel.depth.extent, tile.depth)
    dtype = _operand_type(kernel)

    def factor(name: str, read: Read, across: TileAxis, step: str | int) -> str:
        with code.scope():
            depth = code.bind_tile("depth", (kernel.depth,), step, tile.depth, int(across is rows), slices)
            loaded = operand(code, name, read, across, depth)
        return converted(code, loaded, read.buffer.dtype, dtype, rounded=read.buffer.constant)

    shape = (slices,) * tile.sliced + (tile.rows, tile.columns)
    totals = [code.assign("total", f"tl.full({shape}, 0, tl.float32)") for _ in kernel.sums]
    is_early = steps == 1 and all(right.buffer.constant for right in kernel.rights)
    early = [factor("right", right, columns, 0) for right in kernel.rights] if is_early else []
    yield
    code.load_early(kernel.stores, weights_only=False)
    with nullcontext(0) if steps == 1 else code.loop("step", steps) as step:
        rights = early or [factor("right", right, columns, step) for right in kernel.rights]
        left = factor("left", kernel.left, rows, step)
        for total, right in zip(totals, rights):
            code.line(f"{total} = {dot(code, left, right, dtype, total)}")
    for each, total in zip(kernel.sums, totals):
        summed = f"tl.reduce({total}, 0, add)" if tile.sliced else total.text
        code.known[each] = code.assign("gate", Value(summed, frozenset((rows, columns))))
    code.store(kernel.stores)
