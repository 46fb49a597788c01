"""The attention of encoders, and of decoders with a plain cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ostinato._compiler.ops.activations import softmax
from ostinato._compiler.ops.attention import merge_heads, scores, split_heads, weighted
from ostinato._compiler.ops.common import one_of, replaced, require_shape, shape_of
from ostinato._compiler.ops.control import taken
from ostinato._compiler.ops.microsoft import lowers
from ostinato._compiler.ops.microsoft.fused import plus
from ostinato._compiler.ops.microsoft.quantized import integer_product_to_float
from ostinato._compiler.ops.products import matrix_product
from ostinato._compiler.ops.shapes import unsqueeze
from ostinato._compiler.ops.slicing import concat, narrowed, split
from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.arithmetic import where
from ostinato._ir.primitives import scatter
from ostinato._ir.scalar import Expr, holds, position, scalar, within
from ostinato._ir.shape_values import dim_of
from ostinato._ir.tensor import Tensor, full, tabulate
from ostinato._symbolic.constraints import current, decide_same, require, require_same
from ostinato._symbolic.dim import Dim, at_most, less_than, maximum, minimum, same


@lowers("Attention")
def self_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    return _after_projection(plus(matrix_product(x, weights), bias), mask, past, attention_bias, **attributes)


@lowers("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    projected = integer_product_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _after_projection(projected, mask, past, None, **attributes)


@lowers("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With `past_length`, the cache has room to spare, and keeps its size."""
    query, key, value = _heads(query, key, value, bias, num_heads)
    past: Dim = 0
    present = key, value
    if past_key is not None and past_value is not None and past_length is not None:
        past, length = dim_of(past_length), key.shape[2]
        present = _written_at(past_key, key, past), _written_at(past_value, value, past)
        key, value = (_of_own_beams(narrowed(cache, 2, 0, past + length), beams, past) for cache in present)
    elif past_key is not None and past_value is not None:
        past = shape_of(past_key, 4, "past_key")[2]
        key, value = present = concat(past_key, key, axis=2), concat(past_value, value, axis=2)
    logits = scores(query, key, scale or None)
    if attention_bias is not None:
        logits += attention_bias.stored_as(logits.dtype).broadcast_to(logits.shape)
    if mask is not None:
        logits += where(_visible(mask, logits), full(logits.dtype, (), 0), mask_filter_value)
    if unidirectional:
        is_earlier = tabulate(DType.bool, logits.shape[2:], lambda row, column: holds([at_most(column, past + row)]))
        logits = where(is_earlier, logits, -math.inf)
    return merge_heads(weighted(softmax(logits), value)), *present, logits.stored_as(query.dtype)


def _written_at(cache: Tensor, new: Tensor, start: Dim) -> Tensor:
    rows, end = shape_of(cache, 4, "the cache")[2], start + new.shape[2]
    require_shape(cache, replaced(new.shape, 2, rows), "the cache")
    require(
        minimum(start, at_most(end, rows)), "past_sequence_length is ", start, ", but the cache has ", rows, " rows"
    )
    return scatter(cache, new.shape, lambda n, head, time, i: ((n, head, start + time, i), new[n, head, time, i], ()))


def _of_own_beams(cache: Tensor, beams: Tensor | None, past: Dim) -> Tensor:
    """Beam search reorders no cache: `beams` says, for each beam and earlier token, which beam has its row."""
    if beams is None or decide_same(width := shape_of(beams, 3, "cache_indirection")[1], 1, usually=False):
        return cache
    require_same(
        beams.shape[0] * width, cache.shape[0], "the number of beams in cache_indirection and the batch's size"
    )
    require(at_most(past, beams.shape[2]), "cache_indirection covers ", beams.shape[2], " tokens, but there are ", past)
    fault = f"{current().subject}: cache_indirection names a beam that does not exist"

    def element(n: Dim, head: Dim, time: Dim, i: Dim) -> Expr:
        beam = within(
            [less_than(time, past)], beams[n // width, n % width, time], scalar(n % width, beams.dtype.compute)
        )
        return cache[n // width * width + position(beam, width, fault), head, time, i]

    return tabulate(cache.dtype, cache.shape, element)


def _after_projection(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    attention_bias: Tensor | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary and past_present_share_buffer are not supported")
    query, key, value = split(projected, axis=2, split=qkv_hidden_sizes, outputs=3)
    past_key, past_value = (None, None) if past is None else (taken(each, 0, 0) for each in split(past, outputs=2))
    y, key, value, _ = multi_head_attention(
        query, key, value, None, mask, attention_bias, past_key, past_value, **attributes
    )
    cached = [key, value] if key.shape == value.shape else [key]
    return y, concat(*(unsqueeze(each, axes=[0]) for each in cached), axis=0)


def _heads(query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int) -> list[Tensor]:
    """Query, key and value as [batch, heads, length, width]. One that arrives in that layout already has its bias."""

    def unpacked(x: Tensor, count: int) -> list[Tensor]:
        shape_of(x, 5, "a packed input")
        return [merge_heads(taken(part, 3, 0).transpose((0, 2, 1, 3))) for part in split(x, axis=3, outputs=count)]

    parts = unpacked(query, 3) if key is None else [query, *unpacked(key, 2)] if value is None else [query, key, value]
    sizes = [x.shape[1] * x.shape[3] if x.rank == 4 else x.shape[-1] for x in parts]
    biases = [None] * 3 if bias is None else split(bias, split=sizes, outputs=3)
    named = zip(parts, biases, ("the query", "the key", "the value"))
    return [x if x.rank == 4 else split_heads(plus(x, own), heads, name) for x, own, name in named]


def _visible(mask: Tensor, logits: Tensor) -> Tensor:
    """A mask has a flag for each key, or for each query and key, or where each row's keys end and perhaps begin."""
    batch, _, queries, keys = logits.shape
    if one_of("the mask's rank", mask.rank, 1, 2, 3) > 1:
        flags = mask.broadcast_to((batch, keys) if mask.rank == 2 else (batch, queries, keys)) > 0
        return unsqueeze(flags, axes=range(1, 5 - mask.rank))
    forms = (same(mask.size, count) for count in (batch, 2 * batch, 3 * batch + 2))
    require(maximum(*forms), "a mask of ", mask.size, " entries does not fit a batch of ", batch)
    has_starts = not decide_same(mask.size, batch, usually=True) and decide_same(mask.size, 2 * batch, usually=True)

    def element(n: Dim, _: Dim, __: Dim, key: Dim) -> Expr:
        return (mask[n] > key) & (mask[batch + n] <= key) if has_starts else mask[n] > key

    return tabulate(DType.bool, (batch, 1, 1, keys), element)
