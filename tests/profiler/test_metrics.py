import json
from pathlib import Path

import numpy as np
import pytest

import ostinato
from ostinato import InvalidArgument, profiler
from tests.profiler.reading import counts, measured
from tests.support import assert_close, build, engine_session, mlp, normal, rows, session

MASKED = build("""g (int64[N] mask, float[N] x, float[N] unused) => (float[N] y) {
    weights = Cast<to = 1>(mask)
    y = Mul(x, weights) }""")


def hidden_layer(feed):
    return feed["x"] @ (normal(64, 96) / 5)


def test_inputs_and_outputs_are_reduced_on_every_run(provider):
    metrics = {kind: ("y", kind) for kind in ("sum", "mean", "min", "max")}
    metrics |= {"tokens": ("mask", "sum"), "unused": ("unused", "max")}
    ours, profile = session(MASKED, provider), profiler.start(tensor_metrics=metrics)
    feeds = [{"mask": np.arange(n) % 2, "x": normal(n), "unused": normal(n)} for n in (5, 7, 0, 300, 5)]
    y = np.concatenate([ours.run(None, feed)[0] for feed in feeds])
    expected = {"sum": y.sum(), "mean": y.mean(), "min": y.min(), "max": y.max(), "tokens": 157}
    assert measured(profiler.get(profile)) == pytest.approx(expected | {"unused": normal(300).max()}, rel=1e-4)
    assert ours.stats()["compiles"] == 1


def test_a_stored_tensor_is_read_before_its_slot_is_used_again(provider):
    layers = " ".join(f"h{n + 1} = MatMul(h{n}, w)" for n in range(6))
    w, x = normal(16, 16) / 4, normal(9, 16)
    ours = session(build(f"g (float[N, 16] h0) => (float[N, 16] h6) {{ {layers} }}", w=w), provider)
    plain = ours.run(None, {"h0": x})
    profile = profiler.start(tensor_metrics={f"h{n}": (f"h{n}", "max") for n in range(7)})
    assert_close(ours.run(None, {"h0": x}), plain, tolerance=0)
    expected = {f"h{n}": (x @ np.linalg.matrix_power(w, n)).max() for n in range(7)}
    assert measured(profiler.get(profile)) == pytest.approx(expected, rel=1e-4) and ours.stats()["compiles"] == 1


def test_a_fused_tensor_gets_a_plan_that_stores_it(provider):
    ours, profile = session(mlp(), provider), profiler.start(tensor_metrics={"peak": ("a", "max")})
    for _ in range(2):
        ours.run(None, rows(5))
    assert measured(profiler.get(profile)) == pytest.approx({"peak": hidden_layer(rows(5)).max()}, rel=1e-4)
    assert (ours.stats()["compiles"], ours.stats()["replays"]) == (2, 2)


def test_each_profile_gets_its_own_metrics_whatever_was_captured():
    ours, first = session(mlp()), profiler.start("first", tensor_metrics={"rows": ("y", "sum")})
    ours.run(None, rows(4))
    second = profiler.start("second", tensor_metrics={"least": ("x", "min")})
    ours.run(None, rows(3))
    assert measured(profiler.get(first)) == pytest.approx({"rows": 7})
    assert measured(profiler.get(second)) == {"least": rows(3)["x"].min()}


def test_an_engine_carries_its_metrics(provider, monkeypatch):
    options = ostinato.SessionOptions()
    options.add_provider(provider, {"use_tf32": "0"})
    options.add_session_config_entry("ostinato.kept_tensors", "a")
    ostinato.ModelCompiler(options, mlp()).compile_to_file("engine.onnx")
    monkeypatch.setenv("OSTINATO_CACHE_DIR", "empty")
    monkeypatch.setattr("ostinato._compiler.pipeline.compile_model", None)
    monkeypatch.setattr("ostinato._codegen.backend.build_pool", None)
    ours = engine_session("engine.onnx", provider)
    profile = profiler.start(tensor_metrics={"rows": ("y", "sum"), "peak": ("a", "max")})
    ours.run(None, rows(6))
    assert measured(profiler.get(profile)) == pytest.approx({"rows": 6, "peak": hidden_layer(rows(6)).max()}, rel=1e-4)


def test_a_tensor_may_be_in_one_model_of_several():
    profile = profiler.start(tensor_metrics={"tokens": ("mask", "sum")})
    session(MASKED).run(None, {"mask": np.ones(3, int), "x": normal(3), "unused": normal(3)})
    session(mlp()).run(None, rows(2))
    assert measured(profiler.get(profile)) == {"tokens": 3}
    profiler.finalize(profile)


def test_an_unknown_tensor_is_named_and_the_profile_written():
    ours, profile = session(mlp()), profiler.start("p", tensor_metrics={"m": ("nothing", "sum")})
    with pytest.warns(UserWarning, match="'nothing'") as caught:
        ours.run(None, rows(2))
    with pytest.raises(InvalidArgument, match=r"'nothing'.*p\.hatchet"):
        profiler.finalize(profile)
    assert counts(json.loads(Path("p.hatchet").read_text())) == {1} and caught[0].filename == __file__


@pytest.mark.parametrize("keys", [5, 700])
def test_a_tensor_is_read_after_the_last_stage_that_its_kernel_launches(provider, keys):
    model = build("""g (float[1, 8] q, float[8, P] k, float[P, 8] v) => (float[1, 8] y) {
        logits = MatMul(q, k) weights = Softmax(logits) attended = MatMul(weights, v) y = Softmax(attended) }""")
    q, k, v = normal(1, 8), normal(8, keys), normal(keys, 8)
    profile = profiler.start(tensor_metrics={"attended": ("attended", "sum")})
    session(model, provider).run(None, {"q": q, "k": k, "v": v})
    weights = np.exp(q @ k)
    assert measured(profiler.get(profile)) == pytest.approx({"attended": (weights @ v).sum() / weights.sum()}, rel=1e-3)
