"""Generated kernels give the oracle's numbers."""

import numpy as np
import pytest

from ostinato._codegen.triton import pointwise
from ostinato._codegen.triton.costs import Tile
from ostinato._devices.cuda import target_for
from ostinato._dtypes import DType
from ostinato._ir.kernel import Pointwise
from ostinato._ir.schedule import Case, Launch, Schedule
from ostinato._symbolic.dim import Axis
from tests.codegen import kernels
from tests.codegen.harness import check, check_operators, compare, execute, steps, suitable, with_tile
from tests.codegen.kernels import FLOAT, HALF, OPERATOR_TYPES
from tests.codegen.triton.kernels import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_agrees_with_the_oracle(device, name):
    kernel, sizes = KERNELS[name]
    for n in sizes:
        check(device, kernel, n)


@pytest.mark.parametrize(
    "name", ["indexing", "gather", "convolution", "free_product", "reductions", "scan", "attention"]
)
def test_64_bit_indices_give_the_same_answer(device, name):
    check(device, KERNELS[name][0], 7, pick=lambda variants, n: variants[-1])


def test_a_sum_of_several_blocks_counts_each_once(device):
    check(device, kernels.softmax(16, kernels.n, along_rows=True), 140_000)


def test_a_buffer_past_32_bits_gets_64_bit_indices():
    (variants,) = steps(kernels.normalisation(kernels.n, 100), target_for("sm_90", {}))
    assert "tl.int64" not in suitable(variants, 10**6).program.source
    assert "tl.cast(tl.program_id(0), tl.int64)" in suitable(variants, 2**31 // 100).program.source


@pytest.mark.parametrize("dtype", OPERATOR_TYPES, ids=str)
def test_every_operator_at_awkward_values(device, dtype):
    check_operators(device, kernels.operators(dtype), tiny=1e-40)


def test_an_index_out_of_range_leaves_its_code_in_the_fault_word(device):
    kernel = kernels.gather(10)
    arrays = dict(zip(kernel.buffers, [np.uint8([3, 10]), np.ones(80, np.float32), np.zeros(16, np.float32)]))
    assert execute(device, kernel, arrays, 2)[1] != 0
    arrays[kernel.buffers[0]][1] = 9
    assert execute(device, kernel, arrays, 2)[1] == 0


@pytest.mark.parametrize(
    ("tile", "parts"),
    [
        (Tile(16, 16, 32, 4, 3), 1),
        (Tile(64, 32, 32, 4, 1), 1),
        (Tile(16, 16, 32, 4, 3, by_columns=True), 2),
        (Tile(32, 16, 32, 4, 3), 3),
        (Tile(16, 16, 128, 4, 1, sliced=True), 3),
    ],
    ids=str,
)
def test_any_tile_gives_the_same_answer(device, tile, parts):
    halves = kernels.product(HALF, HALF, rows=37, depth=370, batch=2)
    for kernel in halves, kernels.product(DType.uint8, DType.uint8, rows=5, depth=380):
        check(device, kernel, schedule=with_tile(kernel, device.description.target, tile, parts))


@pytest.mark.parametrize(("width", "columns"), [(96, 96), (96, 288), (80, 240)])
def test_a_tile_of_panels_covers_each_column_once(device, width, columns):
    kernel = kernels.product(HALF, HALF, rows=70, columns=columns)
    for each in [kernel] + [kernels.merged_products()] * (columns == 96):
        check(device, each, 9, schedule=with_tile(each, device.description.target, Tile(64, width, 32, 4, 3)))


@pytest.mark.parametrize("size", [3, 7])
def test_a_lane_may_take_neighbouring_windows(device, size):
    kernel = kernels.depthwise(size)
    launch = Launch(kernel, (pointwise.Tile(128, 4, jam=2),))
    check(device, kernel, 5, schedule=Schedule(kernel.buffers, (Case((launch,), is_final=True),)))


@pytest.mark.parametrize("size", [8, 40, 41, 304, 305])
def test_a_product_of_free_sizes_is_right_whether_or_not_they_are_whole_vectors(device, size):
    n = kernels.n
    for rows, columns, depth in (5, 24, n), (n, n, 16), (n, 16, n):
        check(device, kernels.product(HALF, HALF, rows, columns, depth, constant=False), size)


def test_tf32_is_rounded_and_so_has_no_bias(open_device):
    kernel = kernels.product(FLOAT, FLOAT, rows=16, columns=16, depth=256)
    inputs = [np.random.default_rng(seed).uniform(1, 2, 16 * 256).astype(np.float32) for seed in range(2)]
    ((got, expected),) = compare(open_device(use_tf32="1"), kernel, inputs=inputs)
    assert 1e-6 < np.abs(got / expected - 1).max() < 1e-4


def test_a_unary_operator_is_applied_before_its_result_is_converted(device):
    make, i = kernels.Buffers(), Axis(40, "i")
    x = make.dense(FLOAT, i)
    values = (~(x > 0)).astype(DType.int32), (-x).bitcast(DType.int32)
    check(device, Pointwise(tuple(make.store(value, i) for value in values), (i,)))
