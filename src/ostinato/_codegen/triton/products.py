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
from ostinato._ir.scalar import TRUE, Accumulator, Expr, holds, undecided
from ostinato._symbolic.dim import Atom, Axis, Dim, Quotient, ceil_divide, terms
from ostinato._symbolic.index import loops, point_at, volume
from ostinato._symbolic.term import find, substitute


def operand(code: Writer, name: str, read: Read, *tile_axes: TileAxis, streams: bool = False) -> Value:
    """A whole tile in its storage type, with zeros past the edges."""
    loaded = code.load(read, name, padded=True, streams=streams)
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


class Epilogue:
    """A product's stores for a tile of its columns. If those are paired, a lane takes a pair, and holds both sums."""

    def __init__(self, code: Writer, stores: Sequence[Store], columns: TileAxis) -> None:
        self._code, self._whole, self._columns, self.stores = code, columns, columns, tuple(stores)
        if find(self.stores, NextSum):
            assert columns.dimension is not None
            pair = Axis(volume(columns.axes) // 2, "pair")
            self._columns = code.bind_tile("pair", (pair,), columns.number, columns.block // 2, columns.dimension)
            placed = substitute(self.stores, point_at(2 * pair, columns.axes))
            masks = {store: undecided(store.mask) for store in placed}
            self.stores = tuple(replace(store, mask=mask) for store, mask in masks.items() if mask is not None)

    def store(self, accumulator: Accumulator, total: Value) -> None:
        """Fused products each store a range of the columns. A tile skips the stores outside its own."""
        code, columns = self._code, self._columns
        code.known[accumulator] = total
        if columns is not self._whole:
            names, tile_axes = (code.fresh("even"), code.fresh("odd")), total.tile_axes - {self._whole} | {columns}
            code.line(f"{', '.join(names)} = deinterleaved({total}, {columns.dimension})")
            code.known |= {each: Value(name, tile_axes) for each, name in zip((accumulator, NEXT_SUM), names)}
        number = Axis(ceil_divide(volume(columns.axes), columns.block), "column_tile")
        code.bind("column_tile", (number,), columns.number)

        def touched(store: Store) -> Expr:
            return holds(
                substitute(condition, {axis: number * columns.block + (columns.block - 1) * (direction > 0)})
                for condition in store.mask
                for axis in columns.axes
                if loops([condition]) == columns.axes == (axis,) and (direction := _direction(condition, axis))
            )

        for test, group in itertools.groupby(self.stores, touched):
            with code.scope(None if test is TRUE else f"if {code.value(test)}"):
                code.store(list(group))


def _direction(condition: Dim, axis: Axis) -> int:
    """1 if it never falls along the axis, -1 if it never rises, and 0 if that is not plain to see."""

    def rises(factors: Sequence[Atom]) -> bool:
        match factors:
            case [Quotient(dividend, int())]:
                return dividend is axis
        return list(factors) == [axis]

    signs = {(1 if c > 0 else -1) * rises(factors) for factors, c in terms(condition) if loops(factors)}
    return signs.pop() if len(signs) == 1 else 0
