"""Flash decoding, for few queries and without tensor cores: a block runs one query over one part of the keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.products import operand
from ostinato._codegen.triton.softmax import Piece, block_of, logits, start, store_result, valued
from ostinato._codegen.triton.source import Value
from ostinato._ir.kernel import NORM, PEAK, Attention
from ostinato._ir.scalar import Computed, holds
from ostinato._symbolic.dim import Axis, ceil_divide, power_of_two
from ostinato._symbolic.index import stride, volume
from ostinato._symbolic.term import find, substitute

_LINE_BYTES = 64


@dataclass(frozen=True)
class Tile:
    keys: int
    warps: int


def tiles(kernel: Attention, bucket: Bucket, chip: Chip) -> list[Tile]:
    """A warp takes about 4 KiB of keys and values at a time."""
    row_bytes = power_of_two((block_of(kernel.depth) + block_of(kernel.width)) * kernel.key.buffer.dtype.itemsize)
    keys = min(power_of_two(bucket.keys), max((1 << 15) // row_bytes, 1))
    warps = min(max(keys * row_bytes >> 12, 1), 8)
    return [Tile(keys, each) for each in (warps, min(2 * warps, 8), max(warps // 2, 1))]


def body(kernel: Attention, tile: Tile) -> Body:
    assert kernel.part is not None
    counts = {"row": volume((*kernel.batch, kernel.queries)), "part": kernel.part.extent}
    return Body(kernel, counts, partial(_write, kernel, kernel.part, tile), tile.warps)


def _prefetch(code: Writer, kernel: Attention, number: str | int, count: int) -> None:
    """The weights of a whole model have passed through the cache since a tile of keys and values was last read."""
    for read, axis in (kernel.key, kernel.depth), (kernel.value, kernel.width):
        if stride(read.offset, axis) == 1 and not find(read, Computed):
            step = _LINE_BYTES // read.buffer.dtype.itemsize
            line = Axis(ceil_divide(axis.extent, step), "line")
            with code.scope():
                code.bind_tile("key_row", (kernel.keys,), number, count, 0)
                code.bind_tile("line", (line,), 0, max(block_of(axis) // step, 1), 1)
                code.prefetch(substitute(read, {axis: line * step}))


def _write(kernel: Attention, part: Axis, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("row", (*kernel.batch, kernel.queries), block.place["row"])
    code.bind("part", (part,), block.place["part"])
    if code.chip.has_dependent_launch:
        _prefetch(code, kernel, block.place["part"], tile.keys)
    yield
    depth = code.bind_tile("depth", (kernel.depth,), 0, block_of(kernel.depth), 1)
    query = operand(code, "query", kernel.query, depth)
    sums = start(code, kernel, 1, [Piece(0, block_of(kernel.width))])
    (mixed,) = sums.values()
    with code.loop("step", ceil_divide(kernel.keys.extent, tile.keys), block.place["part"], part.extent) as number:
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
    single = frozenset([code.bind_tile("single", (), 0, 1, 1)])
    code.known |= {PEAK: Value("peak", single), NORM: Value("norm", single)}
    code.store(kernel.statistics)
