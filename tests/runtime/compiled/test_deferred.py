"""A decoder is compiled once, for the way in which its first run passes the caches."""

import numpy as np
import pytest

import ostinato
from ostinato._compiler import pipeline
from tests.support import CPU, WEBGPU, assert_close, build, engine_session, normal, reference, session

MODEL = build(
    """g (float[B, T, 8] x, float[B, P, 8] k, float[B, P, 8] v)
        => (float[B, T, 8] y, float[B, S, 8] ks, float[B, S, 8] vs) {
        new = MatMul(x, w)  ks = Concat<axis = 1>(k, new)  vs = Concat<axis = 1>(v, x)
        t = Transpose<perm = [0, 2, 1]>(ks)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, vs) }""",
    w=normal(8, 8),
)
FEED = {"x": normal(1, 2, 8), "k": normal(1, 3, 8), "v": normal(1, 3, 8, seed=1)}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "decoder.onnx").write_bytes(MODEL)
    return path


def run_plainly(opened):
    return opened.run(["y"], FEED)[0]


def run_in_place(opened):
    binding = opened.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y")
    for name in "kv":
        cache = opened.create_growable_ortvalue(FEED[name], axis=1, capacity=16)
        binding.bind_ortvalue_input(name, cache)
        binding.bind_ortvalue_output(f"{name}s", cache)
    opened.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


@pytest.mark.parametrize("run", [run_plainly, run_in_place])
def test_it_is_lowered_and_compiled_once(provider, path, run, monkeypatch):
    if provider == WEBGPU:
        pytest.skip("it compiles when it opens")
    lowerings, lower = [], pipeline.lower_model
    monkeypatch.setattr(pipeline, "lower_model", lambda *given: lowerings.append(given) or lower(*given))
    for compiles in (1, 0):
        opened = session(path, provider)
        assert [each.shape for each in opened.get_outputs()] == [["B", "T", 8], ["B", "S", 8], ["B", "S", 8]]
        assert_close(run(opened), run_plainly(reference(MODEL)))
        assert (opened.stats()["compiles"], len(lowerings)) == (compiles, 1)


def test_a_session_takes_up_the_plan_that_another_has_compiled_since_it_opened(path):
    first, second = session(path), session(path)
    np.testing.assert_array_equal(run_in_place(first), run_in_place(second))
    assert [each.stats()["compiles"] for each in (first, second)] == [1, 0]


def test_a_first_run_that_fails_a_guard_still_compiles_once(path):
    opened, feed = session(path), FEED | {"x": normal(1, 0, 8)}
    assert_close(opened.run(["ks"], feed)[0], FEED["k"])
    assert opened.stats()["compiles"] == 1


def test_an_engine_does_not_depend_on_what_sessions_have_run(path, tmp_path):
    run_in_place(session(path))
    options = ostinato.SessionOptions()
    options.add_provider(CPU, {})
    ostinato.ModelCompiler(options, path).compile_to_file(tmp_path / "engine.onnx")
    for run in (run_plainly, run_in_place):
        assert_close(run(engine_session(tmp_path / "engine.onnx")), run_plainly(reference(MODEL)))


def test_one_that_webgpu_cannot_compile_opens_on_the_next_provider(webgpu):
    model = build(
        """g (double[1, 1] x, double[P, 1] k, double[P, 1] v) => (double[S, 1] ks, double[S, 1] vs) {
            new = Exp(x)  ks = Concat<axis = 0>(k, new)  vs = Concat<axis = 0>(v, new) }"""
    )
    with pytest.warns(UserWarning, match="float64"):
        assert ostinato.InferenceSession(model, providers=[webgpu, CPU]).get_providers() == [CPU]
