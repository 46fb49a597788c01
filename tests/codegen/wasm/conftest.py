import os
import shutil
from contextlib import closing

import pytest

from tests.codegen.wasm.node import NodeDevice


@pytest.fixture(scope="package", params=["strict", "relaxed"])
def device(request):
    if not shutil.which("node"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("node is not on PATH")
    with closing(NodeDevice(request.param == "relaxed")) as opened:
        yield opened
