"""Attention is one kernel under any bias and at any width, and skips the keys that a mask hides by position."""

import numpy as np
import pytest

from ostinato._compiler.context import Context
from ostinato._compiler.ops.lowering import lower_model
from ostinato._compiler.pipeline import stages
from ostinato._devices.cpu import target_for
from ostinato._ir.primitives import Attention
from ostinato._onnx.reader import read_model
from tests.support import agree, build, normal

CONSTANTS = {
    "zero": np.float32(0),
    "hidden": np.float32(-np.inf),
    "lowest": np.finfo(np.float32).min,
    "low": np.float32(-100),
    "first": np.int64(0),
    "step": np.int64(1),
    "window": np.int64(40),
    "last": np.int64([-1]),
    "w": normal(16, 16) / 4,
}
# `ahead` is a key's position less its query's, and `s` has the products.
TEMPLATE = """g (float[B, 2, {length}, 16] q, float[B, 2, {length}, 16] k, float[B, 2, {length}, 16] v,
        bool[B, 1, 1, {length}] real) => (float[B, 2, {length}, 16] y) {{
    sizes = Shape<start = 2, end = 3>(q)  count = Squeeze(sizes)  column = Range(first, count, step)
    row = Unsqueeze(column, last)  ahead = Sub(column, row)  past = LessOrEqual(column, row)
    t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)
    {masking}
    y = MatMul(p, v) }}"""
SOFTMAX = "  p = Softmax(m)"


def model_of(masking, length="S", **weights):
    return build(TEMPLATE.format(masking=masking, length=length), **CONSTANTS, **weights)


def attentions(model):
    passes = stages(lower_model(read_model(model), None), Context(target_for("avx2", {}), True))
    graph = next(program for name, program in passes if name == "match_attention")
    return [value for value in graph.values if isinstance(value, Attention)]


def feed(length, padding=slice(0)):
    """The second text has the padding."""
    real = np.ones((2, 1, 1, length), bool)
    real[1, ..., padding] = False
    return {name: normal(2, 2, length, 16, seed=seed) for seed, name in enumerate("qkv")} | {"real": real}


BIASES = {
    "another product": "r = MatMul(q, w)  b = MatMul(r, t)  c = Tanh(b)  m = Add(s, c)" + SOFTMAX,
    "a long chain on a product": "b0 = MatMul(v, t) "
    + " ".join(f"c{i} = Tanh(b{i})  b{i + 1} = Sub(c{i}, b{i})" for i in range(15))
    + " m = Add(b15, s)"
    + SOFTMAX,
    "gathered from a product": """r = MatMul(q, w)  far = Abs(ahead)  fifteen = Constant<value_int = 15>()
        near = Min(far, fifteen)  whole = Shape(s)  places = Expand(near, whole)
        b = GatherElements<axis = 3>(r, places)  m = Add(s, b)"""
    + SOFTMAX,
    "rows that are all hidden": """b = Where(real, zero, hidden)  m = Add(s, b)  u = Softmax(m)  e = Equal(m, hidden)
        n = Not(e)  i = Cast<to = 7>(n)  j = ReduceMax(i, last)  some = Cast<to = 9>(j)  none = Not(some)
        p = Where(none, zero, u)""",
}


@pytest.mark.parametrize("name", BIASES)
def test_attention_is_found_under_any_bias(provider, name):
    model = model_of(BIASES[name])
    assert len(attentions(model)) == 1
    agree(model, feed(21, slice(None)), provider=provider, tolerance=1e-3 if "chain" in name else 1e-4)


BAND = np.triu(np.tril(np.ones((300, 300), bool), 3), -20)
MASKS = {
    "causal": "m = Where(past, s, hidden)",
    "triangle": """square = Concat<axis = 0>(sizes, sizes)  ones = ConstantOfShape<value = float[1] {1}>(square)
        lower = Trilu<upper = 0>(ones)  above = Equal(lower, zero)  b = Where(above, hidden, zero)  m = Add(s, b)""",
    "both sides": "far = Abs(ahead)  out = Greater(far, window)  m = Where(out, hidden, s)",
    "constant band": "b = Where(band, zero, hidden)  m = Add(s, b)",
    "lowest, with padding": "seen = And(past, real)  b = Where(seen, zero, lowest)  m = Add(s, b)",
    "lowest in a window": """behind = Neg(ahead)  near = Less(behind, window)  inside = And(past, near)
        seen = And(inside, real)  m = Where(seen, s, lowest)""",
}


