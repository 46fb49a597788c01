"""A compile's work, counted in function calls, grows in proportion to the graph."""

import cProfile
import pstats

import numpy as np
import pytest

from ostinato._compiler.ops.lowering import lower_model
from ostinato._compiler.ops.scope import Scope
from ostinato._compiler.pipeline import compile_model
from ostinato._onnx.reader import read_model
from ostinato._plan.plan import Target
from tests.compiler.test_depth import chain
from tests.support import build, normal

LAYERS = {
    "products": "{y}a = MatMul({x}, w) {y}b = Softmax({y}a) {y} = Add({y}b, {x})",
    "maps": "{y}a = Tanh({x}) {y} = Add({y}a, zero)",
    "branches": """{y}s = ReduceSum<keepdims = 0>({x}) {y}c = Greater({y}s, zero)
        {y} = If({y}c) <then_branch = t () => (float[N, 4] {y}p) {{ {y}p = Relu({x}) }},
                        else_branch = e () => (float[N, 4] {y}q) {{ {y}q = Neg({x}) }}>""",
}


def calls(layer, depth):
    model = read_model(chain(layer, depth, w=normal(4, 4), zero=np.float32(0)))
    profile = cProfile.Profile()
    profile.runcall(compile_model, model, Target("cpu", "avx2", ("linux",)), {})
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_ten_times_the_layers_take_about_ten_times_the_work(layer):
    calls(layer, 2)
    assert calls(layer, 200) < 14 * calls(layer, 20)


@pytest.mark.parametrize(("meeting", "most"), [(0, 1.1), (20, 1.1), (80, 1.35), (399, 2)])
def test_a_deep_model_is_lowered_about_once_if_its_first_layers_relate_its_sizes(meeting, most, monkeypatch):
    nodes = " ".join(f"v{k + 1} = Add(v{k}, {'other' if k == meeting else 'one'})" for k in range(400))
    model = build(f"g (float[N] v0, float[M] other) => (float[N] v400) {{ {nodes} }}", one=np.float32(1))
    lowered, lower = [], Scope._lower_node
    monkeypatch.setattr(Scope, "_lower_node", lambda scope, node: lowered.append(node) or lower(scope, node))
    first, second = lower_model(read_model(model), None).graph.parameters
    assert first.shape == second.shape
    assert len(lowered) <= most * 400
