"""The harness, on small models that stand in a folder as if they had been exported."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import latency, startup
from benchmarks.cases import SEEDS, Case, relative_error
from benchmarks.workers import Failure, Worker
from tests.support import build


def exported(folder, model, factor=1):
    case = Case(model, "fp32", 1, folder)
    case.path.write_bytes(
        build("g (float[1, 3, 224, 224] pixel_values) => (float[1, 3, 224, 224] y) {y = Neg(pixel_values)}")
    )
    np.savez(case.feed_path, **case.feed())
    np.save(case.expected_path, [-factor * case.feed(seed)["pixel_values"] for seed in SEEDS])


def results(benchmark, folder, *options):
    path = folder / "results.json"
    status = benchmark.main(
        ["--device", "cpu", "--folder", str(folder), "--rounds", "1", "--json", str(path), *options]
    )
    return status, json.loads(path.read_text())["results"]


def test_a_wrong_answer_is_reported_and_the_rest_is_timed(tmp_path):
    exported(tmp_path, "resnet50", factor=1.001)
    exported(tmp_path, "mobilenetv2")
    status, found = results(latency, tmp_path, "--models", "resnet50", "mobilenetv2", "--seconds", "0.01")
    by_name = {(result["case"]["model"], result["runtime"]): result for result in found}
    wrong, ours, theirs = (
        by_name[key] for key in [("resnet50", "ostinato"), ("mobilenetv2", "ostinato"), ("mobilenetv2", "onnxruntime")]
    )
    assert (status, wrong["status"], wrong["microseconds"]) == (1, "failed", [])
    assert "answer is wrong" in wrong["detail"]
    assert theirs["speedup"] == theirs["microseconds"][0] / ours["microseconds"][0]


def test_every_way_of_starting_is_measured(tmp_path):
    exported(tmp_path, "resnet50")
    status, found = results(startup, tmp_path, "--model", "resnet50")
    assert (status, len(found)) == (0, 4)
    assert all(0 < each["first_result"] < each["exit"] and each["megabytes"] > 10 for each in found.values())


def test_openvino_cannot_import_its_telemetry(tmp_path):
    """The stand-in imports it as OpenVINO does."""
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it would report')")
    (tmp_path / "openvino.py").write_text("try: import openvino_telemetry\nexcept ImportError: pass")
    code = "import sys; sys.path.insert(0, sys.argv[1]); import benchmarks.runtimes.openvino as o; o.import_openvino()"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, cwd=Path(latency.__file__).parents[1])


def test_nan_and_a_wrong_shape_never_agree():
    assert relative_error(np.array([np.nan]), np.ones(1)) == relative_error(np.ones((1, 1)), np.ones(1)) == np.inf


def test_a_worker_that_dies_or_hangs_is_a_failure():
    with pytest.raises(Failure, match="ended with status 3"):
        Worker(os._exit, 3, timeout=60, environment={})
    with pytest.raises(Failure, match="no answer within"):
        Worker(time.sleep, 60, timeout=0.1, environment={})
