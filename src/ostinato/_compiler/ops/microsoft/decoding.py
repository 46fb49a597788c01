"""The attention of language models, with rotary positions and a cache that holds each row's own number of tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ostinato._compiler.ops.activations import softmax
from ostinato._compiler.ops.attention import (
    merge_heads,
    rotary_embedding,
    scores,
    split_heads,
    unless_all_hidden,
    weighted,
)
from ostinato._compiler.ops.common import chosen, counted, divided, moved_axis, positive, require_shape, shape_of
from ostinato._compiler.ops.gather import gather, looked_up
from ostinato._compiler.ops.microsoft import lowers
from ostinato._compiler.ops.microsoft.caches import Encoding, Step, appended, slid
from ostinato._compiler.ops.normalization import rms_normalization
from ostinato._compiler.ops.slicing import narrowed, split
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph, Unsupported
from ostinato._ir.arithmetic import exp, greater, lesser, tanh, where
from ostinato._ir.scalar import Expr, position, scalar
from ostinato._ir.shape_values import dim_of
from ostinato._ir.tensor import Tensor, constant, full, tabulate
from ostinato._symbolic.constraints import require, require_same, specialize
from ostinato._symbolic.dim import Dim, Shape, at_most


@lowers("RotaryEmbedding")
def rotary_embedding_at(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    turned, length = 2 * specialize(shape_of(cosines, 2, "cos_cache")[1]), shape_of(x, 3, "the input", or_more=True)[-2]
    if 0 < rotary_embedding_dim < turned:
        # onnxruntime reads a table that is too wide as if its rows were as long as they should be.
        turned, rows = rotary_embedding_dim, cosines.shape[0]
        cosines, sines = (
            narrowed(table.reshape([table.size]), 0, 0, rows * (turned // 2)).reshape((rows, turned // 2))
            for table in (cosines, sines)
        )
    require(
        turned - rotary_embedding_dim, f"rotary_embedding_dim is {rotary_embedding_dim}, more than cos_cache covers"
    )
    if positions.rank < 2:
        positions = positions.reshape([require_same(positions.size, 1, "the number of positions and 1")])
        positions = positions + _counting(length).astype(positions.dtype)
    heads = num_heads or specialize(divided(x.shape[-1], turned, "the input's last size") if x.rank == 3 else 0)
    return rotary_embedding(
        x, cosines, sines, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=turned
    )


@lowers("MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A token has positions in time, height and width. Each pair of elements turns by one of the three."""
    times, heights, widths = counted("mrope_section", mrope_section, 3)
    pairs = times + heights + widths
    require_shape(positions, (3, x.shape[0], shape_of(x, 3, "the input", or_more=True)[-2]), "position_ids")
    if rotary_embedding_dim not in (0, 2 * pairs):
        raise InvalidGraph(f"mrope_section adds up to {pairs}, but rotary_embedding_dim is {rotary_embedding_dim}")
    in_turn = [i % 3 if i < 3 * mrope_section[i % 3] else 0 for i in range(pairs)]
    layouts = {0: [0] * times + [1] * heights + [2] * widths, 1: in_turn}
    own = moved_axis(
        gather(positions, constant(np.array(chosen("mrope_layout", mrope_layout, layouts), np.int32))), 0, 2
    )

    def at_positions(table: Tensor) -> Tensor:
        require_shape(table, (shape_of(table, 2, "cos_cache or sin_cache")[0], pairs), "cos_cache or sin_cache")
        return tabulate(
            table.dtype, own.shape, lambda *at: table[looked_up(own[at], table, 0, own.size), at[2]] * scale
        )

    heads = num_heads or specialize(divided(x.shape[-1], 2 * pairs, "the input's last size") if x.rank == 3 else 0)
    tables = at_positions(cosines), at_positions(sines)
    return rotary_embedding(x, *tables, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=2 * pairs)


