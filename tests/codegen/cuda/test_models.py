"""Whole models run through the generated source."""

import numpy as np
import pytest

from ostinato._codegen.cuda import build as building
from ostinato._devices import cuda as package
from tests.support import CUDA, agree, assert_close, build, graph_id, normal, reference, session


@pytest.fixture
def provider(open_device, monkeypatch):
    if open_device().description.emulated:
        monkeypatch.setattr(package, "open_device", lambda options, threads: open_device(**options))
        monkeypatch.setattr(building, "build", lambda programs, target: (b"source" for _ in programs))
    return CUDA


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


def test_dependent_launch_changes_no_bit(cuda):
    """A replay overlaps its kernels, and an eager run does not. The input changes, so a stale read would show."""
    ours = session(encoder(np.float16, width=512, layers=4), cuda)
    feeds = [tokens(*shape) for shape in [(1, 13), (1, 16), (1, 100), (1, 128), (9, 200)]]
    expected = [ours.run(None, feed, graph_id(-1))[0] for feed in feeds]
    for feed, bits in [*zip(feeds, expected)] * 200:
        np.testing.assert_array_equal(ours.run(None, feed)[0], bits)
