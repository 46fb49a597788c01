import pytest

from ostinato._devices import cuda
from tests.conftest import require
from tests.support import CUDA


@pytest.fixture(params=["cpu", "webgpu", "cuda", "interpreter"])
def provider(request, monkeypatch):
    """Every device, and Triton's interpreter in the place of a card."""
    if request.param != "interpreter":
        return require(request.param)
    pytest.importorskip("triton", reason="the cuda extra is not installed")
    from ostinato._codegen.triton import build
    from tests.codegen.triton.interpreter import InterpreterDevice

    monkeypatch.setattr(cuda, "open_device", lambda options, _: InterpreterDevice(cuda.target_for("sm_90", options)))
    monkeypatch.setattr(build, "new_builder", lambda target: lambda program: b"source")
    return CUDA
