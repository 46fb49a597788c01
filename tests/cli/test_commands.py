import errno
import json
import re

import numpy as np
import onnx
import pytest

from tests.cli.commands import invoke, printed, refusal, reported
from tests.support import assert_close, build, mlp, reference, rows

ON_CPU = ("--device", "cpu")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp.onnx").write_bytes(mlp())
    np.savez("rows.npz", **rows(5))


def test_run_prints_and_saves_the_answer():
    (expected,) = reference(mlp()).run(None, rows(5))
    command = ("run", "mlp.onnx", "--input", "rows.npz", *ON_CPU)
    y = reported(*command, "--output", "out.npz")["y"]
    assert (y["dtype"], y["shape"]) == ("float32", [5, 8])
    assert_close([np.float32(y["data"]), np.load("out.npz")["y"]], [expected] * 2)
    assert "[5, 8]" in printed(*command, "-o", "out.npy")
    assert_close(np.load("out.npy"), expected)


def test_json_stays_strict_and_outputs_can_be_chosen(tmp_path):
    (tmp_path / "m.onnx").write_bytes(build("g (float[2] x) => (float[2] file, float[2] y) {file = Log(x) y = Neg(x)}"))
    report = reported("run", "m.onnx", "-i", "[0, -1]", "--fetch", "file", "-o", "out.npz", *ON_CPU)
    assert report == {"file": {"dtype": "float32", "shape": [2], "data": ["-Infinity", "NaN"]}}
    assert list(np.load("out.npz")) == ["file"]


def test_progress_is_shown_only_while_compiling():
    cold, warm = (invoke("run", "mlp.onnx", "-i", "rows.npz", *ON_CPU)[2] for _ in range(2))
    assert cold and not warm


def test_bench_times_replays():
    report = reported("bench", "mlp.onnx", "--size", "N=3", "--runs", 20, "--seconds", 0, *ON_CPU)
    latency = report["latency_microseconds"]
    assert (report["inputs"], report["runs"]) == ({"x": [3, 64]}, 20)
    assert report["stats"]["replays"] > 20 and 0 < latency["min"] <= latency["median"] <= latency["max"]
    assert "median" in printed("bench", "mlp.onnx", "--seconds", 0.01, *ON_CPU)


def test_inspect_lists_what_each_kernel_fuses():
    report = reported("inspect", "mlp.onnx", "--shape", "x=10,64", *ON_CPU)
    assert report["inputs"] == [{"name": "x", "type": "float32", "shape": ["N", 64]}]
    first = report["kernels"][0]
    assert [node["name"] for node in first["nodes"]] == ["/net/first/MatMul", "/net/first/Tanh"]
    assert first["flops"] >= 2 * 10 * 64 * 96
    assert "MatMul Tanh" in printed("inspect", "mlp.onnx", *ON_CPU)
    source = printed("inspect", "mlp.onnx", "--source", 0, *ON_CPU)
    assert first["name"] in source and source == printed("inspect", "mlp.onnx", "--source", "/net/first/Tanh", *ON_CPU)


def test_devices_has_one_default_and_a_reason_for_each_that_is_missing():
    listed = reported("devices")
    assert {entry["device"] for entry in listed} == {"cpu", "cuda", "webgpu"}
    assert sum(entry["default"] for entry in listed) == 1
    assert all(entry["available"] or entry["reason"] for entry in listed)
    assert "default" in printed("devices")
    for entry in listed:
        assert entry["available"] or "is not available" in refusal("run", "mlp.onnx", "--device", entry["device"])


def test_profile_writes_and_shows_a_profile(tmp_path):
    report = reported("profile", "mlp.onnx", "-i", "rows.npz", "--runs", 7, "--html", "page.html", *ON_CPU)
    assert {kernel["count"] for kernel in report["kernels"]} == {7}
    assert any("net/first" in kernel["place"] for kernel in report["kernels"])
    assert report == reported("view", "mlp.hatchet") and (tmp_path / "page.html").exists()
    trace = reported("profile", "mlp.onnx", "--trace", "--runs", 2, "-o", "t", *ON_CPU)["trace"]
    assert json.loads((tmp_path / trace).read_text())["traceEvents"]


@pytest.mark.parametrize("command", ["run", "inspect", "profile"])
def test_names_from_a_model_stay_text(command, tmp_path):
    model, name = onnx.load_from_string(mlp()), "[/b]\x1b]0;title\x07"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = f"{name}x"
    model.graph.output[0].name = model.graph.node[-1].output[0] = f"{name}y"
    onnx.save(model, tmp_path / "named.onnx")
    status, output, errors = invoke(command, "named.onnx", *ON_CPU)
    assert status == 0 and r"b]\x1b]0;title\x07" in output and "\x1b" not in output + errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "absent.onnx"), "absent.onnx"),
        (("inspect", "rows.npz"), "compressed archive"),
        (("run", "mlp.onnx", "-i", "[[1, 2]]"), "input 'x'"),
        (("run", "mlp.onnx", "--fetch", "z"), "no tensor 'z'"),
        (("run", "mlp.onnx", "-o", "out.csv"), "must end in"),
        (("bench", "mlp.onnx", "--option", "fast"), "NAME=VALUE"),
        (("inspect", "mlp.onnx", "--source", 99), "no kernel"),
        (("profile", "mlp.onnx", "-o", "absent/p"), "absent"),
        (("run", "hf://owner/model.onnx"), "names no file"),
    ],
)
def test_a_failure_is_one_line(arguments, message):
    assert message in refusal(*arguments, *ON_CPU)


@pytest.mark.parametrize(
    "command", ["run -d cpu -o out/y.json", "profile -d cpu --runs 1 --html out/p.html", "export-web -t wasm -o out"]
)
def test_a_full_disk_leaves_the_earlier_files(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").write_bytes(mlp())
    (out := tmp_path / "out").mkdir()
    assert invoke(*command.split(), "m.onnx")[0] == 0
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}

    def fsync(descriptor):
        if any(out.rglob("*.part")):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fsync)
    (tmp_path / "m.onnx").write_bytes(mlp(1))
    status, _, errors = invoke(*command.split(), "m.onnx")
    assert status == 1 and re.search(r"out[/\\]\S+: No space left", errors)
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == before