@lowers("GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if sliding_window_cache and qk_output:
        raise Unsupported("qk_output is not supported together with sliding_window_cache")
    query, key, value = _heads(query, key, value, num_heads, kv_num_heads)
    (batch, _, length, _), total = query.shape, dim_of(total_length)
    require(at_most(length, total), "total_sequence_length is ", total, ", but there are ", length, " new tokens")
    ends = _column(last_places, batch, "seqlens_k") + 1
    starts = greater(ends - (length if query_lengths is None else _column(query_lengths, batch, "query_seqlens")), 0)
    places = starts + _counting(length)
    if query_norm is not None and key_norm is not None:
        query = rms_normalization(query, query_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        key = rms_normalization(key, key_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cosines is None or sines is None:
            raise InvalidGraph("do_rotary needs cos_cache and sin_cache")
        own = places if query_lengths is None else lesser(places, ends - 1)
        rotated_by = own if positions is None else positions
        query, key = (
            rotary_embedding_at(x, rotated_by, cosines, sines, interleaved=rotary_interleaved) for x in (query, key)
        )
    step, update = (
        Step(starts, ends, total, query_lengths is not None),
        partial(slid, window=local_window_size) if sliding_window_cache else appended,
    )
    of_keys = Encoding.of(key, past_key, "k", k_quant_type, kv_cache_bit_width, key_scale)
    of_values = Encoding.of(value, past_value, "v", v_quant_type, kv_cache_bit_width, value_scale)
    keys, values = update(past_key, of_keys.encode(key), step), update(past_value, of_values.encode(value), step)
    if keys.origin is not None:
        places, ends = places - keys.origin, ends - keys.origin
    logits = scores(query, of_keys.decode(keys.visible, key), scale or None)
    logits = softcap * tanh(logits / softcap) if softcap > 0 else logits
    logits = (
        logits
        if bias is None
        else logits + _bias_of_keys(bias, logits.shape, total, keys.origin).stored_as(logits.dtype)
    )
    visible = _hidden(logits, places, ends, causal, local_window_size)
    weights = _weights(visible, sinks, smooth_softmax == 1)
    weights = weights if bias is None else unless_all_hidden(weights, visible)
    y = merge_heads(weighted(weights, of_values.decode(values.visible, value), lambda n: ends[n, 0]))
    return y, keys.present, values.present, (weights if qk_output == 2 else logits).stored_as(y.dtype)


def _heads(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, shared: int) -> list[Tensor]:
    counts = (positive("num_heads", heads), positive("kv_num_heads", shared), shared)
    if key is None or value is None:
        return split(split_heads(query, sum(counts), "the packed input"), axis=1, split=counts, outputs=3)
    return list(map(split_heads, (query, key, value), counts, ("the query", "the key", "the value")))


def _hidden(logits: Tensor, places: Tensor, ends: Tensor, causal: int, window: int) -> Tensor:
    def element(n: Dim, head: Dim, row: Dim, column: Dim) -> Expr:
        visible = places[n, row] >= column if causal else ends[n, 0] > column
        visible = visible & (places[n, row] - column < window) if window > 0 else visible
        return where(visible, logits[n, head, row, column], -math.inf)

    return tabulate(logits.dtype, logits.shape, element)


def _weights(logits: Tensor, sinks: Tensor | None, smooth: bool) -> Tensor:
    """A sink is one more logit for each head, whose weight goes nowhere. A smooth softmax has sinks of 0."""
    if sinks is None and not smooth:
        return softmax(logits)
    sinks = full(logits.dtype, logits.shape[1:2], 0) if sinks is None else sinks.stored_as(logits.dtype)
    require_shape(sinks, logits.shape[1:2], "head_sink")
    sinks = sinks.reshape((sinks.size, 1, 1))
    peak = logits.max(-1)
    powers = exp(logits - peak)
    return powers / (powers.sum(-1) + exp(sinks - peak))


def _bias_of_keys(bias: Tensor, shape: Shape, total: Dim, origin: Tensor | None) -> Tensor:
    """The bias has a column for each position, and the first key is at `origin`."""
    columns = shape_of(bias, 4, "attention_bias")[3]
    require(at_most(total, columns), "attention_bias covers ", columns, " keys, but there are ", total)
    whole = narrowed(bias, 3, 0, total).broadcast_to((*shape[:3], total))
    if origin is None:
        return whole
    return tabulate(bias.dtype, shape, lambda n, h, row, key: whole[n, h, row, position(origin[n, 0] + key, total)])


def _column(counts: Tensor, batch: Dim, name: str) -> Tensor:
    require_same(counts.size, batch, f"the size of {name} and the batch's")
    return counts.reshape((batch, 1)).astype(DType.int32)


def _counting(length: Dim) -> Tensor:
    return tabulate(DType.int32, [length], lambda i: scalar(i, DType.int32))
