import json
import multiprocessing
import os
import pickle
import re
import shutil

import numpy as np
import onnx
import pytest

import ostinato
from ostinato._plan.plan import steps
from ostinato._storage.container import unpack
from tests.storage.models import (
    BROADCAST,
    COMPILER,
    EQUAL,
    LOOKUP,
    changes_open_files,
    compiler,
    engine,
    guarded,
    lookup,
    modules_after_running,
    table,
)
from tests.support import (
    CPU,
    CUDA,
    WEBGPU,
    assert_close,
    build,
    engine_session,
    graph_id,
    mlp,
    reference,
    rows,
    session,
)

pytestmark = pytest.mark.usefixtures("shared_cache")
each_mode = pytest.mark.parametrize("embed", [False, True], ids=["beside", "embedded"])


@each_mode
def test_an_engine_captures_and_replays_as_a_fresh_compile_does(provider, embed, tmp_path):
    (tmp_path / "built").mkdir()
    engine(mlp(), tmp_path / "built", provider, embed)
    moved = (tmp_path / "built").rename(tmp_path / "moved") / "model_ctx.onnx"
    fresh = session(mlp(), provider)
    loaded = engine_session(moved, provider)
    for count, options in [(4, None)] * 2 + [(33, graph_id(1)), (0, None), (1, graph_id(-1))]:
        np.testing.assert_array_equal(loaded.run(None, rows(count), options), fresh.run(None, rows(count), options))
    assert loaded.stats() == fresh.stats() | {"compiles": 0, "compile_seconds": 0}
    assert loaded.stats()["replays"] == 4


def test_running_an_engine_imports_no_compiler_and_needs_no_cache(tmp_path, monkeypatch):
    path = engine(mlp(), tmp_path)
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path / "cache"))
    assert not re.search(COMPILER, modules_after_running(path))
    assert not (tmp_path / "cache").exists()


@each_mode
def test_the_file_is_an_epcontext_model_with_the_originals_metadata(embed, tmp_path):
    text = "g (float[N, ?] x, seq(float[2]) s, optional(int64) o, map(int64, float) m) => (float[N, ?] y) {y = Neg(x)}"
    original = onnx.load_from_string(build(text))
    original.producer_name, original.model_version, original.doc_string = "maker", -7, "é"
    onnx.helper.set_model_props(original, {"labels": "a,b"})
    written = onnx.load(path := engine(original.SerializeToString(), tmp_path, embed=embed))
    onnx.checker.check_model(written)
    (node,) = written.graph.node
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    assert (node.op_type, node.domain, attributes["embed_mode"]) == ("EPContext", "com.microsoft", embed)
    assert attributes["ep_cache_context"].startswith(b"OSTINATO" if embed else b"model_CPUExecutionProvider.bin")
    assert (written.graph.input, written.graph.output) == (original.graph.input, original.graph.output)
    compatibility = json.loads(
        {each.key: each.value for each in written.metadata_props}[f"ep_compatibility_info.{CPU}"]
    )
    assert compatibility == {"format": 2, "targets": [attributes["hardware_architecture"].decode()]}
    loaded, fresh = engine_session(path), session(original.SerializeToString())
    assert (loaded.get_modelmeta(), loaded.get_inputs()) == (fresh.get_modelmeta(), fresh.get_inputs())


def test_an_engine_may_be_edited_with_onnx_and_given_as_bytes():
    model = onnx.load_from_string(compiler(mlp()).compile_to_bytes())
    model.metadata_props.add(key="owner", value="us")
    loaded = engine_session(model.SerializeToString())
    assert loaded.get_modelmeta().custom_metadata_map == {"owner": "us"}
    assert_close(loaded.run(None, rows(3)), reference(mlp()).run(None, rows(3)))


@each_mode
@changes_open_files
def test_weights_are_mapped_and_outlive_the_files(embed, tmp_path):
    loaded = engine_session(engine(lookup(), tmp_path, embed=embed))
    assert all(
        type(weight.base.obj).__name__ == "mmap" for weight in loaded._runtime.compiled_model.bundle.weights.values()
    )
    engine(lookup(1), tmp_path, embed=embed, flags=0)
    assert_close(loaded.run(None, LOOKUP), [table()[LOOKUP["i"]]])


@each_mode
@pytest.mark.parametrize("overwrite", [lambda old: b"", lambda old: old[:99_000] + b"new!" + old[99_004:]])
@changes_open_files
def test_a_run_never_computes_with_an_overwritten_engine(embed, overwrite, tmp_path):
    loaded = engine_session(path := engine(lookup(), tmp_path, embed=embed))
    mapped = path if embed else next(tmp_path.glob("*.bin"))
    mapped.write_bytes(old := mapped.read_bytes())
    assert_close(loaded.run(None, LOOKUP), [table()[LOOKUP["i"]]])
    mapped.write_bytes(overwrite(old))
    with pytest.raises(ostinato.Fail, match=f"{mapped.name} was overwritten"):
        loaded.run(None, LOOKUP)


