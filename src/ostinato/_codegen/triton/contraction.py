"""Matrix products and convolutions on tensor cores. A convolution is an implicit GEMM: it gathers its left operand."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from functools import partial

from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.factors import DeferredLoad, DepthTile, Factors
from ostinato._codegen.triton.frame import Block, Body, Writer, prefetch
from ostinato._codegen.triton.operators import type_name
from ostinato._codegen.triton.products import converted, dot, operand, store_columns
from ostinato._codegen.triton.prologue import Prologue, prologue_of
from ostinato._codegen.triton.source import TileAxis, Value
from ostinato._dtypes import DType
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import ceil_divide, minimum
from ostinato._symbolic.index import volume


def body(product: Factors, tile: Tile) -> Body:
    counts = {
        "batch": volume(product.batch),
        "row_tile": ceil_divide(volume(product.rows), tile.rows),
        "column_tile": ceil_divide(volume(product.columns), tile.columns),
        "part": volume(product.parts),
    }
    return Body(product.kernel, counts, partial(_write, product, tile), tile.warps, tile.stages)


def _write(product: Factors, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("batch", product.batch, block.place["batch"])
    code.bind("part", product.parts, block.place["part"])
    rows = code.bind_tile("row", product.rows, block.place["row_tile"], tile.rows, 0)
    columns = code.bind_tile("column", product.columns, block.place["column_tile"], tile.columns, 1)
    prologue = prologue_of(product, code, tile, rows)
    total = yield from _Sum(product, code, tile, rows, columns).write(block, prologue)
    code.known[Accumulator(product.left.dtype)] = total
    store_columns(code, product.stores, columns)
    if prologue:
        prologue.store(columns)


class _Sum:
    """Emits the sum over a block's part of the depth, with the dependency wait and the loads that can precede it."""

    def __init__(self, product: Factors, code: Writer, tile: Tile, rows: TileAxis, columns: TileAxis):
        self.product, self.code, self.tile = product, code, tile
        self.rows, self.columns = rows, columns
        self.slices = tile.warps if tile.sliced else 1
        self.steps = ceil_divide(volume(product.depth), tile.depth * volume(product.parts))

    def write(self, block: Block, prologue: Prologue | None) -> Generator[None, None, Value]:
        code, tile, weights = self.code, self.tile, self.product.early_weights
        part = block.place["part"]
        first = f"{part} * {self.steps} + " if part else ""
        shape = (tile.warps,) * tile.sliced + (tile.rows, tile.columns)
        zeros = f"tl.full({shape}, 0, {type_name(self.product.left.dtype)})"
        total = code.assign("total", Value(zeros, frozenset((self.rows, self.columns))))
        if tile.stages == 1:
            assert isinstance(self.steps, int)
            numbers = [first + str(step) if part else step for step in range(self.steps)]
            early = [self._right(number) for number in numbers] if weights else []
            yield from self._wait()
            lefts = prologue.tiles() if prologue else [self._left(number) for number in numbers]
            for left, right in zip(lefts, early or [self._right(number) for number in numbers]):
                self._accumulate(total, left, right)
        else:
            if weights:
                prefetch(code, block, weights, tile.warps)
            yield from self._wait()
            whole = ceil_divide(volume(self.product.depth), tile.depth)
            is_even = whole == self.steps * volume(self.product.parts)
            steps = self.steps if is_even else minimum(self.steps, whole - self.product.parts[0] * self.steps)
            with code.loop("step", steps) as step:
                self._accumulate(total, self._left(first + step), self._right(first + step))
        return code.assign("total", Value(f"tl.reduce({total}, 0, add)", total.tile_axes)) if tile.sliced else total

    def _wait(self) -> Iterator[None]:
        self.code.load_early(self.product.stores, weights_only=True)
        yield
        if self.tile.rows * self.tile.columns <= 32 * 32 * self.tile.warps:
            self.code.load_early(self.product.stores, weights_only=False)

    def _left(self, number: str | int) -> Value:
        code, product = self.code, self.product
        with code.scope():
            depth = code.bind_tile("depth", product.depth, number, self.tile.depth, 1, self.slices)
            return operand(code, "left", product.left, self.rows, depth)

    def _right(self, number: str | int) -> DeferredLoad:
        return self.product.right.load(self.code, DepthTile(number, self.tile.depth, self.columns, self.slices))

    def _accumulate(self, total: Value, loaded: Value, right: DeferredLoad) -> None:
        dtype = self.product.dtype
        left = converted(self.code, loaded, self.product.left.buffer.dtype, dtype)
        if self.product.left.dtype is DType.int32:
            self.code.line(f"{total} += {dot(self.code, left, right(dtype), dtype)}.to(tl.int32)")
        else:
            self.code.line(f"{total} = {dot(self.code, left, right(dtype), dtype, total)}")
