import numpy as np
import onnx
import pytest

from ostinato import InvalidArgument, backend
from tests.support import assert_close, mlp, reference, rows


def test_inputs_come_in_order_by_name_or_alone():
    prepared, feed = backend.prepare(onnx.load_from_string(mlp())), rows(3)
    (expected,) = reference(mlp()).run(None, feed)
    assert_close([prepared.run([feed["x"]])[0], prepared.run(feed)["y"], prepared.run(feed["x"]).y], [expected] * 3)
    with pytest.raises(InvalidArgument, match="2 inputs"):
        prepared.run([feed["x"]] * 2)


def test_one_node_runs():
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert backend.run_node(node, [np.float32([1, 5]), np.float32(3)])[0].tolist() == [1, 3]


def test_a_device_that_is_absent_is_refused():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:99")
    with pytest.raises(InvalidArgument, match="no device 'TPU'"):
        backend.prepare(mlp(), "TPU")
