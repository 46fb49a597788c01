"""Products on AMX: on the real unit where there is one, and otherwise on an emulation of it."""

import dataclasses

import numpy as np
import pytest

from ostinato._devices import cpu
from ostinato._dtypes import DType
from ostinato._ir.kernel import Contraction
from ostinato._ir.operators import round_bfloat16
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import Axis
from tests.codegen.harness import check, compare, random_arrays, steps
from tests.codegen.kernels import FLOAT, Buffers, grouped_product, image_convolution, n, product
from tests.codegen.llvm.amx import EmulatingDevice
from tests.codegen.llvm.conftest import fenced
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

U8, I8, BF16 = DType.uint8, DType.int8, DType.bfloat16


def by_columns():
    """The left operand and the result lie column by column."""
    make, i, j, k = Buffers(), Axis(n, "i"), Axis(37, "j"), Axis(20, "k")
    operands = make.dense(U8, k, i), make.dense(I8, k, j, constant=True)
    return Contraction((make.store(Accumulator(DType.int32), j, i),), (), (i,), (j,), (k,), *operands)


KERNELS = {
    "unsigned": (product(U8, I8, columns=45, depth=128), [0, 1, 5, 17, 70]),
    "signed, with an odd depth": (product(I8, I8, rows=33, columns=9, depth=67), [0]),
    "many columns": (product(U8, I8, columns=530, depth=100), [0, 1, 49]),
    "several blocks of rows": (product(U8, I8, columns=16, depth=8200), [140]),
    "batched": (product(U8, I8, rows=19, columns=40, depth=64, batch=2), [0]),
    "batched, with many columns": (product(BF16, BF16, columns=520, depth=33, batch=2), [0, 35]),
    "padded convolution": (image_convolution(3, n, 12, 20, types=(U8, I8)), [2, 11]),
    "convolution of three channels": (image_convolution(5, 7, 3, 32, border=0, types=(I8, I8)), [0]),
    "by columns": (by_columns(), [3, 75]),
    "looked up": (grouped_product(40, 48, BF16), [1, 20]),
    "bfloat16": (product(BF16, BF16, columns=33, depth=70), [1, 40]),
    "bfloat16 convolution": (image_convolution(4, 6, 10, 16, types=(BF16, BF16)), [0]),
}


def unit(*features):
    host = cpu.open_device({}, 1).description
    if host.target.architecture == "neon":
        pytest.skip("AMX is for x86")
    is_real = "amx" in host.target.features
    target = dataclasses.replace(host.target, features=(*host.target.features, *["amx"] * (not is_real), *features))
    return fenced(target) if is_real else EmulatingDevice(dataclasses.replace(host, target=target), 3)


def uses_amx(kernel, device):
    return "llvm.x86.tdp" in steps(kernel, device.description.target)[-1][-1].program.source


@pytest.mark.parametrize("name", KERNELS)
def test_a_product_is_right_and_touches_only_its_buffers(name):
    (kernel, sizes), device = KERNELS[name], unit()
    assert uses_amx(kernel, device)
    for device.is_low in (False, True):
        for size in sizes:
            check(device, kernel, size)


def test_float32_is_rounded_only_if_asked():
    kernel, device = product(FLOAT, FLOAT, rows=20, columns=24, depth=50), unit("bf16")
    assert uses_amx(kernel, device) and not uses_amx(kernel, unit())
    left, right, _ = random_arrays(kernel, 0).values()
    ((got, _),) = compare(device, kernel)
    assert_close(got, (round_bfloat16(left).reshape(20, 50) @ round_bfloat16(right).reshape(50, 24)).ravel(), 2e-6)


def test_a_convolution_of_float32_is_rounded_likewise():
    kernel, device = image_convolution(4, 6, 10, 16), unit("bf16")
    arrays = [round_bfloat16(each) for each in random_arrays(kernel, 0).values()]
    assert uses_amx(kernel, device)
    check(device, kernel, inputs=arrays)


def test_what_is_not_finite_spoils_only_its_own_row_or_column():
    kernel = KERNELS["bfloat16"][0]
    left, right, _ = random_arrays(kernel, 40).values()
    left[70], left[-1], right[32] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        check(unit(), kernel, 40, inputs=[left, right])


def test_use_bf16_changes_only_a_target_with_amx():
    assert "bf16" in cpu.target_for("avx512+amx", {"use_bf16": "1"}).features
    assert cpu.target_for("avx512", {"use_bf16": "1"}) == cpu.target_for("avx512", {})
    assert not cpu.open_device({}, 1).can_run(cpu.target_for("avx512+amx", {"use_bf16": "1"}))
