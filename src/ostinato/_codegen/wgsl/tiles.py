"""A contraction's `main`, for one tiling. It reaches memory only through `Operands`' functions and `finish`.

At batch 1 there are too few outputs to occupy a large GPU, so a workgroup's threads also divide the depth among them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ostinato._codegen.wgsl.printer import Printer
from ostinato._codegen.wgsl.shader import entry_point
from ostinato._codegen.wgsl.tiling import WORKGROUP_VECTORS, Tiling
from ostinato._dataclasses import dataclass
from ostinato._symbolic.dim import Dim, bounds, ceil_divide, less_than, minimum, product
from ostinato._symbolic.index import unravel

_SLICES_PER_ITERATION = 16


@dataclass(frozen=True)
class Problem:
    """The columns and the depth are counted in vec4s, whose type is `vector`. The grains are those of `Operands`."""

    vector: str
    batch: Dim
    rows: Dim
    vec4s: Dim
    depth: Dim
    grain: int
    block_grain: int


@dataclass(frozen=True)
class _Move:
    """A vector that a thread stages in workgroup memory in each iteration. `read` has a placeholder for its depth."""

    name: str
    read: str
    per_vec4: int
    depth: Dim
    place: Dim


class Tile:
    def __init__(self, problem: Problem, tiling: Tiling) -> None:
        self.problem, self.tiling, self.code = problem, tiling, Printer()
        self.block = list(itertools.product(range(tiling.rows), range(tiling.vec4s)))
        self.exchanged = min(len(self.block), WORKGROUP_VECTORS // tiling.threads)
        tiles = ceil_divide(problem.rows, tiling.height), ceil_divide(problem.vec4s, tiling.width)
        grid, threads = (tiling.splits, problem.batch, *tiles), (tiling.slices, tiling.down, tiling.across)
        self.groups, code = product(grid), self.code
        if vectors := max(tiling.staged_vectors, self.exchanged * tiling.threads * (tiling.slices > 1)):
            code.line(f"var<workgroup> tile: array<{problem.vector}, {vectors}>;\n")
        with entry_point(code, tiling.threads, self.groups) as (group, self.thread):
            names = "split", "batch", "row_tile", "column_tile"
            self.split, _, row_tile, column_tile = map(code.declare, names, unravel(group, grid), grid)
            self.top, self.start = tiling.height * row_tile, tiling.width * column_tile
            names_within = "slice", "down", "across"
            self.slice, self.down, self.across = map(code.declare, names_within, unravel(self.thread, threads), threads)
            self._body()

    def _body(self) -> None:
        for row, vec4 in self.block:
            self.code.line(f"var sums{row}_{vec4} = {self.problem.vector}();")
        if self.tiling.staged:
            self._sum_staged()
        else:
            self._sum_directly()
        if self.tiling.slices > 1:
            self._merge_slices()
            return
        for row, vec4 in self.block:
            self._finish(f"sums{row}_{vec4}", row, vec4, self.down, self.across)

    def _left(self, number: int, row: Dim) -> str:
        """Past an edge, a thread repeats the last row or vec4, and `finish` drops its sums."""
        self.code.declare(f"row{number}", minimum(self.top + row, self.problem.rows - 1), self.problem.rows)
        self.code.line(f"let place{number} = locate(batch, row{number});")
        return f"left(batch, row{number}, place{number}, {{}})"

    def _right(self, function: str, number: int, vec4: Dim) -> str:
        self.code.declare(f"vec4_index{number}", minimum(self.start + vec4, self.problem.vec4s - 1), self.problem.vec4s)
        return f"{function}(batch, {{}}, vec4_index{number})"

    def _multiply(self, lefts: list[str], rights: list[list[str]]) -> None:
        """Accumulates one vec4 of the depth. `rights` has its four steps for each vec4 of the columns."""
        code = self.code
        lefts = [code.let(left, "a") for left in lefts]
        blocks = [code.let(f"array({', '.join(steps)})", "b") for steps in rights]
        for row, vec4 in self.block:
            code.line(f"sums{row}_{vec4} = multiply_add({lefts[row]}, {blocks[vec4]}, sums{row}_{vec4});")

    def _sum_directly(self) -> None:
        code, tiling, grain = self.code, self.tiling, self.problem.grain
        lefts = [self._left(row, tiling.down * row + self.down) for row in range(tiling.rows)]
        rights = [self._right("right_run", vec4, tiling.across * vec4 + self.across) for vec4 in range(tiling.vec4s)]
        # Several rows share the work of scaling each weight.
        by_blocks = self.problem.block_grain and tiling.rows == 1
        spacing, first = tiling.slices * tiling.splits, tiling.slices * self.split + self.slice
        runs = self.problem.depth // (self.problem.block_grain if by_blocks else grain)

        def add(run: Dim) -> None:
            if by_blocks:
                for vec4 in range(tiling.vec4s):
                    code.line(f"sums0_{vec4} += block_sums(batch, row0, place0, {code.index(run)}, vec4_index{vec4});")
                return
            weights = [code.let(right.format(code.index(run)), "run") for right in rights]
            for part in range(grain):
                steps = [[f"{each}[{4 * part + step}]" for step in range(4)] for each in weights]
                self._multiply([left.format(code.index(grain * run + part)) for left in lefts], steps)

        # A driver unrolls a loop only if its trip count is the same for all threads.
        if runs // spacing != 0:
            with code.loop("iteration", runs // spacing) as iteration:
                add(spacing * iteration + first)
        if runs % spacing != 0:
            with code.only_if((less_than(first, runs % spacing),)):
                add(runs - runs % spacing + first)

    def _sum_staged(self) -> None:
        """Double buffering: sums one span of the depth from workgroup memory while the next loads into registers."""
        code, tiling = self.code, self.tiling
        span, moves = tiling.staged * tiling.slices, list(self._moves())
        iterations = ceil_divide(self.problem.depth, span * tiling.splits)
        for move in moves:
            code.line(f"var {move.name} = {self.problem.vector}();")
        with code.only_if((iterations - 1,)):
            self._fetch(moves, 0)
        with code.loop("iteration", iterations) as iteration:
            for move in moves:
                code.line(f"tile[{code.index(move.place)}] = {move.name};")
            code.line("workgroupBarrier();")
            with code.only_if((less_than(iteration + 1, iterations),)):
                self._fetch(moves, iteration + 1)
            for own in range(tiling.staged):
                self._multiply_staged(tiling.slices * own + self.slice)
            code.line("workgroupBarrier();")

    def _left_place(self, depth: Dim, row: Dim) -> Dim:
        return depth * (self.tiling.height + 1) + row

    def _right_place(self, step: Dim, vec4: Dim) -> Dim:
        return self._left_place(self.tiling.staged * self.tiling.slices, 0) + step * self.tiling.width + vec4

    def _moves(self) -> Iterator[_Move]:
        tiling, span = self.tiling, self.tiling.staged * self.tiling.slices

        def shares(count: int) -> list[Dim]:
            return [minimum(first + self.thread, count - 1) for first in range(0, count, tiling.threads)]

        for number, share in enumerate(shares(tiling.height * span)):
            row, depth = share // span, share % span
            yield _Move(f"left{number}", self._left(number, row), 1, depth, self._left_place(depth, row))
        for number, share in enumerate(shares(4 * span * tiling.width)):
            step, vec4 = share // tiling.width, share % tiling.width
            yield _Move(f"right{number}", self._right("right", number, vec4), 4, step, self._right_place(step, vec4))

    def _fetch(self, moves: list[_Move], iteration: Dim) -> None:
        code, tiling, span = self.code, self.tiling, self.tiling.staged * self.tiling.slices
        for move in moves:
            depth = move.per_vec4 * span * (iteration * tiling.splits + self.split) + move.depth
            read, end = move.read.format(code.index(depth)), move.per_vec4 * self.problem.depth
            if self.problem.depth % (span * tiling.splits) != 0:
                inside = f"{code.index(depth)} < {code.index(end)}"
                read = move.read.format(f"min({code.index(depth)}, {code.index(end - 1)})")
                read = f"select({self.problem.vector}(), {read}, {inside})"
            code.line(f"{move.name} = {read};")

    def _multiply_staged(self, depth: Dim) -> None:
        index, tiling = self.code.index, self.tiling
        lefts = [self._left_place(depth, tiling.down * row + self.down) for row in range(tiling.rows)]
        vec4s = [tiling.across * vec4 + self.across for vec4 in range(tiling.vec4s)]
        rights = [[f"tile[{index(self._right_place(4 * depth + step, vec4))}]" for step in range(4)] for vec4 in vec4s]
        self._multiply([f"tile[{index(place)}]" for place in lefts], rights)

    def _merge_slices(self) -> None:
        """Adds up the slices, a few sums at a time, and spreads the tile's outputs over all the threads to store."""
        code, tiling = self.code, self.tiling
        shape = tiling.rows, tiling.vec4s, tiling.down, tiling.across
        outputs = {
            f"total{first}": first + self.thread for first in range(0, tiling.height * tiling.width, tiling.threads)
        }
        for name in outputs:
            code.line(f"var {name} = {self.problem.vector}();")
        for first in range(0, len(self.block), self.exchanged):
            sums = self.block[first : first + self.exchanged]
            if first:
                code.line("workgroupBarrier();")
            for number, (row, vec4) in enumerate(sums):
                code.line(f"tile[{code.index(number * tiling.threads + self.thread)}] = sums{row}_{vec4};")
            code.line("workgroupBarrier();")
            for name, output in outputs.items():
                self._add_slices(name, output - first * tiling.down * tiling.across, len(sums))
        for name, output in outputs.items():
            with code.only_if((less_than(output, product(shape)),)):
                self._finish(name, *unravel(output, shape))

    def _add_slices(self, name: str, output: Dim, count: int) -> None:
        """`output` is counted from the first of this exchange, to which each thread has written `count` sums."""
        code, threads = self.code, self.tiling.down * self.tiling.across
        if bounds(output)[1] >= 0 and bounds(output)[0] < count * threads:
            with code.only_if((output, less_than(output, count * threads))):
                number = code.declare(code.fresh("number"), output // threads, count)
                first = number * self.tiling.threads + output % threads
                length = min(self.tiling.slices, _SLICES_PER_ITERATION)
                with code.loop("iteration", self.tiling.slices // length) as iteration:
                    places = (first + threads * (length * iteration + part) for part in range(length))
                    code.line(f"{name} += {' + '.join(f'tile[{code.index(place)}]' for place in places)};")

    def _finish(self, sums: str, row: Dim, vec4: Dim, down: Dim, across: Dim) -> None:
        place = self.top + self.tiling.down * row + down, self.start + self.tiling.across * vec4 + across
        self.code.line(f"finish(split, batch, {', '.join(map(self.code.index, place))}, {sums});")
