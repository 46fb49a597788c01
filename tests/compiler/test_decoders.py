"""A decoder's layer, as exporters write it, is a few kernels, and none of them copies the cache."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest

import ostinato
from ostinato._compiler.pipeline import compile_model
from ostinato._devices.cpu import target_for
from ostinato._onnx.reader import read_model
from ostinato._plan.plan import Example, SharedBuffer, Target, steps
from tests.support import agree, assert_close, build, normal, reference, session

HEADER = """g (T[B, L, 96] x, float[B, 1, L, S] mask, T[B, 1, L, 16] cos, T[B, 1, L, 16] sin,
    int32[B] last, int32 total, T[B, 2, P, 16] past_k, T[B, 2, P, 16] past_v)
    => (T[B, L, 96] y, T[B, 2, S, 16] all_k, T[B, 2, S, 16] all_v)"""
PROJECTED = "{0}0 = MatMul(x, w{0})  {0}1 = Reshape({0}0, heads)  {0}2 = Transpose<perm = [0, 2, 1, 3]>({0}1) "
ROTATED = """{0}a, {0}b = Split<axis = 3, num_outputs = 2>({0}2)  {0}n = Neg({0}b)  {0}r = Concat<axis = 3>({0}n, {0}a)
    {0}c = Mul({0}2, cos)  {0}s = Mul({0}r, sin)  {0}3 = Add({0}c, {0}s) """
REPEATED = """all_{0} = Concat<axis = 2>(past_{0}, {1})  {0}4 = Unsqueeze(all_{0}, two)  {0}5 = Expand({0}4, group)
    {0}z = Shape<start = 2>(all_{0})  {0}y = Concat<axis = 0>(six, {0}z)  {0}6 = Reshape({0}5, {0}y) """
ATTENDED = """t = Transpose<perm = [0, 1, 3, 2]>(k6)  a = Mul(q3, half)  b = Mul(t, half)  c = MatMul(a, b)
    d = Cast<to = 1>(c)  e = Add(d, mask)  p = Softmax(e)  wide = Cast<to = 1>(v6)  f = MatMul(p, wide)
    h = CastLike(f, x)  i = Transpose<perm = [0, 2, 1, 3]>(h)  y = Reshape(i, flat)"""
SPELLED_OUT = "".join(
    [*map(PROJECTED.format, "qkv"), *map(ROTATED.format, "qk"), *map(REPEATED.format, "kv", ["k3", "v2"]), ATTENDED]
)
FUSED = """qkv = MatMul(x, w)  y, all_k, all_v = com.microsoft.GroupQueryAttention
    <num_heads = 6, kv_num_heads = 2, do_rotary = 1>(qkv, "", "", past_k, past_v, last, total, cosines, sines)"""
TURNS = np.arange(64)[:, None] * 0.7 ** np.arange(8)


def layer(body, dtype):
    weights = {f"w{name}": normal(96, width) / 10 for name, width in [("q", 96), ("k", 32), ("", 160)]}
    weights |= {"wv": normal(96, 32, seed=1) / 10, "half": np.array(0.5), "cosines": np.cos(TURNS)}
    weights = {name: array.astype(dtype) for name, array in (weights | {"sines": np.sin(TURNS)}).items()}
    shapes = {"heads": [0, 0, -1, 16], "flat": [0, 0, 96], "two": [2], "group": [1, 1, 3, 1, 1], "six": [0, 6]}
    header = HEADER.replace("T[", "float16[" if dtype is np.float16 else "float[")
    return build(f"{header} {{ {body} }}", **weights, **{name: np.int64(shape) for name, shape in shapes.items()})


def tokens(count, past, dtype):
    total = past + count
    feed = {name: normal(2, 1, count, 16, dtype=dtype, seed=len(name) + past) for name in ("cos", "sin")}
    feed |= {"x": normal(2, count, 96, dtype=dtype, seed=past), "mask": normal(2, 1, count, total)}
    return feed | {"last": np.int32([total - 1] * 2), "total": np.array(total, np.int32)}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("body", [SPELLED_OUT, FUSED], ids=["spelled out", "fused"])
def test_projections_rotation_and_attention_are_at_most_a_kernel_each(body, dtype):
    shapes = {name: x.shape for name, x in tokens(1, 4, dtype).items()} | {f"past_{k}": (2, 2, 4, 16) for k in "kv"}
    example = Example(shapes, shared={f"past_{k}": SharedBuffer(f"all_{k}", 2) for k in "kv"})
    plan = compile_model(read_model(layer(body, dtype)), Target("cuda", "sm_90"), {}, example)
    # GroupQueryAttention first finds the ends of the texts and the places of the tokens, once for all layers.
    assert len({step.buffers for step in steps(plan)}) == (5 if body is FUSED else 2)


@pytest.mark.parametrize(("body", "dtype"), [(SPELLED_OUT, np.float16), (FUSED, np.float32)], ids=["spelled", "fused"])
def test_a_cache_that_grows_in_place_gives_the_same_answers(body, dtype, provider):
    model, past = layer(body, dtype), {f"past_{k}": np.zeros((2, 2, 0, 16), dtype) for k in "kv"}
    ours, theirs = session(model, provider), reference(model)
    binding = ours.io_binding()
    binding.bind_output("y")
    for name, empty in past.items():
        binding.bind_ortvalue_input(name, cache := ours.create_growable_ortvalue(empty, axis=2, capacity=16))
        binding.bind_ortvalue_output(name.replace("past", "all"), cache)
    for count in 11, 1, 1:
        feed = tokens(count, past["past_k"].shape[2], dtype)
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        ours.run_with_iobinding(binding)
        expected = theirs.run(None, feed | past)
        assert_close(binding.copy_outputs_to_cpu(), expected, 3e-3 if dtype is np.float16 else 1e-4)
        past = dict(zip(past, expected[1:]))


def test_weights_that_were_bfloat16_take_half_the_memory_and_lose_nothing():
    exact = (normal(300, 400).view(np.uint32) & 0xFFFF0000).view(np.float32)
    almost = exact.copy()
    almost[-1, -1] += 2**-20
    for w, itemsize in (exact, 2), (almost, 4):
        model, stored = build("g (float[N, 300] x) => (float[N, 400] y) { y = MatMul(x, w) }", w=w), {}
        compile_model(read_model(model), target_for("avx2", {}), stored)
        assert sum(each.nbytes for each in stored.values()) // w.size == itemsize
        ours, identity = session(model), np.eye(300, dtype=np.float32)
        for rows in slice(None), slice(-1, None):
            np.testing.assert_array_equal(ours.run(None, {"x": identity[rows]})[0], w[rows])


@pytest.mark.parametrize(("bits", "level"), [(4, 0), (4, 4), (8, 4)])
def test_weights_of_few_bits_stay_so_and_are_as_exact_as_onnxruntimes(bits, level, provider):
    def model(level):
        attributes = f"K = 256, N = 96, bits = {bits}, block_size = 32, accuracy_level = {level}"
        product = f"com.microsoft.MatMulNBits<{attributes}>(x, b, s)"
        codes = np.random.default_rng(0).integers(0, 256, (96, 8, 4 * bits), np.uint8)
        return build(f"g (float[N, 256] x) => (float[N, 96] y) {{ y = {product} }}", b=codes, s=normal(96, 8))

    ours, feed, stored = session(model(level), provider), {"x": normal(9, 256) ** 3}, {}
    compile_model(read_model(model(level)), target_for("avx2", {}), stored)
    assert sum(each.nbytes for each in stored.values()) == 96 * 8 * (4 * bits + 4)
    (exact,), (rounded,) = (reference(model(each)).run(None, feed) for each in (0, level))
    assert_close(ours.run(None, feed), [exact], np.linalg.norm(rounded - exact) / np.linalg.norm(exact) + 1e-5)


@pytest.mark.parametrize(("dtype", "itemsize"), [(np.float32, 4), (np.float16, 2), (ml_dtypes.bfloat16, 2)])
def test_scales_take_half_the_bytes_on_the_cpu_only_if_that_changes_none(dtype, itemsize):
    product = "com.microsoft.MatMulNBits<K = 256, N = 2048, block_size = 32>(x, b, s)"
    codes = np.random.default_rng(0).integers(0, 256, (2048, 8, 16), np.uint8)
    scales, stored = normal(2048, 8).astype(dtype).astype(np.float32), {}
    model = build(f"g (float[N, 256] x) => (float[N, 2048] y) {{ y = {product} }}", b=codes, s=scales)
    compile_model(read_model(model), target_for("avx2", {}), stored)
    assert sum(each.nbytes for each in stored.values()) == codes.size + scales.size * itemsize
    agree(model, {"x": normal(1, 256)}, {"x": normal(5, 256)}, tolerance=1e-6)


def test_a_merged_export_starts_its_cache_in_one_branch_and_appends_in_the_other(provider):
    model = build("""g (bool[1] later, float[2, L, 8] x, float[2, P, 8] past) => (float[2, S, 8] present) {
        present = If(later) <then_branch = more () => (float[2, S, 8] a) { n = Neg(x)  a = Concat<axis = 1>(past, n) },
                             else_branch = first () => (float[2, S, 8] b) { b = Neg(x) }> }""")
    ours, whole = session(model, provider), normal(2, 7, 8)
    cache, binding = ours.create_growable_ortvalue(whole[:, :0], axis=1, capacity=5), ours.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("present", cache)
    for start, end, kept in (0, 3, 3), (3, 4, 4), (4, 6, 4), (0, 7, 4), (4, 5, 5), (0, 2, 2):
        binding.bind_cpu_input("later", np.array([start > 0]))
        binding.bind_cpu_input("x", -whole[:, start:end])
        with nullcontext() if end == kept else pytest.raises(ostinato.InvalidArgument, match="room for 5"):
            ours.run_with_iobinding(binding)
        np.testing.assert_array_equal(cache.numpy(), whole[:, :kept])
    assert compile_model(read_model(model), target_for("avx2", {}), {}).updatable == {
        "past": SharedBuffer("present", 1)
    }
