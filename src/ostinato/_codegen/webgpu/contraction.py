"""Matrix products and convolutions, tiled in registers.

Each thread reads its operands straight from the buffers, and the cache shares them within the workgroup. At batch 1
there are too few outputs to occupy a large GPU, so a workgroup's threads also divide the depth among them.
"""

from __future__ import annotations

import dataclasses
import itertools

from ostinato._codegen.webgpu import tiling as tilings
from ostinato._codegen.webgpu.operands import Operands
from ostinato._codegen.webgpu.pointwise import pointwise, store_sums
from ostinato._codegen.webgpu.printer import LANES, Printer, local, point
from ostinato._codegen.webgpu.shader import Draft, Limits, entry_point
from ostinato._codegen.webgpu.tiling import Tiling
from ostinato._ir.dim import Axis, Dim, bounds, ceil_divide, less_than, minimum
from ostinato._ir.index import extents, ravel, unravel, volume
from ostinato._ir.kernel import Buffer, Contraction, Fold, Pointwise, Read, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator
from ostinato._ir.term import substitute

# Where the number of rows varies, a tiling is chosen for each of these. The last serves any number.
_ROW_COUNTS = 4, 32, 256, 4096
# What other sizes that vary are taken to be.
_USUAL_BATCH, _USUAL_SIZE = 8, 256
# A workgroup has 16 KiB of memory, which holds four vectors for each of 256 threads.
_EXCHANGED = 4


