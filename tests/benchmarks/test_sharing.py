import sys

import numpy as np
import pytest

from benchmarks import sharing
from tests.support import build, normal


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the proportional set size")
def test_another_process_adds_no_copy_of_the_weights(tmp_path):
    model, feed = tmp_path / "model.onnx", tmp_path / "feed.npz"
    weights = np.tile(normal(64, 4096), (96, 1))
    model.write_bytes(build("g (float[1, 6144] x) => (float[1, 4096] y) { y = MatMul(x, w) }", w=weights))
    np.savez(feed, x=normal(1, 6144))
    three, one = (sharing.measure("ostinato", model, feed, count)["ratio"] for count in (3, 1))
    assert one > 0.9 and three - one < 1
