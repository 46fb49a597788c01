"""Rowwise and Scan kernels: a block takes whole rows, in registers if they fit, else in a loop for each reduction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.operators import combiner, operation
from ostinato._codegen.triton.source import TileAxis, Value, shape_of
from ostinato._dataclasses import dataclass
from ostinato._ir.kernel import Reduction, Rowwise, Scan
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import bounds, ceil_divide, power_of_two
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import find

# The most elements that a block holds, and the fewest rows that it takes if those are neighbours in memory.
MAX_ELEMENTS, ADJACENT_ROWS = 8192, 16
# With this many adjacent rows, blocks that take twice as many still fill the chip.
_MANY_ROWS = 4096
# The most terms that one lane sums before it adds them to a second accumulator, which limits rounding error.
_BLOCK_TERMS = 256


@dataclass(frozen=True)
class Tile:
    """If `whole`, one tile holds all the columns."""

    rows: int
    columns: int
    warps: int
    whole: bool
    # The dimension of the columns. Where Triton cannot tell which one is contiguous, it lays threads along the last.
    along: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return (self.rows, self.columns) if self.along else (self.columns, self.rows)


def tiles(kernel: Rowwise | Scan, bucket: Bucket) -> list[Tile]:
    width = power_of_two(bucket.columns)
    rows = max(ADJACENT_ROWS if kernel.has_adjacent_rows else 1, 256 // width)
    if kernel.has_adjacent_rows and bounds(volume(kernel.rows))[0] >= _MANY_ROWS:
        rows = max(rows, 2 * ADJACENT_ROWS)
    shares = (32, 64) if kernel.chains_lookups else (256, 128, 512, 1024)
    shapes = ((rows * more, share) for more in (1, 4) for share in shares)
    return _looping(kernel, bucket) + [_tile(kernel, rows, width, share, bucket.is_open) for rows, share in shapes]


def _looping(kernel: Rowwise | Scan, bucket: Bucket) -> list[Tile]:
    """For one reduction of many rows. Small blocks that loop hide one another's ends, and leave few lanes idle."""
    if isinstance(kernel, Scan) or kernel.per_element or len(find(kernel, Reduction)) != 1 or bucket.is_open:
        return []
    tile = Tile(32, 32, 4, False, along=0) if kernel.has_adjacent_rows else Tile(2, 512, 4, False)
    suits = bounds(volume(kernel.rows))[0] >= 2 * _MANY_ROWS and 2 < bucket.columns / tile.columns <= 32
    return [tile] * suits


def _tile(kernel: Rowwise | Scan, rows: int, width: int, per_warp: int, is_open: bool) -> Tile:
    rows = min(rows, power_of_two(bounds(volume(kernel.rows))[1]))
    held = min(width, MAX_ELEMENTS // rows)
    warps = min(max(rows * held // per_warp, 1), 16)
    return Tile(rows, held, warps, held == width and not is_open, along=int(not kernel.has_adjacent_rows))


def body(kernel: Rowwise | Scan, tile: Tile) -> Body:
    write = partial(_write_scan, kernel, tile) if isinstance(kernel, Scan) else partial(_write, kernel, tile)
    return Body(kernel, {"tile": ceil_divide(volume(kernel.rows), tile.rows)}, write, tile.warps)


def _write(kernel: Rowwise, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    rows = code.bind_tile("row", kernel.rows, block.place["tile"], tile.rows, 1 - tile.along)
    columns = code.bind_tile("column", kernel.columns, 0, tile.columns, tile.along) if tile.whole else None
    code.load_early(kernel.stores, weights_only=True)
    yield
    code.load_early(kernel.stores, weights_only=False)
    for reduction in find(kernel.stores, Reduction):
        parts = _parts(code, reduction, columns) if columns else _looped_parts(code, kernel, reduction, tile, rows)
        code.known[reduction] = _reduce(code, reduction, parts, rows, tile)
    if columns or not kernel.per_element:
        code.store(kernel.stores)
    else:
        code.hoist(kernel.stores, kernel.columns)
        with _column_loop(code, kernel, tile):
            code.store(kernel.stores)


def _write_scan(kernel: Scan, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    rows = code.bind_tile("row", kernel.rows, block.place["tile"], tile.rows, 1 - tile.along)
    total = Reduction(kernel.body.dtype, kernel.op, kernel.columns, kernel.body)
    yield
    carried = None if tile.whole else code.start_reduction(total, [rows])
    with _column_loop(code, kernel, tile) as columns:
        parts = code.assign("parts", f"tl.broadcast_to({_parts(code, total, columns)}, {tile.shape})").text
        prefix = f"tl.associative_scan({parts}, {tile.along}, {combiner(kernel.op)})"
        if carried:
            prefix = operation(kernel.op, total.dtype, [carried.text, prefix])
        code.known[Accumulator(total.dtype)] = code.assign("prefix", Value(prefix, frozenset((rows, columns))))
        code.store(kernel.stores)
        if carried:
            own = _reduce(code, total, parts, rows, tile)
            code.line(f"{carried} = {operation(kernel.op, total.dtype, [carried.text, own.text])}")


@contextmanager
def _column_loop(code: Writer, kernel: Rowwise | Scan, tile: Tile) -> Iterator[TileAxis]:
    steps = ceil_divide(volume(kernel.columns), tile.columns)
    with nullcontext(0) if tile.whole else code.loop("step", steps) as step:
        yield code.bind_tile("column", kernel.columns, step, tile.columns, tile.along)


def _parts(code: Writer, reduction: Reduction, columns: TileAxis) -> str:
    """The reduction's body, with its identity in the lanes past the end of a row."""
    value = code.value(reduction.body)
    if not columns.inside:
        return value.text
    return f"tl.where({columns.inside}, {value}, {code.identity(reduction)})"


def _looped_parts(code: Writer, kernel: Rowwise, reduction: Reduction, tile: Tile, rows: TileAxis) -> str:
    code.hoist(reduction.body, kernel.columns)
    tile_axes = rows, TileAxis("column", kernel.columns, "0", tile.columns, tile.along)
    is_long = reduction.is_float_sum and bounds(volume(kernel.columns))[1] > _BLOCK_TERMS * tile.columns
    parts = code.start_reduction(reduction, tile_axes)
    earlier = code.start_reduction(reduction, tile_axes) if is_long else None
    with _column_loop(code, kernel, tile) as columns:
        code.line(
            f"{parts} = {operation(reduction.op, reduction.dtype, [parts.text, _parts(code, reduction, columns)])}"
        )
        if earlier:
            with code.scope(f"if {columns.number} % {_BLOCK_TERMS} == {_BLOCK_TERMS - 1}"):
                code.line(f"{earlier} += {parts}")
                code.line(f"{parts} = tl.broadcast_to({code.identity(reduction)}, {shape_of(tile_axes)})")
    return f"{earlier} + {parts}" if earlier else parts.text


def _reduce(code: Writer, reduction: Reduction, parts: str, rows: TileAxis, tile: Tile) -> Value:
    parts = f"tl.broadcast_to({parts}, {tile.shape})"
    text = f"tl.reduce({parts}, {tile.along}, {combiner(reduction.op)}, keep_dims=True)"
    return code.assign("reduced", Value(text, frozenset((rows,))))
