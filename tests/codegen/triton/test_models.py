"""Whole models run through the generated source."""

import numpy as np
import pytest

from ostinato import InferenceSession, ModelCompiler, SessionOptions
from ostinato._codegen.triton.chip import Chip
from ostinato._runtime import autotuner
from ostinato._storage.bundle import programs
from tests.compiler.ops.ml.test_forests import TREES, random_forest, rows
from tests.compiler.ops.nodes import node
from tests.support import agree, assert_close, build, graph_id, normal, reference, session, trusting


def encoder(dtype, width=64, layers=1):
    name = {np.float32: "float", np.float16: "float16"}[dtype]
    weights = {"table": normal(50, width), "gain": normal(width) / 4 + 1, "scale": np.array(0.2)}
    text = "x0 = Gather(table, ids)"
    for i in range(layers):
        shapes = dict.fromkeys("qkvo", (width, width)) | {"u": (width, 4 * width), "d": (4 * width, width)}
        for seed, (key, shape) in enumerate(shapes.items(), 6 * i):
            weights[f"w{key}{i}"] = normal(*shape, seed=seed) / shape[0] ** 0.5
        for key, order in {"q": "0, 2, 1, 3", "k": "0, 2, 3, 1", "v": "0, 2, 1, 3"}.items():
            text += f""" {key}a{i} = MatMul(x{i}, w{key}{i}) {key}b{i} = Reshape({key}a{i}, heads)
                {key}{i} = Transpose <perm = [{order}]> ({key}b{i})"""
        text += f""" s{i} = MatMul(q{i}, k{i}) t{i} = Mul(s{i}, scale) p{i} = Softmax(t{i}) m{i} = MatMul(p{i}, v{i})
            n{i} = Transpose <perm = [0, 2, 1, 3]> (m{i}) j{i} = Reshape(n{i}, joined) o{i} = MatMul(j{i}, wo{i})
            r{i} = Add(o{i}, x{i}) h{i} = LayerNormalization(r{i}, gain) u{i} = MatMul(h{i}, wu{i}) g{i} = Gelu(u{i})
            d{i} = MatMul(g{i}, wd{i}) e{i} = Add(d{i}, h{i}) x{i + 1} = LayerNormalization(e{i}, gain)"""
    return build(
        f"g (int64[B, T] ids) => ({name}[B, T, {width}] x{layers}) {{ {text} }}",
        heads=np.array([0, 0, width // 32, 32]),
        joined=np.array([0, 0, width]),
        **{key: value.astype(dtype) for key, value in weights.items()},
    )


def tokens(*shape):
    return {"ids": np.random.default_rng(shape).integers(0, 50, shape)}


def convolutional():
    return build(
        """g (float[N, 3, H, W] x) => (float[N, 10] y) {
            a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, first) b = Relu(a)
            c = Conv <pads = [1, 1, 1, 1], group = 16> (b, depthwise) d = HardSwish(c)
            e = Conv <pads = [1, 1, 1, 1], group = 2> (d, grouped) f = Add(e, b)
            g = MaxPool <kernel_shape = [2, 2]> (f) h = GlobalAveragePool(g) i = Flatten(h) y = Gemm(i, last) }""",
        first=normal(16, 3, 3, 3),
        depthwise=normal(16, 1, 3, 3),
        grouped=normal(16, 8, 3, 3),
        last=normal(16, 10),
    )


def test_an_encoder_in_float32(provider):
    agree(encoder(np.float32), tokens(1, 5), tokens(2, 19), provider=provider, tolerance=1e-5)


def test_an_encoder_in_float16(provider):
    agree(encoder(np.float16), tokens(2, 9), provider=provider, tolerance=3e-3)


def test_convolutions_with_and_without_tf32(provider):
    feeds = [{"x": normal(1, 3, 8, 8)}, {"x": normal(2, 3, 9, 14)}]
    agree(convolutional(), *feeds, provider=provider, tolerance=1e-5)
    ours = session(convolutional(), provider, use_tf32="1")
    assert_close(ours.run(None, feeds[1]), reference(convolutional()).run(None, feeds[1]), 1e-3)


def launched(ours, feed):
    """The names of the kernels that a run launches."""
    _, (start,) = ours._runtime.match(feed, None)
    (sized,) = start.interpreter.after(start.origin, ()).segments
    return [choice.step.name for choice in sized.binding.choices]


def test_a_product_of_few_rows_computes_its_own_left_operand(provider):
    """The first normalisation is wanted again, and the second is not."""
    model = build(
        """g (float[N, 176] x) => (float[N, 32] y) {
            a = LayerNormalization(x, gain) b = MatMul(a, square) c = Relu(b) d = Add(c, a)
            e = RMSNormalization(d, gain) y = MatMul(e, narrow) }""",
        opset=23,
        gain=normal(176),
        square=normal(176, 176) / 14,
        narrow=normal(176, 32),
    )
    feeds = [{"x": normal(rows, 176)} for rows in (1, 3, 17)]
    agree(model, *feeds, provider=provider, tolerance=1e-5)
    ours = session(model, provider, use_tf32="1")
    assert [len(launched(ours, feed)) for feed in feeds] == [2, 2, 4]
    assert_close(ours.run(None, feeds[1]), reference(model).run(None, feeds[1]), 3e-3)


@pytest.mark.parametrize("option", ["use_fp16", "trt_fp16_enable"])
def test_a_float32_model_runs_in_float16_on_request(provider, option):
    model, feed = encoder(np.float32), tokens(1, 20)
    (got,), (expected,) = session(model, provider, **{option: "1"}).run(None, feed), reference(model).run(None, feed)
    assert got.dtype == np.float32 and 1e-5 < np.abs(got - expected).max() < 1e-2


def test_weights_that_float16_cannot_hold_stay_float32(provider):
    model = build(
        "g (float[N, 32] x) => (float[N, 32] y) { a = MatMul(x, small) y = MatMul(a, large) }",
        small=normal(32, 32),
        large=normal(32, 32) * 1e6,
    )
    feed = {"x": normal(20, 32)}
    assert_close(session(model, provider, use_fp16="1").run(None, feed), reference(model).run(None, feed), 1e-5)


@pytest.fixture
def few_candidates(monkeypatch):
    monkeypatch.setattr(Chip, "candidates", property(lambda chip: 2 if chip.tuned else 1))


@pytest.fixture
def tunings(monkeypatch):
    """The result of each call of the autotuner."""
    results, tune = [], autotuner.Autotuner.tune
    monkeypatch.setattr(autotuner.Autotuner, "tune", lambda *arguments: results.append(tune(*arguments)) or results[-1])
    return results


def test_tuning_is_done_once_and_kept_in_the_cache_and_in_engines(provider, few_candidates, tunings, tmp_path):
    model = build("g (float[N, 40] x) => (float[N, 24] y) { a = MatMul(x, w) y = Softmax(a) }", w=normal(40, 24) / 8)
    feed, options = {"x": normal(3, 40)}, SessionOptions()
    (first,) = session(model, provider, tune="1").run(None, feed)
    assert_close([first], reference(model).run(None, feed), 1e-5)
    options.add_provider(provider, {"tune": "1", "use_tf32": "0"})
    engine = ModelCompiler(options, model, examples=[feed]).compile_to_bytes()
    loaded = InferenceSession(engine, trusting(), providers=[(provider, {"use_tf32": "0"})])
    for later in (session(model, provider, tune="1"), loaded):
        np.testing.assert_array_equal(later.run(None, feed)[0], first)
    assert len(tunings) == 1
    kept = {each.key for each in programs(loaded._runtime.compiled_model.plans)}
    assert all(kept & set(key) >= {key[index]} for key, index in tunings[0].items())


def test_tuning_leaves_a_tensor_that_is_updated_in_place_to_the_run(provider, few_candidates, tunings):
    ours = session(
        build("g (float[300] x) => (float[300] y) { y = Add(x, one) }", one=np.float32(1)), provider, tune="1"
    )
    state, binding = ours.create_growable_ortvalue(np.zeros(300, np.float32), 0, 300), ours.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    ours.run_with_iobinding(binding)
    assert tunings and (state.numpy() == 1).all()


def test_dependent_launch_changes_no_bit(cuda):
    """A replay overlaps its kernels, and an eager run does not. The input changes, so a stale read would show."""
    ours = session(encoder(np.float16, width=512, layers=4), cuda)
    feeds = [tokens(*shape) for shape in [(1, 13), (1, 16), (1, 100), (1, 128), (9, 200)]]
    expected = [ours.run(None, feed, graph_id(-1))[0] for feed in feeds]
    for feed, bits in [*zip(feeds, expected)] * 200:
        np.testing.assert_array_equal(ours.run(None, feed)[0], bits)


def test_a_forest(provider):
    forest = random_forest([7, 0, 30, 12] * 9, 5, lambda tree: [tree % 2])
    agree(node(TREES, rows(1, 5), **forest)[0], {"x0": rows(1, 5)}, {"x0": rows(30, 5)}, provider=provider)
