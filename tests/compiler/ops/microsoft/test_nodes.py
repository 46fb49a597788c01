import numpy as np
import pytest

from tests.compiler.ops.nodes import Weight, check, integers, node
from tests.support import agree, assert_close, normal, reference, session

U8, I8, F32 = np.uint8, np.int8, np.float32
X, BIAS = normal(2, 5, 16), Weight(normal(16))
SCALE, QKV, QKV_BIAS = Weight(normal(16, seed=1)), Weight(normal(16, 48) / 4), Weight(normal(48))
FLAGS = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TABLES = [Weight(normal(rows, 16)) for rows in (9, 7, 2)]
HEADS = {"num_heads": 2}
WITH_SUM = {"outputs": ["y", "", "", "sum"]}


def case(operator, *inputs, **attributes):
    return pytest.param(f"com.microsoft.{operator}", inputs, attributes, id=operator)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        case("BiasGelu", X, BIAS),
        case("FastGelu", X, BIAS),
        case("QuickGelu", X, alpha=1.2),
        case("FusedMatMul", normal(4, 2, 3), normal(2, 5, 4), alpha=0.5, transA=1, transB=1, transBatchA=1),
        case("FusedGemm", X[0], QKV, QKV_BIAS, activation="LeakyRelu", activation_alpha=0.3),
        case("FusedConv", X, Weight(normal(5, 5, 1)), None, X, activation="Clip", activation_params=[0.0, 2.0]),
        case("ExpandDims", X, Weight(np.int32(-2))),
        case("Range", Weight(F32(0.5)), F32(4)),
        case("GridSample", normal(1, 2, 3, 4), normal(1, 2, 2, 2), mode="bilinear"),
        case("NhwcMaxPool", integers(U8, 1, 5, 6, 3), kernel_shape=[2, 3], strides=[2, 1]),
        *(
            case("MatMulBnb4", X, Weight(integers(U8, 40)), Weight(normal(3)), K=16, N=5, block_size=32, quant_type=k)
            for k in (0, 1)
        ),
        case("CDist", X[0], X[1], metric="euclidean"),
        case("SkipLayerNormalization", X, normal(5, 16), SCALE, BIAS, BIAS, **WITH_SUM),
        case("SkipSimplifiedLayerNormalization", X, X * X, SCALE, **WITH_SUM),
        case("EmbedLayerNormalization", FLAGS * 8, FLAGS, *TABLES, SCALE, BIAS, FLAGS, outputs=3),
        case("Attention", X, QKV, QKV_BIAS, np.int32([5, 3]), **HEADS),
        case("Attention", X, QKV, QKV_BIAS, np.int32([5, 4, 0, 2]), None, normal(1, 2, 5, 5), **HEADS),
        case("Attention", X, QKV, QKV_BIAS, FLAGS, qkv_hidden_sizes=[12, 12, 24], scale=0.2, **HEADS),
        case("Attention", X, QKV, QKV_BIAS, None, normal(2, 2, 2, 3, 8), unidirectional=1, outputs=2, **HEADS),
        case("MultiHeadAttention", normal(2, 3, 16), X, X * 2, QKV_BIAS, FLAGS, **HEADS),
        case("MultiHeadAttention", X, normal(2, 2, 7, 8), normal(2, 2, 7, 8, seed=1), **HEADS),
        case("MultiHeadAttention", X, X, X, None, None, None, *normal(2, 2, 2, 4, 8), outputs=3, **HEADS),
        case("RotaryEmbedding", X, np.array([2]), *map(Weight, normal(2, 9, 4))),
        case("RotaryEmbedding", X, FLAGS.astype(int), *map(Weight, normal(2, 9, 2)), rotary_embedding_dim=4, **HEADS),
        case("RotaryEmbedding", X, FLAGS.astype(int), *map(Weight, normal(2, 9, 4)), rotary_embedding_dim=4, **HEADS),
        case("DynamicQuantizeMatMul", X, Weight(integers(I8, 16, 16)), SCALE, None, BIAS),
        case("MatMulIntegerToFloat", integers(U8, 3, 16), Weight(integers(U8, 16, 16)), F32(0.1), SCALE, U8(3), U8(99)),
        case(
            "QAttention",
            *(integers(U8, 2, 5, 16), Weight(integers(I8, 16, 48)), QKV_BIAS, F32(0.01), F32(0.003), FLAGS, U8(120)),
            **HEADS,
        ),
    ],
)
def test_node(operator, inputs, attributes):
    assert check(operator, *inputs, **attributes) == []


