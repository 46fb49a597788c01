"""Products of one row with weights (gemv). They are memory-bound, so tensor cores would gain nothing.

The product's columns are the tile's rows, and the depth is its columns. A block issues the loads of all its weights
before the dependency wait.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.factors import DepthTile, Factors
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.operators import type_name
from ostinato._codegen.triton.products import store_columns
from ostinato._codegen.triton.prologue import prologue_of
from ostinato._codegen.triton.source import Value
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import ceil_divide, evaluate
from ostinato._symbolic.index import volume


def body(product: Factors, tile: Tile) -> Body:
    rows = volume(product.batch + product.rows)
    counts = {"column_tile": ceil_divide(volume(product.columns), tile.columns), "row": rows}
    return Body(product.kernel, counts, partial(_write, product, tile), tile.warps)


def _write(product: Factors, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    dtype = product.left.dtype
    code.bind("row", product.batch + product.rows, block.place["row"])
    columns = code.bind_tile("column", product.columns, block.place["column_tile"], tile.columns, 0)
    steps = range(evaluate(ceil_divide(volume(product.depth), tile.depth), {}))
    loads = (product.right.load(code, DepthTile(step, tile.depth, columns)) for step in steps)
    rights = list(loads) if product.early_weights else []
    code.load_early(product.stores, weights_only=True)
    prologue = prologue_of(product, code, tile, columns)
    yield
    rights += loads
    lefts = (
        prologue.tiles() if prologue else [_left(code, product, DepthTile(step, tile.depth, columns)) for step in steps]
    )
    code.load_early(product.stores, weights_only=False)
    for step, left, right in zip(steps, lefts, rights):
        code.line(f"parts {'+=' if step else '='} {left}.to({type_name(dtype)}) * {right(dtype, rounded=True)}")
    total = Value("tl.reduce(parts, 1, add, keep_dims=True)", frozenset((columns,)))
    code.known[Accumulator(dtype)] = code.assign("total", total)
    store_columns(code, product.stores, columns)
    if prologue:
        prologue.store(columns)


def _left(code: Writer, product: Factors, depth_tile: DepthTile) -> Value:
    with code.scope():
        return code.load(
            product.left, "left", padded=True, across=(depth_tile.columns, depth_tile.bind(code, product.depth))
        )