class Product:
    """A contraction's stages and buffers. The last buffer is scratch memory if there are two stages."""

    def __init__(self, kernel: Contraction) -> None:
        self.kernel, self.operands = kernel, Operands(kernel)
        self.batch, self.rows = volume(kernel.batch), volume(kernel.rows)
        self.quads, self.depth = (ceil_divide(volume(axes), 4) for axes in (kernel.columns, kernel.depth))
        self.choices = self._choices()
        self.outputs = self.batch * self.rows * volume(kernel.columns)
        sums = [t.splits * bounds(self.outputs // self.rows)[1] * rows for t, rows, _ in self.choices if t.splits > 1]
        self.scratch = Buffer(len(kernel.buffers), kernel.left.dtype, max(sums), False) if sums else None

    @property
    def buffers(self) -> list[Buffer]:
        own = [self.operands.buffer if each is self.kernel.right.buffer else each for each in self.kernel.buffers]
        return [*own, self.scratch] if self.scratch else own

    def stages(self) -> list[list[Draft]]:
        shared = [*self.operands.functions(), self._multiply_add()]
        finishes = {splits: self._finish(splits) for splits in {tiling.splits for tiling, _, _ in self.choices}}
        products = []
        for tiling, _, limits in self.choices:
            main, groups = self._main(tiling)
            products.append(Draft("\n\n".join([main, finishes[tiling.splits], *shared]), groups, limits))
        if not self.scratch:
            return [products]
        return [products, [self._merge(tiling.splits, limits) for tiling, _, limits in self.choices]]

    def _choices(self) -> list[tuple[Tiling, int, Limits]]:
        """Each tiling, with the most rows that it serves."""
        fewest, most = bounds(self.rows)
        counts = [count for count in _ROW_COUNTS[:-1] if fewest <= count < most]
        others = _usual(self.batch, _USUAL_BATCH), _usual(self.quads, _USUAL_SIZE), _usual(self.depth, _USUAL_SIZE)
        choices: list[tuple[Tiling, int, Limits]] = []
        for count in (*counts, most):
            tiling = tilings.choose(others[0], min(count, max(fewest, _ROW_COUNTS[-1])), *others[1:])
            if count > _ROW_COUNTS[-1] or not isinstance(self.batch * self.quads, int):
                tiling = dataclasses.replace(tiling, splits=1)
            if choices and choices[-1][0] == tiling:
                choices.pop()
            choices.append((tiling, count, ((self.rows, count),) if count < most else ()))
        return choices

    def _partial_offset(self, split: Dim) -> Dim:
        axes = self.kernel.batch + self.kernel.rows + self.kernel.columns
        return split * self.outputs + ravel(axes, extents(axes))

    def _merge(self, splits: int, limits: Limits) -> Draft:
        """The second stage, which has nothing to do unless the first was split."""
        assert self.scratch
        kernel, split, dtype = self.kernel, Axis(splits, "split"), self.scratch.dtype
        total = Fold(dtype, Op.ADD, (split,), Read(dtype, (), self.scratch, self._partial_offset(split)))
        stores = substitute(kernel.stores, {Accumulator(dtype): total})
        draft = pointwise(Pointwise(stores, kernel.batch + kernel.rows + kernel.columns))
        return Draft(draft.source, draft.groups if splits > 1 else 0, limits)

    def _finish(self, splits: int) -> str:
        code, kernel, dtype = Printer(), self.kernel, self.kernel.left.dtype
        stores = kernel.stores
        if self.scratch and splits > 1:
            stores = (Store(self.scratch, self._partial_offset(local(splits, "split")), Accumulator(dtype)),)
        stores = substitute(stores, self.operands.batch | point(kernel.rows, local(self.rows, "row")))
        with code.block(f"fn finish(split: i32, batch: i32, row: i32, quad: i32, sums: {self.operands.vector})"):
            code.line(f"if (row >= {code.index(self.rows)} || quad >= {code.index(self.quads)}) {{ return; }}")
            store_sums(code, stores, kernel.columns, dtype)
        return code.text

    def _multiply_add(self) -> str:
        code, vector = Printer(), self.operands.vector
        step = "fma(vec4(a.{0}), b[{1}], {2})" if self.kernel.left.dtype.is_float else "a.{0} * b[{1}] + {2}"
        with code.block(f"fn multiply_add(a: {vector}, b: array<{vector}, 4>, sums: {vector}) -> {vector}"):
            sums = "sums"
            for number, lane in enumerate(LANES):
                sums = code.let(step.format(lane, number, sums))
            code.line(f"return {sums};")
        return code.text

    def _main(self, tiling: Tiling) -> tuple[str, Dim]:
        code = Printer()
        shape = tiling.splits, self.batch, ceil_divide(self.rows, tiling.height), ceil_divide(self.quads, tiling.width)
        groups = shape[0] * shape[1] * shape[2] * shape[3]
        if tiling.slices > 1:
            count = min(tiling.rows * tiling.quads, _EXCHANGED) * tiling.threads
            code.line(f"var<workgroup> partials: array<{self.operands.vector}, {count}>;\n")
        with entry_point(code, tiling.threads, groups) as (group, thread):
            names = "split", "batch", "row_tile", "column_tile"
            split, _, row_tile, column_tile = map(code.declare, names, unravel(group, shape), shape)
            team = tiling.slices, tiling.down, tiling.across
            own_slice, down, across = map(code.declare, ("slice", "down", "across"), unravel(thread, team), team)
            corner = tiling.height * row_tile, tiling.width * column_tile
            # A thread past an edge repeats the last row or quad, and its sums are dropped.
            for row in range(tiling.rows):
                code.declare(f"row{row}", minimum(corner[0] + tiling.down * row + down, self.rows - 1), self.rows)
                code.line(f"let place{row} = locate(batch, row{row});")
            for quad in range(tiling.quads):
                code.declare(
                    f"quad{quad}", minimum(corner[1] + tiling.across * quad + across, self.quads - 1), self.quads
                )
            self._sum(code, tiling, tiling.slices * split + own_slice)
            if tiling.slices > 1:
                _merge_slices(code, tiling, self.operands.vector, corner)
            else:
                for row, quad in _block(tiling):
                    place = corner[0] + tiling.down * row + down, corner[1] + tiling.across * quad + across
                    code.line(f"finish(split, batch, {', '.join(map(code.index, place))}, sums{row}_{quad});")
        return code.text, groups

    def _sum(self, code: Printer, tiling: Tiling, first: Dim) -> None:
        for row, quad in _block(tiling):
            code.line(f"var sums{row}_{quad} = {self.operands.vector}();")
        spacing = tiling.slices * tiling.splits
        turns = self.depth // spacing

        def reads(depth: str) -> dict[str, str]:
            lefts = {f"a{row}": f"left(batch, row{row}, place{row}, {depth})" for row in range(tiling.rows)}
            return {f"b{quad}": f"right(batch, {depth}, quad{quad})" for quad in range(tiling.quads)} | lefts

        def add(suffix: str) -> None:
            for row, quad in _block(tiling):
                code.line(f"sums{row}_{quad} = multiply_add(a{row}{suffix}, b{quad}{suffix}, sums{row}_{quad});")

        def turn(depths: list[Dim]) -> None:
            for number, depth in enumerate(depths):
                for name, read in reads(code.let(code.index(depth), "depth")).items():
                    code.line(f"let {name}_{number} = {read};")
            for number in range(len(depths)):
                add(f"_{number}")

        if tiling.prefetch and isinstance(turns, int) and turns > 1:
            for name, read in reads(code.index(first)).items():
                code.line(f"var {name} = {read};")
            with code.loop("turn", turns, 1):
                ahead = reads(code.let(f"{spacing} * turn + {code.index(first)}", "depth"))
                for name, read in ahead.items():
                    code.line(f"let {name}_next = {read};")
                add("")
                for name in ahead:
                    code.line(f"{name} = {name}_next;")
            add("")
            done: Dim = turns
        else:
            done = turns // tiling.unroll * tiling.unroll
            if done != 0:
                with code.loop("turn", turns // tiling.unroll) as number:
                    turn([spacing * (tiling.unroll * number + each) + first for each in range(tiling.unroll)])
        if done * spacing != self.depth:
            with code.loop("rest", self.depth, done * spacing + first, spacing) as depth:
                turn([depth])


def _usual(size: Dim, guess: int) -> int:
    low, high = bounds(size)
    return max(min(guess, high), low, 1)


def _block(tiling: Tiling) -> list[tuple[int, int]]:
    return list(itertools.product(range(tiling.rows), range(tiling.quads)))


def _merge_slices(code: Printer, tiling: Tiling, vector: str, corner: tuple[Dim, Dim]) -> None:
    """Adds up the slices through the workgroup's memory, a few sums a round, and deals the tile out to be stored."""
    block, team, threads = _block(tiling), tiling.down * tiling.across, tiling.threads
    outputs = len(block) * team
    shares = {f"total{share}": share * threads for share in range(-(-outputs // threads))}
    for name in shares:
        code.line(f"var {name} = {vector}();")
    thread = local(threads, "thread")
    for first in range(0, len(block), _EXCHANGED):
        sums = block[first : first + _EXCHANGED]
        if first:
            code.line("workgroupBarrier();")
        for number, (row, quad) in enumerate(sums):
            code.line(f"partials[{code.index(number * threads + thread)}] = sums{row}_{quad};")
        code.line("workgroupBarrier();")
        for name, offset in shares.items():
            place = offset + thread - first * team
            if -threads < offset - first * team < len(sums) * team:
                with code.only_if((place, less_than(place, len(sums) * team))):
                    start = code.let(
                        code.index((offset + thread) // team * threads - first * threads + thread % team), "i"
                    )
                    with code.loop("part", tiling.slices):
                        code.line(f"{name} += partials[{start} + {team} * part];")
    for name, offset in shares.items():
        with code.only_if((less_than(offset + thread, outputs),)):
            row, quad, down, across = unravel(offset + thread, (tiling.rows, tiling.quads, tiling.down, tiling.across))
            place = corner[0] + tiling.down * row + down, corner[1] + tiling.across * quad + across
            code.line(f"finish(split, batch, {', '.join(map(code.index, place))}, {name});")
