import numpy as np
import pytest

from ostinato._compat.io_binding_helper import TypeHelper
from tests.support import build, session


def test_types_are_looked_up_and_converted():
    opened = session(build("g (int64[2] x) => (float16[2] y) { y = Cast<to = 10>(x) }"))
    assert TypeHelper.get_output_type(opened, "y") == "tensor(float16)"
    assert TypeHelper.get_io_numpy_type_map(opened) == {"x": np.int64, "y": np.float16}
    assert TypeHelper.get_io_onnx_type_map(opened) == {"x": 7, "y": 10}
    with pytest.raises(ValueError, match="no input 'y'"):
        TypeHelper.get_input_type(opened, "y")
