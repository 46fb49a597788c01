"""What becomes one kernel. Each case is also run, since a wrong fusion is worse than none."""

import numpy as np
import pytest

from ostinato._compiler.pipeline import compile_model
from ostinato._devices.cpu import target_for
from ostinato._ir.instructions import instructions
from ostinato._onnx.reader import read_model
from ostinato._plan.plan import Example, Segment, Target, steps
from tests.support import agree, build, normal

CPU_TARGET, CUDA_TARGET = target_for("avx2", {}), Target("cuda", "sm_90")


def plan_of(model, target=CPU_TARGET, example=None):
    return compile_model(read_model(model), target, {}, example)


def operators(model, target=CPU_TARGET):
    return [[origin.operator for origin in step.origins] for step in steps(plan_of(model, target))]


def test_what_follows_a_product_goes_into_its_store(provider):
    model = build(
        """g (float[B, S, 16] x, float[B, 2, S, 12] r) => (float[B, 2, S, 12] y) {
            p = MatMul(x, w)  q = Add(p, b)  g = Gelu(q)
            h = Reshape(g, heads)  t = Transpose<perm = [0, 2, 1, 3]>(h)  y = Add(t, r) }""",
        w=normal(16, 24),
        b=normal(24),
        heads=np.int64([0, 0, 2, 12]),
    )
    (kernel,) = operators(model)
    assert kernel[0] == "MatMul" and set(kernel) == {"MatMul", "Add", "Gelu", "Reshape", "Transpose"}
    agree(model, {"x": normal(3, 5, 16), "r": normal(3, 2, 5, 12)}, provider=provider)


def test_a_decomposed_layer_norm_with_its_residual_is_one_kernel(provider):
    model = build(
        """g (float[N, 40] x, float[N, 40] r) => (float[N, 40] y) {
            s = Add(x, r)  m = ReduceMean<axes = [-1]>(s)  d = Sub(s, m)  p = Pow(d, two)
            v = ReduceMean<axes = [-1]>(p)  e = Add(v, tiny)  q = Sqrt(e)  n = Div(d, q)  y = Mul(n, gain) }""",
        opset=13,
        two=np.float32(2),
        tiny=np.float32(1e-5),
        gain=normal(40),
    )
    assert len(operators(model)) == 1
    agree(model, {"x": normal(7, 40), "r": normal(7, 40, seed=1)}, provider=provider)


ATTENTION = """g (float[B, S, 64] x, float[B, 1, 1, S] mask) => (float[B, S, 64] y) {{
    q0 = MatMul(x, wq)  k0 = MatMul(x, wk)  v0 = MatMul(x, wv)
    q1 = Reshape(q0, heads)  k1 = Reshape(k0, heads)  v1 = Reshape(v0, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(q1)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v = Transpose<perm = [0, 2, 1, 3]>(v1)
    s0 = MatMul(q, k)  s1 = Div(s0, four)  s = Add(s1, mask)
    {}
    o = MatMul(p, v)  t = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(t, flat) }}"""


def attention(softmax):
    weights = {name: normal(64, 64, seed=seed) / 8 for seed, name in enumerate(("wq", "wk", "wv"))}
    constants = {"heads": np.int64([0, 0, 4, 16]), "flat": np.int64([0, 0, 64]), "last": np.int64([-1])}
    return build(ATTENTION.format(softmax), four=np.float32(4), zero=np.float32(0), **weights, **constants)


@pytest.mark.parametrize(
    "softmax",
    [
        "p = Softmax(s)",
        "w = Softmax(s)  bad = IsNaN(w)  p = Where(bad, zero, w)",
        "m = ReduceMax(s, last)  d = Sub(s, m)  e = Exp(d)  z = ReduceSum(e, last)  p = Div(e, z)",
    ],
    ids=["plain", "guarded", "decomposed"],
)
def test_attention_is_one_kernel_however_it_is_written(softmax, provider):
    model = attention(softmax)
    assert [kernel.count("MatMul") for kernel in operators(model)] == [1, 1, 1, 2]
    agree(model, *({"x": normal(b, s, 64), "mask": normal(b, 1, 1, s)} for b, s in [(2, 9), (1, 1)]), provider=provider)


def test_a_softmax_over_the_queries_is_not_attention(provider):
    agree(attention("p = Softmax<axis = 2>(s)"), {"x": normal(2, 9, 64), "mask": normal(2, 1, 1, 9)}, provider=provider)


def test_products_of_one_input_merge_on_a_gpu():
    assert [kernel.count("MatMul") for kernel in operators(attention("p = Softmax(s)"), CUDA_TARGET)] == [3, 2]


