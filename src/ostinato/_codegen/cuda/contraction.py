"""Matrix products and convolutions on tensor cores. A convolution gathers its left operand as it goes."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np

from ostinato._codegen.cuda.body import Body
from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.indices import free_axes
from ostinato._codegen.cuda.operators import type_name
from ostinato._codegen.cuda.products import converted, dot, operand
from ostinato._codegen.cuda.source import Span, Value
from ostinato._codegen.cuda.tiles import Tile, scratch_for, tiles_for
from ostinato._codegen.cuda.variants import variants
from ostinato._codegen.generator import Implementation, Scratch
from ostinato._dtypes import Array, DType
from ostinato._ir.dim import Axis, ceil_divide
from ostinato._ir.index import extents, loops, ravel, stride, volume
from ostinato._ir.kernel import Contraction, Read
from ostinato._ir.scalar import TRUE, Accumulator, holds
from ostinato._ir.term import substitute
from ostinato._plan.plan import Variant

_HALVES = {DType.float16, DType.bfloat16}


def operand_type(kernel: Contraction) -> DType | None:
    """The type that the tensor cores multiply in, if they can do the work."""
    if not isinstance(kernel.left, Read) or not isinstance(kernel.right, Read) or volume(kernel.depth) in (0, 1):
        return None
    stored = {kernel.left.buffer.dtype, kernel.right.buffer.dtype}
    if stored <= {DType.int8, DType.uint8}:
        # Bytes of either sign are exact in float16, and a tile's sum of their products is exact in float32.
        return DType.float16
    if kernel.left.dtype is not DType.float32:
        return None
    return stored.pop() if len(stored) == 1 and stored <= _HALVES else DType.float32


def implement(kernel: Contraction, name: str, chip: Chip) -> Implementation:
    dtype = operand_type(kernel)
    assert dtype is not None
    packings = {}
    depth, columns = volume(kernel.depth), volume(kernel.columns)
    if kernel.right.buffer.constant and isinstance(depth, int) and isinstance(columns, int) and columns:
        rounds = chip.tf32 and kernel.right.buffer.dtype is DType.float32
        packings[kernel.right.buffer.position] = partial(_pack, depth=depth, columns=columns, rounds=rounds)
        kernel = _reading_packed(kernel, depth)
    tiles = tiles_for(kernel, dtype, chip)
    partials, counters = scratch_for(kernel, tiles)
    scratch = (Scratch(partials), Scratch(counters, zeroed=True)) if partials else ()
    write_tile = partial(write, kernel, dtype, bool(packings), bool(scratch))
    return Implementation((variants(kernel, name, chip, tiles, write_tile),), packings, scratch)


def _padded(depth: int) -> int:
    return math.ceil(depth / 16) * 16


def _pack(weights: Array, depth: int, columns: int, rounds: bool) -> Array:
    """Puts the depth innermost, which Hopper needs of TF32, and starts each column at a multiple of 16."""
    matrices = weights.view(f"u{weights.itemsize}").reshape(-1, depth, columns)
    packed = np.zeros((len(matrices), columns, _padded(depth)), matrices.dtype)
    packed[:, :, :depth] = matrices.transpose(0, 2, 1)
    if rounds:
        packed += np.isfinite(packed.view(np.float32)) * np.uint32(0x1000)
    return packed.reshape(-1).view(weights.dtype)


def _reading_packed(kernel: Contraction, depth: int) -> Contraction:
    outer = (*(axis for axis in kernel.batch if axis in free_axes(kernel.right)), *kernel.columns)
    offset = ravel(outer, extents(outer)) * _padded(depth) + _packed_axis(depth)
    return replace(kernel, right=replace(kernel.right, offset=offset))


def _packed_axis(depth: int) -> Axis:
    """Runs over the padding too, so that loads of weights are whole vectors at any depth."""
    return Axis(_padded(depth), "packed")


def write(kernel: Contraction, dtype: DType, packed: bool, has_scratch: bool, body: Body, tile: Tile) -> Variant:
    if has_scratch:
        body.parameters |= {"partials": kernel.left.dtype, "arrivals": DType.int32}
    numbers = body.grid(
        {
            "batch": volume(kernel.batch),
            "row_tile": ceil_divide(volume(kernel.rows), tile.rows),
            "column_tile": ceil_divide(volume(kernel.columns), tile.columns),
            "split": tile.splits,
        }
    )
    body.bind("batch", kernel.batch, numbers["batch"])
    rows = body.bind_tile("row", kernel.rows, numbers["row_tile"], tile.rows, 0)
    columns = body.bind_tile("column", kernel.columns, numbers["column_tile"], tile.columns, 1)
    total = _Sum(kernel, dtype, packed, body, tile, rows, columns).write(numbers["split"])
    body.known[Accumulator(kernel.left.dtype)] = total
    if tile.splits == 1:
        _store(body, kernel, columns)
    else:
        body.line(f"last = share({total}, partials, arrivals, block, {tile.splits})")
        with body.scope("if last"):
            body.line(f"{total} = gather({total}, partials, block, {tile.splits})")
            _store(body, kernel, columns)
    return body.finish(tile.warps, tile.stages)


def _store(body: Body, kernel: Contraction, columns: Span) -> None:
    """Merged products each store a range of the columns, and a tile skips those that it has no part in."""
    number = Axis(ceil_divide(volume(kernel.columns), columns.block), "column_tile")
    body.bind("column_tile", (number,), columns.number)
    for mask, stores in itertools.groupby(kernel.stores, lambda store: store.mask):
        touched = [
            substitute(condition, {axis: number * columns.block + (columns.block - 1) * (step == 1)})
            for condition in mask
            for axis in kernel.columns
            if loops([condition]) == kernel.columns == (axis,) and (step := stride(condition, axis)) in (1, -1)
        ]
        test = holds(touched)
        with body.scope(None if test is TRUE else f"if {body.value(test)}"):
            body.store(list(stores))


class _Sum:
    """Writes the sum over a block's share of the depth, with the wait and the loads that can go ahead of it."""

    def __init__(
        self, kernel: Contraction, dtype: DType, packed: bool, body: Body, tile: Tile, rows: Span, columns: Span
    ):
        self.kernel, self.dtype, self.packed, self.body, self.tile = kernel, dtype, packed, body, tile
        self.rows, self.columns = rows, columns
        self.slices = tile.warps if tile.sliced else 1
        self.steps = ceil_divide(volume(kernel.depth), tile.depth * tile.splits)

    def write(self, split: str | int) -> Value:
        body, tile = self.body, self.tile
        first = f"{split} * {self.steps} + " if split else ""
        shape = (tile.warps,) * tile.sliced + (tile.rows, tile.columns)
        zeros = f"tl.full({shape}, 0, {type_name(self.kernel.left.dtype)})"
        total = body.assign("total", Value(zeros, frozenset((self.rows, self.columns))))
        if tile.stages == 1:
            assert isinstance(self.steps, int)
            numbers = [first + str(step) if split else step for step in range(self.steps)]
            early = [self._right(number) for number in numbers] if self.packed else []
            self._wait()
            lefts = [self._left(number) for number in numbers]
            for left, right in zip(lefts, early or [self._right(number) for number in numbers]):
                self._accumulate(total, left, right)
        else:
            if tile.prefetch and self.packed:
                self._prefetch(split)
            self._wait()
            with body.loop("step", self.steps) as step:
                self._accumulate(total, self._left(first + step), self._right(first + step))
        return body.assign("total", Value(f"tl.reduce({total}, 0, add)", total.spans)) if tile.sliced else total

    def _prefetch(self, split: str | int) -> None:
        body, buffer = self.body, self.kernel.right.buffer
        depth = _padded(volume(self.kernel.depth))
        line, share = 128 // buffer.dtype.itemsize, self.steps * self.tile.depth
        lines = 1 << (ceil_divide(share, line) - 1).bit_length()
        along = f"tl.minimum(tl.arange(0, {lines})[:, None] * {line}, {share - 1})" + (
            f" + {split} * {share}" if split else ""
        )
        column = f"tl.minimum({self.columns.name}, {volume(self.kernel.columns) - 1})"
        body.line(f"prefetch({buffer} + ({column} * {depth} + tl.minimum({along}, {depth - 1})))")

    def _wait(self) -> None:
        self.body.load_early(self.kernel.stores, weights_only=True)
        self.body.wait()
        if self.tile.rows * self.tile.columns <= 32 * 32 * self.tile.warps and self.tile.splits == 1:
            self.body.load_early(self.kernel.stores, weights_only=False)

    def _left(self, number: str | int) -> str:
        with self.body.scope():
            depth = self.body.bind_tile("depth", self.kernel.depth, number, self.tile.depth, 1, self.slices)
            left = operand(self.body, "left", self.kernel.left, self.rows, depth)
        return converted(self.body, left, self.kernel.left.buffer.dtype, self.dtype)

    def _right(self, number: str | int) -> str:
        stored = self.kernel.right.buffer.dtype
        axes = (_packed_axis(volume(self.kernel.depth)),) if self.packed else self.kernel.depth
        with self.body.scope():
            depth = self.body.bind_tile("depth", axes, number, self.tile.depth, 0, self.slices)
            right = operand(self.body, "right", self.kernel.right, depth, self.columns)
        return right.text if self.packed and stored is self.dtype else converted(self.body, right, stored, self.dtype)

    def _accumulate(self, total: Value, left: str, right: str) -> None:
        if self.kernel.left.dtype is DType.int32:
            self.body.line(f"{total} += {dot(self.body, left, right, self.dtype)}.to(tl.int32)")
        else:
            self.body.line(f"{total} = {dot(self.body, left, right, self.dtype, total)}")
