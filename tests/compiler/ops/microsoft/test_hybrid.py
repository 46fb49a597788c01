import numpy as np
import pytest

import ostinato
from tests.compiler.ops.nodes import Weight, check, node
from tests.support import normal, session

X, TAPS = normal(2, 5, 6), Weight(normal(6, 1, 3))


@pytest.mark.parametrize(
    ("x", "past", "attributes"),
    [
        (normal(2, 6, 5), None, {"ndim": 1, "state_window": 0}),
        (normal(2, 6, 1), normal(2, 6, 4), {"dilation": 2, "activation": "silu"}),
        (normal(2, 5, 2, 3), normal(2, 2, 2, 3), {"channels_last": 1}),
    ],
)
def test_causal_convolution(x, past, attributes, provider):
    check(
        "com.microsoft.CausalConvWithState",
        x,
        TAPS,
        Weight(normal(6)),
        past,
        outputs=2,
        provider=provider,
        **attributes,
    )


@pytest.mark.parametrize(
    ("queries", "keys", "values", "rule"),
    [(2, 2, 4, "gated_delta"), (4, 2, 2, "gated"), (1, 2, 2, "delta"), (4, 1, 2, "linear")],
)
def test_linear_attention(queries, keys, values, rule, provider):
    operands = (
        normal(2, 3, 4 * queries),
        normal(2, 3, 4 * keys, seed=1) / 2,
        normal(2, 3, 5 * values),
        normal(2, values, 4, 5),
    )
    gates = -abs(normal(2, 3, values)), abs(normal(2, 3, values, seed=1)) / 2
    heads = {"q_num_heads": queries, "kv_num_heads": values}
    check("com.microsoft.LinearAttention", *operands, *gates, update_rule=rule, outputs=2, provider=provider, **heads)


def test_gates():
    check("com.microsoft.LinearAttentionGate", X * 30, Weight(normal(6)), Weight(normal(6, seed=1)), X, outputs=2)
    check("com.microsoft.GatedAdd", X, X * X, normal(2, 5, 1))
    check("com.microsoft.GatedRMSNorm", X / 100, Weight(normal(3)), X * X)
    check("com.microsoft.GatedRMSNorm", X, Weight(normal(6)), -X, activation="sigmoid", epsilon=0.1)


@pytest.mark.parametrize("attributes", [{"mrope_layout": 0, "scale": 0.5}, {"mrope_layout": 1, "interleaved": 1}])
def test_rotation_by_three_positions(attributes):
    positions, tables = np.random.default_rng(0).integers(0, 9, (3, 2, 5)), map(Weight, normal(2, 9, 6))
    attributes |= {"mrope_section": [3, 2, 1], "num_heads": 2, "rotary_embedding_dim": 12}
    check("com.microsoft.MRotaryEmbedding", normal(2, 5, 32), positions, *tables, **attributes)


def test_a_window_of_states_is_refused_by_name():
    with pytest.raises(ostinato.NotImplemented, match="state_window"):
        session(node("com.microsoft.CausalConvWithState", normal(2, 6, 5), TAPS, outputs=2, state_window=2)[0])
