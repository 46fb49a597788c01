"""Products with packed weights whose left operand may be rounded."""

import numpy as np
import pytest

from ostinato._symbolic.dim import evaluate
from tests.codegen.harness import check, compare
from tests.codegen.kernels import FLOAT, quantized_matmul
from tests.codegen.llvm.conftest import with_each_extension
from tests.support import assert_close

pytestmark = with_each_extension

KERNELS = {
    "symmetric": quantized_matmul(FLOAT, 37, 48, 16, rounds_left=True),
    "deep, with zeros": quantized_matmul(FLOAT, 16, 2240, 64, True, True),
    "grouped bytes": quantized_matmul(FLOAT, 20, 96, 32, rounds_left=True, bits=8, matrices=4),
}


@pytest.mark.parametrize("name", KERNELS)
def test_an_operand_that_needs_no_rounding_gives_the_exact_product(device, name):
    """Each run of it is whole numbers up to 127, and reaches that."""
    kernel = KERNELS[name]
    for device.is_low, rows in (False, 1), (True, 2), (True, 3), (False, 0), (False, 5), (True, 200):
        left = np.random.default_rng(rows).integers(-127, 128, evaluate(kernel.left.buffer.size, {"n": rows}))
        left[::16] = 127
        check(device, kernel, rows, 4e-5, inputs=[left.astype(np.float32)])


def test_the_largest_sums_do_not_overflow(device):
    kernel = KERNELS["deep, with zeros"]
    for rows, sign in (1, 1), (7, -1):
        inputs = [np.full(rows * 2240, sign, np.float32), np.full(kernel.codes.size, 0xFFFFFFFF, np.uint32)]
        check(device, kernel, rows, 1e-5, inputs=inputs)


def test_a_row_has_the_same_bits_whatever_the_number_of_rows(device):
    kernel = KERNELS["deep, with zeros"]
    ((most, expected),) = compare(device, kernel, 9)
    assert_close(most, expected, 1e-2)
    for rows in 1, 2, 4:
        np.testing.assert_array_equal(compare(device, kernel, rows)[0][0], most[: rows * 16])


def test_what_is_not_finite_spoils_its_own_row_alone(device):
    left = np.ones((3, 48), np.float32)
    left[0, 20], left[2, 7], left[1, :16] = np.nan, np.inf, 0
    ((got, expected),) = compare(device, KERNELS["symmetric"], 3, [left.ravel()])
    assert not np.isfinite(got.reshape(3, -1)[::2]).any()
    assert_close(got[37:74], expected[37:74], 2e-6)