def assert_skips_last_value(opened, inputs, name="v"):
    """A weight of 0 would not hide this value from the first queries."""
    inputs[name][..., -1, :] = np.nan
    assert np.isfinite(opened.run(None, inputs)[0][..., :100, :]).all()


@pytest.mark.parametrize("name", MASKS)
def test_keys_that_are_hidden_by_position_are_skipped(provider, name):
    model = model_of(MASKS[name] + SOFTMAX, 300 if "band" in name else "S", band=BAND)
    feeds = [feed(300, padding) for padding in (slice(0), slice(50), slice(200, None))]
    opened = agree(model, *feeds, *([] if "band" in name else [feed(1), feed(0)]), provider=provider)
    assert_skips_last_value(opened, feed(300))


@pytest.mark.parametrize(
    "masking",
    [
        "m = Where(past, s, low)",
        "seen = Or(past, real)  m = Where(seen, s, hidden)",
        "total = Add(column, row)  seen = Less(total, count)  m = Where(seen, s, hidden)",
        "b = Where(past, zero, lowest)  c = Where(real, zero, lowest)  d = Sub(b, c)  m = Add(s, d)",
        "b = Where(past, s, hidden)  m = Tanh(b)",
    ],
    ids=["not low enough", "either", "a falling end", "made up for", "capped afterwards"],
)
def test_keys_that_may_count_are_not_skipped(masking):
    model = model_of(masking + SOFTMAX)
    assert [each.key_range for each in attentions(model)] == [None]
    agree(model, feed(150, slice(140, None)))


def test_a_prompt_after_a_cache_skips_later_keys(provider):
    model = build(
        """g (float[B, S, 32] q, float[B, S, 16] k, float[B, S, 16] v, float[B, 1, P, 16] keys,
              float[B, 1, P, 16] values, int32[B] lasts, int32 total)
            => (float[B, S, 32] y, float[B, 1, T, 16] more_keys, float[B, 1, T, 16] more_values) {
            y, more_keys, more_values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
                local_window_size = 90>(q, k, v, keys, values, lasts, total) }"""
    )
    shapes = {"q": (1, 300, 32), "k": (1, 300, 16), "v": (1, 300, 16), "keys": (1, 1, 9, 16), "values": (1, 1, 9, 16)}
    inputs = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    inputs |= {"lasts": np.int32([308]), "total": np.array(309, np.int32)}
    assert_skips_last_value(agree(model, inputs, provider=provider), inputs)


def test_one_query_skips_the_keys_before_its_window(provider):
    model = build(
        """g (float[1, 1, 32] q, float[1, 1, 16] k, float[1, 1, P, 16] keys, float[1, 1, P, 16] values, int32[1] last,
              int32 total) => (float[1, 1, 32] y, float[1, 1, T, 16] more_keys, float[1, 1, T, 16] more_values) {
            y, more_keys, more_values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1,
                local_window_size = 90>(q, k, k, keys, values, last, total) }"""
    )

    def after(past):
        inputs = {"q": normal(1, 1, 32), "k": normal(1, 1, 16), "keys": normal(1, 1, past, 16)}
        lengths = {"last": np.int32([past]), "total": np.array(past + 1, np.int32)}
        return inputs | lengths | {"values": normal(1, 1, past, 16, seed=1)}

    opened, inputs = agree(model, after(100), after(700), provider=provider), after(700)
    inputs["values"][..., 0, :] = np.nan
    assert np.isfinite(opened.run(None, inputs)[0]).all()


def test_the_causal_operator_skips_later_keys(provider):
    text = "g (float[B, 2, S, 16] q, float[B, 2, S, 16] k, float[B, 2, S, 16] v) => (float[B, 2, S, 16] y)"
    model, inputs = build(text + "{ y = Attention<is_causal = 1>(q, k, v) }", opset=23), feed(300)
    del inputs["real"]
    assert_skips_last_value(agree(model, inputs, provider=provider), inputs)


@pytest.mark.parametrize(("depth", "width"), [(512, 512), (1030, 1300)])
def test_attention_of_any_width(provider, depth, width):
    model = build(
        f"""g (float[1, 1, Q, {depth}] q, float[1, 1, K, {depth}] k, float[1, 1, K, {width}] v)
            => (float[1, 1, Q, {width}] y) {{ y = Attention(q, k, v) }}""",
        opset=23,
    )
    assert len(attentions(model)) == 1
    memory = {"k": normal(1, 1, 140, depth), "v": normal(1, 1, 140, width, seed=1)}
    agree(model, *({"q": normal(1, 1, count, depth)} | memory for count in (1, 35)), provider=provider)
