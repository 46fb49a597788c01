"""A Recurrence as a wavefront: one launch, with a block for each tile of each step.

The card starts blocks in order, as a single-pass scan also assumes, so a block may wait for earlier ones. It loads its
weights meanwhile. The state itself is the signal: its history is first filled with a NaN that no step stores, and a
block reads its operands again and again until none is that NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Tile
from ostinato._codegen.triton.expressions import Loaded
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.products import converted, dot, operand
from ostinato._codegen.triton.source import Value
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, where
from ostinato._ir.kernel import Pointwise, Read, Recurrence, Store, free_axes
from ostinato._ir.scalar import Const, Expr
from ostinato._symbolic.dim import Axis, ceil_divide, maximum, power_of_two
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
        # A block of one warp meets at no barrier.
        return [
            Tile(1, math.gcd(kernel.width, columns), min(depth, 1024), 1)
            for columns in (2 if depth <= 512 else 1, 1, 4)
        ]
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
        "column_tile": ceil_divide(kernel.column.extent, tile.columns),
    }
    return Body(kernel, counts, partial(_write, kernel, tile), tile.warps)


def _write(kernel: Recurrence, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind("step", (kernel.step,), block.place["step"])
    code.bind("batch", kernel.batch, block.place["batch"])
    yield
    write = _write_row if tile.rows == 1 else _write_tile
    write(kernel, tile, code, block.place["row_tile"], block.place["column_tile"])


def _write_row(kernel: Recurrence, tile: Tile, code: Writer, row: str | int, number: str | int) -> None:
    """The columns are unrolled, so that the gates are scalars. Triton would shuffle tiles of them between layouts."""
    group = Axis(kernel.column.extent // tile.columns, "group")
    columns = (substitute(kernel.stores, {kernel.column: group * tile.columns + k}) for k in range(tile.columns))
    kernel = replace(kernel, stores=sum(columns, ()), column=group)
    code.bind("row", kernel.rows, row)
    code.bind("column", (group,), number)
    own = _load_operands(code, kernel)
    totals = [code.assign("total", "tl.full((), 0, tl.float32)") for _ in kernel.sums]
    with _parts(code, kernel, tile) as part:
        depth = code.bind_tile("depth", (kernel.depth,), part, tile.depth, 1)
        rights = [code.assign("right", f"{operand(code, 'right', w, depth)}.to(tl.float32)") for w in kernel.rights]
        left = _await_state(code, kernel, own)
        for total, right in zip(totals, rights):
            code.line(f"{total} += tl.reduce({left} * {right}, None, add)")
    code.known.update(zip(kernel.sums, totals))
    _store(code, kernel, own)


def _write_tile(kernel: Recurrence, tile: Tile, code: Writer, row: str | int, number: str | int) -> None:
    rows = code.bind_tile("row", kernel.rows, row, tile.rows, 0)
    columns = code.bind_tile("column", (kernel.column,), number, tile.columns, 1)
    own, slices = _load_operands(code, kernel), tile.warps if tile.sliced else 1
    shape = (slices,) * tile.sliced + (tile.rows, tile.columns)
    totals = [code.assign("total", f"tl.full({shape}, 0, tl.float32)") for _ in kernel.sums]
    with _parts(code, kernel, tile) as part:
        depth = code.bind_tile("depth", (kernel.depth,), part, tile.depth, 0, slices)
        rights = [
            converted(code, operand(code, "right", w, depth, columns), w.buffer.dtype, _F32) for w in kernel.rights
        ]
        code.bind_tile("depth", (kernel.depth,), part, tile.depth, 1, slices)
        left = converted(code, _await_state(code, kernel, own), _F32, _F32)
        for total, right in zip(totals, rights):
            code.line(f"{total} = {dot(code, left, right, _F32, total)}")
    for each, total in zip(kernel.sums, totals):
        summed = f"tl.reduce({total}, 0, add)" if tile.sliced else total.text
        code.known[each] = code.assign("gate", Value(summed, frozenset((rows, columns))))
    _store(code, kernel, own)


def _load_operands(code: Writer, kernel: Recurrence) -> list[Read]:
    """Loads what the gates read of other tensors, and returns their reads of the state."""
    reads = [read for read in find(kernel.stores, Read) if kernel.depth not in free_axes(read)]
    code.load_early(tuple(read for read in reads if read.buffer is not kernel.history), weights_only=False)
    return [read for read in reads if read.buffer is kernel.history]


def _parts(code: Writer, kernel: Recurrence, tile: Tile) -> AbstractContextManager[str | int]:
    count = ceil_divide(kernel.depth.extent, tile.depth)
    return nullcontext(0) if count == 1 else code.loop("part", count)


def _await_state(code: Writer, kernel: Recurrence, own: Sequence[Read]) -> Value:
    """Returns the left operand.

    Until the step before the last is done, a block watches one element, and so leaves the cache to the others.
    """
    corner = dict.fromkeys((*kernel.rows, kernel.depth), 0) | {kernel.step: maximum(kernel.step - 1, 0)}
    with code.scope(f"while is_pending({code.loading(substitute(kernel.left, corner), volatile=True)})"):
        code.line("sleep()")
    return _poll(code, [kernel.left, *own])[0]


def _store(code: Writer, kernel: Recurrence, own: Sequence[Read]) -> None:
    """What a loop over parts has polled is out of scope by now."""
    if lost := [read for read in own if Loaded(read) not in code.known]:
        _poll(code, lost)
    code.store(kernel.stores)


def _poll(code: Writer, reads: Sequence[Read]) -> list[Value]:
    loaded = [code.load(read, "state", padded=True, volatile=True) for read in reads]
    with code.scope(f"while {' | '.join(f'is_pending({each})' for each in loaded)}"):
        for each, read in zip(loaded, reads):
            code.line(f"{each} = {code.loading(read, padded=True, volatile=True)}")
    return loaded
