import numpy as np
import pytest

from ostinato._generation.last_positions import last_positions
from ostinato._generation.nodes import Nodes
from ostinato._onnx.reader import parse_model
from ostinato._symbolic.term import postorder
from tests.support import build

BEGINNING = """g (int64[B, T] ids) => (float[B, T, 4] logits, float[B, T, 4] cache) {
    x = Gather(w, ids)
    cache = MatMul(x, w)
    one = Constant<value_int = 1>()
    mixed = CumSum(cache, one)"""


@pytest.mark.parametrize(
    ("end", "sliced"),
    [
        ("a = Add(mixed, x) b = LayerNormalization(a, row) c = MatMul(b, w) logits = Tanh(c)", {"mixed", "x"}),
        ("m = ReduceMean(mixed, last) a = Div(mixed, m) t = Transpose(w) logits = MatMul(a, t)", {"mixed"}),
        # Each of these mixes positions, or treats them differently.
        ("m = ReduceMean(mixed, middle) logits = Sub(mixed, m)", {"mixed", "m"}),
        ("a = LayerNormalization<axis = 1>(mixed, w) logits = Relu(a)", {"a"}),
        ("a = Add(mixed, w) logits = Relu(a)", {"a"}),
        ("a = MatMul(w, mixed) logits = Relu(a)", {"a"}),
        ("n = Size(mixed) f = Cast<to = 1>(n) a = Div(mixed, f) logits = Relu(a)", {"a"}),
    ],
)
def test_the_slice_passes_only_what_treats_each_position_alike(end, sliced):
    weights = {"w": np.eye(4, dtype=np.float32), "row": np.ones(4, np.float32), "last": [-1], "middle": [1]}
    graph, add = parse_model(memoryview(build(f"{BEGINNING} {end} }}", **weights)), "g", None).graph, Nodes()
    logits = last_positions(add, graph, "ids", "logits", ["cache"], "count")
    producers = {name: node for node in add.nodes for name in node.outputs}
    used = postorder([logits], lambda name: producers[name].inputs if name in producers else ())
    assert {node.inputs[0] for name in used if (node := producers.get(name)) and node.operator == "Slice"} == sliced
