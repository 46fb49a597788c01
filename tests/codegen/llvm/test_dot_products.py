"""Products of bytes are exact, whichever dot-product instructions the processor has."""

import numpy as np
import pytest

from ostinato._devices import cpu
from ostinato._dtypes import DType
from tests.codegen.harness import binary, check, random_array, steps
from tests.codegen.kernels import image_convolution, n, product
from tests.codegen.llvm.conftest import with_each_extension
from tests.support import assert_close, build, session

U8, I8 = DType.uint8, DType.int8
KERNELS = {
    "unsigned": (product(U8, I8, columns=29, depth=72), [0, 1, 3, 21]),
    "signed": (product(I8, I8, rows=11, columns=5, depth=40), [0]),
    "unsigned by fours": (product(U8, I8, rows=9, columns=16, depth=20, batch=2), [0]),
    "signed by fours": (product(I8, I8, rows=3, columns=27, depth=12), [0]),
    "by pairs": (product(U8, I8, rows=5, columns=13, depth=34), [0]),
    "fed": (product(U8, I8, columns=19, depth=24, batch=2, constant=False), [0, 1, 7]),
    "unsigned convolution": (image_convolution(3, n, 8, 12, types=(U8, I8)), [2, 37]),
    "signed convolution": (image_convolution(1, 6, 4, 8, types=(I8, I8)), [0]),
}


@pytest.mark.parametrize("name", KERNELS)
@with_each_extension
def test_a_product_of_bytes_is_exact(device, name):
    kernel, sizes = KERNELS[name]
    for device.is_low in (False, True):
        for size in sizes:
            check(device, kernel, size)


@pytest.mark.parametrize(("dtype", "extreme"), [(U8, 255), (I8, -128)])
@with_each_extension
def test_nothing_saturates(device, dtype, extreme):
    kernel = product(dtype, I8, rows=2, columns=4, depth=64)
    check(device, kernel, inputs=[np.full(128, extreme, dtype.numpy), np.full(256, -128, np.int8)])


@pytest.mark.parametrize(
    ("target", "name", "instruction"),
    [
        ("avx512+vnni", "signed", "vpdpbusd"),
        ("avx2+avxvnni", "unsigned by fours", "vpdpbusd"),
        ("neon", "signed", "addp"),
        ("neon+dotprod", "unsigned by fours", ".sdot"),
        ("neon+dotprod+i8mm", "unsigned by fours", ".usdot"),
        ("neon+dotprod+i8mm", "signed", ".smmla"),
    ],
)
def test_an_extension_is_used(target, name, instruction):
    target = cpu.target_for(target, {})
    program = steps(KERNELS[name][0], target)[-1][-1].program
    assert instruction in program.source and binary(program, target)


def test_a_quantized_model_is_exact():
    x, w = random_array(U8, 7 * 72, 0).reshape(7, 72), random_array(I8, 72 * 20, 1).reshape(72, 20)
    text = "g (uint8[7, 72] x) => (int32[7, 20] y) { y = MatMulInteger(x, w, p, q) }"
    opened = session(build(text, w=w, p=np.uint8(131), q=np.int8(-3)))
    assert_close(opened.run(None, {"x": x}), [(x.astype(np.int32) - 131) @ (w.astype(np.int32) + 3)])
