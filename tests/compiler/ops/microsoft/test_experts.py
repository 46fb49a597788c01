import numpy as np
import pytest

import ostinato
from ostinato._compiler.pipeline import compile_model
from ostinato._devices.cpu import target_for
from ostinato._onnx.reader import read_model
from tests.compiler.ops.nodes import Weight, integers, node
from tests.support import agree, assert_close, normal, reference, session

EXPERTS, WIDTH, INNER = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}
UP, GATED_UP, DOWN = (normal(EXPERTS, *shape) / 6 for shape in ((INNER, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER)))


def tokens(count):
    return normal(1, count, WIDTH), normal(count, EXPERTS)


def feeds(*counts):
    return [dict(zip(("x0", "x1"), tokens(count))) for count in counts]


def dense(*weights, **attributes):
    given = (None if each is None else Weight(each) for each in weights)
    return node("com.microsoft.MoE", *tokens(3), *given, **attributes)[0]


def quantized(bits, block, has_zeros=False, router_weights=None, **attributes):
    operands, zeros = [], []
    for columns, depth in (2 * INNER, WIDTH), (WIDTH, INNER):
        shape = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
        codes = integers(np.uint8, EXPERTS, columns, depth * bits // 8)
        operands += map(Weight, (codes, normal(*shape) / 2 ** (bits + 1), normal(EXPERTS, columns, seed=1)))
        zeros.append(Weight(integers(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8))) if has_zeros else None)
    inputs = *tokens(3), *operands, None, None, None, *zeros, None, router_weights
    attributes |= {"block_size": block} if block else {}
    return node("com.microsoft.QMoE", *inputs, expert_weight_bits=bits, **{"k": 2} | SWIGLU | attributes)


def test_any_number_of_tokens_shares_a_plan(provider):
    biases = normal(EXPERTS, 2 * INNER), normal(EXPERTS, WIDTH)
    model = dense(GATED_UP, biases[0], DOWN, biases[1], k=2, normalize_routing_weights=1, swiglu_limit=1.5, **SWIGLU)
    lopsided = feeds(70)[0] | {"x1": np.tile(normal(EXPERTS), (70, 1))}
    ours = agree(model, *feeds(1), provider=provider)
    compiles = ours.stats()["compiles"]
    for feed in *feeds(10, 11, 150), lopsided:
        assert_close(ours.run(None, feed), reference(model).run(None, feed))
    assert ours.run(None, feeds(0)[0])[0].shape == (1, 0, WIDTH)
    assert ours.stats()["compiles"] == compiles


def test_experts_of_float16(provider):
    def mixture(dtype):
        x, logits, up, down = (each.astype(np.float16).astype(dtype) for each in (*tokens(40), UP, DOWN))
        return node("com.microsoft.MoE", x, logits, Weight(up), None, Weight(down), k=2)

    (model, feed), (wide, wide_feed) = mixture(np.float16), mixture(np.float32)
    assert_close(session(model, provider).run(None, feed)[0].astype("f"), reference(wide).run(None, wide_feed)[0], 2e-3)


@pytest.mark.parametrize(("activation", "k"), [("relu", 1), ("gelu", 3), ("silu", EXPERTS), ("identity", 2)])
def test_activations(activation, k):
    agree(dense(UP, None, DOWN, k=k, activation_type=activation), *feeds(9))


def test_weights_that_are_fed_or_declared_the_older_way():
    agree(*node("com.microsoft.MoE", *tokens(4), UP, None, DOWN, k=2))
    agree(dense(UP.reshape(DOWN.shape), None, DOWN.reshape(UP.shape), k=2), *feeds(4))


@pytest.mark.parametrize("wrong", [{"x1": normal(3, 2 * EXPERTS)}, {"x0": normal(1, 3, WIDTH // 2)}])
def test_inputs_must_fit_the_weights(wrong):
    for model in dense(UP, None, DOWN), quantized(4, 16)[0]:
        with pytest.raises(ostinato.InvalidArgument, match="fc1"):
            session(model).run(None, feeds(3)[0] | wrong)


def test_a_gate_may_be_interleaved_concatenated_or_apart():
    gate, linear = GATED_UP[:, 0::2], GATED_UP[:, 1::2]
    options = {"activation_type": "swiglu", "k": 2}
    expected = agree(dense(GATED_UP, None, DOWN, swiglu_fusion=1, **options), *feeds(6)).run(None, *feeds(6))
    for model in (
        dense(np.concatenate([gate, linear], 1), None, DOWN, swiglu_fusion=2, **options),
        dense(gate, None, DOWN, None, linear, **options),
        dense(gate, None, DOWN, None, linear, activation_type="silu", k=2),
    ):
        assert_close(session(model).run(None, *feeds(6)), expected)


def test_a_sparse_mixer_shares_a_weight_only_with_close_rivals():
    x, logits = normal(1, WIDTH), np.float32([[1, 10, 9.9, 3, 9.0]])
    (y,) = session(dense(UP, None, DOWN, k=2, use_sparse_mixer=1)).run(None, {"x0": x[None], "x1": logits})
    first, second = (np.maximum(x @ UP[expert].T, 0) @ DOWN[expert].T for expert in (1, 2))
    assert_close(y[0], first / (1 + np.exp(np.float32(-0.1))) + second)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [(4, 0, False), (4, 0, True), (4, 16, True), (8, 0, False), (8, 32, True), (2, 32, False)],
)
def test_quantised_experts(bits, block, has_zeros):
    """onnxruntime rounds the activations for blocks of 2 or 8 bits."""
    model, _ = quantized(bits, block, has_zeros, normalize_routing_weights=1)
    agree(model, *feeds(1, 40), tolerance=2e-2 if bits != 4 and block else 1e-4)


def test_quantised_experts_stay_packed(provider):
    (model, _), stored = quantized(4, 16, normalize_routing_weights=1), {}
    agree(model, *feeds(1, 60), provider=provider)
    compile_model(read_model(model), target_for("avx2", {}), stored)
    assert sum(each.nbytes for each in stored.values()) < EXPERTS * 3 * INNER * WIDTH  # a byte for each weight


@pytest.mark.parametrize("normalizes", [0, 1])
def test_weights_may_come_from_elsewhere_than_the_choice(normalizes):
    agree(*quantized(4, 32, router_weights=abs(normal(3, EXPERTS, seed=2)), normalize_routing_weights=normalizes))


@pytest.mark.parametrize(
    ("attributes", "named"),
    [
        ({"quant_type": "fp4"}, "fp4"),
        ({"fc1_expert_weight_bits": 3}, "3 bits"),
    ],
)
def test_other_formats_are_refused_by_name(attributes, named):
    with pytest.raises(ostinato.NotImplemented, match=named):
        session(quantized(4, 32, **attributes)[0])
