"""Kernels whose answers would be as right on a much slower path."""

import numpy as np
import pytest

from ostinato._compiler.pipeline import compile_model
from ostinato._devices import cpu
from ostinato._onnx.reader import read_model
from ostinato._plan.plan import steps
from tests.support import build


def sources(signature, nodes, **weights):
    model = read_model(build(f"g {signature} {{ {nodes} }}", **weights))
    plan = compile_model(model, cpu.target_for("avx2", {}), {})
    return [step.variants[-1].program.source for step in steps(plan)]


def test_a_strided_pool_of_free_sizes_loads_nothing_under_a_mask():
    pool = "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)"
    (source,) = sources("(float[N, 8, H, W] x) => (float[N, 8, I, J] y)", pool)
    assert "load <8 x float>" in source
    assert "masked" not in source


def test_the_chunks_of_a_long_row_mask_only_their_last_vector():
    chunks, _ = sources("(float[1, 70001] x) => (float[1, 1] y)", "y = ReduceMax(x, axes)", axes=np.int64([1]))
    assert chunks.count("call <8 x float> @llvm.masked.load") == 1


def test_a_copy_of_bytes_fills_a_register():
    (source,) = sources("(uint8[90, 384] x, int64[N] rows) => (uint8[N, 384] y)", "y = Gather(x, rows)")
    assert "store <32 x i8>" in source


@pytest.mark.parametrize(("rows", "launches"), [(16, 1), (4096, 2)])
def test_a_fed_operand_is_packed_into_memory_only_for_many_rows(rows, launches):
    signature = f"(float[{rows}, 256] a, float[256, 1000] b) => (float[{rows}, 1000] y)"
    assert len(sources(signature, "y = MatMul(a, b)")) == launches


def test_fed_bytes_take_dot_products():
    signature = "(uint8[64, 32] a, uint8[32, 64] b) => (int32[64, 64] y)"
    assert "pmadd" in sources(signature, "y = MatMulInteger(a, b, zero, zero)", zero=np.uint8(3))[-1]
