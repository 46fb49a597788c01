"""Selection and merging give the order of a stable sort, in work that grows about as the row does."""

import numpy as np
import pytest

from ostinato._ir.tensor import Reduce
from ostinato._symbolic.index import loops, volume
from tests.compiler.ops.tables import feeds, model
from tests.compiler.oracle import TARGETS, agree_at_every_stage, programs
from tests.support import agree, normal, session


def stable_top(x, k):
    order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    return [np.take_along_axis(x, order, -1), order]


@pytest.mark.parametrize("device", TARGETS)
@pytest.mark.parametrize(
    ("shape", "k", "fixed"),
    [
        ("2x30011", 7, [0, 1]),
        ("1x4099:int32", 4099, [0, 1]),
        ("3x2500:uint8", 300, [1]),
        ("1x40009:int32<900", 501, [0, 1]),
        ("300x64", 2, [0, 1]),
        ("2x9000:int32<1000", 20, []),
        ("2x21", 20, []),
        ("2x1", 1, [0, 1]),
        ("0x9", 3, []),
        ("2x9", 0, []),
    ],
)
def test_every_stage_is_a_stable_sort(device, shape, k, fixed):
    (feed,) = feeds(shape)
    top = model(f"y, u = TopK(x, [{k}])", feed, fixed=fixed)
    agree_at_every_stage(top, device, feed, expected=stable_top(feed["x"], k))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32", "float64"])
def test_every_bit_of_a_key_counts(dtype):
    words = np.random.default_rng(0).choice(np.uint32([0, 1, 2**30, 2**31, 2**31 + 5, 2**32 - 2**22]), (2, 400))
    x = words.view(dtype) + np.dtype(dtype).type(0)
    top = model("y, u = TopK(x, [150])", {"x": x}, fixed=[0, 1])
    agree_at_every_stage(top, "cpu", {"x": x}, expected=stable_top(x, 150))


@pytest.mark.parametrize(("length", "k", "fixed"), [(6000, 5, [0, 1]), (2100, 2100, [0, 1]), (2500, 9, [])])
def test_every_device_keeps_ties_in_order(provider, length, k, fixed):
    x = np.round(normal(1, length) * 3) + np.float32(0)
    got = session(model(f"y, u = TopK(x, [{k}])", {"x": x}, fixed=fixed), provider).run(None, {"x": x})
    for ours, expected in zip(got, stable_top(x, k)):
        np.testing.assert_array_equal(ours, expected)


def test_the_cpu_leaves_only_long_sorts_to_numpy():
    x = np.round(normal(3, 1100) * 3) + np.float32(0)
    for k, on_host in (100, 0), (128, 1), (1099, 1):
        opened = session(model(f"y, u = TopK(x, [{k}])", {"x": x}))
        for rows in (x, x[:0], x):
            np.testing.assert_array_equal(opened.run(None, {"x": rows})[1], stable_top(rows, k)[1])
        assert len(opened.stats()["host_nodes"]) == on_host


def test_a_sort_of_a_free_length_agrees_with_onnxruntime():
    nodes = "a = Shape<start = 0, end = 1>(x); y, u = TopK<axis = 0, largest = 0>(x, a)"
    given = feeds("1x2:int64 1100x2:int64")
    opened = agree(model(nodes, given[0]), *given)
    assert len(opened.stats()["host_nodes"]) == 1


def test_a_fed_k_of_a_short_row_stays_compiled():
    feed = {"x": normal(3, 100), "k": np.int64([7])}
    assert not agree(model("y, u = TopK(x, k)", feed, fixed=[0, 1]), feed).stats()["host_nodes"]


@pytest.mark.parametrize("length", [300, 40_000])
def test_numpy_serves_any_k_with_one_plan(length):
    x = np.round(normal(2, length) * 30) + np.float32(0)
    opened = session(model("y, u = TopK(x, k)", {"x": x, "k": np.int64([1])}, fixed=[0, 1]))
    for k in (3, 0, 299, length // 4, length):
        np.testing.assert_array_equal(opened.run(None, {"x": x, "k": np.int64([k])})[1], stable_top(x, k)[1])
    assert opened.stats()["compiles"] == 1


@pytest.mark.parametrize("device", TARGETS)
def test_a_few_of_many_take_a_few_steps_for_each_element(device):
    feed = {"x": np.zeros((4, 1 << 21), np.float32)}
    values = programs(model("y, u = TopK(x, [50])", feed, fixed=[0, 1]), device, feed)["schedule_sorts"].values
    work = sum(value.size * volume(loops(value.window)) for value in values if isinstance(value, Reduce))
    assert work < 8 * feed["x"].size
