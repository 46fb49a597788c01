"""A Recurrence as a wavefront: one launch, with a block for each tile of each step.

The card starts blocks in order, as a single-pass scan also assumes, so a block may wait for earlier ones. It loads its
weights meanwhile. The state itself is the signal: its history is first filled with a NaN that no step stores, and a
block reads its operands again and again until none is that NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.products import converted, dot, operand
from ostinato._codegen.triton.source import TileAxis, Value
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, where
from ostinato._ir.kernel import Pointwise, Read, Recurrence, Store, free_axes
from ostinato._ir.scalar import Const, Expr
from ostinato._symbolic.dim import ceil_divide, maximum, power_of_two
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import find, substitute

_F32 = DType.float32
_PENDING = Const(_F32, b"\xff" * 4)
# Up to this many rows each have blocks of their own, which use no tensor cores.
_FEW_ROWS = 4


def stages(kernel: Recurrence) -> tuple[Pointwise, Pointwise, Recurrence]:
    """The kernel that stores the initial state, the one that marks the later ones as pending, and the wavefront."""

    def mapped(stores: Sequence[Store], function: Callable[[Expr], Expr]) -> tuple[Store, ...]:
        return tuple(replace(store, value=function(store.value)) for store in stores)

    def distinct(value: Expr) -> Expr:
        return where(equal(value.bitcast(DType.int32), -1), float("nan"), value)

    initial, marks = mapped(kernel.initial, distinct), mapped(kernel.stores, lambda _: _PENDING)
    wavefront = replace(kernel, stores=mapped(kernel.stores, distinct), initial=initial)
    return Pointwise(initial, kernel.point), Pointwise(marks, (kernel.step, *kernel.point)), wavefront


def tiles(kernel: Recurrence, bucket: Bucket, chip: Chip) -> list[Tile]:
    depth = max(power_of_two(kernel.width), 16)
    if bucket.rows <= _FEW_ROWS:
        warps = 4 if depth <= 256 else 8
        return [Tile(1, columns, min(depth, 1024), warps * more // 2) for columns in (8, 4, 16) for more in (2, 1)]
    if not chip.tf32:
        return [Tile(16, 16, min(depth, 32), 4)]
    if bucket.rows > 64 or depth < 128:
        return [Tile(min(max(power_of_two(bucket.rows), 16), 64), 32, min(depth, 64), 4)]
    return [Tile(16, columns, min(depth, 512), warps, sliced=True) for columns in (16, 8) for warps in (8, 4)]


def body(kernel: Recurrence, tile: Tile) -> Body:
    counts = {
        "step": kernel.step.extent,
        "batch": volume(kernel.batch),
        "row_tile": ceil_divide(volume(kernel.rows), tile.rows),
        "column_tile": ceil_divide(kernel.width, tile.columns),
    }
    return Body(kernel, counts, partial(_write, kernel, tile), tile.warps)


def _write(kernel: Recurrence, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    is_gemv, slices = tile.rows == 1, tile.warps if tile.sliced else 1
    reads = [read for read in find(kernel.stores, Read) if kernel.depth not in free_axes(read)]
    own = [read for read in reads if read.buffer is kernel.history]
    code.bind("step", (kernel.step,), block.place["step"])
    code.bind("batch", kernel.batch, block.place["batch"])
    yield
    code.bind("row", kernel.rows, block.place["row_tile"])
    rows = None if is_gemv else code.bind_tile("row", kernel.rows, block.place["row_tile"], tile.rows, 0)
    columns = code.bind_tile("column", (kernel.column,), block.place["column_tile"], tile.columns, int(not is_gemv))
    code.load_early(tuple(read for read in reads if read not in own), weights_only=False)
    shape = (slices,) * tile.sliced + ((tile.columns, tile.depth) if is_gemv else (tile.rows, tile.columns))
    totals = [code.assign("total", f"tl.full({shape}, 0, tl.float32)") for _ in kernel.sums]
    count = ceil_divide(kernel.width, tile.depth)
    with nullcontext(0) if count == 1 else code.loop("part", count) as part:
        depth = code.bind_tile("depth", (kernel.depth,), part, tile.depth, int(is_gemv), slices)
        weights = [_operand(code, "right", right, depth, columns, tile) for right in kernel.rights]
        _doze(code, kernel)
        if not is_gemv:
            depth = code.bind_tile("depth", (kernel.depth,), part, tile.depth, 1, slices)
        _poll(code, [kernel.left, *(own if count == 1 else ())])
        left = _operand(code, "left", kernel.left, rows, depth, tile)
        for total, right in zip(totals, weights):
            code.line(f"{total} = {f'{total} + {left} * {right}' if is_gemv else dot(code, left, right, _F32, total)}")
    if count != 1 and own:
        _poll(code, own)
    for each, total in zip(kernel.sums, totals):
        summed = f"tl.reduce({total}, {int(is_gemv)}, add, keep_dims={is_gemv})" if is_gemv or tile.sliced else total
        code.known[each] = code.assign("gate", Value(str(summed), frozenset(filter(None, (rows, columns)))))
    code.store(kernel.stores)


def _operand(code: Writer, name: str, read: Read, first: TileAxis | None, second: TileAxis, tile: Tile) -> str:
    loaded = operand(code, name, read, *filter(None, (first, second)))
    return f"{loaded}.to(tl.float32)" if tile.rows == 1 else converted(code, loaded, read.buffer.dtype, _F32)


def _doze(code: Writer, kernel: Recurrence) -> None:
    """Until the step before the last is done, a block watches one element, and so leaves the cache to the others."""
    corner = dict.fromkeys((*kernel.rows, kernel.depth), 0) | {kernel.step: maximum(kernel.step - 1, 0)}
    with code.scope(f"while is_pending({code.loading(substitute(kernel.left, corner), volatile=True)})"):
        code.line("sleep()")


def _poll(code: Writer, reads: Sequence[Read]) -> None:
    loaded = [code.load(read, "state", padded=True, volatile=True) for read in reads]
    with code.scope(f"while {' | '.join(f'is_pending({each})' for each in loaded)}"):
        for each, read in zip(loaded, reads):
            code.line(f"{each} = {code.loading(read, padded=True, volatile=True)}")
