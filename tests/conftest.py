import os

import pytest

from ostinato._api.providers import PROVIDERS, package
from ostinato._devices.device import Unavailable


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path / "cache"))


def require(device):
    """The provider's name. Skips the test where the device is absent, except that CI must have WebGPU."""
    try:
        package(device).open_device({}, 1)
    except Unavailable as error:
        if device == "webgpu" and os.environ.get("CI") == "true":
            pytest.fail(f"CI runs the WebGPU tests for real: {error}")
        pytest.skip(f"no {device}: {error}")
    return PROVIDERS[device]


@pytest.fixture(scope="session", params=["cpu", "webgpu", "cuda"])
def provider(request):
    return require(request.param)


@pytest.fixture(scope="session")
def cuda():
    return require("cuda")


@pytest.fixture(scope="session")
def webgpu():
    return require("webgpu")