def test_batch_norm_costs_no_kernel(provider):
    model = build(
        """g (float[N, 3, H, W] x) => (float[N, 8, H, W] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)  n = BatchNormalization(c, s, b, m, v)  r = Relu(n)
            d = Conv<pads = [1, 1, 1, 1], group = 8>(r, depthwise)  y = Add(d, r) }""",
        w=normal(8, 3, 3, 3),
        depthwise=normal(8, 1, 3, 3),
        **{name: np.abs(normal(8, seed=seed)) + 0.1 for seed, name in enumerate("sbmv")},
    )
    assert [kernel[0] for kernel in operators(model)] == ["Conv", "Conv"]
    agree(model, {"x": normal(2, 3, 7, 10)}, provider=provider)


def test_what_follows_from_weights_is_computed_once():
    model = build(
        "g (float[N, 30] x) => (float[N, 20] y) { t = Transpose(w)  e = Tanh(t)  y = MatMul(x, e) }", w=normal(20, 30)
    )
    assert len(operators(model)) == 1
    agree(model, {"x": normal(3, 30)})


def test_pointwise_results_of_one_shape_share_a_kernel(provider):
    model = build("""g (float[N, 8] x) => (float[N, 8] c, float[N, 8] h) {
        s = Sigmoid(x)  c = Mul(s, x)  t = Tanh(c)  h = Mul(t, s) }""")
    assert len(operators(model)) == 1
    agree(model, {"x": normal(5, 8)}, provider=provider)


def test_the_parts_of_a_concatenation_share_a_kernel(provider):
    bags = " ".join(f"e{k} = Gather(t{k}, ids) m{k} = ReduceMean <keepdims = 0> (e{k}, one)" for k in range(3))
    text = f"g (int64[N, 4] ids) => (float[N, 24] y) {{ {bags} y = Concat <axis = 1> (m0, m1, m2) }}"
    model = build(text, one=np.array([1]), **{f"t{k}": normal(9, 8, seed=k) for k in range(3)})
    agree(model, {"ids": np.arange(20).reshape(5, 4) % 9}, provider=provider)
    assert len(operators(model)) == 1


def chain(length):
    nodes = " ".join(f"t{n} = Tanh(x{n})  x{n + 1} = Add(t{n}, x{n})" for n in range(length))
    return build(f"g (float[N] x0) => (float[N] x{length}) {{ {nodes} }}")


def test_a_deep_model_needs_no_recursion():
    agree(chain(1500), {"x0": normal(5)})


def test_many_operands_are_split_to_fit_the_bindings(provider):
    names = [f"x{n}" for n in range(40)]
    inputs = ", ".join(f"float[N, 2] {name}" for name in names)
    sums = " ".join(f"s{n} = Add({f's{n - 1}' if n > 1 else 'x0'}, x{n})" for n in range(1, 40))
    model = build(
        f"g ({inputs}) => (float[N, 2] s39, float[N, 80] y) {{ {sums} y = Concat<axis = 1>({', '.join(names)}) }}"
    )
    agree(model, {name: normal(3, 2, seed=n) for n, name in enumerate(names)}, provider=provider)


def test_slots_are_reused_and_each_step_waits_for_its_slot():
    layers = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(20))
    plan = plan_of(build(f"g (float[N, 8] x0) => (float[N, 8] x20) {{ {layers} }}", w=normal(8, 8)))
    assert [slot.role for slot in plan.slots] == ["input", "output", "scratch", "scratch"]
    assert [step.after for step in steps(plan)][:4] == [(), (0,), (0, 1), (1, 2)]
    assert len({step.variants[0].program.key for step in steps(plan)}) == 1


def test_a_segment_ends_only_when_nothing_else_can_run():
    model = build("""g (float[N] a, float[N] b) => (float[P] x, float[Q] y) {
        i = ArgMax(a)  x = ConstantOfShape(i)  j = ArgMax(b)  y = ConstantOfShape(j) }""")
    assert sum(isinstance(each, Segment) for each in instructions(plan_of(model).body)) == 2
    agree(model, {"a": normal(9), "b": normal(9, seed=1)}, {"a": normal(1), "b": normal(1)})


def test_a_value_that_is_to_be_kept_is_stored():
    model = build("g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w)  y = Tanh(a) }", w=normal(8, 8))
    kept = plan_of(model, example=Example({"x": (2, 8)}, kept=("a",)))
    assert [set(step.results) for step in steps(plan_of(model))] == [{"y"}]
    assert [set(step.results) for step in steps(kept)] == [{"a"}, {"y"}]


def test_an_empty_result_may_have_free_axes(provider):
    body = "shape = Shape(x)  emptied = Mul(shape, kept)  y = ConstantOfShape(emptied)"
    model = build(f"g (float[B, 6, N, 64] x) => (float[B, 6, 0, 64] y) {{ {body} }}", kept=np.array([1, 1, 0, 1]))
    agree(model, {"x": normal(2, 6, 3, 64)}, provider=provider)
