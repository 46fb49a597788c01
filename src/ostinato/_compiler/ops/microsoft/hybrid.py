"""The layers that hybrid language models have in place of attention: short convolutions, linear attention and gates."""

from __future__ import annotations

from typing import Any

from ostinato._compiler.ops.activations import sigmoid, softplus, swish
from ostinato._compiler.ops.attention import shared_heads, split_heads
from ostinato._compiler.ops.common import chosen, divided, moved_axis, require_shape, shape_of, widened
from ostinato._compiler.ops.convolution import causal_conv
from ostinato._compiler.ops.linear_attention import attend_linearly
from ostinato._compiler.ops.microsoft import lowers, refuse_inputs, require_defaults
from ostinato._compiler.ops.normalization import rms_normalization
from ostinato._compiler.ops.scope import Scope
from ostinato._ir.tensor import Tensor
from ostinato._symbolic.constraints import specialize
from ostinato._symbolic.dim import product

_CUDA_ONLY = ("input_channel_offset", "input_channels", "state_length", "state_update_capacity")
_GATES = {"silu": swish, "swish": swish, "sigmoid": sigmoid}


@lowers("CausalConvWithState")
def causal_convolution(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    require_defaults(others, ndim=1, state_channels_last=-1, state_window=0, **dict.fromkeys(_CUDA_ONLY, 0))
    if not channels_last:
        return causal_conv(x, filters, bias, past, activation=activation, dilation=dilation)

    def channels_first(each: Tensor) -> Tensor:
        batch, length, *channels = shape_of(each, 3, "the input or its state", or_more=True)
        return moved_axis(each.reshape((batch, length, product(channels))), 1, 2)

    past = None if past is None else channels_first(past)
    results = causal_conv(channels_first(x), filters, bias, past, activation=activation, dilation=dilation)
    y, present = (moved_axis(each, 2, 1).reshape((x.shape[0], each.shape[2], *x.shape[2:])) for each in results)
    return y, present


@lowers("LinearAttention")
def linear_attention_of_any_heads(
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
    state_window: int = 0,
    update_rule: str = "gated_delta",
    scope: Scope,
) -> list[Tensor]:
    """`kv_num_heads` counts the values' heads. The keys may have fewer, and the queries fewer or more."""
    require_defaults({"state_window": state_window}, state_window=0)
    queries = split_heads(query, q_num_heads, "the query")
    key_heads = specialize(divided(shape_of(key, 3, "the key")[2], queries.shape[3], "the last size of the key"))
    keys, values = split_heads(key, key_heads, "the key"), split_heads(value, kv_num_heads, "the value")
    heads = shared_heads(queries, max(q_num_heads, kv_num_heads)), shared_heads(keys, kv_num_heads), values
    decay, beta = (gate if rule in update_rule else None for gate, rule in ((decay, "gated"), (beta, "delta")))
    return attend_linearly(*heads, past, decay, beta, scale, update_rule, False, scope)


@lowers("LinearAttentionGate")
def decay_and_rate(a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None) -> list[Tensor]:
    decay = (scale * softplus(widened(a) + bias)).stored_as(a.dtype)
    return [decay] if b is None else [decay, sigmoid(b)]


@lowers("GatedRMSNorm")
def gated_rms_normalization(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Normalises each head of the last axis, whose width is that of `scale`."""
    require_shape(gate, x.shape, "the gate")
    (width,), opened = shape_of(scale, 1, "the scale"), chosen("activation", activation, _GATES)(gate)
    heads = x.reshape((*x.shape[:-1], divided(x.shape[-1], width, "the input's last size"), width))
    return (rms_normalization(heads, scale, epsilon=epsilon) * opened.reshape(heads.shape)).reshape(x.shape)


@lowers("GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, projection: Tensor | None = None) -> Tensor:
    refuse_inputs("gate_weight", projection)
    require_shape(y, x.shape, "Y")
    require_shape(gate, (*x.shape[:-1], 1), "the gate")
    return x + y * gate
