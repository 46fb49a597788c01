"""Attention, decomposed as exporters write it, so that `match_attention` finds both with one pattern."""

from __future__ import annotations

import math
from collections.abc import Callable

from ostinato._compiler.ops.activations import softmax
from ostinato._compiler.ops.common import (
    along,
    common_type,
    divided,
    element_type,
    one_of,
    positive,
    require_shape,
    shape_of,
)
from ostinato._compiler.ops.gather import gather
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.scope import Subgraph
from ostinato._compiler.ops.slicing import concat, pad
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import clamp, equal, sqrt, tanh, where
from ostinato._ir.primitives import matmul
from ostinato._ir.scalar import TRUE, Expr, holds, position, scalar, within
from ostinato._ir.tensor import Tensor, full, tabulate
from ostinato._symbolic.constraints import decide_same, require, require_same
from ostinato._symbolic.dim import MAX_SIZE, Dim, at_most, less_than


def split_heads(x: Tensor, heads: int, name: str) -> Tensor:
    """From [batch, length, heads * width] to [batch, heads, length, width]."""
    batch, length, hidden = shape_of(x, 3, name)
    width = divided(hidden, positive(f"the number of heads of {name}", heads), f"the last size of {name}")
    return x.reshape((batch, length, heads, width)).transpose((0, 2, 1, 3))


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.transpose((0, 2, 1, 3)).reshape((batch, length, heads * width))


