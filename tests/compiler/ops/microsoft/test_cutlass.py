"""Weights that are prepacked for CUDA give what the same weights give in plain order."""

import numpy as np
import pytest

from tests.compiler.ops.nodes import Weight, integers, node
from tests.support import assert_close, normal, reference, session


def prepacked(packed, bits, interleaves=True):
    """Moves one code at a time. `packed` has a row of bytes for each column."""
    codes = packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1)
    (column, k), word, together = np.indices(codes.shape), 32 // bits, 16 // bits if interleaves else 1
    inside = k % (4 * word)
    moved = k - inside + inside % 8 // 2 * word + inside % 2 * word // 2 + inside // 8
    place = (column - column % together) * codes.shape[1] + (moved // 64 * together + column % together) * 64
    flat = np.empty(codes.size, np.uint8)
    flat[place + moved % 64] = codes
    return flat if bits == 8 else flat[0::2] | flat[1::2] << 4


@pytest.mark.parametrize(("bits", "layout"), [(4, 1), (8, 1), (4, 2)])
def test_a_product(bits, layout):
    def product(codes, **attributes):
        inputs = normal(3, 128), Weight(codes.reshape(8, 4, -1)), Weight(normal(8, 4))
        return node("com.microsoft.MatMulNBits", *inputs, K=128, N=8, bits=bits, block_size=32, **attributes)

    codes = integers(np.uint8, 8, 16 * bits)
    (plain, feed), (model, _) = product(codes), product(prepacked(codes, bits, layout == 1), weight_prepacked=layout)
    assert_close(session(model).run(None, feed), reference(plain).run(None, feed))


def test_experts_are_known_by_their_shape_even_if_one_product_is_square():
    def mixture(arrange):
        inputs = [normal(3, 128, dtype=np.float16), normal(3, 2, dtype=np.float16)]
        for depth in 128, 64:
            scales = normal(2, 128, depth // 32, dtype=np.float16) / 50
            inputs += Weight(arrange(integers(np.uint8, 2, 128, depth // 2))), Weight(scales), None
        options = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
        return node("com.microsoft.QMoE", *inputs, block_size=32, **options)

    plain, feed = mixture(np.asarray)
    model, _ = mixture(lambda codes: prepacked(codes.reshape(256, -1), 4).reshape(2, -1, 64))
    assert_close(session(model).run(None, feed), reference(plain).run(None, feed), 5e-3)
