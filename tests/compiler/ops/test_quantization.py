import numpy as np
import pytest

import ostinato
from tests.compiler.ops.nodes import Weight, check, integers, node
from tests.support import normal, session

U8, I8 = np.uint8, np.int8


@pytest.mark.parametrize(
    ("shape", "attributes"), [((), {}), ((1,), {}), ((7,), {"axis": -1}), ((3, 4), {"axis": 1, "block_size": 2})]
)
def test_there_and_back(shape, attributes, provider):
    scale, zero = 2.0 ** np.round(normal(*shape) - 5), integers(I8, *shape)
    assert check("QuantizeLinear", normal(3, 7), scale, zero, provider=provider, **attributes) == []
    assert check("DequantizeLinear", integers(I8, 3, 7), scale, zero, provider=provider, **attributes) == []


@pytest.mark.parametrize("x", [normal(2, 3, 50), abs(normal(9)), np.zeros((2, 2), "f"), normal(), normal(0, 3)])
def test_dynamic_quantisation(x):
    assert check("DynamicQuantizeLinear", x, outputs=3) == []


@pytest.mark.parametrize(
    "inputs",
    [
        (integers(U8, 2, 5, 70), Weight(integers(I8, 70, 33)), U8(9), Weight(I8(0))),
        (integers(U8, 5, 70), Weight(integers(U8, 70, 33)), U8(200), Weight(integers(U8, 33))),
        (integers(U8, 5, 70), Weight(integers(U8, 70, 33)), None, Weight(U8(128))),
        (integers(I8, 2, 5, 6), integers(I8, 2, 6, 3), I8(-3), I8(4)),
        (integers(U8, 6), integers(U8, 6, 3)),
        (integers(U8, 0, 6), integers(U8, 6, 3), U8(1), U8(2)),
    ],
)
def test_integer_products_are_exact(inputs, provider):
    assert check("MatMulInteger", *inputs, provider=provider) == []


@pytest.mark.parametrize("weight", [-128, -65, -64, 64, 65, 127])
def test_the_greatest_products_do_not_saturate(weight):
    model, feed = node("MatMulInteger", np.full((3, 32), 255, U8), Weight(np.full((32, 16), weight, I8)))
    np.testing.assert_array_equal(session(model).run(None, feed)[0], np.full((3, 16), 255 * 32 * weight))


@pytest.mark.parametrize("channels", [3, 6])
def test_channels_that_fill_no_whole_dot_product(channels, provider):
    x, filters = integers(U8, 2, channels, 7, 6), Weight(integers(U8, 5, channels, 3, 3))
    check("ConvInteger", x, filters, U8(77), Weight(U8(5)), provider=provider, pads=[1, 0, 2, 1])


def test_each_row_may_have_its_zero_point():
    a, b, zero = integers(U8, 3, 3), integers(U8, 3, 3, seed=1), integers(U8, 3)
    model, feed = node("MatMulInteger", a, b, zero)
    np.testing.assert_array_equal(session(model).run(None, feed)[0], (a.astype(int) - zero[:, None]) @ b)


@pytest.mark.parametrize(
    ("channels", "attributes"),
    [(4, {"pads": [1, 0, 2, 1], "strides": [2, 1]}), (2, {"group": 2, "auto_pad": "SAME_UPPER"}), (1, {"group": 4})],
)
def test_a_convolution_is_padded_with_its_zero_point(channels, attributes, provider):
    x, filters = integers(U8, 2, 4, 7, 6), Weight(integers(U8, 8, channels, 3, 3))
    assert check("ConvInteger", x, filters, U8(77), Weight(U8(5)), provider=provider, **attributes) == []


def test_a_convolution_has_a_scale_for_each_filter():
    filters = Weight(integers(I8, 3, 4, 2)), Weight(np.float32([1, 0.5, 0.25])), Weight(np.zeros(3, I8))
    inputs = integers(U8, 2, 4, 9), np.float32(0.125), U8(100), *filters, np.float32(16), U8(128), np.int32([9, -99, 0])
    assert check("QLinearConv", *inputs, pads=[1, 1]) == []


def test_scales_that_do_not_fit_are_refused():
    model, feed = node("DequantizeLinear", integers(U8, 2, 5), normal(3))
    with pytest.raises(ostinato.InvalidArgument, match=r"the scale.*3 and 5"):
        session(model).run(None, feed)
