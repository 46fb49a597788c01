"""Mixtures of experts: each token goes through the few feed-forward networks that a router chooses for it.

The tokens are sorted by expert into groups of equal height, and each product is grouped. So only the chosen experts'
weights are read, and no size depends on the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ostinato._compiler.ops.activations import gelu, relu, softmax, swish
from ostinato._compiler.ops.common import (
    along,
    chosen,
    common_type,
    divided,
    one_of,
    positive,
    require_shape,
    shape_of,
    widened,
)
from ostinato._compiler.ops.microsoft import lowers, refuse_inputs
from ostinato._compiler.ops.microsoft.blocks import BlockWeights, rows_of, unpacked
from ostinato._compiler.ops.microsoft.cutlass import unshuffled
from ostinato._compiler.ops.slicing import narrowed
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph, Unsupported
from ostinato._heuristics import GROUPS_PER_EXPERT
from ostinato._ir.arithmetic import clamp, equal, exp, greater, lesser, where
from ostinato._ir.operators import Op
from ostinato._ir.primitives import ArgSort, GroupedMatMul, scan, scatter
from ostinato._ir.scalar import Expr, position, scalar
from ostinato._ir.tensor import Tensor, full, reduce_over, tabulate
from ostinato._symbolic.constraints import decide_same, require, specialize
from ostinato._symbolic.dim import Dim, Shape, at_most, ceil_divide, maximum, minimum, product

INT = DType.int32
# Takes [groups, rows, depth], the expert of each group, and the number of experts.
Projection = Callable[[Tensor, Tensor, int], Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}
# A sparse mixer ignores the logits that are below the greatest by more than this share of their size.
_JITTER = 0.02


@lowers("MoE")
def mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_bias: Tensor | None,
    second: Tensor,
    second_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    common_type(x, first, second, third)
    up, down = partial(_dense, "fc1", first, first_bias), partial(_dense, "fc2", second, second_bias)
    return _mixture(
        x, logits, None, up, down, None if third is None else partial(_dense, "fc3", third, third_bias), **attributes
    )


@lowers("QMoE")
def quantized_mixture_of_experts(
    x: Tensor,
    logits: Tensor,
    *operands: Tensor | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Tensor:
    """The operands are each product's weights, scales and bias, then each one's zero points, and router_weights."""
    if quant_type != "int":
        raise Unsupported(f"quant_type {quant_type!r} is not supported. Export the experts as int4 or int8.")
    refuse_inputs("a global scale or an activation scale", *operands[13:])
    operands = (*operands, *[None] * 13)
    is_prepacked = chosen(
        "weights_prepacked", weights_prepacked, {-1: _looks_prepacked(x, operands), 0: False, 1: True}
    )

    def projection(number: int) -> Projection | None:
        name, (codes, scales, bias) = f"fc{number + 1}", operands[3 * number : 3 * number + 3]
        if (bits := attributes.pop(f"{name}_expert_weight_bits", expert_weight_bits)) == 3:
            raise Unsupported("weights of 3 bits are not supported. Export the experts with 2, 4 or 8.")
        if codes is None or scales is None:
            return None
        if is_prepacked:
            rows = product(shape_of(scales, 2, f"{name}_scales", or_more=True)[:2])
            codes = unshuffled(codes, bits, specialize(divided(8 * codes.size, bits * rows, f"the bits of {name}")))
        return partial(_quantized, name, codes, scales, operands[9 + number], bias, bits, block_size, accuracy_level)

    up, down, other = map(projection, range(3))
    if up is None or down is None or (other is None and operands[6] is not None):
        raise InvalidGraph("it needs the weights of fc1 and fc2, and scales for all its weights")
    return _mixture(x, logits, operands[12], up, down, other, **attributes)


def _looks_prepacked(x: Tensor, operands: Sequence[Tensor | None]) -> bool:
    """By default, the layout is that of the provider which the model was exported for, and no attribute names that.

    An export for CUDA computes in halves, and declares its weights with the depth before the columns.
    """
    pairs = (operands[first : first + 2] for first in (0, 3))
    is_transposed = any(a is not None and b is not None and a.shape[1:2] != b.shape[1:2] for a, b in pairs)
    return is_transposed and x.dtype.itemsize == 2


def _mixture(
    x: Tensor,
    logits: Tensor,
    given_weights: Tensor | None,
    up: Projection,
    down: Projection,
    other: Projection | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Tensor:
    *leading, width = shape_of(x, 2, "the input", or_more=True)
    tokens, experts = x.reshape((product(leading), width)), specialize(shape_of(logits, 2, "router_probs")[1])
    require_shape(logits, (tokens.shape[0], experts), "router_probs")
    require(at_most(positive("k", k), experts), f"k is {k}, but there are only {experts} experts")
    choices = ArgSort(INT, (tokens.shape[0], k), logits, True)
    if use_sparse_mixer:
        weights = _sparsely_mixed(widened(logits), choices)
    else:
        weights = _routing_weights(widened(logits), given_weights, choices, bool(normalize_routing_weights))
    grouped, picks, slots = _dispatched(tokens, choices, experts)
    hidden = _activated(up(grouped, picks, experts), other and other(grouped, picks, experts), **activation)
    results = down(hidden, picks, experts)
    require_shape(results, grouped.shape, "the result of fc2")
    rows = results.reshape((product(grouped.shape[:2]), width))

    def term(index: Shape, choice: Shape) -> Expr:
        token, column = index
        return weights[token, choice[0]] * rows[position(slots[token, choice[0]], rows.shape[0]), column]

    return reduce_over(Op.ADD, x.dtype.compute, tokens.shape, [k], term).stored_as(x.dtype).reshape(x.shape)


def _of_choices(x: Tensor, choices: Tensor) -> Tensor:
    return tabulate(x.dtype, choices.shape, lambda token, j: x[token, position(choices[token, j], x.shape[1])])


def _routing_weights(logits: Tensor, given: Tensor | None, choices: Tensor, normalizes: bool) -> Tensor:
    if given is None:
        return softmax(_of_choices(logits, choices)) if normalizes else _of_choices(softmax(logits), choices)
    require_shape(given, logits.shape, "router_weights")
    weights = _of_choices(widened(given), choices)
    return where(equal(weights.sum(1), 0), 0, weights / weights.sum(1)) if normalizes else weights


def _sparsely_mixed(logits: Tensor, choices: Tensor) -> Tensor:
    """Phi-3.5's weights: each is a softmax among the close rivals of a choice, less the choice before it."""
    one_of("k, with use_sparse_mixer,", choices.shape[1], 2)
    best = _of_choices(logits, choices)

    def power(index: Shape, expert: Shape) -> Expr:
        (token, j), logit = index, logits[index[0], expert[0]]
        is_taken = equal(choices[token, 0], expert[0]) & equal(scalar(j, INT), 1)
        is_far = best[index] - logit > _JITTER * greater(abs(logit), best[index])
        return where(is_taken | is_far, 0, exp(logit - best[index]))

    return 1 / reduce_over(Op.ADD, logits.dtype, choices.shape, logits.shape[1:], power)


