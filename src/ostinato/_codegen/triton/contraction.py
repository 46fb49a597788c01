"""Matrix products and convolutions on tensor cores. A convolution is an implicit GEMM: it gathers its left operand."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from functools import partial

from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.factors import DeferredLoad, DepthTile, Factors
from ostinato._codegen.triton.frame import Block, Body, Writer, prefetch, versioned
from ostinato._codegen.triton.operators import type_name
from ostinato._codegen.triton.products import Epilogue, converted, dot, operand
from ostinato._codegen.triton.prologue import Prologue, prologue_of
from ostinato._codegen.triton.source import TileAxis, Value, derived
from ostinato._dtypes import DType
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import ceil_divide, minimum
from ostinato._symbolic.index import volume


def body(product: Factors, tile: Tile) -> Body:
    tiles = [
        ("row_tile", ceil_divide(volume(product.rows), tile.rows)),
        ("column_tile", ceil_divide(volume(product.columns), tile.columns)),
    ]
    counts = {
        "batch": volume(product.batch),
        **dict(tiles[:: -1 if tile.by_columns else 1]),
        "part": volume(product.parts),
    }
    write = partial(versioned, dict.fromkeys(product.unaligned, product.vector), partial(_write, product, tile))
    return Body(product.kernel, counts, write, tile.warps, tile.stages, tile.registers)


def _write(product: Factors, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("batch", product.batch, block.place["batch"])
    code.bind("part", product.parts, block.place["part"])
    rows = code.bind_tile("row", product.rows, block.place["row_tile"], tile.rows, 0)
    panels = [code.bind_tile("column", product.columns, *each, 1) for each in _panels(block.place["column_tile"], tile)]
    prologue = prologue_of(product, code, tile, rows)
    totals = yield from _Sum(product, code, tile, rows, panels).write(block, prologue)
    for columns, total in zip(panels, totals):
        with code.scope():
            code.enter(columns)
            Epilogue(code, product.stores, columns).store(Accumulator(product.left.dtype), total)
    if prologue:
        prologue.store(panels[0])


def _panels(number: str | int, tile: Tile) -> list[tuple[str | int, int]]:
    """The number and width of each of a tile's panels, since Triton's own tiles have powers of two for sides.

    A tile of an odd number of narrow panels has one, and wide ones for the rest. Odd tiles put it first, to align all.
    """
    narrow = tile.columns & -tile.columns
    if (count := tile.columns // narrow) == 1:
        return [(number, narrow)]
    wide = [(f"({count} * {number} + {1 + 2 * k}) // 2", 2 * narrow) for k in range(count // 2)]
    return [*wide, (f"{count} * {number} + {count - 1} * (1 - {number} % 2)", narrow)]


class _Sum:
    """Emits the sum over a block's part of the depth, with the dependency wait and the loads that can precede it."""

    def __init__(self, product: Factors, code: Writer, tile: Tile, rows: TileAxis, panels: list[TileAxis]):
        self.product, self.code, self.tile = product, code, tile
        self.rows, self.panels = rows, panels
        self.slices = tile.warps if tile.sliced else 1
        self.steps = ceil_divide(volume(product.depth), tile.depth * volume(product.parts))

    def write(self, block: Block, prologue: Prologue | None) -> Generator[None, None, list[Value]]:
        code, tile, weights = self.code, self.tile, self.product.early_weights
        part = block.place["part"]
        first = f"{part} * {self.steps} + " if part else ""
        totals = list(map(self._zeros, self.panels))
        if tile.stages == 1:
            assert isinstance(self.steps, int)
            numbers = [first + str(step) if part else step for step in range(self.steps)]
            early = [self._right(number) for number in numbers] if weights else []
            yield from self._wait()
            lefts = prologue.tiles() if prologue else [self._left(number) for number in numbers]
            for left, right in zip(lefts, early or [self._right(number) for number in numbers]):
                self._accumulate(totals, left, right)
        else:
            if weights:
                prefetch(code, block, weights, tile.warps)
            yield from self._wait()
            whole = ceil_divide(volume(self.product.depth), tile.depth)
            is_even = whole == self.steps * volume(self.product.parts)
            steps = self.steps if is_even else minimum(self.steps, whole - self.product.parts[0] * self.steps)
            with code.loop("step", steps) as step:
                self._accumulate(totals, self._left(first + step), self._right(first + step))
        if tile.sliced:
            return [code.assign("total", derived(f"tl.reduce({total}, 0, add)", total)) for total in totals]
        return totals

    def _zeros(self, columns: TileAxis) -> Value:
        shape = (self.tile.warps,) * self.tile.sliced + (self.tile.rows, columns.block)
        zeros = f"tl.full({shape}, 0, {type_name(self.product.left.dtype)})"
        return self.code.assign("total", Value(zeros, frozenset((self.rows, columns))))

    def _wait(self) -> Iterator[None]:
        if self.panels[1:]:
            yield
            return
        self.code.load_early(self.product.stores, weights_only=True)
        yield
        if self.tile.rows * self.tile.columns <= 32 * 32 * self.tile.warps:
            self.code.load_early(self.product.stores, weights_only=False)

    def _left(self, number: str | int) -> Value:
        code, product = self.code, self.product
        with code.scope():
            depth = code.bind_tile("depth", product.depth, number, self.tile.depth, 1, self.slices)
            return operand(code, "left", product.left, self.rows, depth)

    def _right(self, number: str | int) -> list[DeferredLoad]:
        loads = []
        for columns in self.panels:
            self.code.enter(columns)
            loads.append(self.product.right.load(self.code, DepthTile(number, self.tile.depth, columns, self.slices)))
        return loads

    def _accumulate(self, totals: list[Value], loaded: Value, rights: list[DeferredLoad]) -> None:
        code, dtype = self.code, self.product.dtype
        left = converted(code, loaded, self.product.left.buffer.dtype, dtype)
        for total, right in zip(totals, rights):
            if self.product.left.dtype is DType.int32 and dtype.is_float:
                code.line(f"{total} += {dot(code, left, right(dtype), dtype)}.to(tl.int32)")
            else:
                code.line(f"{total} = {dot(code, left, right(dtype), dtype, total)}")
