"""Every size has a tile."""

import itertools

import pytest

from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.costs import Problem
from ostinato._codegen.triton.tiles import ranked
from ostinato._devices.cuda import target_for
from ostinato._symbolic.dim import Axis
from ostinato._symbolic.term import substitute
from tests.codegen.harness import steps
from tests.codegen.kernels import HALF, attention, n


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("itemsize", "tensor_cores"), [(2, True), (4, True), (4, False)])
def test_a_product_of_any_size(capability, itemsize, tensor_cores):
    sizes = itertools.product((1, 10**6), (1, 50_000), (2, 17, 600, 10**5), (0, 8 * itemsize), (False, True))
    for rows, columns, depth, weight_bits, fixed in sizes:
        problem = Problem(1, rows, columns, depth, itemsize, weight_bits, tensor_cores, fixed, gathers=False)
        assert ranked(problem, Chip(capability, tensor_cores)), problem


@pytest.mark.parametrize(("bits", "run"), [(16, 0), (8, 16), (4, 16), (4, 32)])
def test_a_gemv_of_any_size_has_room_for_a_pair_of_columns(bits, run):
    for columns, depth, prologue in itertools.product((2, 896, 150_000), (32, 576, 3072, 14336), (False, True)):
        problem = Problem(1, 1, columns, depth, 2, bits, True, True, False, prologue=prologue, run=run, paired=True)
        tile = ranked(problem, Chip(90, True))[0]
        assert tile.rows == 1 and tile.columns % 2 == 0, problem


@pytest.mark.parametrize("heads", [2, 5000, n])
@pytest.mark.parametrize("queries", [1, 16, 40, 1000])
def test_attention_of_any_size(heads, queries):
    kernel = substitute(attention(HALF, queries=queries, keys=16), {Axis(2, "h"): Axis(heads, "h")})
    assert all(variants[-1].limits == () for variants in steps(kernel, target_for("sm_90", {})))