def _dispatched(tokens: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens in groups, the expert of each group, and for each choice its row among all groups: a counting sort.

    Each expert's last group may be partly empty, and some groups wholly. Those rows repeat the first token.
    """
    count, k = choices.shape
    height = maximum(ceil_divide(count * k, GROUPS_PER_EXPERT * experts), 1)
    groups = minimum(count * k, (count * k + experts * (height - 1)) // height, (GROUPS_PER_EXPERT + 1) * experts)

    def is_chosen(index: Shape, j: Shape) -> Expr:
        return equal(choices[index[0], j[0]], index[1]).astype(INT)

    takes = reduce_over(Op.ADD, INT, (count, experts), [k], is_chosen)
    taken = scan(takes, Op.ADD, 0)
    filled = (takes.sum(0) + (height - 1)) / height
    ends = scan(filled, Op.ADD, 1)
    picks = reduce_over(Op.ADD, INT, [groups], [experts - 1], lambda group, e: (ends[0, e[0]] <= group[0]).astype(INT))
    slots = _of_choices((ends - filled) * height + taken - 1, choices)

    def placed(token: Dim, j: Dim) -> tuple[list[Dim], Expr, list[Dim]]:
        return [position(slots[token, j], groups * height)], scalar(token, INT), []

    sources = scatter(full(INT, [groups * height], 0), choices.shape, placed)

    def element(group: Dim, row: Dim, i: Dim) -> Expr:
        return tokens[position(sources[group * height + row], count), i]

    return tabulate(tokens.dtype, (groups, height, tokens.shape[1]), element), picks, slots


def _activated(
    first: Tensor,
    second: Tensor | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """`second` is the result of fc3. Without it, a gated activation takes both its operands from `first`."""
    if one_of("activation_type", activation_type, *_ACTIVATIONS, "swiglu", "geglu") in _ACTIVATIONS:
        return _ACTIVATIONS[activation_type](first) * (1 if second is None else second)
    if second is None:
        half = divided(first.shape[2], 2, "the number of rows of fc1's weights")
        step, offset = chosen("swiglu_fusion", swiglu_fusion, {0: (2, 1), 1: (2, 1), 2: (1, half)})
        first, second = along(first, 2, half, lambda i: i * step), along(first, 2, half, lambda i: i * step + offset)
    if activation_type == "geglu":
        return _ACTIVATIONS["gelu"](first) * second
    if swiglu_limit_after_activation:
        gate = lesser(swish(first, alpha=activation_alpha), swiglu_limit)
    else:
        gate = swish(lesser(first, swiglu_limit), alpha=activation_alpha)
    return gate * (clamp(second, -swiglu_limit, swiglu_limit) + activation_beta)


def _dense(name: str, weights: Tensor, bias: Tensor | None, x: Tensor, picks: Tensor, experts: int) -> Tensor:
    """Older models declare the last two sizes of their weights the other way round, over the same elements."""
    depth, (_, columns, last) = x.shape[2], shape_of(weights, 3, f"{name}_experts_weights")
    is_older = not decide_same(last, depth, usually=True)
    require_shape(weights, (experts, depth, last) if is_older else (experts, columns, depth), f"{name}_experts_weights")
    columns = last if is_older else columns
    matrices = weights.reshape((experts, columns, depth)).transpose((0, 2, 1))
    return _with_bias(GroupedMatMul(x.dtype, (*x.shape[:2], columns), x, matrices, picks), bias, picks, experts, name)


def _quantized(
    name: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    bits: int,
    block_size: int,
    level: int,
    x: Tensor,
    picks: Tensor,
    experts: int,
) -> Tensor:
    """Without blocks, each column has one scale, and the zero points of neighbouring columns share a byte."""
    depth, columns = specialize(x.shape[2]), shape_of(scales, 2, f"{name}_scales", or_more=True)[1]
    block = block_size if block_size > 0 and scales.rank > 2 else depth
    rows, blocks = experts * columns, divided(depth, block, f"the depth of {name}")
    if zeros is not None:
        count, length = (rows, blocks) if zeros.rank > 2 else (experts, columns)
        zeros = unpacked(rows_of(zeros, count, ceil_divide(length * bits, 8), f"{name}_zero_points"), bits)
        zeros = rows_of(narrowed(zeros, 1, 0, length), rows, blocks, f"{name}_zero_points")
    codes = rows_of(codes, rows, divided(depth * bits, 8, f"the bits in a row of {name}"), f"{name}_experts_weights")
    weights = BlockWeights(
        codes, rows_of(scales.astype(x.dtype), rows, blocks, f"{name}_scales"), zeros, bits, block, depth
    )
    if not weights.can_stay_packed:
        return _dense(name, weights.dequantized().reshape((experts, columns, depth)), bias, x, picks, experts)
    return _with_bias(weights.multiplying(x, columns, level, picks), bias, picks, experts, name)


def _with_bias(y: Tensor, bias: Tensor | None, picks: Tensor, experts: int, name: str) -> Tensor:
    if bias is None:
        return y
    require_shape(bias, (experts, y.shape[2]), f"{name}_experts_bias")
    return tabulate(
        common_type(y, bias), y.shape, lambda g, row, i: y[g, row, i] + bias[position(picks[g], experts), i]
    )
