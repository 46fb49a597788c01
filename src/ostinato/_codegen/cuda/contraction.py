"""Matrix products and convolutions on tensor cores. A convolution gathers its left operand as it goes."""

from __future__ import annotations

import itertools

from ostinato._codegen.cuda import one_row
from ostinato._codegen.cuda.body import Body
from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.costs import Tile
from ostinato._codegen.cuda.factors import Cut, Pending, Product
from ostinato._codegen.cuda.feed import Feed, feed_of
from ostinato._codegen.cuda.operators import type_name
from ostinato._codegen.cuda.products import converted, dot, operand, store_columns
from ostinato._codegen.cuda.source import Span, Value
from ostinato._codegen.cuda.tiles import scratch_for, tiles_for
from ostinato._codegen.cuda.variants import variants
from ostinato._codegen.generator import Implementation, Scratch
from ostinato._dtypes import DType
from ostinato._ir.dim import ceil_divide
from ostinato._ir.index import volume
from ostinato._ir.kernel import Fed, Kernel
from ostinato._ir.scalar import Accumulator
from ostinato._plan.plan import Variant


def implement(kernel: Kernel, product: Product, name: str, chip: Chip) -> Implementation:
    tiles = tiles_for(product, chip, kernel.most_rows if isinstance(kernel, Fed) else 0)
    partials, counters = scratch_for(product, tiles)
    scratch = (Scratch(partials), Scratch(counters, zeroed=True)) if partials else ()

    def write_any(body: Body, tile: Tile) -> Variant:
        if scratch:
            body.parameters |= {"partials": product.left.dtype, "arrivals": DType.int32}
        return (one_row.write if tile.rows == 1 else write)(product, body, tile)

    # Sizes that need 64-bit indices must find a variant that is fed if, and only if, they are few enough.
    kinds = itertools.groupby(tiles, lambda rung: rung[1][0].fed)
    made = [variant for _, rungs in kinds for variant in variants(kernel, name, chip, list(rungs), write_any)]
    return Implementation((tuple(made),), product.packings, scratch)


def write(product: Product, body: Body, tile: Tile) -> Variant:
    numbers = body.grid(
        {
            "batch": volume(product.batch),
            "row_tile": ceil_divide(volume(product.rows), tile.rows),
            "column_tile": ceil_divide(volume(product.columns), tile.columns),
            "split": tile.splits,
        }
    )
    body.bind("batch", product.batch, numbers["batch"])
    rows = body.bind_tile("row", product.rows, numbers["row_tile"], tile.rows, 0)
    columns = body.bind_tile("column", product.columns, numbers["column_tile"], tile.columns, 1)
    feed = feed_of(product, body, tile, rows)
    total = _Sum(product, body, tile, rows, columns).write(numbers["split"], feed)
    body.known[Accumulator(product.left.dtype)] = total
    if tile.splits == 1:
        store_columns(body, product.stores, columns)
    else:
        body.line(f"last = share({total}, partials, arrivals, block, {tile.splits})")
        with body.scope("if last"):
            body.line(f"{total} = gather({total}, partials, block, {tile.splits})")
            store_columns(body, product.stores, columns)
    if feed:
        feed.store(columns)
    return body.finish(tile.warps, tile.stages)


class _Sum:
    """Writes the sum over a block's share of the depth, with the wait and the loads that can go ahead of it."""

    def __init__(self, product: Product, body: Body, tile: Tile, rows: Span, columns: Span):
        self.product, self.body, self.tile = product, body, tile
        self.rows, self.columns = rows, columns
        self.slices = tile.warps if tile.sliced else 1
        self.steps = ceil_divide(volume(product.depth), tile.depth * tile.splits)

    def write(self, split: str | int, feed: Feed | None) -> Value:
        body, tile, weights = self.body, self.tile, self.product.weights
        first = f"{split} * {self.steps} + " if split else ""
        shape = (tile.warps,) * tile.sliced + (tile.rows, tile.columns)
        zeros = f"tl.full({shape}, 0, {type_name(self.product.left.dtype)})"
        total = body.assign("total", Value(zeros, frozenset((self.rows, self.columns))))
        if tile.stages == 1:
            assert isinstance(self.steps, int)
            numbers = [first + str(step) if split else step for step in range(self.steps)]
            early = [self._right(number) for number in numbers] if weights else []
            self._wait()
            lefts = feed.tiles() if feed else [self._left(number) for number in numbers]
            for left, right in zip(lefts, early or [self._right(number) for number in numbers]):
                self._accumulate(total, left, right)
        else:
            if weights:
                body.prefetch(weights, tile.warps)
            self._wait()
            with body.loop("step", self.steps) as step:
                self._accumulate(total, self._left(first + step), self._right(first + step))
        return body.assign("total", Value(f"tl.reduce({total}, 0, add)", total.spans)) if tile.sliced else total

    def _wait(self) -> None:
        self.body.load_early(self.product.stores, weights_only=True)
        self.body.wait()
        if self.tile.rows * self.tile.columns <= 32 * 32 * self.tile.warps and self.tile.splits == 1:
            self.body.load_early(self.product.stores, weights_only=False)

    def _left(self, number: str | int) -> Value:
        body, product = self.body, self.product
        with body.scope():
            depth = body.bind_tile("depth", product.depth, number, self.tile.depth, 1, self.slices)
            return operand(body, "left", product.left, self.rows, depth)

    def _right(self, number: str | int) -> Pending:
        return self.product.right.load(self.body, Cut(number, self.tile.depth, self.columns, self.slices))

    def _accumulate(self, total: Value, loaded: Value, right: Pending) -> None:
        dtype = self.product.dtype
        left = converted(self.body, loaded, self.product.left.buffer.dtype, dtype)
        if self.product.left.dtype is DType.int32:
            self.body.line(f"{total} += {dot(self.body, left, right(dtype), dtype)}.to(tl.int32)")
        else:
            self.body.line(f"{total} = {dot(self.body, left, right(dtype), dtype, total)}")
