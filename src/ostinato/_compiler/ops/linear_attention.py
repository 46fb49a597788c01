"""LinearAttention: a matrix of state for each head, which every token updates and then reads."""

from __future__ import annotations

from collections.abc import Sequence

from ostinato._compiler.ops.attention import merge_heads, shared_heads, split_heads
from ostinato._compiler.ops.common import moved_axis, one_of, require_shape
from ostinato._compiler.ops.loops import Iteration, repeat
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.scope import Scope
from ostinato._compiler.ops.slicing import narrowed
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import exp, sqrt
from ostinato._ir.tensor import Tensor, Value, full
from ostinato._symbolic.constraints import decide_same, specialize
from ostinato._symbolic.dim import Symbol


@lowers("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    outputs: int,
    scope: Scope,
) -> list[Tensor]:
    heads, readers = v_num_heads or kv_num_heads, v_num_heads or q_num_heads
    queries = shared_heads(split_heads(query, q_num_heads, "the query"), readers)
    keys = shared_heads(split_heads(key, kv_num_heads, "the key"), heads)
    values = split_heads(value, heads, "the value")
    return attend_linearly(queries, keys, values, past, decay, beta, scale, update_rule, outputs > 2, scope)


def attend_linearly(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    scale: float,
    rule: str,
    keeps_states: bool,
    scope: Scope,
) -> list[Tensor]:
    """Takes operands that are split into heads. Gives the result, the last state, and perhaps every token's state."""
    one_of("update_rule", rule, "linear", "gated", "delta", "gated_delta")
    if ("gated" in rule, "delta" in rule) != (decay is not None, beta is not None):
        raise InvalidGraph(f"only a gated rule takes decay, and only a delta rule beta, but the rule is {rule!r}")
    (batch, readers, length, depth), heads, width = queries.shape, specialize(values.shape[1]), values.shape[3]
    require_shape(keys, (batch, heads, length, depth), "the key's heads")
    require_shape(values, (batch, heads, length, width), "the value's heads")
    past = full(queries.dtype, (batch, heads, depth, width), 0) if past is None else past
    require_shape(past, (batch, heads, depth, width), "past_state")
    decays = None if decay is None else _per_head(decay, heads, "decay").broadcast_to(keys.shape)
    rates = None if beta is None else _per_head(beta, heads, "beta").broadcast_to((batch, heads, length, 1))

    def iteration(inner: Scope, time: Symbol, carried: Sequence[Value]) -> Iteration:
        def row(x: Tensor) -> Tensor:
            return narrowed(inner.capture(x), 2, time, 1).stored_as(DType.float32)

        def column(x: Tensor) -> Tensor:
            return moved_axis(row(x), 2, 3)

        (state,) = carried
        assert isinstance(state, Tensor)
        state = state if decays is None else state * exp(column(decays))
        update = row(values) if rates is None else row(rates) * (row(values) - (state * column(keys)).sum(2))
        state += column(keys) * update
        read = (shared_heads(state, readers) * column(queries)).sum(2).reshape((batch, readers, width))
        return Iteration([state], [read, state] if keeps_states else [read])

    results = repeat(scope, length, [past.stored_as(DType.float32)], iteration)
    present, reads, *states = (result for result in results if isinstance(result, Tensor))
    y = merge_heads(moved_axis(reads, 0, 2)) * (scale or 1 / sqrt(full(DType.float32, (), depth)))
    kept = (present, *(moved_axis(each, 0, 1) for each in states))
    return [y.stored_as(queries.dtype), *(each.stored_as(past.dtype) for each in kept)]


def _per_head(x: Tensor, heads: int, name: str) -> Tensor:
    shared = x.rank == 3 and decide_same(x.shape[2], 1, usually=False)
    return split_heads(x, 1 if shared else heads, name)
