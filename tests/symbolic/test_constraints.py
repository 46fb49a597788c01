"""Requirements refuse an input, and guards get it another Plan."""

import re

import numpy as np
import pytest

import ostinato
from tests.support import agree, build, normal, session

ADD = "g (float[A, B] x, float[C, D] y) => (float[E, F] z) { z = Add(x, y) }"


def feed(first, second):
    return {"x": normal(*first), "y": normal(*second, seed=1)}


def test_sizes_of_zero_and_one_do_not_become_constants():
    shapes = [(1, 1), (0, 3), (5, 1), (4, 70)]
    assert agree(build(ADD), *(feed(shape, shape) for shape in shapes)).stats()["compiles"] == 1


def test_sizes_that_turn_out_to_broadcast_get_one_more_plan():
    feeds = [feed((3, 4), (3, 4)), feed((3, 4), (1, 4)), feed((9, 2), (1, 2)), feed((5, 5), (5, 5))]
    assert agree(build(ADD), *feeds).stats()["compiles"] == 2


def test_a_failed_requirement_names_its_node_and_compiles_nothing():
    ours = session(build(ADD.replace("z = Add", '["sum"] z = Add')))
    with pytest.raises(ostinato.InvalidArgument, match=r"'sum'.* 4 and 5 do not broadcast"):
        ours.run(None, feed((3, 4), (3, 5)))
    assert ours.stats()["compiles"] == 1


@pytest.mark.parametrize(
    ("nodes", "shapes", "message"),
    [
        ("z = Add(x, y)", [(4, 4), (4, 5)], "4 is axis 1 of 'x', and 5 is axis 1 of 'y'"),
        ("z = Add(w, y)", [(1, 1), (2, 5)], "3 is axis 0 of 'w', and 5 is axis 1 of 'y'"),
        (
            "t = Transpose(y) z = Mul(x, t)",
            [(2, 4), (5, 2)],
            "5 is axis 1 of 't' (from y.shape[0])",
        ),
        ("c = Concat<axis = 1>(x, y) z = Sub(c, w)", [(1, 2), (1, 2)], "'c' (from x.shape[1] and y.shape[1]), and 3"),
        ("z = Gemm(x, y, w)", [(2, 4), (4, 5)], "3 is axis 0 of 'w', and 5 is axis 1 of 'y'"),
        ("s = Shape(y) z = Expand(x, s)", [(2, 4), (2, 5)], "4 is axis 1 of 'x', and 5 is from y.shape[1]"),
    ],
)
def test_sizes_that_do_not_broadcast_are_traced_to_their_inputs(nodes, shapes, message):
    ours = session(build(f"g (float[A, B] x, float[C, D] y) => (float[E, F] z) {{ {nodes} }}", w=normal(3)))
    with pytest.raises(ostinato.InvalidArgument, match=f"do not broadcast: .*{re.escape(message)}"):
        ours.run(None, feed(*shapes))


def test_a_table_of_positions_limits_the_length():
    model = build(
        """g (float[S] x) => (float[S] y) { n = Shape(x)  p = Slice(table, zero, n)  y = Add(x, p) }""",
        table=normal(20),
        zero=np.int64([0]),
    )
    ours = agree(model, {"x": normal(1)}, {"x": normal(20)})
    with pytest.raises(ostinato.InvalidArgument):
        ours.run(None, {"x": normal(21)})
    assert ours.stats()["compiles"] == 1


def test_an_input_that_decides_a_size_is_a_symbol():
    model = build("g (float[1] x, int64[2] s) => (float[A, B] y) { y = Expand(x, s) }")
    feeds = [{"x": normal(1), "s": np.int64(shape)} for shape in [(2, 3), (70, 1), (0, 4)]]
    assert agree(model, *feeds).stats()["compiles"] == 1


def test_an_input_that_decides_an_axis_is_guarded():
    model = build("g (float[A, B] x, int64[N] axes) => (float[] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    agree(model, *({"x": normal(3, 4), "axes": np.int64(axes)} for axes in ([0], [1], [0, 1], [0])))


def test_an_axis_that_the_device_computes_is_guarded():
    model = build("""g (float[A, B] x, float[2] v) => (float[] y) {
        axes = ArgMax(v)  y = ReduceSum<keepdims = 0>(x, axes) }""")
    ours = agree(model, *({"x": normal(3, 4), "v": np.float32(v)} for v in ([1, 0], [0, 1], [1, 0])))
    assert ours.stats()["replays"] == 3


def test_an_input_of_undeclared_rank_takes_any():
    agree(build("g (float[] x) => (float[] y) { y = Softmax(x) }"), {"x": normal(3)}, {"x": normal(2, 3, 4)})


def test_a_default_input_may_be_fed():
    model = build("g (float[3] x, float[3] b) => (float[3] y) { y = Add(x, b) }", b=normal(3))
    agree(model, {"x": normal(3)}, {"x": normal(3), "b": normal(3, seed=1)}, {"x": normal(3, seed=2)})


def test_a_model_that_no_input_can_run_is_refused_at_once():
    with pytest.raises(ostinato.InvalidGraph, match="no input can run this model"):
        session(build("g (float[3] x, float[4] y) => (float[3] z) { z = Add(x, y) }"))
