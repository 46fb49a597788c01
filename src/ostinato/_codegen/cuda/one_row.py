"""Products of one row with weights. They go at the speed of memory, so tensor cores would only be a detour.

The columns lie down the tile and the depth across it. A block has all its weights on their way before the wait.
"""

from __future__ import annotations

from ostinato._codegen.cuda.body import Body
from ostinato._codegen.cuda.costs import Tile
from ostinato._codegen.cuda.factors import Cut, Product
from ostinato._codegen.cuda.feed import feed_of
from ostinato._codegen.cuda.operators import type_name
from ostinato._codegen.cuda.products import store_columns
from ostinato._codegen.cuda.source import Value
from ostinato._ir.dim import ceil_divide, evaluate
from ostinato._ir.index import volume
from ostinato._ir.scalar import Accumulator
from ostinato._plan.plan import Variant


def write(product: Product, body: Body, tile: Tile) -> Variant:
    dtype, places = product.left.dtype, (*product.batch, *product.rows)
    numbers = body.grid({"column_tile": ceil_divide(volume(product.columns), tile.columns), "row": volume(places)})
    body.bind("row", places, numbers["row"])
    columns = body.bind_tile("column", product.columns, numbers["column_tile"], tile.columns, 0)
    steps = range(evaluate(ceil_divide(volume(product.depth), tile.depth), {}))
    rights = [product.right.load(body, Cut(step, tile.depth, columns)) for step in steps]
    body.load_early(product.stores, weights_only=True)
    feed = feed_of(product, body, tile, columns)
    body.wait()
    lefts = feed.tiles() if feed else [_left(body, product, Cut(step, tile.depth, columns)) for step in steps]
    body.load_early(product.stores, weights_only=False)
    for step, left, right in zip(steps, lefts, rights):
        body.line(f"parts {'+=' if step else '='} {left}.to({type_name(dtype)}) * {right(dtype, rounded=True)}")
    total = Value("tl.reduce(parts, 1, add, keep_dims=True)", frozenset((columns,)))
    body.known[Accumulator(dtype)] = body.assign("total", total)
    store_columns(body, product.stores, columns)
    if feed:
        feed.store(columns)
    return body.finish(tile.warps)


def _left(body: Body, product: Product, cut: Cut) -> Value:
    with body.scope():
        return body.load(product.left, "left", padded=True, across=(cut.columns, cut.bind(body, product.depth)))
