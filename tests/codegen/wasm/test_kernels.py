"""WebAssembly gives the oracle's numbers, with relaxed SIMD and without."""

import itertools

import numpy as np
import pytest

from ostinato._codegen.vector.backend import VectorBackend
from ostinato._codegen.vector.builder import Builder
from ostinato._codegen.vector.loops import ADDRESS, FIRST_BUFFER, Code, Function, Type
from ostinato._codegen.wasm import MACHINE
from ostinato._codegen.wasm.printer import print_program
from ostinato._codegen.wasm.uses import users
from ostinato._compiler.emit.steps import steps_of
from ostinato._devices.device import Launch, Work
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import erf
from ostinato._ir.kernel import Pointwise
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr
from ostinato._symbolic.dim import Axis
from tests.codegen import kernels
from tests.codegen.harness import binary, check, compare, random_arrays, schedule_for
from tests.codegen.kernels import KERNELS, OPERATOR_TYPES, Buffers, n
from tests.codegen.test_kernels import (  # noqa: F401
    test_a_kernel_agrees_with_the_oracle,
    test_an_index_out_of_range_leaves_its_code_in_the_fault_word,
    test_every_operator_at_awkward_values,
)

DOTS = {Code.PAIR_DOT: (np.int16, np.int16), Code.BYTE_DOT: (np.uint8, np.int8)}
MATRIX_UNIT = [code for code in Code if code.name.startswith("MATRIX_")]
OTHER_MACHINES_DOTS = Code.NIBBLE_DOT, Code.SIGNED_DOT, Code.SQUARE_DOT, *MATRIX_UNIT
STORED_TYPES = [*OPERATOR_TYPES, DType.int8, DType.uint8, DType.int16, DType.uint16, DType.float16]


def test_those_kernels_use_every_instruction_of_the_loop_form():
    """So one that is added to the form cannot go without a translation, nor its translation without a test."""
    printed = set()
    backend = VectorBackend(MACHINE, 1, lambda function: printed.update(each.code for each in users(function.body)))
    for kernel in [*(kernel for kernel, _ in KERNELS.values()), *map(kernels.operators, OPERATOR_TYPES)]:
        steps_of(schedule_for(kernel, backend), "tested_kernel", backend)
    assert {*Op, *Code} - printed <= {Code.PREFETCH, Op.ROUND_FLOAT16, Op.ROUND_BFLOAT16, *DOTS, *OTHER_MACHINES_DOTS}


@pytest.mark.parametrize("dot", DOTS, ids=str)
def test_dot_products_of_narrow_integers_at_their_extremes(device, dot):
    code, words = Builder(MACHINE), Type(DType.int32, 8)
    addresses = [code.pure(Code.ARGUMENT, ADDRESS, detail=FIRST_BUFFER + i) for i in range(3)]
    operands = [code.pure(Code.LOAD, words, address) for address in addresses]
    code.ordered(Code.STORE, addresses[2], code.apply(dot, *operands))
    arrays = np.random.default_rng(0).integers(0, 256, (3, 32), np.uint8)
    arrays[0, :8], arrays[1, :8] = 255, np.repeat([127, 128], 4)
    a, b = (array.view(dtype).reshape(8, -1).astype(np.int32) for array, dtype in zip(arrays, DOTS[dot]))
    expected = arrays[2].view(np.int32) + (a * b).sum(1, np.int32)
    program = print_program(Function("dot", code.body))
    (kernel,) = device.load([program], [binary(program, device.description.target)])
    buffers = tuple(map(device.upload, arrays))
    device.launch(Work([Launch(kernel, (1,), buffers, ())], buffers[0], buffers[0]))
    np.testing.assert_array_equal(buffers[2].bytes.view(np.int32), expected)


@pytest.mark.parametrize("size", [7, 18], ids=["squares of 2", "squares of 4"])
def test_winograds_algorithm_keeps_outliers_within_their_windows(device, size):
    kernel = kernels.image_convolution(size, size, 32, 34)
    image = random_arrays(kernel, 0)[kernel.left.buffer]
    image[[5, 1000, -1]] = np.nan, 1e9, np.inf
    np.testing.assert_allclose(*compare(device, kernel, 0, [image])[0], 1e-4, 2e-3)


@pytest.mark.parametrize("dtype", STORED_TYPES, ids=str)
@pytest.mark.parametrize("extent", [1, n], ids=["scalars", "vectors"])
def test_every_type_converts_to_every_other(device, dtype, extent):
    make, i = Buffers(), Axis(extent, "i")
    x = make.dense(dtype, i)
    kernel = Pointwise(tuple(make.store(x.astype(each), i, dtype=each) for each in STORED_TYPES), (i,))
    values = np.array([0, 1, 2.75, 100, 127, 0.5, 3] if dtype.is_float else [0, 1, -1, 200, -129, 2**31, 2**40 + 5])
    for part in values[:, None] if extent == 1 else [values]:
        for got, expected in compare(device, kernel, len(part), [part.astype(dtype.numpy)]):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("dtype", [DType.float64, DType.uint32, DType.int32], ids=str)
def test_products_of_other_types(device, dtype):
    for constant in (True, False):
        check(device, kernels.product(dtype, dtype, columns=13, depth=9, constant=constant), 7)


def test_the_float64_functions_that_javascript_lacks(device):
    make, i = Buffers(), Axis(n, "i")
    x, y = make.dense(DType.float64, i), make.dense(DType.float64, i)
    kernel = Pointwise((make.store(erf(x), i), make.store(Expr.apply(Op.REMAINDER, x, y), i)), (i,))
    extremes = [5e-324, 3e-320, 1e-300, 0.1, 3, 1e17, 1.7e308]
    pairs = np.array([*itertools.product([*extremes, *np.linspace(-7, 7, 281)], extremes)])
    (erfs, expected_erfs), remainders = compare(device, kernel, len(pairs), list(pairs.T.copy()))
    np.testing.assert_allclose(erfs, expected_erfs, 1e-15, 1e-323)
    np.testing.assert_array_equal(*remainders)
