"""Resize with scales that are an input."""

from functools import cache

import numpy as np
import pytest

import ostinato
from tests.support import assert_close, build, normal, reference, session

IMAGE = normal(1, 2, 70, 90)
SCALES = [(1.1, 0.7), (2, 3), (1, 1.3), (0.6, 1 / 3), (1.37, 0.811), (1 / 64, 2)]


def resize(attributes, opset=21, **constant):
    inputs = "" if constant else ", float[4] s"
    arguments = 'x, "", s' if opset > 10 else "x, s"
    if "crop" in attributes:
        arguments, constant["roi"] = "x, roi, s", np.float32([0, 0, 0.1, 0.2, 1, 1, 0.9, 1.1])
    text = f"g (float[N, C, H, W] x{inputs}) => (float[A, B, D, E] y) {{ y = Resize<{attributes}>({arguments}) }}"
    return build(text, opset, **constant)


@cache
def expected_of(attributes, pair):
    """onnxruntime lets rounding errors decide ties, so `nearest` is held to the same scales as constants."""
    scales = np.float32([1, 1, *pair])
    opening = session if "nearest" in attributes else reference
    return opening(resize(attributes, s=scales)).run(None, {"x": IMAGE})


@pytest.mark.parametrize(
    "attributes",
    [
        'mode = "nearest"',
        'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
        'nearest_mode = "ceil", coordinate_transformation_mode = "pytorch_half_pixel"',
        'nearest_mode = "round_prefer_ceil", coordinate_transformation_mode = "align_corners"',
        'nearest_mode = "floor", coordinate_transformation_mode = "half_pixel_symmetric"',
        'nearest_mode = "ceil", coordinate_transformation_mode = "half_pixel_symmetric"',
        'mode = "nearest", coordinate_transformation_mode = "tf_crop_and_resize"',
        'mode = "linear"',
        'mode = "linear", antialias = 1',
        'mode = "cubic", exclude_outside = 1',
    ],
)
def test_one_plan_serves_every_scale(provider, attributes):
    opened = session(resize(attributes), provider)
    for pair in SCALES:
        feed = {"x": IMAGE, "s": np.float32([1, 1, *pair])}
        assert_close(opened.run(None, feed), expected_of(attributes, pair))
    assert opened.stats()["compiles"] == 1


@pytest.mark.parametrize("opset", [10, 21])
def test_unusual_scales(opset):
    opened, x = session(resize('mode = "nearest"', opset)), normal(2, 3, 300, 2)
    for scales in np.float32([[2, 1, 1, 1], [1, 0.7, 1.1, 2], [1, 1, 0.01, 1], [1, 1, 0.1, 5000], [1, 1, 1, 0.3]]):
        expected = session(resize('mode = "nearest"', opset, s=scales)).run(None, {"x": x})
        assert_close(opened.run(None, {"x": x, "s": scales}), expected)
    for bad in (0, -2, np.nan, np.inf):
        with pytest.raises(ostinato.InvalidArgument, match="positive and finite"):
            opened.run(None, {"x": x, "s": np.float32([1, 1, bad, 1])})
