"""Matrix products of two tiles."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ostinato._codegen.triton.frame import Writer
from ostinato._codegen.triton.operators import type_name
from ostinato._codegen.triton.source import TileAxis, Value, shape_of
from ostinato._dtypes import DType
from ostinato._ir.kernel import NEXT_SUM, NextSum, Read, Store
from ostinato._ir.scalar import TRUE, Accumulator, holds, undecided
from ostinato._symbolic.dim import Axis, ceil_divide
from ostinato._symbolic.index import extents, loops, stride, unravel, volume
from ostinato._symbolic.term import find, substitute


def operand(code: Writer, name: str, read: Read, *tile_axes: TileAxis) -> Value:
    """A whole tile in its storage type, with zeros past the edges."""
    loaded = code.load(read, name, padded=True)
    if loaded.tile_axes == set(tile_axes):
        return loaded
    text = f"tl.broadcast_to({loaded}, {shape_of(tile_axes)})"
    for tiled in tile_axes:
        text = f"tl.where({tiled.inside}, {text}, 0)" if tiled.inside and tiled not in loaded.tile_axes else text
    return code.assign(name, Value(text, frozenset(tile_axes)))


def converted(code: Writer, tile: Value, source: DType, target: DType, rounded: bool = False) -> str:
    """An operand in the type that it is multiplied in. For TF32 it is rounded, unless it is already `rounded`."""
    text = tile.text if source is target else f"{tile}.to({type_name(target)})"
    return f"round_tf32({text})" if source is target is DType.float32 and code.chip.tf32 and not rounded else text


def dot(code: Writer, left: str, right: str, dtype: DType, addend: Value | None = None) -> str:
    precision = f', input_precision="{"tf32" if code.chip.tf32 else "ieee"}"' * (dtype is DType.float32)
    result = ", out_dtype=tl.int32" * dtype.is_integer
    return f"tl.dot({left}, {right}{f', {addend}' if addend else ''}{precision}{result})"


def store_columns(code: Writer, stores: Sequence[Store], columns: TileAxis) -> None:
    """Horizontally fused products each store a range of the columns. A tile skips the stores outside its own."""
    if find(tuple(stores), NextSum):
        stores, columns = _in_pairs(code, stores, columns)
    number = Axis(ceil_divide(volume(columns.axes), columns.block), "column_tile")
    code.bind("column_tile", (number,), columns.number)
    for mask, group in itertools.groupby(stores, lambda store: store.mask):
        touched = [
            substitute(condition, {axis: number * columns.block + (columns.block - 1) * (step == 1)})
            for condition in mask
            for axis in columns.axes
            if loops([condition]) == columns.axes == (axis,) and (step := stride(condition, axis)) in (1, -1)
        ]
        test = holds(touched)
        with code.scope(None if test is TRUE else f"if {code.value(test)}"):
            code.store(list(group))


def _in_pairs(code: Writer, stores: Sequence[Store], columns: TileAxis) -> tuple[list[Store], TileAxis]:
    """Stores of the even columns as those of a tile half as wide, whose lanes each hold two sums."""
    assert columns.dimension is not None
    pair, own = Axis(volume(columns.axes) // 2, "pair"), Accumulator(NEXT_SUM.dtype)
    total, even, odd = code.known[own], code.fresh("even"), code.fresh("odd")
    pairs = code.bind_tile("pair", (pair,), columns.number, columns.block // 2, columns.dimension)
    code.line(f"{even}, {odd} = deinterleaved({total}, {columns.dimension})")
    code.known |= {
        each: Value(name, total.tile_axes - {columns} | {pairs}) for each, name in ((own, even), (NEXT_SUM, odd))
    }
    places = dict(zip(columns.axes, unravel(2 * pair, extents(columns.axes))))
    placed = substitute(tuple(stores), places)
    return [replace(store, mask=undecided(store.mask) or ()) for store in placed], pairs
