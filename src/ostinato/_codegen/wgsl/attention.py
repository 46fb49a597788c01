"""Fused attention, with an online softmax.

A workgroup takes a few queries, held four to a vector, and goes through the keys a tile at a time. First each thread
scores one key. Then each adds a slice of the tile's weighted values into one vec4 of the result. Where the keys are
split, the tiles are assigned to the parts round-robin.
"""

from __future__ import annotations

from ostinato._codegen.backend import Bucket
from ostinato._codegen.wgsl.clusters import Cluster
from ostinato._codegen.wgsl.pointwise import store_sums
from ostinato._codegen.wgsl.printer import Printer, Variable
from ostinato._codegen.wgsl.shader import ShaderBody, entry_point
from ostinato._codegen.wgsl.vectorization import LANES, local
from ostinato._dtypes import DType
from ostinato._ir.kernel import NORM, PEAK, Attention, Read
from ostinato._ir.operators import ZeroedRows
from ostinato._ir.scalar import Accumulator, masked
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Axis, Dim, bounds, ceil_divide, less_than, minimum, product
from ostinato._symbolic.index import point_at, unravel, volume
from ostinato._symbolic.term import Term, substitute

THREADS = 128
# Each thread sums at most one vec4 of the result.
WIDEST = 4 * THREADS
# Up to this many queries, a workgroup takes four. More would share their reads, but leave fewer workgroups.
FEW_QUERIES = 128
# The peak starts at the lowest finite float, so that a logit of -inf has weight 0 and not NaN.
LOWEST = "from_bits(0xff7fffffu)"
_WEIGH = """fn weigh(x: vec4<f32>) -> vec4<f32> {
  return vec4(softmax_weight(x.x), softmax_weight(x.y), softmax_weight(x.z), softmax_weight(x.w));
}"""
_FINISH = "fn finish(split: i32, batch: i32, query: i32, vec4_index: i32, weighted: vec4<f32>, peak: f32, total: f32)"


def queries_per_group(kernel: Attention, bucket: Bucket) -> int:
    """In an encoder a single query has a single key, which is too little work to deserve a shader of its own."""
    has_single = kernel.queries.extent != kernel.keys.extent or kernel.queries.extent == 1
    return 1 if bucket.queries == 1 and has_single else 4 if bucket.queries <= FEW_QUERIES else 8


