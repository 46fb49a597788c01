"""Attention for many queries, blocked as a product is: each thread scores four queries against four keys.

A workgroup's memory has two halves. For the scores they hold a chunk of the depth of the keys, and of the queries. For
the result they hold a chunk of the values, and the weights. The next chunk is always on its way into registers.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ostinato._codegen.wgsl.attention import LOWEST, THREADS, FusedAttention
from ostinato._codegen.wgsl.printer import Printer
from ostinato._codegen.wgsl.shader import ShaderBody, entry_point
from ostinato._codegen.wgsl.tiling import WORKGROUP_VECTORS
from ostinato._codegen.wgsl.vectorization import LANES
from ostinato._ir.kernel import Attention
from ostinato._symbolic.dim import bounds, ceil_divide, minimum, product
from ostinato._symbolic.index import point_at, stride, unravel
from ostinato._symbolic.term import substitute

_DOWN, _ACROSS = 8, 16
QUERIES, _KEYS = 4 * _DOWN, 4 * _ACROSS
_HALF = WORKGROUP_VECTORS // 2
# The vec4s of the depth in a chunk, and where the threads' greatest logits go, past the chunk of the queries.
_CHUNK = _HALF // _KEYS
_PEAKS = _HALF + _CHUNK * QUERIES

# For each vec4 that a thread stages, its place in the workgroup's memory and its value.
_Moves = list[tuple[str, str]]


def suits(kernel: Attention) -> bool:
    """Narrower values would leave most threads idle, and wider ones take too many registers."""
    return kernel.part is None and 32 < bounds(kernel.width.extent)[1] <= 128 and bounds(kernel.depth.extent)[1] <= 128


def shader(whole: FusedAttention) -> ShaderBody:
    main = _Main(whole)
    return ShaderBody.of(main.code, main.groups, whole.functions)


class _Main:
    """A thread's queries are `down` plus multiples of 8, one in each lane. Its keys and vec4s start at `across`."""

    def __init__(self, whole: FusedAttention) -> None:
        self.whole, self.code = whole, Printer()
        self.depth = -(-bounds(whole.kernel.depth.extent)[1] // 4)
        self.vec4s = range(-(-whole.vec4s // _ACROSS))
        grid = whole.batch, ceil_divide(whole.queries, QUERIES)
        self.groups, code = product(grid), self.code
        code.line(f"var<workgroup> staged: array<vec4<f32>, {WORKGROUP_VECTORS}>;\n")
        with entry_point(code, THREADS, self.groups) as (group, _):
            batch, tile = map(code.declare, ("batch", "tile"), unravel(group, grid), grid)
            at_batch = point_at(batch, whole.kernel.batch)
            self._declare(
                code.index(substitute(whole.keys if whole.kernel.length is None else whole.kernel.length, at_batch))
            )
            if whole.kernel.key_range is None:
                code.line(f"let seen = vec2(0, {code.index(ceil_divide(whole.keys, _KEYS))});")
            else:
                last = minimum(QUERIES * (tile + 1), whole.queries) - 1
                first, end = substitute(whole.kernel.keys_seen_by(QUERIES * tile, last), at_batch)
                # A barrier may be skipped only on a value that the shader's compiler can prove to be uniform.
                with code.block("if (thread == 0)"):
                    ends = ", ".join(f"f32({code.index(each)})" for each in (first // _KEYS, ceil_divide(end, _KEYS)))
                    code.line(f"staged[0] = vec4({ends}, 0.0, 0.0);")
                code.line("let seen = vec2<i32>(workgroupUniformLoad(&staged[0]).xy);")
            self._sweep()
            self._finish()

    def _declare(self, length: str) -> None:
        code, whole = self.code, self.whole
        # Two lanes of each four read the same key, and two the same query, which halves the cost of reading them.
        code.line("let across = (thread & 1) | ((thread >> 1) & 14);")
        code.line("let down = ((thread >> 1) & 1) | ((thread >> 4) & 6);")
        code.line(f"let last_query = {code.index(whole.queries - 1)};")
        code.line(f"let last_key = {code.index(whole.keys - 1)};")
        code.line(f"let valued = min({length}, last_key + 1);")
        code.line(f"let queries = {QUERIES} * tile + down + {_DOWN} * vec4(0, 1, 2, 3);")
        code.line(f"var peak = vec4({LOWEST});")
        code.line("var total = vec4<f32>();")
        for vec4 in self.vec4s:
            for lane in LANES:
                code.line(f"var weighted{vec4}{lane} = vec4<f32>();")

    def _sweep(self) -> None:
        code, keys_in_chunk = self.code, _HALF // (_ACROSS * len(self.vec4s))
        depths, keys = range(0, self.depth, _CHUNK), range(0, _KEYS, keys_in_chunk)
        stages: list[Callable[[str], _Moves]] = [partial(self._depth_moves, first) for first in depths]
        stages += [partial(self._value_moves, first) for first in keys]
        for number in range(len(stages[0]("0"))):
            code.line(f"var moved{number} = vec4<f32>();")
        with code.block("if (seen.x < seen.y)"):
            self._fetch(stages[0](f"{_KEYS} * seen.x"))

        def advance(stage: int) -> None:
            for number, (place, _) in enumerate(stages[stage]("start")):
                code.line(f"staged[{place}] = moved{number};")
            code.line("workgroupBarrier();")
            self._fetch(stages[stage + 1]("start") if stages[stage + 1 :] else stages[0](f"start + {_KEYS}"))

        with code.loop("step", ceil_divide(self.whole.keys, _KEYS)):
            code.line("if (seen.x + step >= seen.y) { break; }")
            code.line(f"let start = {_KEYS} * (seen.x + step);")
            for key in range(4):
                code.line(f"var products{key} = vec4<f32>();")
            for stage, first in enumerate(depths):
                advance(stage)
                self._multiply(min(self.depth - first, _CHUNK))
                if first == depths[-1]:
                    self._score()
                code.line("workgroupBarrier();")
            self._weigh()
            for stage, first in enumerate(keys, len(depths)):
                advance(stage)
                self._add_values(first, keys_in_chunk)
                code.line("workgroupBarrier();")

    def _fetch(self, moves: _Moves) -> None:
        for number, (_, value) in enumerate(moves):
            self.code.line(f"moved{number} = {value};")

    def _depth_moves(self, first: int, start: str) -> _Moves:
        """A row's place is XORed with its depth, which avoids bank conflicts. Past an edge, the last is repeated."""
        kernel, moves = self.whole.kernel, []
        operands = (
            ("key", stride(kernel.key.offset, kernel.keys), _KEYS, start, 0),
            ("query", stride(kernel.query.offset, kernel.queries), QUERIES, f"{QUERIES} * tile", _HALF),
        )
        for name, step, rows, top, base in operands:
            for share in (f"(thread + {each})" for each in range(0, rows * _CHUNK, THREADS)):
                # Neighbouring threads follow the axis that is contiguous in memory.
                row, depth = (
                    (f"{share} % {rows}", f"{share} / {rows}")
                    if step == 1
                    else (f"{share} / {_CHUNK}", f"{share} % {_CHUNK}")
                )
                index = f"min({top} + {row}, last_{name}), min({first} + {depth}, {self.depth - 1})"
                moves.append((f"{base} + {rows} * ({depth}) + (({row}) ^ ({depth}))", f"read_{name}(batch, {index})"))
        return moves

    def _value_moves(self, first: int, start: str) -> _Moves:
        pitch, moves = _ACROSS * len(self.vec4s), []
        for share in range(0, _HALF, THREADS):
            key = f"{start} + {first + share // pitch} + thread / {pitch}"
            value = f"read_value(batch, min({key}, last_key), min(thread % {pitch}, {self.whole.vec4s - 1}))"
            moves.append((f"thread + {share}", f"select(vec4(0.0), {value}, {key} < valued)"))
        return moves

    def _multiply(self, count: int) -> None:
        code = self.code
        for depth in range(count):
            with code.block(""):
                own = f"(down ^ {depth})"
                queries = [code.let(f"staged[{_HALF + QUERIES * depth + _DOWN * i} + {own}]") for i in range(4)]
                for key in range(4):
                    part = code.let(f"staged[{_KEYS * depth + _ACROSS * key} + (across ^ {depth})]")
                    for lane in LANES:
                        column = code.let(f"vec4({', '.join(f'{query}.{lane}' for query in queries)})")
                        code.line(f"products{key} = fma({column}, vec4({part}.{lane}), products{key});")

    def _score(self) -> None:
        code = self.code
        for key in range(4):
            place = f"min(start + across + {_ACROSS * key}, last_key)"
            scores = (f"score(batch, min(queries.{i}, last_query), {place}, products{key}.{i})" for i in LANES)
            code.line(f"let logits{key} = vec4({', '.join(scores)});")
        code.line(f"staged[{_PEAKS} + {_DOWN} * across + down] = max(max(logits0, logits1), max(logits2, logits3));")

    def _weigh(self) -> None:
        code = self.code
        code.line("var highest = peak;")
        with code.loop("other", _ACROSS):
            code.line(f"highest = max(highest, staged[{_PEAKS} + {_DOWN} * other + down]);")
        code.line("let decay = weigh(peak - highest);")
        code.line("peak = highest;")
        code.line("total *= decay;")
        for vec4 in self.vec4s:
            for lane in LANES:
                code.line(f"weighted{vec4}{lane} *= decay.{lane};")
        code.line("workgroupBarrier();")
        for key in range(4):
            place = f"(across + {_ACROSS * key})"
            weight = code.let(f"select(vec4(0.0), weigh(logits{key} - peak), start + {place} <= last_key)", "weight")
            code.line(f"staged[{_HALF} + {_DOWN} * {place} + down] = {weight};")
            code.line(f"total += {weight};")

    def _add_values(self, first: int, count: int) -> None:
        code, pitch = self.code, _ACROSS * len(self.vec4s)
        with code.loop("key", count):
            code.line(f"let weights = staged[{_HALF + _DOWN * first} + {_DOWN} * key + down];")
            for vec4 in self.vec4s:
                part = code.let(f"staged[{pitch} * key + {_ACROSS * vec4} + across]")
                for lane in LANES:
                    code.line(f"weighted{vec4}{lane} = fma(vec4(weights.{lane}), {part}, weighted{vec4}{lane});")

    def _finish(self) -> None:
        code = self.code
        code.line(f"staged[{_DOWN} * across + down] = total;")
        code.line("workgroupBarrier();")
        code.line("total = vec4<f32>();")
        with code.loop("other", _ACROSS):
            code.line(f"total += staged[{_DOWN} * other + down];")
        for vec4 in self.vec4s:
            place = f"across + {_ACROSS * vec4}"
            for lane in LANES:
                with code.block(f"if ((queries.{lane} <= last_query) & ({place} < {self.whole.vec4s}))"):
                    sums = f"weighted{vec4}{lane}, peak.{lane}, total.{lane}"
                    code.line(f"finish(0, batch, queries.{lane}, {place}, {sums});")
