import numpy as np
import pytest

from ostinato._onnx.reader import read_model
from ostinato._web.sample_shapes import sample_shapes
from tests.support import build, normal, reference

MODELS = {
    "a large window": "g (float[N, 1, H, W] x) => (float[N, 1, A, B] y) { y = Conv(x, window) }",
    "a dense head": "g (float[N, 3, H, W] x) => (float[N, 2] y) { f = Flatten(x) y = MatMul(f, dense) }",
    "a multiple": "g (float[N, S] x) => (float[M, 48] y) { y = Reshape(x, rows) }",
    "a cache": """g (float[B, P] past, float[B, S] x, float[B, T] mask) => (float[B, T] y) {
        all = Concat<axis = 1>(past, x) y = Mul(all, mask) }""",
    "a long signal": """g (float[N, 1, T] x) => (float[N, 1, 1500] y) {
        halved = Conv<strides = [2], pads = [1, 1]>(x, taps)  y = Add(halved, positions) }""",
    "a branch": """g (float[B, 4] x, float[2, ?, 4] state, bool flag) => (float[3, B, 4] y) {
        y = If(flag) <then_branch = a () => (float[3, B, 4] t) {
                          u = Unsqueeze(x, zero) t = Concat<axis = 0>(u, state) },
                      else_branch = b () => (float[2, B, 4] e) { e = Neg(state) }> }""",
}
WEIGHTS = {"window": normal(1, 1, 200, 3), "dense": normal(3 * 48 * 128, 2)}
WEIGHTS |= {"rows": np.array([-1, 48]), "zero": np.array([0]), "taps": normal(1, 1, 3), "positions": normal(1500)}


@pytest.mark.parametrize("name", MODELS)
def test_the_shapes_meet_the_requirements(name, tmp_path):
    model = build(MODELS[name], **{key: value for key, value in WEIGHTS.items() if key in MODELS[name]})
    (tmp_path / "model.onnx").write_bytes(model)
    sample = sample_shapes(read_model(tmp_path / "model.onnx"))
    feed = {name: np.ones(shape, np.float32 if shape else bool) for name, shape in sample.shapes.items()}
    (y,) = reference(model).run(None, feed)
    assert sample.problem is None and y.size and feed["x"].shape[0] == 1


def test_an_image_has_its_typical_size_even_if_its_channels_are_declared_free():
    model = build("g (float[N, C, H, W] x) => (float[N, 2, A, B] y) { y = Conv(x, w) }", w=normal(2, 3, 3, 3))
    assert sample_shapes(read_model(model)).shapes == {"x": (1, 3, 128, 128)}


def test_an_axis_that_is_declared_as_a_sum_gets_that_size():
    model = build('g (float[B, P] past, float[B, S] x, float[B, "P + S"] mask) => (float[B, T] y) { y = Neg(mask) }')
    assert sample_shapes(read_model(model)).shapes["mask"] == (1, 256)
