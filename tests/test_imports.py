"""The rules on imports, as a fresh interpreter sees them. import-linter cannot tell when an import runs."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ostinato
from ostinato._api.providers import DEVICES
from tests.support import build, mlp, rows, session

IN_A_BROWSER = ["_symbolic", "_onnx", "_ir", "_compiler", "_codegen.wasm", "_codegen.wgsl", "_plan", "_runtime.host"]
DETECTOR = """g (float[1, 3, 4] boxes, float[1, 1, 3] logits) => (int64[N, 3] kept) {
    scores = Sigmoid(logits) kept = NonMaxSuppression(boxes, scores, most) }"""
COMPILER = ("ostinato._compiler", "ostinato._codegen", "triton", "onnx", "torch")


def imported_by(program, *arguments):
    wrapped = f"import json, sys; before = set(sys.modules)\n{program}\nprint(json.dumps([*set(sys.modules) - before]))"
    done = subprocess.run([sys.executable, "-c", wrapped, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_what_runs_in_a_browser_loads_only_numpy():
    program = """
import importlib, pkgutil
for name in sys.argv[1:]:
    package = importlib.import_module(f"ostinato.{name}")
    for module in pkgutil.walk_packages(getattr(package, "__path__", []), f"{package.__name__}."):
        importlib.import_module(module.name)
"""
    packages = {name.partition(".")[0] for name in imported_by(program, *IN_A_BROWSER)}
    assert packages - sys.stdlib_module_names == {"ostinato", "numpy"}


@pytest.mark.parametrize("stored", ["model.onnx", "model_ctx.onnx"])
def test_running_a_stored_plan_imports_no_compiler(provider, stored, tmp_path):
    (tmp_path / "model.onnx").write_bytes(mlp())
    options = ostinato.SessionOptions()
    options.add_session_config_entry("ep.context_enable", str(int("ctx" in stored)))
    session(tmp_path / "model.onnx", provider, options).run(None, rows(3))
    program = """
import numpy, ostinato
options = ostinato.SessionOptions()
options.add_session_config_entry("ostinato.trust_engines", "1")
session = ostinato.InferenceSession(sys.argv[1], options, providers=[(sys.argv[2], {"use_tf32": "0"})])
session.run(None, {"x": numpy.ones((3, 64), "float32")})
"""
    modules = imported_by(program, tmp_path / stored, provider)
    assert f"ostinato._devices.{DEVICES[provider]}" in modules
    assert not [name for name in modules if name.startswith(COMPILER)]


@pytest.mark.skipif(sys.platform == "darwin", reason="LLVM links its object files")
def test_a_warm_start_on_the_cpu_does_not_load_llvm(tmp_path):
    (tmp_path / "model.onnx").write_bytes(build(DETECTOR, most=np.int64([2])))
    program = """
import numpy, ostinato
session = ostinato.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {"boxes": numpy.ones((1, 3, 4), "float32"), "logits": numpy.ones((1, 1, 3), "float32")})
"""
    assert ["llvmlite" in imported_by(program, tmp_path / "model.onnx") for _ in range(2)] == [True, False]
