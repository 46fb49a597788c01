"""Fused attention, with a running softmax.

A workgroup takes a few queries, held four to a vector, and goes through the keys a tile at a time. First each thread
scores one key. Then each adds a slice of the tile's weighted values into one quad of the result.
"""

from __future__ import annotations

from ostinato._codegen.webgpu.pointwise import store_sums
from ostinato._codegen.webgpu.printer import Printer, Variable
from ostinato._codegen.webgpu.quads import LANES, local, point
from ostinato._codegen.webgpu.shader import Draft, entry_point
from ostinato._codegen.webgpu.teams import Team
from ostinato._dtypes import DType
from ostinato._ir.dim import Axis, Dim, bounds, ceil_divide, less_than, minimum
from ostinato._ir.index import volume
from ostinato._ir.kernel import Attention, Read
from ostinato._ir.scalar import Accumulator, masked
from ostinato._ir.term import Term, substitute

_THREADS = 128
# The peak starts at the lowest finite float, so that a logit of -inf has weight 0 and not NaN.
_LOWEST = "from_bits(0xff7fffffu)"
_WEIGH = """fn weigh(x: vec4<f32>) -> vec4<f32> {
  return vec4(softmax_weight(x.x), softmax_weight(x.y), softmax_weight(x.z), softmax_weight(x.w));
}"""


def attention(kernel: Attention, has_subgroups: bool) -> Draft:
    team = Team(_THREADS, _THREADS, 1, has_subgroups)
    vectors = 2 if bounds(kernel.queries.extent)[1] > 64 else 1
    main, groups = _main(kernel, team, vectors)
    functions = [
        _reader(kernel, "query", kernel.query, kernel.queries, kernel.depth),
        _reader(kernel, "key", kernel.key, kernel.keys, kernel.depth),
        _reader(kernel, "value", kernel.value, kernel.keys, kernel.width),
        _score(kernel),
        _finish(kernel),
        _WEIGH,
        team.function("team_max", "vec4<f32>", "max(a, b)"),
        team.function("team_add", "vec4<f32>", "a + b"),
    ]
    return Draft.of(main, groups, functions)


def _place(kernel: Attention, **axes: Axis) -> dict[Term, object]:
    """What a function's parameters stand for."""
    batch = point(kernel.batch, local(volume(kernel.batch), "batch"))
    return batch | {axis: local(axis.extent, name) for name, axis in axes.items()}


def _reader(kernel: Attention, name: str, read: Read, rows: Axis, columns: Axis) -> str:
    code, quad = Printer(), local(ceil_divide(columns.extent, 4), "quad")
    lanes = []
    for column in (4 * quad + lane for lane in range(4)):
        element = substitute(read, _place(kernel, row=rows) | {columns: column})
        lanes.append(masked(element, (less_than(column, columns.extent),)))
    with code.block(f"fn read_{name}(batch: i32, row: i32, quad: i32) -> vec4<f32>"):
        code.return_quad(lanes)
    return code.text


def _score(kernel: Attention) -> str:
    code, product = Printer(), {Accumulator(DType.float32): Variable(DType.float32, "product")}
    with code.block("fn score(batch: i32, query: i32, key: i32, product: f32) -> f32"):
        logit = substitute(kernel.score, _place(kernel, query=kernel.queries, key=kernel.keys) | product)
        code.line(f"return {code.value(logit)};")
    return code.text


def _finish(kernel: Attention) -> str:
    code = Printer()
    with code.block("fn finish(batch: i32, query: i32, quad: i32, weighted: vec4<f32>, total: f32)"):
        has_keys = f"{code.index(kernel.keys.extent)} > 0"
        undefined = "0.0" if kernel.drops_nan else f"select(0.0, from_bits(0x7fc00000u), {has_keys})"
        code.line(f"let sums = select(weighted / total, vec4<f32>({undefined}), is_nan(total) | (total == 0.0));")
        store_sums(
            code, substitute(kernel.stores, _place(kernel, query=kernel.queries)), (kernel.width,), DType.float32
        )
    return code.text


