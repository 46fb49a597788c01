"""Fused attention, with a running softmax.

A workgroup takes a few queries, held four to a vector, and goes through the keys a tile at a time. First each thread
scores one key. Then each adds a slice of the tile's weighted values into one quad of the result.

A few queries on a long cache would leave most of a GPU idle. There the tiles are dealt to several workgroups, and a
second stage merges their sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ostinato._codegen.webgpu.pointwise import store_sums
from ostinato._codegen.webgpu.printer import Printer, Variable
from ostinato._codegen.webgpu.quads import LANES, local, point
from ostinato._codegen.webgpu.shader import Draft, Limits, entry_point
from ostinato._codegen.webgpu.teams import Team
from ostinato._dtypes import DType
from ostinato._ir.dim import Axis, Dim, bounds, ceil_divide, less_than, minimum, product
from ostinato._ir.index import ravel, unravel, volume
from ostinato._ir.kernel import Attention, Buffer, Read
from ostinato._ir.scalar import Accumulator, masked
from ostinato._ir.term import Term, substitute

_THREADS = 128
# The keys are split if they are more than so many, and the queries of all heads no more.
_SHORT_CACHE, _FEW_ROWS = 2 * _THREADS, 256
_MOST_SPLITS = 32
# The peak starts at the lowest finite float, so that a logit of -inf has weight 0 and not NaN.
_LOWEST = "from_bits(0xff7fffffu)"
_WEIGH = """fn weigh(x: vec4<f32>) -> vec4<f32> {
  return vec4(softmax_weight(x.x), softmax_weight(x.y), softmax_weight(x.z), softmax_weight(x.w));
}"""
_FINISH = "fn finish(split: i32, batch: i32, query: i32, quad: i32, weighted: vec4<f32>, peak: f32, total: f32)"


class FusedAttention:
    """A kernel's stages and buffers. Two stages need scratch memory, as buffer number `position`.

    For each split and query, that has the quads of the weighted values, and then one with the peak and the total.
    A thread makes up to `reach` reads before it uses any.
    """

    def __init__(self, kernel: Attention, position: int | None, has_subgroups: bool, reach: int) -> None:
        self.kernel, self.reach, self.team = kernel, reach, Team(_THREADS, _THREADS, 1, has_subgroups)
        self.batch, self.queries, self.keys = volume(kernel.batch), kernel.queries.extent, kernel.keys.extent
        self.quads = -(-bounds(kernel.width.extent)[1] // 4)
        self.rows, self.splits = self.batch * self.queries, minimum(ceil_divide(self.keys, _THREADS), _MOST_SPLITS)
        self.choices = list(self._choices(position is not None))
        size = 4 * (self.quads + 1) * self.splits * minimum(self.rows, _FEW_ROWS)
        is_split = any(is_split for _, is_split, _ in self.choices)
        self.scratch = [Buffer(position, DType.float32, size, False)] if is_split and position else []

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.kernel.buffers, *self.scratch]

    def stages(self) -> list[list[Draft]]:
        drafts = {key: self._attend(*key) for key in dict.fromkeys(choice[:2] for choice in self.choices)}
        stages = [[replace(drafts[count, is_split], limits=limits) for count, is_split, limits in self.choices]]
        if self.scratch:
            merges = {False: Draft.idle(), True: self._merge()}
            stages.append([replace(merges[is_split], limits=limits) for _, is_split, limits in self.choices])
        return stages

    def _choices(self, may_split: bool) -> Iterator[tuple[int, bool, Limits]]:
        """The queries to a workgroup, whether the keys are split, and the sizes that this suits."""
        fewest, most = bounds(self.queries)
        has_cache = self.queries != self.keys
        counts: list[tuple[int, Limits]] = [(1 if most <= 1 else 4 if most <= 64 else 8, ())]
        if has_cache and fewest <= 1 < most:
            counts.insert(0, (1, ((self.queries, 1),)))
        for count, limits in counts:
            if may_split and has_cache and bounds(self.keys)[1] > _SHORT_CACHE and bounds(self.rows)[0] <= _FEW_ROWS:
                if bounds(self.keys)[0] <= _SHORT_CACHE:
                    yield count, False, (*limits, (self.keys, _SHORT_CACHE))
                yield count, True, (*limits, (self.rows, _FEW_ROWS))
            yield count, False, limits

    def _attend(self, count: int, is_split: bool) -> Draft:
        main = _Main(self, count, is_split)
        return Draft.of(main.code, main.groups, [self._keep() if is_split else self._finish, *self._functions])

    @cached_property
    def _functions(self) -> list[str]:
        kernel = self.kernel
        return [
            self._reader("query", kernel.query, kernel.queries, kernel.depth),
            self._reader("key", kernel.key, kernel.keys, kernel.depth),
            self._reader("value", kernel.value, kernel.keys, kernel.width),
            self._score(),
            _WEIGH,
            self.team.function("team_max", "vec4<f32>", "max(a, b)"),
            self.team.function("team_add", "vec4<f32>", "a + b"),
        ]

    def _place(self, **axes: Axis) -> dict[Term, object]:
        """What a function's parameters stand for."""
        batch = point(self.kernel.batch, local(self.batch, "batch"))
        return batch | {axis: local(axis.extent, name) for name, axis in axes.items()}

    def _reader(self, name: str, read: Read, rows: Axis, columns: Axis) -> str:
        code, quad = Printer(), local(ceil_divide(columns.extent, 4), "quad")
        lanes = []
        for column in (4 * quad + lane for lane in range(4)):
            element = substitute(read, self._place(row=rows) | {columns: column})
            lanes.append(masked(element, (less_than(column, columns.extent),)))
        with code.block(f"fn read_{name}(batch: i32, row: i32, quad: i32) -> vec4<f32>"):
            code.return_quad(lanes)
        return code.text

    def _score(self) -> str:
        code, kernel = Printer(), self.kernel
        known = self._place(query=kernel.queries, key=kernel.keys)
        known[Accumulator(DType.float32)] = Variable(DType.float32, "product")
        with code.block("fn score(batch: i32, query: i32, key: i32, product: f32) -> f32"):
            code.line(f"return {code.value(substitute(kernel.score, known))};")
        return code.text

    @cached_property
    def _finish(self) -> str:
        code, kernel = Printer(), self.kernel
        with code.block(_FINISH):
            has_keys = f"{code.index(self.keys)} > 0"
            undefined = "0.0" if kernel.drops_nan else f"select(0.0, from_bits(0x7fc00000u), {has_keys})"
            code.line(f"let sums = select(weighted / total, vec4<f32>({undefined}), is_nan(total) | (total == 0.0));")
            stores = substitute(kernel.stores, self._place(query=kernel.queries))
            store_sums(code, stores, (kernel.width,), DType.float32)
        return code.text

    def _partial(self, code: Printer, split: Dim, quad: Dim) -> str:
        index = split, local(self.batch, "batch"), local(self.queries, "query"), quad
        return code.index(ravel(index, (self.splits, self.batch, self.queries, self.quads + 1)))

    def _keep(self) -> str:
        """A `finish` that leaves the sums for the second stage."""
        code, write, split = Printer(), f"write{self.scratch[0].position}x4", local(self.splits, "split")
        with code.block(_FINISH):
            code.line(f"{write}({self._partial(code, split, local(self.quads, 'quad'))}, weighted);")
            with code.block("if (quad == 0)"):
                code.line(f"{write}({self._partial(code, split, self.quads)}, vec4(peak, total, 0.0, 0.0));")
        return code.text

    def _merge(self) -> Draft:
        code, shape = Printer(), (self.batch, self.queries, self.quads)
        groups = ceil_divide(product(shape), _THREADS)
        with entry_point(code, _THREADS, groups):
            code.line(f"let item = {_THREADS} * group + thread;")
            code.line(f"if (item >= {code.index(product(shape))}) {{ return; }}")
            names = "batch", "query", "quad"
            *_, quad = map(code.declare, names, unravel(local(product(shape), "item"), shape), shape)
            code.line(f"var peak = {_LOWEST};")
            code.line("var weighted = vec4<f32>();")
            code.line("var total = 0.0;")
            with code.loop("first", self.splits, step=self.reach) as first:
                self._merge_some(code, [first + step for step in range(self.reach)], quad)
            code.line("finish(0, batch, query, quad, weighted, peak, total);")
        return Draft.of(code, groups, [self._finish])

    def _merge_some(self, code: Printer, splits: list[Dim], quad: Dim) -> None:
        """Past the last split, it reads that one again and leaves it out."""

        def read(split: Dim, quad: Dim) -> str:
            place = self._partial(code, minimum(split, self.splits - 1), quad)
            return code.let(f"read{self.scratch[0].position}x4({place})")

        parts = [(read(split, self.quads), read(split, quad)) for split in splits]
        for split, (own, weighted) in zip(splits, parts):
            highest = code.let(f"max(peak, {own}.x)", "highest")
            old, new = (code.let(f"softmax_weight({peak} - {highest})", "decay") for peak in ("peak", f"{own}.x"))
            with code.only_if((less_than(split, self.splits),)):
                code.line(f"weighted = {old} * weighted + {new} * {weighted};")
                code.line(f"total = {old} * total + {new} * {own}.y;")
                code.line(f"peak = {highest};")


