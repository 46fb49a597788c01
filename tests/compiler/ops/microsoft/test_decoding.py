from functools import partial

import ml_dtypes
import numpy as np
import pytest

import ostinato
from tests.compiler.ops.nodes import Weight, integers, node
from tests.compiler.test_attention import attentions
from tests.support import agree, assert_close, build, normal, reference, session

FLOAT8 = ml_dtypes.float8_e4m3fn
TURNS = np.arange(32)[:, None] * 0.7 ** np.arange(8)
ROTATION = Weight(np.cos(TURNS, dtype="f")), Weight(np.sin(TURNS, dtype="f"))


def step(new, rows, lengths, *extras, total=None, packed=True, caches=None, **attributes):
    """`new` tokens, a cache of `rows` rows, and how many tokens each of the batch then has."""
    batch = len(lengths)
    fresh = [normal(batch, new, 128), None, None] if packed else np.split(normal(batch, new, 128), [64, 96], axis=2)
    counts = np.int32(lengths) - 1, np.int32(total or max(lengths))
    caches = normal(2, batch, 2, rows, 16) if caches is None else caches
    inputs = *fresh, *caches, *counts, *ROTATION, *extras
    heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    return node("com.microsoft.GroupQueryAttention", *inputs, outputs=3, **heads, **attributes)


def agree_on_tokens(ours, model, feed, held=int):
    """What lies past a row's own tokens is unspecified."""
    got, expected = ours.run(None, feed), reference(model).run(None, feed)
    assert [each.shape for each in got] == [each.shape for each in expected]
    for row, count in enumerate(feed["x5"] + 1):
        rows = held(count)
        assert_close(*([y[row, :count], k[row, :, :rows], v[row, :, :rows]] for y, k, v in (got, expected)))


def test_a_prompt_and_its_tokens_share_a_plan(provider):
    steps = [step(5, 0, [5]), step(1, 5, [6]), step(3, 6, [9]), step(4, 0, [4, 2]), step(1, 4, [5, 3])]
    ours = session(steps[0][0], provider)
    for model, feed in steps:
        agree_on_tokens(ours, model, feed)
    assert ours.stats()["compiles"] == 1


def test_a_cache_of_full_length_keeps_its_size(provider):
    steps = [step(5, 12, [5]), step(1, 12, [6, 2]), step(1, 12, [12])]
    ours = session(steps[0][0], provider)
    for model, feed in steps:
        agree_on_tokens(ours, model, feed)
    assert ours.stats()["compiles"] <= 2


@pytest.mark.parametrize(
    ("extras", "attributes"),
    [
        ((), {"packed": False, "rotary_interleaved": 1, "scale": 0.1, "softcap": 1.5}),
        ((), {"local_window_size": 2}),
        ((), {"smooth_softmax": 1}),
        ((np.array([[9, 4, 7]]), normal(1, 4, 3, 7), normal(4)), {}),
    ],
)
def test_options(extras, attributes):
    model, feed = step(3, 4, [7], *extras, **attributes)
    agree_on_tokens(session(model), model, feed)


def test_attention_with_sinks_is_one_kernel(provider):
    model = build(
        """g (float[1, L, 128] x, float[1, 2, P, 16] k, float[1, 2, P, 16] v, int32[1] last, int32 total)
        => (float[1, L, 64] y) { y, all_k, all_v = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, local_window_size = 90>(x, , , k, v, last, total, , , , , sinks) }""",
        sinks=np.float32([-200, 0, 3, 200]),
    )

    def feed(new, past):
        counts = {"last": np.int32([past + new - 1]), "total": np.array(past + new, np.int32)}
        return {"x": normal(1, new, 128), **dict(zip("kv", normal(2, 1, 2, past, 16))), **counts}

    agree(model, feed(40, 0), feed(1, 40), feed(1, 300), provider=provider)
    assert len(attentions(model)) == 1


@pytest.mark.parametrize("sinks", ["", ", sinks"])
def test_a_query_whose_keys_are_all_hidden_gives_zeros(sinks, provider):
    model = build(
        f"""g (float[2, L, 64] x, float[2, 1, P, 16] k, float[2, 1, P, 16] v, int32[2] last, int32 total,
            float[2, 1, L, T] bias) => (float[2, L, 32] y) {{ y, all_k, all_v = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1>(x, , , k, v, last, total, , , , bias{sinks}) }}""",
        sinks=np.float32([-1, 2]),
    )

    def feed(new, past):
        """The first sequence is all padding, and the second begins with some."""
        total, bias = past + new, np.zeros((2, 1, new, past + new), np.float32)
        bias[0] = bias[1, ..., :3] = -np.inf
        counts = {"last": np.int32([total - 1] * 2), "total": np.array(total, np.int32)}
        return {"x": normal(2, new, 64), **dict(zip("kv", normal(2, 2, 1, past, 16))), "bias": bias, **counts}

    ours, theirs = session(model, provider), reference(model)
    for each in feed(20, 0), feed(1, 20), feed(1, 300):
        # onnxruntime gives zeros on some of its paths, and NaN on others.
        assert_close(ours.run(None, each)[0], np.nan_to_num(theirs.run(None, each)[0]))
    assert len(attentions(model)) == 1


