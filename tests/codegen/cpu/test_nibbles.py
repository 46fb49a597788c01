"""Products with 4-bit weights whose left operand is rounded to bytes."""

import numpy as np
import pytest

from tests.codegen.harness import check, compare
from tests.codegen.kernels import FLOAT, block_product
from tests.support import assert_close

KERNELS = [block_product(FLOAT, 37, 96, 32, rounds_left=True), block_product(FLOAT, 16, 128, 64, True, True)]


@pytest.mark.parametrize("kernel", KERNELS, ids=["symmetric", "with zeros"])
def test_what_bytes_hold_exactly_loses_nothing(device, kernel):
    for device.is_low, rows in (False, 1), (True, 75), (False, 0):
        steps = np.random.default_rng(rows).integers(-127, 128, (rows * kernel.depth.extent // 16, 16))
        steps[:, 5], steps[1::3] = -127, 0
        left = steps * 2.0 ** (np.arange(len(steps)) % 5)[:, None]
        assert_close(*zip(*compare(device, kernel, rows, [left.astype(np.float32).ravel()])), 2e-6)


def test_rounding_costs_under_a_percent(device):
    check(device, KERNELS[0], 9, tolerance=6e-3)


def test_what_is_not_finite_spoils_its_own_row_alone(device):
    left = np.ones((3, 96), np.float32)
    left[0, 50], left[2, 7] = np.nan, np.inf
    ((got, expected),) = compare(device, KERNELS[0], 3, [left.ravel()])
    assert not np.isfinite(got.reshape(3, -1)[::2]).any()
    assert_close(got[37:74], expected[37:74], 2e-6)