def test_an_input_that_no_plan_takes_is_refused_with_the_guard(tmp_path):
    (source := tmp_path / "model.onnx").write_bytes(guarded())
    session(source).run(None, BROADCAST)
    loaded = engine_session(engine(source, tmp_path))
    with pytest.raises(ostinato.InvalidArgument, match=r"no Plan for these inputs: .*Add.*--keep-source"):
        loaded.run(None, BROADCAST)
    assert_close(loaded.run(None, EQUAL), reference(guarded()).run(None, EQUAL))


def test_examples_add_the_plans_that_they_need(provider, tmp_path):
    loaded = engine_session(engine(guarded(), tmp_path, provider, examples=[EQUAL, BROADCAST, BROADCAST]), provider)
    for feed in (EQUAL, BROADCAST):
        assert_close(loaded.run(None, feed), reference(guarded()).run(None, feed))
    assert (loaded.stats()["compiles"], len(loaded._runtime.compiled_model.plans)) == (0, 2)


def test_an_engine_with_its_source_compiles_for_other_inputs(tmp_path):
    (folder := tmp_path / "source").mkdir()
    onnx.save(onnx.load_from_string(guarded(512)), folder / "m.onnx", save_as_external_data=True)
    path = engine(folder / "m.onnx", tmp_path, keep_source=True)
    shutil.rmtree(folder)
    loaded = engine_session(path)
    assert_close(loaded.run(None, BROADCAST), reference(guarded(512)).run(None, BROADCAST))
    assert loaded.stats()["compiles"] == 1


def test_a_model_of_unknown_rank_needs_an_example(tmp_path):
    model = build("g (float[] x) => (float[] y) { y = Softmax(x) }")
    with pytest.raises(ostinato.InvalidArgument, match="without an example"):
        engine(model, tmp_path)
    loaded = engine_session(engine(model, tmp_path, examples=[rows(2)]))
    assert_close(loaded.run(None, rows(5)), reference(model).run(None, rows(5)))


def test_several_targets_share_their_weights(webgpu, tmp_path):
    pytest.importorskip("triton")
    path = engine(lookup(), tmp_path, targets=["cuda:sm_90", "webgpu", "cpu"])
    data = (tmp_path / "model_OstinatoExecutionProvider.bin").read_bytes()
    assert data.count(table()[:64].tobytes()) == 1
    assert any(
        name.startswith("cuda:sm_90") and b"\x7fELF" in bytes(blob) for name, blob in unpack(memoryview(data)).items()
    )
    keys = {each.key.partition(".")[2] for each in onnx.load(path).metadata_props}
    assert keys == {CPU, WEBGPU, CUDA}
    for provider in (CPU, webgpu):
        assert_close(engine_session(path, provider).run(None, LOOKUP), [table()[LOOKUP["i"]]])


def test_a_session_on_an_engine_can_be_pickled(tmp_path):
    copy = pickle.loads(pickle.dumps(engine_session(engine(mlp(), tmp_path))))
    assert_close(copy.run(None, rows(4)), reference(mlp()).run(None, rows(4)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_and_compiles_even_if_the_parent_was_compiling(tmp_path):
    loaded = engine_session(engine(guarded(1 << 17), tmp_path, keep_source=True))
    expected = [reference(guarded(1 << 17)).run(None, feed) for feed in (EQUAL, BROADCAST)]
    loaded.run(None, EQUAL)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close([loaded.run(None, feed) for feed in (EQUAL, BROADCAST)], expected), daemon=True
    )
    with loaded._runtime.compiled_model._lock:
        child.start()
    child.join(120)
    assert child.exitcode == 0


def test_an_engine_stores_the_tensors_that_it_is_asked_to_keep():
    options = ostinato.SessionOptions()
    options.add_session_config_entry("ostinato.kept_tensors", "a")
    loaded = engine_session(ostinato.ModelCompiler(options, mlp(), targets=["cpu"]).compile_to_bytes())
    (plan,) = loaded._runtime.compiled_model.plans
    assert any("a" in step.results for step in steps(plan))
    assert set(loaded._runtime.compiled_model.bundle.metrics) == {"float32/sum", "float32/min", "float32/max"}
    options.add_session_config_entry("ostinato.kept_tensors", "a, absent")
    with pytest.raises(ostinato.InvalidArgument, match=r"\['absent'\]"):
        ostinato.ModelCompiler(options, mlp(), targets=["cpu"]).compile_to_bytes()