def test_a_chunks_padding_may_pass_the_total_and_the_table_of_positions():
    model, feed = step(4, 40, [31, 5, 6], *[None] * 7, np.int32([1, 0, 3]))
    (y, *caches), (expected, *_) = session(model).run(None, feed), reference(model).run(None, feed)
    assert_close([y[0, :1], y[2, :3], caches[0][1]], [expected[0, :1], expected[2, :3], feed["x3"][1]])


def test_a_token_past_the_end_is_refused():
    model, feed = step(1, 4, [9], total=5)
    with pytest.raises(ostinato.InvalidArgument, match="past total_sequence_length"):
        session(model).run(None, feed)


def test_the_rows_that_a_shorter_text_does_not_use_are_zeros(provider):
    model, feed = step(1, 4, [5, 3])
    ours = session(model, provider)
    ours.run(None, step(1, 4, [5, 5])[1])
    _, keys, values = ours.run(None, feed)
    assert keys[0, :, 4].all() and not keys[1, :, 4].any() and not values[1, :, 4].any()


def windowed(new, lengths, *extras, capacity=6, **attributes):
    return step(new, capacity, lengths, *extras, local_window_size=4, sliding_window_cache=1, **attributes)


def resident(count, capacity, window=4):
    dropped = capacity - window + 1
    return count + dropped * (-max(count - capacity, 0) // dropped)


@pytest.mark.parametrize("capacity", [4, 6])
def test_a_windowed_cache_drops_the_rows_that_onnxruntime_does(capacity, provider):
    steps = [(3, [3]), (4, [4, 4]), *((1, [count, 3]) for count in range(4, 12)), (9, [9, 9]), (3, [8]), (11, [20])]
    ours = session(windowed(1, [1])[0], provider)
    for new, lengths in steps:
        model, feed = windowed(new, lengths, capacity=capacity)
        agree_on_tokens(ours, model, feed, partial(resident, capacity=capacity))
    assert ours.stats()["compiles"] == 2


def test_a_windowed_cache_is_updated_in_place(provider):
    model, feed = windowed(1, [1])
    ours, theirs = session(model, provider), reference(model)
    caches, expected, count = [ostinato.OrtValue.ortvalue_from_numpy(feed[x].copy()) for x in ("x3", "x4")], feed, 0
    for new in 2, *[1] * 9, 5, 1:
        count += new
        feed = {"x0": normal(1, new, 128, seed=count), "x5": np.int32([count - 1]), "x6": np.array(count, np.int32)}
        y, *kept = theirs.run(None, expected | feed)
        expected, binding = dict(zip(("x3", "x4"), kept)), ours.io_binding()
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("y0")
        for past, present, cache in zip(("x3", "x4"), ("y1", "y2"), caches):
            binding.bind_ortvalue_input(past, cache)
            binding.bind_ortvalue_output(present, cache)
        ours.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu()[0], y)


def test_a_windowed_cache_takes_a_bias_for_every_position():
    for new in 1, 3:
        model, feed = windowed(new, [11], None, normal(1, 4, new, 11))
        agree_on_tokens(session(model), model, feed, partial(resident, capacity=6))


def test_a_cache_of_float8():
    """onnxruntime has none on the CPU. Keys and values that float8 holds exactly lose nothing by it."""
    query, new, past = normal(1, 2, 16), normal(2, 1, 2, 8).astype(FLOAT8), normal(2, 1, 1, 3, 8).astype(FLOAT8)
    given, counts = (query, *new.astype("f") / 4), (np.int32([4]), np.int32(5))
    attention = partial(node, "com.microsoft.GroupQueryAttention", *given, outputs=3, num_heads=2, kv_num_heads=1)
    kinds = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    model, feed = attention(*past, *counts, *[None] * 5, *np.float32([[0.25], [0.25]]), **kinds)
    y, keys, _ = session(model).run(None, feed)
    model, feed = attention(*past.astype("f") / 4, *counts)
    assert_close([y, keys.astype("f") / 4], reference(model).run(None, feed)[:2])


def test_a_windowed_cache_must_hold_its_window_and_agree_with_the_total():
    for (model, feed), text in (windowed(1, [2], capacity=3), "4 rows"), (windowed(1, [9], total=5), "past total"):
        with pytest.raises(ostinato.InvalidArgument, match=text):
            session(model).run(None, feed)


@pytest.mark.parametrize(
    ("bits", "kind", "options"),
    [
        (8, "PER_TENSOR", {}),
        (4, "PER_CHANNEL", {}),
        (8, "PER_CHANNEL", {"local_window_size": 4, "sliding_window_cache": 1}),
    ],
)
def test_a_quantised_cache(bits, kind, options, provider):
    scales = (1 + abs(normal(2, 1, 2, 1, 16) if kind == "PER_CHANNEL" else normal(2, 1))) * 2 / 2**bits
    attributes = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, **options}
    caches = integers(np.int8 if bits == 8 else np.uint8, 2, 1, 2, 8, 2 * bits)
    steps = [
        step(new, 8, [count], None, None, None, *scales, caches=caches, **attributes) for new, count in ((5, 5), (1, 8))
    ]
    ours = session(steps[0][0], provider)
    for model, feed in steps:
        agree_on_tokens(ours, model, feed)
