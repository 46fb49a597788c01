import numpy as np
import onnx
import pytest

from ostinato._compiler.pipeline import compile_model
from ostinato._ir.instructions import Loop, instructions
from ostinato._ir.kernel import Cell
from ostinato._onnx.reader import read_model
from ostinato._runtime.loops import CountedLoop
from tests.compiler.ops.nodes import Weight, node
from tests.compiler.ops.test_recurrent import GATES
from tests.compiler.oracle import TARGETS, agree_at_every_stage
from tests.support import agree, build, normal


def layer(operator, steps, rows, hidden, directions=2, lengths=True, **attributes):
    """A size of None stays free."""
    width, shape = GATES[operator] * hidden, (steps or 3, rows or 2, 4)
    weights = [Weight(normal(directions, width, size) / size**0.5) for size in (4, hidden)]
    ends = [np.arange(shape[1], 0, -1, np.int32) % (shape[0] + 1)] * lengths
    if operator == "GRU":
        attributes.setdefault("linear_before_reset", 1)
    attributes |= {"hidden_size": hidden, "direction": ("reverse", "bidirectional")[directions - 1]}
    given = normal(*shape), *weights, Weight(normal(directions, 2 * width)), *ends
    model, feed = node(operator, *given, outputs=2 + (operator == "LSTM"), **attributes)
    model = onnx.load_from_string(model)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (steps, rows)):
        if size:
            dim.dim_value = size
    return model.SerializeToString(), feed


def scanned_cell(update="h1 = Tanh(s)", row="y = Relu(h1)"):
    text = f"""g (float[2, 8] h0, float[T, 2, 8] xs) => (float[2, 8] last, float[T, 2, 8] ys) {{
        last, ys = Scan <num_scan_inputs = 1, body = b (float[2, 8] h, float[2, 8] x) => (float[2, 8] h1, float[2, 8] y)
            {{ p = MatMul(h, w) s = Add(p, x) {update} {row} }}> (h0, xs) }}"""
    return build(text, w=normal(8, 8) / 3), {"h0": normal(2, 8), "xs": normal(5, 2, 8)}


def is_one_cell(program):
    (loop,) = (each for each in instructions(program.body) if isinstance(each, Loop))
    return [type(each.kernel) for each in loop.body[0].nodes] == [Cell]


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_a_recurrent_layer_is_one_kernel_a_step(operator, device):
    model, feed = layer(operator, None, 3, 6)
    assert is_one_cell(agree_at_every_stage(model, device, feed))


@pytest.mark.parametrize("device", TARGETS)
def test_a_layer_of_free_sizes_loops_without_the_host(device):
    plan = compile_model(read_model(layer("LSTM", None, None, 8)[0]), TARGETS[device], {})
    (loop,) = (each for each in instructions(plan.body) if isinstance(each, Loop))
    assert CountedLoop.of(loop)


@pytest.mark.parametrize("row", ["y = Relu(h1)", "y = Identity(h)", "y = Sub(h1, x)"])
def test_a_cell_that_is_spelt_as_a_scan_is_matched(row):
    model, feed = scanned_cell(row=row)
    assert is_one_cell(agree_at_every_stage(model, "cuda", feed))


@pytest.mark.parametrize(
    "cell",
    [
        {"update": "h1 = Softmax(s)"},
        {"update": "t = Tanh(s) h1 = MatMul(t, w)"},
        {"update": "m = ReduceMax(h) h1 = Sub(s, m)"},
        {"row": "y = MatMul(h1, w)"},
    ],
)
def test_other_cells_keep_their_kernels(cell):
    model, feed = scanned_cell(**cell)
    assert not is_one_cell(agree_at_every_stage(model, "cuda", feed))


@pytest.mark.parametrize("operator", GATES)
def test_few_rows_agree_on_every_device(operator, provider):
    agree(*layer(operator, None, 3, 12), provider=provider)
