"""The online softmax of both attention kernels: each query's `peak` logit, `norm`, and sums of weighted values."""

from __future__ import annotations

from typing import NamedTuple

from ostinato._codegen.triton.frame import Writer
from ostinato._codegen.triton.source import TileAxis, Value, shape_of
from ostinato._dtypes import DType
from ostinato._ir.kernel import Attention
from ostinato._ir.operators import ZeroedRows
from ostinato._ir.scalar import Accumulator, Expr, Mask
from ostinato._symbolic.dim import Axis, bounds, less_than, power_of_two

_ACCUMULATOR = Accumulator(DType.float32)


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
