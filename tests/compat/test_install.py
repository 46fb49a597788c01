"""Each test is a program of its own, since installing changes the process for good."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ostinato
from tests.support import mlp

EXEC = ("-m", "ostinato", "exec")


@pytest.fixture
def python(tmp_path):
    def run(source, *before, after=(), status=0, **variables):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        command = [sys.executable, *before, "program.py", *after]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


SURFACE = """
    import importlib.metadata, importlib.util, ostinato
    ostinato.install()
    ostinato.install()
    assert importlib.util.find_spec("onnxruntime")
    assert importlib.metadata.version("onnxruntime") == ostinato.__version__
    assert "onnxruntime" in importlib.metadata.packages_distributions()["onnxruntime"]

    import onnxruntime
    assert onnxruntime is ostinato
    assert onnxruntime.capi.onnxruntime_pybind11_state.Fail is ostinato.Fail
    from onnxruntime.capi import _pybind_state
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoModel
    assert (InvalidArgument, InferenceSession) == (ostinato.InvalidArgument, ostinato.InferenceSession)
    assert _pybind_state.get_available_providers is ostinato.get_available_providers
"""


def test_it_stands_in_where_onnxruntime_is_absent(python, tmp_path):
    packages = tmp_path / "packages"
    packages.mkdir()
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / package.name).symlink_to(package)
    (packages / "ostinato").symlink_to(Path(ostinato.__file__).parent)
    program = """
    from onnxruntime.transformers.io_binding_helper import TypeHelper
    print(TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__)
    try:
        from onnxruntime import quantization
    except ImportError as error:
        print(error)
    """
    output = python(SURFACE + program, "-S", PYTHONPATH=str(packages))
    assert output.startswith("float32\nonnxruntime.quantization is one of onnxruntime's model tools")


def test_onnxruntimes_own_tools_still_work(python, tmp_path):
    (tmp_path / "mlp.onnx").write_bytes(mlp())
    program = """
    from onnxruntime import quantization
    quantization.quantize_dynamic("mlp.onnx", "small.onnx")
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits
    import onnxruntime.transformers.optimizer, onnxruntime.backend
    assert onnxruntime.backend.supports_device("CPU")
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail
    assert Fail is ostinato.Fail
    """
    python(SURFACE + program)
    assert b"MatMulInteger" in (tmp_path / "small.onnx").read_bytes()


def test_installing_late_warns(python):
    program = "import onnxruntime, ostinato; ostinato.install(); import onnxruntime; assert onnxruntime is ostinato"
    assert "was imported before ostinato.install()" in python(program)


def test_exec_runs_a_program_and_its_workers_unchanged(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins; builtins.customised = True")
    program = """
    import multiprocessing, sys

    def runtime():
        import onnxruntime
        return onnxruntime.InferenceSession.__module__.partition(".")[0]

    if __name__ == "__main__":
        assert customised and "numpy" not in sys.modules
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(runtime(), pool.apply(runtime), *sys.argv, flush=True)
        sys.exit(7)
    """
    output = python(program, *EXEC, after=("--help", "--", "-x"), status=7, PYTHONPATH=str(tmp_path / "site"))
    assert output == "ostinato ostinato program.py --help -- -x\n"


def test_exec_runs_a_module(python):
    assert "ostinato" in python("import onnxruntime; print(onnxruntime.__name__)", *EXEC, "-m", "cProfile")[:9]


def test_it_stands_in_for_genai_only_when_asked(python):
    source = """
        import importlib.metadata, importlib.util, subprocess, sys
        if "install" in sys.argv:
            import ostinato
            ostinato.install(genai=True)
        if importlib.util.find_spec("onnxruntime_genai"):
            from onnxruntime_genai import Adapters, Generator
            print(Generator.__module__, importlib.metadata.version("onnxruntime-genai"), flush=True)
            subprocess.run([sys.executable, "-c", "import onnxruntime_genai as og; print(og.__name__)"])
    """
    expected = "ostinato._generation.generator 0.18.0\nostinato.genai\n"
    assert python(source, *EXEC, "--genai") == python(source, after=["install"]) == expected
    assert "ostinato" not in python(source, *EXEC)