def _main(kernel: Attention, team: Team, vectors: int) -> tuple[Printer, Dim]:
    code, queries, keys = Printer(), kernel.queries.extent, kernel.keys.extent
    tiles, quads = ceil_divide(queries, 4 * vectors), -(-bounds(kernel.width.extent)[1] // 4)
    groups, slices = volume(kernel.batch) * tiles, _THREADS // max(quads, 1)
    code.line(f"var<workgroup> weights: array<vec4<f32>, {vectors * _THREADS}>;")
    code.line(f"var<workgroup> partials: array<vec4<f32>, {4 * _THREADS}>;\n")
    with entry_point(code, _THREADS, groups, team.shuffles) as (group, thread):
        code.declare("batch", group // tiles, volume(kernel.batch))
        first = 4 * vectors * code.declare("tile", group % tiles, tiles)
        code.declare("quad", thread % quads, quads)
        code.line(f"let slice = thread / {quads};")
        for query in range(4 * vectors):
            code.declare(f"query{query}", minimum(first + query, queries - 1), queries)
            code.line(f"var weighted{query} = vec4<f32>();")
        for vector in range(vectors):
            code.line(f"var peak{vector} = vec4({_LOWEST});")
            code.line(f"var total{vector} = vec4<f32>();")
        with code.loop("start", keys, step=_THREADS):
            code.line(f"let count = min({code.index(keys)} - start, {_THREADS});")
            _weigh_keys(code, kernel, team, vectors)
            code.line("workgroupBarrier();")
            _add_values(code, vectors, slices)
            code.line("workgroupBarrier();")
        for vector in range(vectors):
            _merge_slices(code, team, vector, quads, slices, queries - first)
    return code, groups


def _weigh_keys(code: Printer, kernel: Attention, team: Team, vectors: int) -> None:
    code.line("let key = start + min(thread, count - 1);")
    for query in range(4 * vectors):
        code.line(f"var product{query} = vec4<f32>();")
    with code.loop("depth", ceil_divide(kernel.depth.extent, 4)):
        code.line("let part = read_key(batch, key, depth);")
        for query in range(4 * vectors):
            code.line(f"product{query} = fma(read_query(batch, query{query}, depth), part, product{query});")
    for vector in range(vectors):
        queries = range(4 * vector, 4 * vector + 4)
        scores = (code.let(f"score(batch, query{query}, key, dot(product{query}, vec4(1.0)))") for query in queries)
        logits = code.let(f"vec4({', '.join(scores)})", "logits")
        peak = code.let(f"max(peak{vector}, {team.call('team_max', logits)})", "highest")
        decay = code.let(f"weigh(peak{vector} - {peak})", "decay")
        weight = code.let(f"select(vec4(0.0), weigh({logits} - {peak}), thread < count)", "weight")
        code.line(f"weights[{vector * _THREADS} + thread] = {weight};")
        code.line(f"peak{vector} = {peak};")
        code.line(f"total{vector} = total{vector} * {decay} + {weight};")
        for query, lane in zip(queries, LANES):
            code.line(f"weighted{query} *= {decay}.{lane};")


def _add_values(code: Printer, vectors: int, slices: int) -> None:
    """The loop has a fixed length, so that the driver can unroll it and overlap its reads."""
    with code.loop("turn", -(-_THREADS // slices)):
        code.line(f"let place = {slices} * turn + slice;")
        code.line("let source = min(place, count - 1);")
        code.line("let part = select(vec4(0.0), read_value(batch, start + source, quad), place < count);")
        for vector in range(vectors):
            weight = code.let(f"weights[{vector * _THREADS} + source]", "weight")
            for query, lane in enumerate(LANES, 4 * vector):
                code.line(f"weighted{query} = fma(vec4({weight}.{lane}), part, weighted{query});")


def _merge_slices(code: Printer, team: Team, vector: int, quads: int, slices: int, remaining: Dim) -> None:
    """Adds up the slices for four queries, and stores. `remaining` counts the queries from the tile's first on."""
    for lane in range(4):
        code.line(f"partials[{lane * _THREADS} + thread] = weighted{4 * vector + lane};")
    code.line("workgroupBarrier();")
    totals = code.let(team.call("team_add", f"total{vector}"), "totals")
    with code.loop("output", 4 * quads, local(_THREADS, "thread"), _THREADS):
        code.line(f"let lane = output / {quads};")
        code.line("var merged = vec4<f32>();")
        with code.loop("part", slices):
            code.line(f"merged += partials[{_THREADS} * lane + {quads} * part + output % {quads}];")
        with code.block(f"if ({4 * vector} + lane < {code.index(remaining)})"):
            code.line(f"finish(batch, query{4 * vector} + lane, output % {quads}, merged, {totals}[lane]);")
    code.line("workgroupBarrier();")
