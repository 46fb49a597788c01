"""Products that share their left operand are one kernel on a GPU, with the answers that they had apart."""

import numpy as np
import pytest

from tests.compiler.test_fusion import CUDA_TARGET, operators
from tests.support import agree, build, normal

FAMILIES = {
    "side by side": ("qkv", "qkv", ""),
    "gated": ("gu", "y", "s = Sigmoid(g)  t = Mul(g, s)  b = Add(u, bias)  y = Mul(t, b)"),
    "gate kept": ("gu", "gy", "y = Sub(u, g)"),
}
TYPES = {np.float32: ("float", 1e-5), np.float16: ("float16", 3e-3)}


def projection(name, source, depth, columns, bits, dtype):
    """A product's node and its weights, which are plain if `bits` is 0."""
    seed = ord(name)
    if not bits:
        weights = normal(depth, columns, seed=seed) / depth**0.5
        return f"{name} = MatMul({source}, w{name})", {f"w{name}": weights.astype(dtype)}
    codes = np.random.default_rng(seed).integers(0, 256, (columns, depth // 32, 4 * bits), np.uint8)
    scales = normal(columns, depth // 32, seed=seed) / 2 ** (bits - 2) / depth**0.5
    attributes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = 32"
    text = f"{name} = com.microsoft.MatMulNBits<{attributes}>({source}, w{name}, s{name})"
    return text, {f"w{name}": codes, f"s{name}": scales.astype(dtype)}


def after_normalisation(names, outputs, rest, bits, dtype, depth=160):
    """Products of 32 columns that share a normalised row."""
    kind, weights = TYPES[dtype][0], {"gain": normal(depth, dtype=dtype), "bias": normal(32, dtype=dtype)}
    text = "n = RMSNormalization(x, gain)"
    for name in names:
        node, own = projection(name, "n", depth, 32, bits, dtype)
        text, weights = f"{text} {node}", weights | own
    results = ", ".join(f"{kind}[N, 32] {name}" for name in outputs)
    return build(f"g ({kind}[N, {depth}] x) => ({results}) {{ {text} {rest} }}", opset=23, **weights)


@pytest.mark.parametrize(("bits", "dtype"), [(0, np.float16), (4, np.float32)])
@pytest.mark.parametrize("family", FAMILIES)
def test_products_of_one_operand_are_one_kernel(provider, family, bits, dtype):
    model = after_normalisation(*FAMILIES[family], bits, dtype)
    # A kernel may take several launches, such as one that unpacks its weights.
    assert len({tuple(kernel) for kernel in operators(model, CUDA_TARGET) if kernel[0].startswith("MatMul")}) == 1
    feeds = [{"x": normal(rows, 160, dtype=dtype)} for rows in (1, 19)]
    agree(model, *feeds, provider=provider, tolerance=TYPES[dtype][1])


def test_a_product_that_reads_other_columns_of_the_first_stays_apart(provider):
    rest = "back = Constant<value = int64[32] {%s}>()  r = Gather<axis = 1>(g, back)  y = Mul(r, u)"
    model = after_normalisation("gu", "y", rest % ", ".join(map(str, range(31, -1, -1))), 0, np.float32)
    assert sum("MatMul" in kernel for kernel in operators(model, CUDA_TARGET)) == 2
    agree(model, {"x": normal(3, 160)}, provider=provider, tolerance=1e-5)
