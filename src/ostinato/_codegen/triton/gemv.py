"""Products of one row with weights (gemv). They are memory-bound, so tensor cores would gain nothing.

The product's columns are the tile's rows, and the depth is its columns. A block issues the loads of all its weights
before the dependency wait, unless an earlier kernel picks them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.factors import DepthTile, Factors, QuantizedWeights, RowProducts
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.operators import type_name
from ostinato._codegen.triton.products import Epilogue
from ostinato._codegen.triton.prologue import prologue_of
from ostinato._codegen.triton.source import TileAxis, Value
from ostinato._ir.kernel import Read, Reduction
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import bounds, ceil_divide, evaluate
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import find


def body(product: Factors, tile: Tile) -> Body:
    counts = {"batch": volume(product.batch), "column_tile": ceil_divide(volume(product.columns), tile.columns)}
    return Body(
        product.kernel, counts, partial(_write, product, tile), tile.warps, registers=tile.registers, is_eager=True
    )


def _write(product: Factors, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("batch", product.batch, block.place["batch"])
    code.bind("row", product.rows, 0)
    rows = code.dim(volume(product.rows))
    columns = code.bind_tile("column", product.columns, block.place["column_tile"], tile.columns, 0)
    count = evaluate(ceil_divide(volume(product.depth), tile.depth), {})
    steps = [DepthTile(step, tile.depth, columns, streams=True) for step in range(count)]
    loads = (_weights(code, product, step) for step in steps)
    terms = list(loads) if product.early_weights else []
    epilogue = Epilogue(code, product.stores, columns)
    code.load_early(epilogue.stores, weights_only=True)
    down = code.bind_tile("single", (), 0, 1, 0) if _shares_left(product, tile) else columns
    prologue = prologue_of(product, code, tile, down)
    yield
    # There may be no row at all. Asking any sooner would hold up the weights until the size is loaded.
    with code.scope(f"if {rows} > 0" if bounds(volume(product.rows))[0] < 1 else None):
        terms += loads
        code.load_early(epilogue.stores, weights_only=False)
        lefts = prologue.tiles() if prologue else [_left(code, product, step, down) for step in steps]
        # Lookups wait for their indices, which by now have come with the row.
        for read in find(epilogue.stores, Read):
            if not find(read, Accumulator) and not find(epilogue.stores, Reduction):
                code.load(read)
        for step, (term, left) in enumerate(zip(terms, lefts)):
            code.line(f"parts {'+=' if step else '='} {term(left)}")
        total = Value("tl.reduce(parts, 1, add, keep_dims=True)", frozenset((columns,)))
        epilogue.store(Accumulator(product.left.dtype), code.assign("total", total))
        if prologue:
            prologue.store(columns)


def _shares_left(product: Factors, tile: Tile) -> bool:
    """Whether one copy of the row serves all of a block's columns.

    If lanes span the columns of plain weights, each loads its own, which is quicker than through shared memory.
    """
    return isinstance(product.right, QuantizedWeights) or tile.spans_depth(product.dtype.itemsize)


def _weights(code: Writer, product: Factors, step: DepthTile) -> RowProducts:
    if isinstance(product.right, QuantizedWeights):
        return product.right.load_for_row(code, step)
    dtype, right = product.left.dtype, product.right.load(code, step)
    return lambda left: f"{left}.to({type_name(dtype)}) * {right(dtype, rounded=True)}"


def _left(code: Writer, product: Factors, step: DepthTile, down: TileAxis) -> Value:
    with code.scope():
        return code.load(product.left, "left", padded=True, across=(down, step.bind(code, product.depth)))
