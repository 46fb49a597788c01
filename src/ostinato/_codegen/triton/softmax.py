"""The online softmax of both attention kernels: each query's `peak` logit, `norm`, and sums of weighted values."""

from __future__ import annotations

from typing import NamedTuple

from ostinato._codegen.triton.frame import Writer
from ostinato._codegen.triton.source import TileAxis, Value, shape_of
from ostinato._dtypes import DType
from ostinato._ir.kernel import NORM, PEAK, Attention, Read, Store
from ostinato._ir.operators import ZeroedRows
from ostinato._ir.scalar import Accumulator, Computed, Expr, Mask
from ostinato._symbolic.dim import Axis, bounds, ceil_divide, less_than, power_of_two
from ostinato._symbolic.index import stride
from ostinato._symbolic.term import find, substitute

_ACCUMULATOR = Accumulator(DType.float32)
# What the L2 cache fetches from memory at a time.
_FETCHED_BYTES = 64


class Piece(NamedTuple):
    """Tile `number` of an axis, in tiles of this `size`."""

    number: int
    size: int


def block_of(axis: Axis) -> int:
    return max(power_of_two(bounds(axis.extent)[1]), 16)


def pieces_of(axis: Axis) -> list[Piece]:
    """A tile's sides are powers of two, so a width such as 80 is taken as 64 and 16, and not as 128."""
    half = block_of(axis) // 2
    rest = max(power_of_two(bounds(axis.extent)[1] - half), 16)
    return [Piece(0, half), Piece(half // rest, rest)] if rest < half else [Piece(0, 2 * half)]


def valued(kernel: Attention) -> Mask:
    """The conditions under which a key's value counts."""
    return () if kernel.length is None else (less_than(kernel.keys, kernel.length),)


def locate(code: Writer, kernel: Attention) -> None:
    """Does the divisions of the block's indices, which need not follow the dependency wait."""
    for offset in [read.offset for read in find(kernel, Read)] + [store.offset for store in find(kernel, Store)]:
        if not find(offset, Computed):
            code.dim(substitute(offset, dict.fromkeys((kernel.keys, kernel.depth, kernel.width), 0)))


def prefetch_keys(code: Writer, kernel: Attention, number: str | int, count: int) -> None:
    """The weights of a whole model have passed through the cache since a tile of keys and values was last read."""
    if not code.chip.has_dependent_launch or kernel.key_range is not None:
        return
    for read, axis in (kernel.key, kernel.depth), (kernel.value, kernel.width):
        if stride(read.offset, axis) == 1 and not find(read, Computed):
            step = _FETCHED_BYTES // read.buffer.dtype.itemsize
            line = Axis(ceil_divide(axis.extent, step), "line")
            with code.scope():
                code.bind_tile("key_row", (kernel.keys,), number, count, 0)
                code.bind_tile("line", (line,), 0, max(block_of(axis) // step, 1), 1)
                code.prefetch(substitute(read, {axis: line * step}))


def start(code: Writer, kernel: Attention, queries: int, widths: list[Piece]) -> dict[Piece, Value]:
    """Gives the variables that sum the weighted values."""
    code.load_early(kernel.length, weights_only=False)
    code.line(f'peak = tl.full(({queries}, 1), float("-inf"), tl.float32)')
    code.line(f"norm = tl.full(({queries}, 1), 0, tl.float32)")
    return {width: code.assign("mixed", f"tl.full(({queries}, {width.size}), 0, tl.float32)") for width in widths}


def logits(code: Writer, score: Expr, product: Value, keys: TileAxis) -> str:
    """The scores of a tile of products, with -inf past the last key."""
    code.load_early(score, weights_only=False)
    code.known[_ACCUMULATOR] = code.assign("product", product)
    scores = f"tl.broadcast_to({code.value(score)}, {shape_of(product.tile_axes)})"
    return f'tl.where({keys.inside}, {scores}, float("-inf"))' if keys.inside else scores


def store_result(code: Writer, kernel: Attention, sums: dict[Piece, Value], *rows: TileAxis) -> None:
    code.known |= {PEAK: Value("peak", frozenset(rows)), NORM: Value("norm", frozenset(rows))}
    for piece, mixed in sums.items():
        result = f"{mixed} * (1.0 / norm)"
        if kernel.zeroed is ZeroedRows.NAN:
            result = f"tl.where(norm > 0, {result}, 0.0)"
        elif kernel.zeroed is ZeroedRows.MASKED:
            result = f"tl.where(norm == 0, 0.0, {result})"
        elif bounds(kernel.keys.extent)[0] <= 0:
            result = f"tl.where({code.dim(kernel.keys.extent)} > 0, {result}, 0.0)"
        with code.scope():
            width = code.bind_tile("width", (kernel.width,), *piece, 1)
            code.known[_ACCUMULATOR] = code.assign("result", Value(result, frozenset((*rows, width))))
            code.store(kernel.stores)
    if kernel.statistics:
        single = frozenset((*rows, code.bind_tile("single", (), 0, 1, 1)))
        code.known |= {PEAK: Value("peak", single), NORM: Value("norm", single)}
        code.store(kernel.statistics)