class _Main:
    """The first stage's `main`, for `count` queries to a workgroup. A single query fills all lanes of its vector.

    The workgroup's array `shelf` holds its queries at first, and its slices' sums at the end.
    """

    def __init__(self, whole: FusedAttention, count: int, is_split: bool) -> None:
        self.whole, self.team, self.code = whole, whole.team, Printer()
        self.vectors = [range(count)[first : first + 4] for first in range(0, count, 4)]
        self.slices = 1 << (_THREADS // max(whole.quads, 1)).bit_length() - 1
        self.depth = -(-bounds(whole.kernel.depth.extent)[1] // 4)
        grid = whole.splits if is_split else 1, whole.batch, ceil_divide(whole.queries, count)
        self.groups, code = product(grid), self.code
        code.line(f"var<workgroup> weights: array<vec4<f32>, {len(self.vectors) * _THREADS}>;")
        code.line(f"var<workgroup> shelf: array<vec4<f32>, {min(count, 4) * _THREADS}>;\n")
        with entry_point(code, _THREADS, self.groups, self.team.shuffles) as (group, thread):
            split, _, tile = map(code.declare, ("split", "batch", "tile"), unravel(group, grid), grid)
            code.declare("quad", thread % whole.quads, whole.quads)
            code.line(f"let slice = thread / {whole.quads};")
            for query in range(count):
                code.declare(f"query{query}", minimum(count * tile + query, whole.queries - 1), whole.queries)
                code.line(f"var weighted{query} = vec4<f32>();")
            for vector in range(len(self.vectors)):
                code.line(f"var peak{vector} = vec4({_LOWEST});")
                code.line(f"var total{vector} = vec4<f32>();")
            self._stage_queries(count, count * tile, thread)
            with code.loop("start", whole.keys, _THREADS * split, _THREADS * (_MOST_SPLITS if is_split else 1)):
                code.line(f"let count = min({code.index(whole.keys)} - start, {_THREADS});")
                self._weigh_keys(count)
                code.line("workgroupBarrier();")
                self._add_values()
                code.line("workgroupBarrier();")
            for vector, queries in enumerate(self.vectors):
                self._merge_slices(vector, queries, whole.queries - count * tile)

    def _stage_queries(self, count: int, first: Dim, thread: Dim) -> None:
        code = self.code
        with code.loop("place", count * self.depth, thread, _THREADS) as place:
            query, quad = minimum(first + place // self.depth, self.whole.queries - 1), place % self.depth
            code.line(f"shelf[{code.index(place)}] = read_query(batch, {code.index(query)}, {code.index(quad)});")
        code.line("workgroupBarrier();")

    def _weigh_keys(self, count: int) -> None:
        code = self.code
        code.line("let key = start + min(thread, count - 1);")
        for query in range(count):
            code.line(f"var product{query} = vec4<f32>();")
        with code.unrolled("turn", self.depth, self.whole.reach) as quads:
            parts = [code.let(f"read_key(batch, key, {code.index(quad)})", "part") for quad in quads]
            for (quad, part), query in itertools.product(zip(quads, parts), range(count)):
                own = f"shelf[{code.index(self.depth * query + quad)}]"
                code.line(f"product{query} = fma({own}, {part}, product{query});")
        for vector, queries in enumerate(self.vectors):
            scores = (code.let(f"score(batch, query{query}, key, dot(product{query}, vec4(1.0)))") for query in queries)
            logits = code.let(f"vec4({', '.join(scores)})", "logits")
            peak = code.let(f"max(peak{vector}, {self.team.call('team_max', logits)})", "highest")
            decay = code.let(f"weigh(peak{vector} - {peak})", "decay")
            weight = code.let(f"select(vec4(0.0), weigh({logits} - {peak}), thread < count)", "weight")
            code.line(f"weights[{vector * _THREADS} + thread] = {weight};")
            code.line(f"peak{vector} = {peak};")
            code.line(f"total{vector} = total{vector} * {decay} + {weight};")
            for query, lane in zip(queries, LANES):
                code.line(f"weighted{query} *= {decay}.{lane};")

    def _add_values(self) -> None:
        code = self.code
        with code.unrolled("turn", _THREADS // self.slices, self.whole.reach) as steps:
            places = [code.let(f"{code.index(self.slices * step)} + slice", "place") for step in steps]
            sources = [code.let(f"min({place}, count - 1)", "source") for place in places]
            values = [code.let(f"read_value(batch, start + {source}, quad)", "value") for source in sources]
            for place, source, value in zip(places, sources, values):
                part = code.let(f"select(vec4(0.0), {value}, {place} < count)", "part")
                for vector, queries in enumerate(self.vectors):
                    weight = code.let(f"weights[{vector * _THREADS} + {source}]", "weight")
                    for query, lane in zip(queries, LANES):
                        code.line(f"weighted{query} = fma(vec4({weight}.{lane}), {part}, weighted{query});")

    def _merge_slices(self, vector: int, queries: range, remaining: Dim) -> None:
        """Adds up the slices for a vector's queries, and stores. `remaining` counts those from the tile's first on."""
        code, quads, first = self.code, self.whole.quads, queries[0]
        for lane, query in enumerate(queries):
            code.line(f"shelf[{lane * _THREADS} + thread] = weighted{query};")
        code.line("workgroupBarrier();")
        totals = code.let(self.team.call("team_add", f"total{vector}"), "totals")
        with code.loop("output", len(queries) * quads, local(_THREADS, "thread"), _THREADS):
            code.line(f"let lane = output / {quads};")
            code.line("var merged = vec4<f32>();")
            code.line(f"let first = {_THREADS} * lane + output % {quads};")
            with code.unrolled("turn", self.slices, self.whole.reach) as parts:
                code.line(f"merged += {' + '.join(f'shelf[first + {code.index(quads * part)}]' for part in parts)};")
            with code.block(f"if ({first} + lane < {code.index(remaining)})"):
                sums = f"merged, peak{vector}[lane], {totals}[lane]"
                code.line(f"finish(split, batch, query{first} + lane, output % {quads}, {sums});")
        code.line("workgroupBarrier();")
