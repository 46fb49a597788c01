"""Products of dequantised operands, as QDQ models have them, multiply the codes where that is valid."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from ostinato._dtypes import DType
from ostinato._ir.kernel import Contraction
from ostinato._ir.primitives import Convolution, MatMul
from ostinato._symbolic.term import find
from tests.compiler.ops.nodes import integers
from tests.compiler.oracle import agree_at_every_stage, programs
from tests.support import assert_close, build, normal, session

U8, I8 = np.uint8, np.int8


def quantized(product, shape, zero, weights, weight_zero, axis=0, x_scale=0.03):
    """The model, a feed and its results in float32. A zero point that is a vector is one for each channel."""
    sizes = ", ".join(str(size) if place == 1 and len(shape) > 3 else f"N{place}" for place, size in enumerate(shape))
    model = build(
        f"""g (float[{sizes}] x) => (float[] y) {{
            q = QuantizeLinear<axis = -1>(x, s, z)  a = DequantizeLinear<axis = -1>(q, s, z)
            b = DequantizeLinear<axis = {axis}>(w, t, u)  {product} }}""",
        s=np.float32(x_scale),
        z=zero,
        w=weights,
        t=abs(normal(*np.shape(weight_zero))) / 50,
        u=weight_zero,
    )
    feed = {"x": normal(*shape)}
    return model, feed, ReferenceEvaluator(model).run(None, feed)


PADDED = "y = Conv<pads = [2, 0, 1, 1], strides = [2, 1]>(a, b)"
SCALES = abs(normal(20)) / 20
IN_BYTES = {
    "symmetric": ("y = MatMul(a, b)", (5, 32), I8(0), integers(I8, 32, 20), I8(0)),
    "batched": ("y = MatMul(a, b)", (2, 5, 32), U8(120), integers(I8, 32, 20), np.zeros(20, I8), 1),
    "unsigned": ("y = Gemm<transB = 1>(a, b)", (5, 32), I8(-7), integers(U8, 20, 32), integers(U8, 20)),
    "transposed": ("c = Transpose(a)  y = MatMul(c, b)", (32, 3), U8(9), integers(I8, 32, 1), I8(5)),
    "by row": ("c = Transpose(a)  y = MatMul(c, b)", (32, 20), integers(U8, 20), integers(I8, 32, 3), I8(0), 0, SCALES),
    "stacked": ("y = MatMul(a, b)", (4, 2, 5, 32), U8(3), integers(I8, 2, 32, 6), integers(I8, 2)),
    "padded": (PADDED, (2, 8, 7, 6), I8(-128), integers(I8, 12, 8, 3, 2), np.zeros(12, I8)),
    "grouped": ("y = Conv<group = 2>(a, b)", (1, 16, 5, 6), U8(77), integers(U8, 6, 8, 3, 3), integers(U8, 6)),
    "upsampled": ("y = ConvTranspose<strides = [2, 2]>(a, b)", (1, 8, 3, 4), U8(99), integers(I8, 8, 5, 4, 4), I8(0)),
}
IN_FLOATS = {
    "weights by depth": ("y = MatMul(a, b)", (5, 32), U8(120), integers(I8, 32, 32), integers(I8, 32), 0),
    "input by depth": ("y = MatMul(a, b)", (5, 8), integers(U8, 8), integers(I8, 8, 4), I8(0), 0, abs(normal(8))),
    "wide codes": ("y = MatMul(a, b)", (5, 32), np.int16(3), integers(I8, 32, 20), I8(0)),
    "overflowing": ("y = MatMul(a, b)", (1, 40000), U8(0), np.full((40000, 2), 127, I8), I8(-128), 0, 1e-6),
    "depthwise": ("y = Conv<group = 8>(a, b)", (1, 8, 5, 6), U8(77), integers(I8, 8, 1, 3, 3), I8(0)),
}
E4, E5 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz
IN_HALVES = {
    "float8": ("y = MatMul(a, b)", (70, 32), E4(0), (normal(32, 20) * 90).astype(E4), np.zeros(20, E4), 1),
    "least float8": ("y = MatMul(a, b)", (70, 32), E4(0), (normal(32, 20) / 50000).astype(E5), E5(0)),
    "padded float8": (PADDED, (2, 8, 7, 6), E4(0), normal(12, 8, 3, 2).astype(E4), np.zeros(12, E4)),
}
IN_SINGLES = {
    "float8 by depth": ("y = MatMul(a, b)", (70, 32), E4(0), normal(32, 32).astype(E4), np.zeros(32, E4), 0),
}


@pytest.mark.parametrize("name", IN_BYTES | IN_FLOATS)
def test_which_products_multiply_bytes(name):
    model, feed, expected = quantized(*(IN_BYTES | IN_FLOATS)[name])
    graph = programs(model, "cuda", feed)["narrow_products"]
    types = {value.dtype for value in graph.values if isinstance(value, MatMul | Convolution)}
    assert types == {DType.int32 if name in IN_BYTES else DType.float32}
    agree_at_every_stage(model, "cuda", feed, expected=expected)


@pytest.mark.parametrize("name", IN_HALVES | IN_SINGLES)
def test_which_products_of_float8_multiply_halves(name):
    model, feed, expected = quantized(*(IN_HALVES | IN_SINGLES)[name])
    program = agree_at_every_stage(model, "cuda", feed, expected=expected)
    (product,) = find(tuple(node.kernel for node in program.segments[0].nodes), Contraction)
    operands = {product.left.buffer.dtype, product.right.buffer.dtype}
    assert operands == {DType.float16 if name in IN_HALVES else DType.float32}


@pytest.mark.parametrize("name", IN_BYTES | IN_HALVES)
def test_they_give_what_floats_would(name, provider):
    model, feed, expected = quantized(*(IN_BYTES | IN_HALVES)[name])
    assert_close(session(model, provider).run(None, feed), expected, 1e-5)
