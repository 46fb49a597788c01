"""Work that would leave most units idle is split, and the parts add up to the whole."""

import numpy as np
import pytest

from ostinato._compiler.context import Context
from ostinato._ir.kernel import Rowwise
from ostinato._symbolic.dim import Symbol, evaluate
from tests.compiler.ops.tables import feeds, model
from tests.compiler.oracle import TARGETS, agree_at_every_stage
from tests.support import agree

_ATTENTION = "a = Transpose<perm = [0, 2, 1]>(w); b = MatMul(x, a); c = Softmax(b); MatMul(c, z)"


def stages_taken(nodes, shapes, device, fixed=()):
    """Those of the launches that a run makes, whose answer is checked too."""
    (feed,) = feeds(shapes)
    program = agree_at_every_stage(model(nodes, feed, fixed=fixed), device, feed)
    symbols = {
        size.name: found
        for name, operand in program.inputs.items()
        for size, found in zip(operand.shape, np.shape(feed[name]))
        if isinstance(size, Symbol)
    }
    cases = (
        next(case for case in node.schedule.cases if all(evaluate(dim, symbols) <= most for dim, most in case.limits))
        for segment in program.segments
        for node in segment.nodes
    )
    return [launch.stage for case in cases for launch in case.launches]


@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize("nodes", ["ReduceSum(x, [1])", "ReduceMax(x, [1])", "Softmax(x)"])
def test_few_long_rows_are_split_and_many_short_ones_are_not(device, nodes):
    has_units = Context(TARGETS[device]).hardware.units > 1
    assert ("combine" in stages_taken(nodes, "1x150001", device)) == has_units
    assert "combine" not in stages_taken(nodes, "300x50", device)


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_a_deep_product_with_few_results_splits_its_depth(device):
    assert "combine" in stages_taken("a = MatMul(x, normal[8192, 64]); Relu(a)", "16x8192", device, fixed=[1])
    assert "combine" not in stages_taken("MatMul(x, normal[32, 64])", "16x32", device, fixed=[1])


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_a_free_depth_is_split_when_it_is_deep_whatever_the_batch(device):
    gram = "a = Transpose<perm = [0, 2, 1]>(x); MatMul(x, a)"
    assert "combine" in stages_taken(gram, "2x24x9001", device, fixed=[1])
    assert "combine" not in stages_taken(gram, "2x24x50", device, fixed=[1])


@pytest.mark.parametrize("device", TARGETS)
def test_few_queries_split_their_keys_and_many_do_not(device):
    assert "combine" in stages_taken(_ATTENTION, "2x1x16,2x1001x16,2x1001x16", device, fixed=[0, 2])
    assert "combine" not in stages_taken(_ATTENTION, "2x200x16,2x301x16,2x301x16", device, fixed=[0, 2])


@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ("ArgMax<axis = 1>(x)", "1x150001"),
        ("CumSum(x, 1)", "2x150001:int64"),
        ("CumSum<exclusive = 1, reverse = 1>(x, 0)", "70001x3:int32"),
    ],
)
@pytest.mark.parametrize("fixed", [(), (0, 1)])
def test_scans_and_reductions_of_two_types_are_split_too(device, nodes, shapes, fixed):
    assert "combine" in stages_taken(nodes, shapes, device, fixed)


_GROUP_NORM = """a = Transpose<perm = [0, 2, 1]>(x); s = Shape(a); b = Reshape(a, [0, 4, -1]);
    c = InstanceNormalization(b, normal[4], normal[4]); Reshape(c, s)""".replace("\n   ", "")


@pytest.mark.parametrize("device", TARGETS)
def test_groups_whose_channels_lie_last_are_reduced_across_all_the_channels(device):
    (feed,) = feeds("2x9001x40")
    program = agree_at_every_stage(model(_GROUP_NORM, feed, fixed=[0, 1, 2]), device, feed)
    first = program.segments[0].nodes[0].schedule.cases[0].launches[0].kernel
    assert first.has_adjacent_rows and first.rows[-1].extent == 40


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [(_GROUP_NORM, "1x2500x12"), ("ArgMin<axis = 1>(x)", "1x70001"), ("CumSum(x, 0)", "70001:int32")],
)
def test_every_device_runs_the_parts(provider, nodes, shapes):
    (feed,) = feeds(shapes)
    agree(model(nodes, feed, fixed=[0, 1, 2]), feed, provider=provider)


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ("MatMul(x, w)", "3x20011,20011x5"),
        ("MatMul(x, normal[20096, 16])", "2x20096"),
        ("MatMul(x, w)", "300x3x4,300x4x2"),
        ("MatMul(x, normal[70, 4, 4])", "70x2x4"),
        ("MatMul(x, w)", "5x40,40x16"),
        ("Transpose<perm = [0, 2, 1]>(x)", "2x203x170:float16"),
        ("Transpose<perm = [2, 1, 0]>(x)", "136x3x200"),
    ],
)
def test_products_of_odd_shapes_and_transposes_agree_on_every_device(provider, nodes, shapes):
    (feed,) = feeds(shapes)
    agree(model(nodes, feed, fixed=[0, 1, 2]), feed, provider=provider)


@pytest.mark.parametrize("device", ["cuda", "webgpu"])
def test_a_deep_narrow_product_fills_the_device(device):
    (feed,) = feeds("16x200003,200003x16")
    program = agree_at_every_stage(model("MatMul(x, w)", feed, fixed=[0, 1]), device, feed)
    assert program.segments[0].nodes[0].schedule.cases[0].launches[0].kernel.part.extent >= 64


def test_a_processor_sums_far_apart_columns_a_few_at_a_time():
    assert "combine" in stages_taken("ReduceSum(x, [0])", "1001x2048", "cpu", [0, 1])
    assert "combine" in stages_taken("MatMul(x, w)", "1x1001,1001x2048", "cpu", [0, 1])


@pytest.mark.parametrize(
    ("nodes", "shapes"),
    [
        ("a = MatMul(x, v); Tanh(a)", "37x70,70x1 3x0,0x1"),
        ("a = Transpose(x); MatMul(a, v)", "70x37,70x1"),
        ("MatMul(x, v)", "3x5x300,3x300x1"),
        ("MatMul(x, v)", "1x70001,70001x1"),
        ("MatMulInteger(x, v)", "37x70:uint8<250,70x1:int8<60"),
    ],
)
def test_a_product_of_one_column_is_right_as_a_reduction(provider, nodes, shapes):
    given = feeds(shapes)
    built = model(f"v = ReduceMax(w, [-1]); {nodes}", given[0])
    agree(built, *given, provider=provider)
    (*_, last) = agree_at_every_stage(built, "cuda", given[0]).segments[0].nodes
    assert all(isinstance(kernel, Rowwise) for case in last.schedule.cases for kernel in case.kernels)
