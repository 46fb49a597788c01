"""Flash attention on tensor cores: a block runs a tile of queries over all the keys, with an online softmax."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.products import converted, dot, operand
from ostinato._codegen.triton.softmax import (
    Piece,
    block_of,
    locate,
    logits,
    pieces_of,
    prefetch_keys,
    start,
    store_result,
    valued,
)
from ostinato._codegen.triton.source import TileAxis, Value
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Attention, Axes, Read, free_axes
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply, Const, Expr, masked
from ostinato._symbolic.dim import Axis, ceil_divide, minimum, power_of_two
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import find, terms_in

# Queries up to this depth stay in hand. Deeper ones are read again for each tile of keys, a chunk at a time.
_DEEPEST = 256
_CHUNK = 128
# With more keys than this, a second loop repays the wait for its first loads.
MANY_KEYS = 512
# Up to this many queries over all heads, a multiprocessor gets one or two blocks.
FEW_ROWS = 16384


@dataclass(frozen=True)
class Tile:
    """If `whole`, one tile holds all the keys. If it `peels`, the tiles that need no mask have a loop of their own."""

    queries: int
    keys: int
    warps: int
    whole: bool
    stages: int = 1
    peels: bool = False
    registers: int = 255


def tiles(kernel: Attention, bucket: Bucket, chip: Chip) -> list[Tile]:
    dtype, rows, keys = kernel.key.buffer.dtype, bucket.query_rows, bucket.keys
    budget = 8192 if dtype is DType.float32 and not chip.tf32 else 32768
    row_bytes = power_of_two(dtype.itemsize * (min(block_of(kernel.depth), _DEEPEST) + block_of(kernel.width)))
    most = min(max(budget // row_bytes, 16), 128)
    block = max(power_of_two(keys), 16)
    few = [(16, 2)] * (keys <= 32) + [(16, 4), (32, 4), (16, 2), (16, 1), (64, 4)]
    shapes = few if rows <= 4096 or block_of(kernel.queries) <= 32 else [(64, 4), (128, 4), (128, 8)]
    first = (block, True) if block <= most else (min(most, 64), False)
    could_be_whole = most < block <= 2 * most and chip.shared_bytes > 4 * budget
    second = (block, True) if could_be_whole else (min(most, block // 2), False)
    measured = [_for_halves(kernel, bucket)] * (dtype.itemsize == 2 and keys > 128 and rows > 256 and row_bytes <= 1024)
    return measured + [
        Tile(min(queries, block_of(kernel.queries)), max(size, 16), warps, whole, 1 if whole else 2, keys > MANY_KEYS)
        for size, whole in (first, second)
        for queries, warps in shapes
    ]


def _for_halves(kernel: Attention, bucket: Bucket) -> Tile:
    """One warpgroup's softmax overlaps another's products, so blocks are small enough for several to run together."""
    depth, width = block_of(kernel.depth), block_of(kernel.width)
    tile = Tile(min(64, block_of(kernel.queries)), 64, 4, False, 3, bucket.keys > MANY_KEYS)
    if max(depth, width) > 128:
        return replace(tile, stages=3 if len(pieces_of(kernel.width)) > 1 else 2)
    if bucket.query_rows <= FEW_ROWS:
        return replace(tile, keys=128) if depth + width <= 128 else tile
    if len(pieces_of(kernel.depth)) > 1 and bucket.query_rows > 2 * FEW_ROWS and tile.peels and tile.queries == 64:
        return replace(tile, queries=128)
    score = kernel.unmasked[1] if kernel.unmasked else kernel.score
    has_bias = any(kernel.keys in free_axes(read) for read in find(score, Read))
    return tile if has_bias or depth + width > 128 else replace(tile, registers=128)


def body(kernel: Attention, tile: Tile) -> Body:
    if kernel.part is not None:
        outer, rows = _groups(kernel)
        parts = {"batch": volume(outer), "tile": ceil_divide(volume(rows), tile.queries), "part": kernel.part.extent}
        write = partial(_write_part, kernel, kernel.part, tile)
        return Body(kernel, parts, write, tile.warps, tile.stages, is_eager=True)
    counts = {"batch": volume(kernel.batch), "tile": ceil_divide(kernel.queries.extent, tile.queries)}
    if kernel.key_range is not None:
        counts = dict(reversed(counts.items()))
    return Body(kernel, counts, partial(_write, kernel, tile), tile.warps, tile.stages, registers=tile.registers)


def _write(kernel: Attention, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("batch", kernel.batch, block.place["batch"])
    number = block.place["tile"]
    if kernel.key_range is not None and number:
        # Later queries see more keys. Their blocks go first, so that short ones fill the gaps at the end.
        number = code.assign("own", f"{code.dim(ceil_divide(kernel.queries.extent, tile.queries) - 1)} - {number}").text
    rows = code.bind_tile("row", (kernel.queries,), number, tile.queries, 0)
    yield
    sweep = _Sweep(code, kernel, tile, rows)
    if tile.whole:
        sweep.attend(0, kernel.score)
    else:
        first, end = sweep.seen_tiles()
        first = sweep.attend_to_interior(first, end) if tile.peels else first
        with code.scope(f"for {(step := code.fresh('step'))} in range({first}, {end})"):
            sweep.attend(code.widened(step), kernel.score)
    store_result(code, kernel, sweep.sums, rows)


def _groups(kernel: Attention) -> tuple[Axes, Axes]:
    """The batch axes that the keys depend on, and the axes of the queries that share those keys."""
    own = free_axes(kernel.key).union(*map(free_axes, terms_in((kernel.value, kernel.length, kernel.key_range))))
    sharing = tuple(axis for axis in kernel.batch if axis not in own)
    return tuple(axis for axis in kernel.batch if axis in own), (kernel.queries, *sharing)


def _write_part(kernel: Attention, part: Axis, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    outer, queries = _groups(kernel)
    code.bind("batch", outer, block.place["batch"])
    code.bind("part", (part,), block.place["part"])
    rows = code.bind_tile("row", queries, block.place["tile"], tile.queries, 0)
    locate(code, kernel)
    prefetch_keys(code, kernel, block.place["part"], tile.keys)
    yield
    sweep = _Sweep(code, kernel, tile, rows)
    if tile.whole:
        sweep.attend(block.place["part"], kernel.score)
    else:
        first, end = kernel.keys_seen_by(0, kernel.queries.extent - 1)
        own = f"{code.dim(first // tile.keys)} + " * (first != 0) + str(block.place["part"])
        with code.loop("step", ceil_divide(end, tile.keys), own, part.extent) as number:
            sweep.attend(number, kernel.score)
    store_result(code, kernel, sweep.sums, rows)


class _Sweep:
    """A tile of queries on its way over the keys, which are the columns of the scores but the rows of the values."""

    def __init__(self, code: Writer, kernel: Attention, tile: Tile, rows: TileAxis) -> None:
        self.code, self.kernel, self.tile, self.rows = code, kernel, tile, rows
        self.dtype = kernel.query.buffer.dtype
        held = pieces_of(kernel.depth) if block_of(kernel.depth) <= _DEEPEST else []
        self.queries = {piece: self._query(*piece) for piece in held}
        # Up to 64 values, a second product costs more than the padding that it saves.
        widths = pieces_of(kernel.width) if block_of(kernel.width) > 64 else [Piece(0, block_of(kernel.width))]
        self.sums = start(code, kernel, tile.queries, widths)

    def seen_tiles(self) -> tuple[str, str]:
        """The first tile of keys that any of the queries may see, and the end of those."""
        code, kernel, tile = self.code, self.kernel, self.tile
        own = Axis(ceil_divide(kernel.queries.extent, tile.queries), "row_tile")
        code.bind("row_tile", (own,), self.rows.number)
        last = minimum((own + 1) * tile.queries, kernel.queries.extent) - 1
        first, end = kernel.keys_seen_by(own * tile.queries, last)
        return code.dim(first // tile.keys).text, code.dim(ceil_divide(end, tile.keys)).text

    def attend_to_interior(self, first: str, end: str) -> str:
        """Takes the leading tiles that neither the mask nor the last key cuts, and gives the number of the next."""
        code, kernel, tile = self.code, self.kernel, self.tile
        count, score = code.dim(kernel.keys.extent).text, kernel.score
        if kernel.length is not None:
            count = f"tl.minimum({count}, {code.dim(kernel.length)})"
        if kernel.unmasked is not None:
            ends, score = code.value(kernel.unmasked[0]).text, kernel.unmasked[1]
            ends = f"tl.where({self.rows.inside}, {ends}, {count})" if self.rows.inside else ends
            count = f"tl.minimum({count}, least(tl.broadcast_to({ends}, ({tile.queries}, 1))))"
        stop = code.assign("interior", f"tl.maximum({first}, tl.minimum({count} // {tile.keys}, {end}))")
        # A constant factor is left to the exponential, which multiplies anyway.
        score, scale = _unscaled(score)
        with code.scope(f"for {(step := code.fresh('step'))} in range({first}, {stop})"):
            self.attend(code.widened(step), score, scale, is_interior=True)
        if scale != 1:
            code.line(f"peak *= {scale}")
        return stop.text

    def attend(self, number: str | int, score: Expr, scale: float = 1.0, is_interior: bool = False) -> None:
        """Adds one tile of keys to the online softmax."""
        code, kernel, dtype = self.code, self.kernel, self.dtype
        keys_along = partial(code.bind_tile, "key", (kernel.keys,), number, self.tile.keys, is_inside=is_interior)
        with code.scope():
            keys, read = keys_along(0), kernel.value if is_interior else masked(kernel.value, valued(kernel))
            values = [operand(code, "value", read, keys, self._bind(kernel.width, *piece, 1)) for piece in self.sums]
        with code.scope():
            keys = keys_along(1)
            scores = logits(code, score, Value(self._products(keys), frozenset((self.rows, keys))), keys)
            code.line(f"weights, rescale, peak = softmax_step({scores}, peak, 1, {scale})")
        rescaled = " * rescale" * (not self.tile.whole)
        code.line(f"norm = norm{rescaled} + tl.reduce(weights, 1, add, keep_dims=True)")
        weights = code.assign("rounded", converted(code, Value("weights"), DType.float32, dtype)).text
        for mixed, value in zip(self.sums.values(), values):
            addend = Value(f"{mixed}{rescaled}")
            code.line(f"{mixed} = {dot(code, weights, converted(code, value, dtype, dtype), dtype, addend)}")

    def _products(self, keys: TileAxis) -> str:
        code, kernel, dtype = self.code, self.kernel, self.dtype
        sums = code.assign("sums", f"tl.full(({self.tile.queries}, {self.tile.keys}), 0, tl.float32)")

        def accumulate(query: str, number: str | int, size: int) -> None:
            key = operand(code, "key_tile", kernel.key, self._bind(kernel.depth, number, size, 0), keys)
            code.line(f"{sums} = {dot(code, query, converted(code, key, dtype, dtype), dtype, sums)}")

        for piece, query in self.queries.items():
            accumulate(query, *piece)
        if not self.queries:
            with code.loop("chunk", ceil_divide(kernel.depth.extent, _CHUNK)) as chunk:
                accumulate(self._query(chunk, _CHUNK), chunk, _CHUNK)
        return sums.text

    def _query(self, number: str | int, size: int) -> str:
        with self.code.scope():
            depth = self._bind(self.kernel.depth, number, size, 1)
            query = operand(self.code, "query", self.kernel.query, self.rows, depth)
        return converted(self.code, query, self.dtype, self.dtype)

    def _bind(self, axis: Axis, number: str | int, size: int, dimension: int) -> TileAxis:
        return self.code.bind_tile("depth" if axis is self.kernel.depth else "width", (axis,), number, size, dimension)


def _unscaled(score: Expr) -> tuple[Expr, float]:
    match score:
        case Apply(_, Op.MULTIPLY, (inner, Const() as factor) | (Const() as factor, inner)) if 0 < factor.value <= 1:
            return inner, factor.value
    return score, 1.0
