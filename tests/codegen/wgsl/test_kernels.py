import re

import numpy as np
import pytest

from ostinato._codegen.wgsl import blocked_attention
from ostinato._codegen.wgsl.tiling import Tiling
from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.kernel import Pointwise
from ostinato._ir.operators import ZeroedRows
from ostinato._ir.oracle import narrow
from ostinato._ir.schedule import Case, Launch, Schedule
from ostinato._plan.plan import Target
from ostinato._symbolic.dim import Axis
from tests.codegen import kernels
from tests.codegen.harness import check, compare, steps, with_tile
from tests.codegen.kernels import FLOAT, HALF
from tests.codegen.wgsl.kernels import KERNELS, narrow_copy, narrowing
from tests.support import agree, build, normal

# The shared tests run these with every feature, and with the tiles of the adapter at hand.
SHARED = ["depthwise", "merged_products", "normalisation", "long_normalisation", "reductions", "decoding"]
SHARED += ["first_convolution", "byte_product", "free_product", "large_product"]
SHARED += ["quantized_matmul", "half_quantized_matmul"]
BLOCKED = {
    "causal": (kernels.attention(HALF, zeroed=ZeroedRows.NAN), [0, 1, 150]),
    "deep and wide": (kernels.attention(FLOAT, queries=33, depth=70, width=70, reach=40), [0, 65]),
    "windowed": (kernels.windowed_attention(FLOAT, reach=300), [5, 330]),
    "partly used": (kernels.partly_used_cache(FLOAT, queries=40), [300]),
}
TILINGS = [
    Tiling(1, 1, 1, 2, 32),
    Tiling(8, 1, 2, 8, 2),
    Tiling(2, 1, 4, 2, 8, splits=4),
    Tiling(2, 1, 8, 8, 1, staged=3),
    Tiling(4, 2, 8, 4, 2, splits=2, staged=2),
]


@pytest.mark.parametrize("name", [*KERNELS, *SHARED])
def test_a_kernel_agrees_with_the_oracle_without_optional_features(plain_device, name):
    kernel, sizes = (KERNELS | kernels.KERNELS)[name]
    for n in sizes:
        check(plain_device, kernel, n)


@pytest.mark.parametrize("chosen", ["device", "plain_device"])
def test_every_float16_is_read_exactly_and_rounded_to_even(request, chosen):
    device, halves = request.getfixturevalue(chosen), np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for got, expected in compare(device, narrow_copy(HALF, 4 * kernels.n), 1 << 14, [halves]):
        np.testing.assert_array_equal(got, expected)
    finite = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = np.concatenate([(finite[1:] + finite[:-1]) / 2, np.float32([65519, 65520, -1e9, np.nan])])
    ((got, _),) = compare(device, narrowing(HALF), len(ties), [ties])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(got, narrow(ties, HALF))


@pytest.mark.parametrize("chosen", TILINGS, ids=lambda chosen: "-".join(map(str, vars(chosen).values())))
def test_any_tiling_gives_the_same_sums(device, chosen):
    dense = kernels.product(FLOAT, FLOAT, rows=37, columns=70, depth=333, batch=2)
    for kernel, n in (dense, 0), (kernels.convolution(16), 5), (kernels.quantized_matmul(FLOAT, 70, 144, 16), 5):
        check(device, kernel, n, schedule=with_tile(kernel, device.description.target, chosen, chosen.splits))


@pytest.mark.parametrize("name", BLOCKED)
def test_blocked_attention_agrees_with_the_oracle(device, name):
    kernel, sizes = BLOCKED[name]
    schedule = Schedule(kernel.buffers, (Case((Launch(kernel, (blocked_attention.QUERIES,)),)),))
    for n in sizes:
        check(device, kernel, n, schedule=schedule)


def test_only_many_queries_are_blocked():
    ((*few, many),) = steps(kernels.attention(FLOAT, keys=300), Target("webgpu", "discrete"))[:1]
    assert "staged[" in many.program.source and "staged[" not in few[0].program.source


def test_no_step_has_candidates_since_nothing_is_tuned():
    fixed = [kernels.normalisation(2, 70000), kernels.attention(FLOAT, queries=1, keys=900)]
    for kernel in fixed + [kernel for kernel, _ in KERNELS.values()]:
        for stage in steps(kernel, Target("webgpu", "discrete")):
            assert len({frozenset(variant.limits) for variant in stage}) == len(stage)


def test_fixed_sizes_that_are_split_give_the_right_answers(webgpu):
    model = build("""g (float[1, 8] q, float[8, 900] k, float[900, 8] v, float[20000] x) => (float[1, 8] y, float[1] z)
    {
        logits = MatMul(q, k) weights = Softmax(logits) y = MatMul(weights, v) z = ReduceLogSumExp(x) }""")
    agree(model, {"q": normal(1, 8), "k": normal(8, 900), "v": normal(900, 8), "x": normal(20000)}, provider=webgpu)


def test_float64_is_refused_by_name():
    with pytest.raises(Unsupported, match=r"'wide_product' computes in float64.*CPUExecutionProvider"):
        steps(kernels.product(DType.float64, DType.float64), Target("webgpu"), "wide_product")


def test_no_variable_hides_a_type(device):
    """A sum of this many reads takes names with every number up to 64 and beyond."""
    make, i = kernels.Buffers(), Axis(kernels.n, "i")
    source = make.new(FLOAT, 100)
    total = sum(kernels.read(source, (i + shift) % (100 - shift)) for shift in range(50))
    kernel = Pointwise((make.store(total, i),), (i,))
    (stage,) = steps(kernel, device.description.target)
    assert not re.search(r"\b(let|var) [ifu](16|32|64)\b", stage[0].program.source)
    check(device, kernel, 9)
