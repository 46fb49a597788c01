"""An element of a result depends only on the elements that its operator's definition reads."""

import numpy as np
import onnx
import pytest

from ostinato._ir.instructions import instructions
from tests.compiler.ops.nodes import Weight, check, node
from tests.support import assert_close, normal, reference, session


def with_fixed_heads(model, feed):
    """Attention is fused only where the width of a head is known."""
    model = onnx.load_from_string(model)
    for each in model.graph.input:
        if feed[each.name].ndim > 2:
            each.type.tensor_type.shape.dim[-1].dim_value = feed[each.name].shape[-1]
    return model.SerializeToString()


def poisoned(cache, lengths):
    """With NaNs and infinities past each row's length."""
    cache = cache.copy()
    for row, length in enumerate(lengths):
        cache[row, :, length:] = np.resize([np.nan, np.inf, -np.inf], cache.shape[-1])
    return cache


@pytest.mark.parametrize(
    ("new", "lengths", "attributes"),
    [(1, [300, 3, 130], {}), (9, [40], {}), (1, [7, 2], {"smooth_softmax": 1})],
    ids=["a token", "several tokens", "not fused"],
)
def test_group_query_attention_ignores_its_unused_cache(provider, new, lengths, attributes):
    batch, total = len(lengths), max(lengths)
    inputs = normal(batch, new, 128), None, None, *normal(2, batch, 2, total + 5, 16), np.int32(lengths) - 1
    heads = {"num_heads": 4, "kv_num_heads": 2}
    model, feed = node("com.microsoft.GroupQueryAttention", *inputs, np.int32(total), outputs=3, **heads, **attributes)
    unused = {name: poisoned(feed[name], np.array(lengths) - new) for name in ("x3", "x4")}
    got = session(with_fixed_heads(model, feed), provider).run(["y0"], feed | unused)
    assert_close(got, reference(model).run(["y0"], feed))


@pytest.mark.parametrize(("queries", "dtype"), [(1, np.float32), (20, np.float16)])
def test_attention_ignores_keys_and_values_past_nonpad_kv_seqlen(provider, queries, dtype):
    query, (keys, values), lengths = normal(3, 4, queries, 8, dtype=dtype), normal(2, 3, 2, 150, 8), [150, 0, 33]
    keys, values = keys.astype(dtype), values.astype(dtype)
    caches = poisoned(keys, lengths), poisoned(values, lengths)
    model, feed = node("Attention", query, *caches, None, None, None, np.int64(lengths), opset=24)
    expected = np.zeros_like(query)
    for row, length in enumerate(lengths):
        own_keys, own_values = (each[row, :, :length].repeat(2, 0).astype(float) for each in (keys, values))
        weights = np.exp(query[row] @ own_keys.swapaxes(1, 2) / 8**0.5)
        expected[row] = weights / weights.sum(-1, keepdims=True) @ own_values
    got = session(with_fixed_heads(model, feed), provider).run(None, feed)
    assert_close(got, [expected], 2e-3 if dtype is np.float16 else 1e-5)


def test_hiding_the_unused_cache_takes_no_kernel_of_its_own():
    inputs = normal(2, 4, 1, 8), *normal(2, 2, 2, 9, 8), None, None, None, np.int64([9, 4])
    model, feed = node("Attention", *inputs, opset=24)
    ours = session(with_fixed_heads(model, feed))
    ours.run(None, feed)
    *_, plan = ours._runtime.compiled_model.plans
    steps = [step for each in instructions(plan.body) for step in getattr(each, "steps", ())]
    assert len(steps) == 2, "flash decoding has two stages"


@pytest.mark.parametrize("queries", [2, 20])
def test_attention_gives_zeros_for_a_hidden_row_but_not_for_a_nan(provider, queries):
    query, (keys, values), mask = normal(1, 2, queries, 8), normal(2, 1, 2, 5, 8), np.ones((queries, 5), bool)
    query[0, 0, 1, 3], mask[0] = np.nan, False
    model, feed = node("Attention", query, keys, values, mask, opset=23)
    (y,) = session(with_fixed_heads(model, feed), provider).run(None, feed)
    assert not y[:, :, 0].any() and np.isnan(y[0, 0, 1]).all() and np.isnan(y).sum() == 8


def test_a_boolean_mask_hides_a_key_that_is_not_finite(provider):
    query, keys, values = normal(3, 1, 2, 6, 8)
    model, feed = node("Attention", query, keys, values, np.tile(np.arange(6) < 4, (6, 1)), opset=23)
    got = session(model, provider).run(None, feed | {"x1": poisoned(keys, [4])})
    assert_close(got, reference(model).run(None, feed))


@pytest.mark.parametrize(
    ("channels", "kernel", "attributes"),
    [
        (8, (3, 3), {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 1]}),
        (3, (4, 2), {"strides": [2, 2], "pads": [1, 0, 3, 1]}),
        (4, (1, 5), {"strides": [2, 3], "group": 2}),
        (4, (3, 2), {"strides": [2, 1], "dilations": [3, 2], "group": 4}),
        (2, (2, 3), {"strides": [2, 1], "dilations": [2, 1], "auto_pad": "SAME_UPPER"}),
        (2, (3, 3), {"dilations": [2, 1]}),
    ],
)
def test_a_transposed_convolution_spreads_a_nan_only_under_its_taps(provider, channels, kernel, attributes):
    x, weights = normal(2, channels, 5, 6), Weight(normal(channels, 3, *kernel))
    x[0, 0, 2, 2], x[1, -1, 4, 0] = np.nan, np.inf
    check("ConvTranspose", x, weights, provider=provider, **attributes)


@pytest.mark.parametrize(("taps", "given"), [(3, Weight), (4, Weight), (4, np.asarray)])
def test_a_transposed_convolution_multiplies_no_infinite_weight_by_padding(provider, taps, given):
    weights = normal(3, 2, taps, taps)
    weights[1, 0, 2, 0] = np.inf
    check("ConvTranspose", normal(1, 3, 4, 5), given(weights), provider=provider, strides=[2, 2])
