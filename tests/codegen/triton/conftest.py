import pytest

from ostinato._codegen.triton import build as building
from ostinato._devices import cuda as package
from tests.support import CUDA

pytest.importorskip("triton", reason="the cuda extra is not installed")


@pytest.fixture(params=["interpreter", "card"])
def open_device(request):
    """Opens, with a provider's options, the card or the interpreter that stands in for one."""
    if request.param == "card":
        request.getfixturevalue("cuda")
        return lambda **options: package.open_device(options, 0)
    from tests.codegen.triton.interpreter import InterpreterDevice

    return lambda **options: InterpreterDevice(package.target_for("sm_90", options))


@pytest.fixture
def device(open_device):
    return open_device(use_tf32="0")


@pytest.fixture
def provider(open_device, monkeypatch):
    if open_device().description.emulated:
        monkeypatch.setattr(package, "open_device", lambda options, threads: open_device(**options))
        monkeypatch.setattr(building, "new_builder", lambda target: lambda program: b"source")
    return CUDA