def test_strings_and_numbers_are_hashed_on_the_host():
    words = np.array([["", "a", "four"], ["naïve", "seven77", "eight888"]], object)
    assert check("com.microsoft.MurmurHash3", words, seed=3) == ["subject"]
    assert check("com.microsoft.MurmurHash3", np.int64([0, -5, 2**40]), positive=0) == ["subject"]


def test_the_simplified_norm_is_also_in_the_default_domain():
    assert check("SimplifiedLayerNormalization", X, SCALE) == []


CODES = (integers(U8, 2, 3, 4, 4), F32(0.03), U8(120))
OTHERS = (integers(U8, 2, 3, 4, 4, seed=1), F32(0.02), U8(100))
RESULT = (F32(0.04), U8(110))
OVERHANGING = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        case("QLinearAdd", *CODES, *OTHERS, *RESULT),
        case("QLinearMul", *CODES, *OTHERS, F32(0.04)),
        case("QLinearConv", *CODES, integers(U8, 2, 4, 2, 2), F32(0.001), U8(128), *RESULT, channels_last=1),
        case("QLinearSigmoid", *CODES, *RESULT),
        case("QLinearLeakyRelu", *CODES, *RESULT, alpha=0.2),
        case("QLinearConcat", *RESULT, *CODES, *OTHERS, axis=1),
        case("QLinearWhere", normal(4) > 0, *CODES, *OTHERS, *RESULT),
        case("QLinearSoftmax", *CODES, F32(1 / 256), U8(0), axis=2, attributes={"opset": 11}),
        case("QLinearAveragePool", *CODES, *RESULT, kernel_shape=[2, 2], channels_last=1),
        case("QLinearAveragePool", *CODES, *RESULT, **OVERHANGING, count_include_pad=1),
        case("QLinearGlobalAveragePool", *CODES, *RESULT),
        case(
            "QGemm",
            integers(U8, 3, 9),
            *CODES[1:],
            integers(I8, 2, 9),
            F32(0.01),
            I8(0),
            np.int32([5, -900]),
            *RESULT,
            transB=1,
        ),
    ],
)
def test_quantised_nodes_are_within_one_step(operator, inputs, attributes):
    """onnxruntime rounds its scales and tables in an order of its own."""
    weighted = [each if np.ndim(each) else Weight(each) for each in inputs]
    model, feed = node(operator, *weighted, **attributes)
    (ours,), (theirs,) = session(model).run(None, feed), reference(model).run(None, feed)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert abs(ours.astype(int) - theirs).max() <= 1 and np.mean(ours != theirs) < 0.1


@pytest.mark.parametrize(
    ("bits", "zeros"),
    [
        (4, None),
        (4, integers(U8, 16, 2)),
        (4, normal(16, 3)),
        (8, integers(U8, 16, 3)),
        (8, None),
        (2, None),
        (2, integers(U8, 16, 1)),
    ],
)
def test_products_with_blocks_of_few_bits(bits, zeros, provider):
    weights = [integers(U8, 16, 3, 2 * bits), normal(16, 3, seed=1), zeros, None, normal(16)]
    weights = [None if each is None else Weight(each) for each in weights]
    attributes = {"K": 40, "N": 16, "bits": bits, "block_size": 16}
    model, feed = node("com.microsoft.MatMulNBits", normal(2, 3, 40), *weights, **attributes)
    agree(model, feed, provider=provider)


@pytest.mark.parametrize("beams", [1, 2])
def test_attention_with_a_shared_cache(beams, provider):
    (query, key, value), caches = normal(3, 4, 1, 16), normal(2, 4, 2, 7, 8)
    origins = np.random.default_rng(0).integers(0, beams, (4 // beams, beams, 7), np.int32)
    inputs = query, key, value, None, None, None, *caches, np.int32([5]), origins
    model, feed = node("com.microsoft.MultiHeadAttention", *inputs, outputs=3, **HEADS)
    y, keys, _ = session(model, provider).run(None, feed)
    own = (np.arange(4) // beams * beams)[:, None] + origins.reshape(4, 7)[:, :5]
    gathered = caches[:, own, :, np.arange(5)].transpose(2, 0, 3, 1, 4)
    model, feed = node("com.microsoft.MultiHeadAttention", *inputs[:6], *gathered, outputs=3, **HEADS)
    caches[0, :, :, 5] = key.reshape(4, 2, 8)
    assert_close([y, keys], [reference(model).run(None, feed)[0], caches[0]])


@pytest.mark.parametrize("zeros", [None, Weight(integers(U8, 7, 2))])
def test_gathering_blocks_of_few_bits(zeros, provider):
    inputs = Weight(integers(U8, 7, 24)), np.array([[6, -2, 9]]), Weight(normal(7, 3)), zeros
    assert check("com.microsoft.GatherBlockQuantized", *inputs, block_size=16, provider=provider) == []