class FusedAttention:
    """The functions through which `main` reads the operands, scores them and makes its stores."""

    def __init__(self, kernel: Attention, has_subgroups: bool) -> None:
        self.kernel, self.cluster = kernel, Cluster(THREADS, THREADS, 1, has_subgroups)
        self.batch, self.queries, self.keys = volume(kernel.batch), kernel.queries.extent, kernel.keys.extent
        self.vec4s = -(-bounds(kernel.width.extent)[1] // 4)
        self.parts = () if kernel.part is None else (kernel.part,)

    def shader(self, count: int) -> ShaderBody:
        main = _Main(self, count)
        reductions = ("cluster_max", "max(a, b)"), ("cluster_add", "a + b")
        own = [self.cluster.function(name, "vec4<f32>", combined) for name, combined in reductions]
        return ShaderBody.of(main.code, main.groups, [*self.functions, *own])

    @cached_property
    def functions(self) -> list[str]:
        kernel = self.kernel
        return [
            self._finish,
            self._reader("query", kernel.query, kernel.queries, kernel.depth),
            self._reader("key", kernel.key, kernel.keys, kernel.depth),
            self._reader("value", kernel.value, kernel.keys, kernel.width),
            self._score(),
            _WEIGH,
        ]

    def _place(self, **axes: Axis) -> dict[Term, object]:
        """What a function's parameters stand for."""
        batch = point_at(local(self.batch, "batch"), self.kernel.batch)
        return batch | {axis: local(axis.extent, name) for name, axis in axes.items()}

    def _reader(self, name: str, read: Read, rows: Axis, columns: Axis) -> str:
        code, vec4 = Printer(), local(ceil_divide(columns.extent, 4), "vec4_index")
        lanes = []
        for column in (4 * vec4 + lane for lane in range(4)):
            element = substitute(read, self._place(row=rows) | {columns: column})
            lanes.append(masked(element, (less_than(column, columns.extent),)))
        with code.block(f"fn read_{name}(batch: i32, row: i32, vec4_index: i32) -> vec4<f32>"):
            code.return_vec4(lanes)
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
            is_zeroed = {
                ZeroedRows.NONE: f"{code.index(self.keys)} == 0",
                ZeroedRows.MASKED: "!is_nan(total)",
                ZeroedRows.NAN: "true",
            }
            undefined = f"select(from_bits(0x7fc00000u), 0.0, {is_zeroed[kernel.zeroed]})"
            code.line(f"let sums = select(weighted / total, vec4<f32>({undefined}), is_nan(total) | (total == 0.0));")
            place = self._place(query=kernel.queries) | point_at(local(volume(self.parts), "split"), self.parts)
            place |= {PEAK: Variable(DType.float32, "peak"), NORM: Variable(DType.float32, "total")}
            store_sums(code, substitute(kernel.stores, place), (kernel.width,), DType.float32)
            if kernel.statistics:
                with code.block("if (vec4_index == 0)"):
                    code.store(substitute(kernel.statistics, place))
        return code.text


class _Main:
    """The shader's `main`, for `count` queries to a workgroup. A single query fills all lanes of its vector.

    The workgroup's array `staging` holds its queries at first, if they fit, and its slices' sums at the end.
    """

    def __init__(self, whole: FusedAttention, count: int) -> None:
        self.whole, self.cluster, self.code = whole, whole.cluster, Printer()
        self.vectors = [range(count)[first : first + 4] for first in range(0, count, 4)]
        self.slices = THREADS // max(whole.vec4s, 1)
        self.depth = -(-bounds(whole.kernel.depth.extent)[1] // 4)
        self.is_staged = count * self.depth <= min(count, 4) * THREADS
        grid = volume(whole.parts), whole.batch, ceil_divide(whole.queries, count)
        self.groups, code = product(grid), self.code
        code.line(f"var<workgroup> weights: array<vec4<f32>, {len(self.vectors) * THREADS}>;")
        if whole.kernel.key_range is not None:
            code.line("var<workgroup> key_range: vec2<i32>;")
        code.line(f"var<workgroup> staging: array<vec4<f32>, {min(count, 4) * THREADS}>;\n")
        with entry_point(code, THREADS, self.groups, self.cluster.shuffles) as (group, thread):
            split, batch, tile = map(code.declare, ("split", "batch", "tile"), unravel(group, grid), grid)
            code.declare("vec4_index", thread % whole.vec4s, whole.vec4s)
            code.line(f"let slice = thread / {whole.vec4s};")
            own = []
            for query in range(count):
                own.append(
                    code.declare(f"query{query}", minimum(count * tile + query, whole.queries - 1), whole.queries)
                )
                code.line(f"var weighted{query} = vec4<f32>();")
            for vector in range(len(self.vectors)):
                code.line(f"var peak{vector} = vec4({LOWEST});")
                code.line(f"var total{vector} = vec4<f32>();")
            length = whole.keys if whole.kernel.length is None else whole.kernel.length
            code.line(f"let valued = {code.index(substitute(length, point_at(batch, whole.kernel.batch)))};")
            if self.is_staged:
                self._stage_queries(count, count * tile, thread)
            if whole.kernel.key_range is not None:
                self._find_keys(batch, own[0], own[-1])
            with code.loop("start", whole.keys, THREADS * split, THREADS * bounds(grid[0])[1]):
                if whole.kernel.key_range is not None:
                    code.line(f"if ((start + {THREADS} <= seen.x) | (start >= seen.y)) {{ continue; }}")
                code.line(f"let count = min({code.index(whole.keys)} - start, {THREADS});")
                self._weigh_keys(count)
                code.line("workgroupBarrier();")
                self._add_values()
                code.line("workgroupBarrier();")
            for vector, queries in enumerate(self.vectors):
                self._merge_slices(vector, queries, whole.queries - count * tile)

    def _find_keys(self, batch: Dim, first: Dim, last: Dim) -> None:
        """A barrier may be skipped only on a value that the shader's compiler can prove to be uniform."""
        code, kernel = self.code, self.whole.kernel
        with code.block("if (thread == 0)"):
            start, end = map(code.index, substitute(kernel.keys_seen_by(first, last), point_at(batch, kernel.batch)))
            code.line(f"key_range = vec2<i32>({start}, {end});")
        code.line("let seen = workgroupUniformLoad(&key_range);")

    def _stage_queries(self, count: int, first: Dim, thread: Dim) -> None:
        code = self.code
        with code.loop("place", count * self.depth, thread, THREADS) as place:
            query, vec4 = minimum(first + place // self.depth, self.whole.queries - 1), place % self.depth
            code.line(f"staging[{code.index(place)}] = read_query(batch, {code.index(query)}, {code.index(vec4)});")
        code.line("workgroupBarrier();")

    def _weigh_keys(self, count: int) -> None:
        code = self.code
        code.line("let key = start + min(thread, count - 1);")
        for query in range(count):
            code.line(f"var product{query} = vec4<f32>();")
        with code.loop("depth", self.depth):
            code.line("let part = read_key(batch, key, depth);")
            for query in range(count):
                staged, read = f"staging[{self.depth * query} + depth]", f"read_query(batch, query{query}, depth)"
                code.line(f"product{query} = fma({staged if self.is_staged else read}, part, product{query});")
        for vector, queries in enumerate(self.vectors):
            scores = (code.let(f"score(batch, query{query}, key, dot(product{query}, vec4(1.0)))") for query in queries)
            logits = code.let(f"vec4({', '.join(scores)})", "logits")
            peak = code.let(f"max(peak{vector}, {self.cluster.call(code, 'cluster_max', logits)})", "highest")
            decay = code.let(f"weigh(peak{vector} - {peak})", "decay")
            weight = code.let(f"select(vec4(0.0), weigh({logits} - {peak}), thread < count)", "weight")
            code.line(f"weights[{vector * THREADS} + thread] = {weight};")
            code.line(f"peak{vector} = {peak};")
            code.line(f"total{vector} = total{vector} * {decay} + {weight};")
            for query, lane in zip(queries, LANES):
                code.line(f"weighted{query} *= {decay}.{lane};")

    def _add_values(self) -> None:
        """The loop has a fixed length, so that the driver can unroll it and overlap its reads."""
        code = self.code
        with code.loop("iteration", -(-THREADS // self.slices)):
            code.line(f"let place = {self.slices} * iteration + slice;")
            code.line("let source = min(place, count - 1);")
            code.line("let counts = place < min(count, valued - start);")
            code.line("let part = select(vec4(0.0), read_value(batch, start + source, vec4_index), counts);")
            for vector, queries in enumerate(self.vectors):
                weight = code.let(f"weights[{vector * THREADS} + source]", "weight")
                for query, lane in zip(queries, LANES):
                    code.line(f"weighted{query} = fma(vec4({weight}.{lane}), part, weighted{query});")

    def _merge_slices(self, vector: int, queries: range, remaining: Dim) -> None:
        """Adds up the slices for a vector's queries, and stores. `remaining` counts those from the tile's first on."""
        code, vec4s, first = self.code, self.whole.vec4s, queries[0]
        for lane, query in enumerate(queries):
            code.line(f"staging[{lane * THREADS} + thread] = weighted{query};")
        code.line("workgroupBarrier();")
        totals = code.let(self.cluster.call(code, "cluster_add", f"total{vector}"), "totals")
        with code.loop("output", len(queries) * vec4s, local(THREADS, "thread"), THREADS):
            code.line(f"let lane = output / {vec4s};")
            code.line("var merged = vec4<f32>();")
            with code.loop("part", self.slices):
                code.line(f"merged += staging[{THREADS} * lane + {vec4s} * part + output % {vec4s}];")
            with code.block(f"if ({first} + lane < {code.index(remaining)})"):
                sums = f"merged, peak{vector}[lane], {totals}[lane]"
                code.line(f"finish(split, batch, query{first} + lane, output % {vec4s}, {sums});")
        code.line("workgroupBarrier();")
