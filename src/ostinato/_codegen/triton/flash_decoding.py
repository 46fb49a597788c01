"""Flash decoding: the tiles for few queries, and a kernel without tensor cores, whose blocks take one query each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton import attention
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.products import operand
from ostinato._codegen.triton.softmax import Piece, block_of, locate, logits, prefetch_keys, start, store_result, valued
from ostinato._codegen.triton.source import Value
from ostinato._dataclasses import dataclass
from ostinato._ir.kernel import Attention
from ostinato._ir.scalar import holds
from ostinato._symbolic.dim import Axis, ceil_divide, power_of_two
from ostinato._symbolic.index import volume


@dataclass(frozen=True)
class Tile:
    keys: int
    warps: int


def tiles(kernel: Attention, bucket: Bucket, chip: Chip) -> list[Tile | attention.Tile]:
    """A warp takes about 8 KiB of keys and values at a time."""
    row_bytes = power_of_two((block_of(kernel.depth) + block_of(kernel.width)) * kernel.key.buffer.dtype.itemsize)
    keys = min(power_of_two(bucket.keys), max((1 << 15) // row_bytes, 1))
    warps = min(max(keys * row_bytes >> 13, 1), 8)
    others = [Tile(keys, each) for each in (max(min(2 * warps, 4), warps), warps, max(warps // 2, 1))]
    if kernel.key.buffer.dtype.itemsize > 2 or row_bytes > 1024:
        return [*others]
    # On tensor cores, the queries of all the heads that share their keys are one tile.
    is_whole = kernel.part is not None and kernel.part.extent == 1 and keys >= bucket.keys
    stages = 1 if is_whole else 3 if keys * row_bytes <= 1 << 14 else 2
    return [attention.Tile(16, max(keys, 16), max(warps, 2), is_whole, stages), *others]


def body(kernel: Attention, tile: Tile) -> Body:
    assert kernel.part is not None
    counts = {"batch": volume(kernel.batch), "query": kernel.queries.extent, "part": kernel.part.extent}
    return Body(kernel, counts, partial(_write, kernel, kernel.part, tile), tile.warps, is_eager=True)


def _write(kernel: Attention, part: Axis, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("batch", kernel.batch, block.place["batch"])
    code.bind("query", (kernel.queries,), block.place["query"])
    code.bind("part", (part,), block.place["part"])
    locate(code, kernel)
    prefetch_keys(code, kernel, block.place["part"], tile.keys)
    yield
    depth = code.bind_tile("depth", (kernel.depth,), 0, block_of(kernel.depth), 1)
    query = operand(code, "query", kernel.query, depth)
    sums = start(code, kernel, 1, [Piece(0, block_of(kernel.width))])
    (mixed,) = sums.values()
    first, end = kernel.key_range or (0, kernel.keys.extent)
    own = f"{code.dim(first // tile.keys)} + " * (first != 0) + str(block.place["part"])
    with code.loop("step", ceil_divide(end, tile.keys), own, part.extent) as number:
        keys = code.bind_tile("key_row", (kernel.keys,), number, tile.keys, 0)
        key = operand(code, "key", kernel.key, keys, depth)
        width = code.bind_tile("width", (kernel.width,), 0, block_of(kernel.width), 1)
        value = operand(code, "value", kernel.value, keys, width)
        product = f"tl.reduce({key}.to(tl.float32) * {query}.to(tl.float32), 1, add, keep_dims=True)"
        scores = logits(code, kernel.score, Value(product, frozenset((keys,))), keys)
        code.line(f"weights, rescale, peak = softmax_step({scores}, peak, 0)")
        code.line("norm = norm * rescale + tl.reduce(weights, 0, add, keep_dims=True)")
        wide = f"{value}.to(tl.float32)"
        if valued(kernel):
            # A mask on the load would make it wait for the length.
            wide = f"tl.where({code.value(holds(valued(kernel)))}, {wide}, 0.0)"
        code.line(f"{mixed} = {mixed} * rescale + tl.reduce(weights * {wide}, 0, add, keep_dims=True)")
    store_result(code, kernel, sums)
