"""On a GPU, a product takes on a kernel that reads its columns two at a time, and no other."""

import numpy as np
import pytest

from ostinato._compiler.pipeline import compile_model
from ostinato._onnx.reader import read_model
from ostinato._plan.plan import steps
from tests.compiler.oracle import agree_at_every_stage
from tests.compiler.test_fusion import CUDA_TARGET, operators
from tests.compiler.test_horizontal import projection
from tests.support import agree, build, normal

ROTATION = "y = RotaryEmbedding<num_heads = 4, {}>(p, cosines, sines, places)"
# Whether each is fused, and its nodes.
SEQUELS = {
    "rotation by halves": (True, ROTATION.format("interleaved = 0")),
    "rotation of neighbours": (True, ROTATION.format("interleaved = 1")),
    "gate": (True, "a, b = Split<axis = 2, num_outputs = 2>(p)  s = Sigmoid(a)  y = Mul(s, b)"),
    "four columns": (False, "a, b, c, d = Split<axis = 2, num_outputs = 4>(p)  e = Mul(a, b)  y = Sum(e, c, d)"),
    "overlapping": (False, "a = Slice(p, zero, most, last)  b = Slice(p, step, end, last)  y = Mul(a, b)"),
    "concatenated": (False, "c = Concat<axis = 2>(p, x)  a, b = Split<axis = 2, num_outputs = 2>(c)  y = Mul(a, b)"),
}


def followed_by(name, bits):
    product, weights = projection("p", "x", 64, 64, bits, np.float32)
    numbers = {"zero": 0, "step": 16, "most": 48, "end": 64, "last": 2}
    weights |= {key: np.int64([value]) for key, value in numbers.items()}
    weights |= {"cosines": normal(30, 8), "sines": normal(30, 8, seed=1)}
    text = f"g (float[1, N, 64] x, int64[1, N] places) => (float[1, N, W] y) {{ {product} {SEQUELS[name][1]} }}"
    return build(text, opset=23, **weights)


def rows_at_places(count):
    return {"x": normal(1, count, 64), "places": np.arange(29, 29 - count, -1)[None]}


@pytest.mark.parametrize(("name", "bits"), [*((name, 0) for name in SEQUELS), ("rotation by halves", 4)])
def test_a_kernel_after_a_product(provider, name, bits):
    model = followed_by(name, bits)
    assert (len(set(map(tuple, operators(model, CUDA_TARGET)))) == 1) == SEQUELS[name][0]
    agree(model, *map(rows_at_places, (1, 19)), provider=provider, tolerance=1e-5)


def test_layers_that_check_the_same_places_share_their_kernels():
    layer = "p{0} = MatMul(x{0}, w)  x{1} = RotaryEmbedding<num_heads = 4>(p{0}, cosines, sines, places)"
    body = " ".join(layer.format(number, number + 1) for number in range(4))
    weights = {"w": normal(64, 64), "cosines": normal(30, 8), "sines": normal(30, 8, seed=1)}
    model = build(
        f"g (float[1, 1, 64] x0, int64[1, 1] places) => (float[1, 1, 64] x4) {{ {body} }}", opset=23, **weights
    )
    plan = compile_model(read_model(model), CUDA_TARGET, {})
    assert len({step.variants[0].program.key for step in steps(plan)}) == 1


@pytest.mark.parametrize("name", ["rotation by halves", "gate"])
def test_the_oracle_runs_paired_columns(name):
    agree_at_every_stage(followed_by(name, 4), "cuda", rows_at_places(3))