def shared_heads(x: Tensor, heads: Dim) -> Tensor:
    """Repeats each key or value head for its group of query heads, as in grouped-query attention."""
    if decide_same(x.shape[1], heads, usually=True):
        return x
    group = divided(heads, x.shape[1], "the number of heads")
    return along(x, 1, heads, lambda head: head // group)


def scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    """`query @ key.T * scale` for each head, in the compute type, since the product may overflow float16."""
    dtype = common_type(query, key).compute
    require_same(shape_of(query, 4, "the query")[0], shape_of(key, 4, "the key")[0], "the batch sizes")
    products = matmul(query, shared_heads(key, query.shape[1]).transpose((0, 1, 3, 2)), dtype)
    return products * (1 / sqrt(full(dtype, (), query.shape[3])) if scale is None else scale)


def weighted(weights: Tensor, value: Tensor, length: Callable[[Dim], Expr] | None = None) -> Tensor:
    """If a `length` is given, sequence `n` uses only the first `length(n)` values."""
    shape_of(value, 4, "the value")
    value = shared_heads(value, weights.shape[1])
    return matmul(weights.stored_as(value.dtype), value if length is None else _truncated(value, length))


def _truncated(cache: Tensor, length: Callable[[Dim], Expr]) -> Tensor:
    """The cache with zeros from row `length(n)` on. What lies there may be NaN, which a weight of 0 would not hide."""
    rows = cache.shape[2]

    def element(n: Dim, head: Dim, row: Dim, i: Dim) -> Expr:
        used = position(clamp(length(n), 0, rows), rows + 1)
        return where(holds([less_than(row, used)]), cache[n, head, row, i], 0)

    return tabulate(cache.dtype, cache.shape, element)


@lowers("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    packed = query.rank == 3
    if packed:
        query = split_heads(query, q_num_heads, "Q")
        key, value = split_heads(key, kv_num_heads, "K"), split_heads(value, kv_num_heads, "V")
    past: Dim = 0
    if past_key is not None and past_value is not None:
        past = shape_of(past_key, 4, "past_key")[2]
        key, value = concat(past_key, key, axis=2), concat(past_value, value, axis=2)
    elif past_key is not past_value:
        raise InvalidGraph("past_key and past_value must be given together")
    raw = scores(query, key, scale)
    capped = softcap * tanh(raw / softcap) if softcap > 0 else raw
    biased = capped if mask is None else _masked(capped, mask)
    biased = _windowed(biased, past, lengths, left_window_size, 0 if is_causal else right_window_size)
    weights = softmax(biased)
    if mask is not None or lengths is not None or left_window_size >= 0:
        weights = unless_all_hidden(weights, biased)
    length = None if lengths is None else lambda n: lengths[n].astype(DType.int32)
    y = weighted(weights, value, length).stored_as(query.dtype)
    shown = (raw, capped, biased, weights)[one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)]
    return merge_heads(y) if packed else y, key, value, shown.stored_as(query.dtype)


def unless_all_hidden(weights: Tensor, logits: Tensor) -> Tensor:
    """A query that sees no key gets weights of 0, where a softmax gives NaN."""
    return where(equal(logits.max(-1), -math.inf), 0, weights)


def _masked(logits: Tensor, mask: Tensor) -> Tensor:
    """A mask that is too short hides the keys that it does not reach."""
    selects = mask.dtype is DType.bool
    mask = mask if selects else mask.astype(logits.dtype)
    if mask.rank and not decide_same(mask.shape[-1], logits.shape[-1], usually=True):
        missing = logits.shape[-1] - mask.shape[-1]
        require(missing, "the mask covers ", mask.shape[-1], " keys, but there are only ", logits.shape[-1])
        mask = pad(mask, pads=[*[0] * (2 * mask.rank - 1), missing], value=0 if selects else -math.inf)
    mask = mask.broadcast_to(logits.shape)
    return where(mask, logits, -math.inf) if selects else logits + mask


def _windowed(logits: Tensor, past: Dim, lengths: Tensor | None, left: int, right: int) -> Tensor:
    """Masks padding, and keys further than `left` or `right` from their query. A negative window is unlimited."""
    if lengths is not None:
        require_shape(lengths, logits.shape[:1], "nonpad_kv_seqlen")

    def element(n: Dim, head: Dim, row: Dim, column: Dim) -> Expr:
        visible, ahead = TRUE, scalar(column - row - past, DType.int32)
        if lengths is not None:
            length = lengths[n].astype(DType.int32)
            visible, ahead = length > column, ahead + logits.shape[2] - length
        for reach, distance in ((left, -ahead), (right, ahead)):
            visible &= distance <= reach if 0 <= reach <= MAX_SIZE else TRUE
        return where(visible, logits[n, head, row, column], -math.inf)

    return tabulate(logits.dtype, logits.shape, element)


@lowers("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    def modified(x: Tensor, modifier: Subgraph | None) -> Tensor:
        results = [x] if modifier is None else modifier.inline(x)
        if len(results) != 1 or not isinstance(results[0], Tensor):
            raise InvalidGraph("a modifier must give one tensor")
        return results[0].broadcast_to(x.shape)

    logits = scores(query, key, scale)
    logits = logits if softmax_precision is None else logits.stored_as(element_type(softmax_precision))
    return weighted(modified(softmax(modified(logits, score_mod)), prob_mod), value)


@lowers("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads, "the input") if x.rank == 3 else x
    batch, _, length, width = shape_of(heads, 4, "the input")
    turned = rotary_embedding_dim or width
    require(at_most(turned, width), "rotary_embedding_dim is ", turned, ", but a head has only ", width, " elements")
    pairs = divided(turned, 2, "the number of rotated elements")
    if positions is not None:
        cosines, sines = gather(cosines, positions), gather(sines, positions)
    cosines, sines = (table.broadcast_to((batch, length, pairs)) for table in (cosines, sines))

    def element(n: Dim, head: Dim, time: Dim, i: Dim) -> Expr:
        pair, second = (i // 2, i % 2) if interleaved else (i % pairs, i // pairs)
        own = heads[n, head, time, i]
        partner = heads[n, head, time, i + (1 - 2 * second) * (1 if interleaved else pairs)]
        rotated = own * cosines[n, time, pair] + partner * sines[n, time, pair] * (2 * second - 1)
        return within([less_than(i, turned)], rotated, own)

    y = tabulate(common_type(x, cosines, sines), heads.shape, element)
    return merge_heads(y) if x.rank == 3 else y
