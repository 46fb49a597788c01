"""Attention: a block takes a tile of queries through the keys, and keeps a running softmax."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ostinato._codegen.cuda.body import Body
from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.products import converted, dot, operand
from ostinato._codegen.cuda.source import Span, Value, derived
from ostinato._codegen.cuda.variants import ladder, power_of_two, variants
from ostinato._codegen.generator import Implementation
from ostinato._dtypes import DType
from ostinato._ir.dim import Axis, bounds, ceil_divide
from ostinato._ir.index import volume
from ostinato._ir.kernel import Attention
from ostinato._ir.scalar import Accumulator
from ostinato._plan.plan import Variant

_ACCUMULATOR = Accumulator(DType.float32)


@dataclass(frozen=True)
class Tile:
    """It holds all the keys if `whole`."""

    queries: int
    keys: int
    warps: int
    whole: bool


def implement(kernel: Attention, name: str, chip: Chip) -> Implementation:
    tiles = [
        (few_queries + few_keys, tile)
        for few_queries, queries in ladder(
            volume((*kernel.batch, kernel.queries)), (4096, 8192), partial(_queries, kernel)
        )
        for few_keys, tile in ladder(kernel.keys.extent, (32, 128, 1024), partial(choose, kernel, chip, queries))
    ]
    return Implementation((variants(kernel, name, chip, tiles, partial(write, kernel)),))


def _queries(kernel: Attention, rows: int) -> int:
    return 16 if rows <= 4096 or bounds(kernel.queries.extent)[1] <= 32 else 64


def choose(kernel: Attention, chip: Chip, queries: int, keys: int) -> Tile:
    dtype = kernel.key.buffer.dtype
    budget = 8192 if dtype is DType.float32 and not chip.tf32 else 32768
    most = min(max(budget // power_of_two(dtype.itemsize * (_block(kernel.depth) + _block(kernel.width))), 16), 128)
    block = max(power_of_two(keys), 16)
    return Tile(queries, block, 4, True) if block <= most else Tile(queries, min(most, 64), 4, False)


def write(kernel: Attention, body: Body, tile: Tile) -> Variant:
    numbers = body.grid({"batch": volume(kernel.batch), "tile": ceil_divide(kernel.queries.extent, tile.queries)})
    body.bind("batch", kernel.batch, numbers["batch"])
    rows = body.bind_tile("row", (kernel.queries,), numbers["tile"], tile.queries, 0)
    body.wait()
    with body.scope():
        depth = body.bind_tile("depth", (kernel.depth,), 0, _block(kernel.depth), 1)
        query = operand(body, "query", kernel.query, rows, depth)
    body.line(f'peak = tl.full(({tile.queries}, 1), float("-inf"), tl.float32)')
    body.line(f"norm = tl.full(({tile.queries}, 1), 0, tl.float32)")
    body.line(f"mixed = tl.full(({tile.queries}, {_block(kernel.width)}), 0, tl.float32)")
    with _key_tiles(body, kernel, tile) as number:
        _attend(body, kernel, tile, number, query, rows)
    width = body.bind_tile("width", (kernel.width,), 0, _block(kernel.width), 1)
    result = "mixed * (1.0 / norm)"
    if kernel.drops_nan:
        result = f"tl.where(norm > 0, {result}, 0.0)"
    elif bounds(kernel.keys.extent)[0] <= 0:
        result = f"tl.where({body.dim(kernel.keys.extent)} > 0, {result}, 0.0)"
    body.known[_ACCUMULATOR] = body.assign("result", Value(result, frozenset((rows, width))))
    body.store(kernel.stores)
    return body.finish(tile.warps, stages=1 if tile.whole else 2)


def _block(axis: Axis) -> int:
    return max(power_of_two(bounds(axis.extent)[1]), 16)


@contextmanager
def _key_tiles(body: Body, kernel: Attention, tile: Tile) -> Iterator[str | int]:
    with body.scope() if tile.whole else body.loop("step", ceil_divide(kernel.keys.extent, tile.keys)) as number:
        yield number or 0


def _attend(body: Body, kernel: Attention, tile: Tile, number: str | int, query: Value, rows: Span) -> None:
    """Adds one tile of keys to the running softmax. Keys lie across the scores, but down the values."""
    dtype = kernel.query.buffer.dtype
    with body.scope():
        keys = body.bind_tile("key_row", (kernel.keys,), number, tile.keys, 0)
        width = body.bind_tile("width", (kernel.width,), 0, _block(kernel.width), 1)
        value = operand(body, "value", kernel.value, keys, width)
    depth = body.bind_tile("depth", (kernel.depth,), 0, _block(kernel.depth), 0)
    keys = body.bind_tile("key_column", (kernel.keys,), number, tile.keys, 1)
    key = operand(body, "key", kernel.key, depth, keys)
    body.load_early(kernel.score, weights_only=False)
    product = dot(body, converted(body, query, dtype, dtype), converted(body, key, dtype, dtype), dtype)
    body.known[_ACCUMULATOR] = body.assign("product", derived(product, Value("", frozenset((rows, keys)))))
    logits = f"tl.broadcast_to({body.value(kernel.score)}, ({tile.queries}, {tile.keys}))"
    logits = f'tl.where({keys.inside}, {logits}, float("-inf"))' if keys.inside else logits
    body.line(f"weights, rescale, peak = softmax_step({logits}, peak)")
    weights = converted(body, Value("weights"), DType.float32, dtype)
    if not tile.whole:
        body.line("norm *= rescale")
        body.line("mixed *= rescale")
    body.line("norm += tl.reduce(weights, 1, add, keep_dims=True)")
    body.line(f"mixed = {dot(body, weights, converted(body, value, dtype, dtype), dtype, Value('mixed'))}")
