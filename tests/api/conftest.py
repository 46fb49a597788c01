import importlib

import pytest

import ostinato
import tests.support  # noqa: F401  It turns onnxruntime's telemetry off.


@pytest.fixture
def onnxruntime():
    return importlib.import_module("onnxruntime")


@pytest.fixture(params=["ostinato", "onnxruntime"])
def ort(request):
    return ostinato if request.param == "ostinato" else request.getfixturevalue("onnxruntime")
