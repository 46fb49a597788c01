import numpy as np
import pytest

from ostinato._devices.cpu.suppression import suppress
from ostinato._runtime.host.selection import unique
from ostinato._runtime.host.suppression import in_numpy
from tests.compiler.ops.nodes import check, integers, node, words
from tests.support import agree, build, normal


def test_non_zero_serves_any_count(provider):
    arrays = [
        np.maximum(normal(*shape), floor) - floor for *shape, floor in [(3, 4, 0), (40, 33, 1), (2, 2, 9), (0, 3, 0)]
    ]
    ours = agree(node("NonZero", arrays[0])[0], *({"x0": x} for x in arrays), provider=provider)
    assert (ours.stats()["compiles"], ours.stats()["host_nodes"]) == (1, [])


@pytest.mark.parametrize("x", [np.float32(2), np.float32(0)])
def test_non_zero_of_a_scalar(x):
    assert check("NonZero", x) == []


@pytest.mark.parametrize(("count", "attributes"), [(300, {"axis": 1}), (2, {"axis": 0}), (9, {"axis": 0}), (700, {})])
def test_compress_with_a_condition_of_any_length(count, attributes, provider):
    assert check("Compress", normal(3, 300), normal(count) > 0, provider=provider, **attributes) == []


@pytest.mark.parametrize("x", [integers(np.int8, 9, 2) // 100, words(["b", "a"], ["c", "a"], ["b", "a"]), normal(0, 2)])
@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": 0}, {"axis": 0, "sorted": 0}])
def test_unique(x, attributes):
    check("Unique", x, outputs=4, **attributes)


@pytest.mark.parametrize(
    ("shape", "most", "overlap", "floor"),
    [
        ((2, 5, 700), 1000, 0.3, -9),
        ((1, 1, 3000), 150, 0.1, 0),
        ((3, 9, 200), 3, 0.5, 2),
        ((1, 2, 300), 2**40, 0, -9),
        ((2, 2, 500), 30, 0.2, 0),
        ((4, 30, 8), 2, 0.1, 0),
    ],
)
def test_suppression_of_many_boxes_with_tied_scores(shape, most, overlap, floor):
    model = build(
        """g (float[B, N, 4] boxes, float[B, C, N] scores) => (int64[M, 3] y) {
            y = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, floor) }""",
        most=np.int64([most]),
        overlap=np.float32([overlap]),
        floor=np.float32([floor]),
    )
    boxes = np.abs(normal(shape[0], shape[2], 4)) * np.float32([4, 4, 1, 1])
    agree(model, {"boxes": boxes, "scores": np.round(normal(*shape), 1)})


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    limits = np.array([20]), np.float32([0.2]), np.float32([0.1])
    check("NonMaxSuppression", abs(normal(2, 200, 4)), normal(2, 3, 200), *limits, center_point_box=centred)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 17), (1, 2, 900), (3, 9, 200)])
@pytest.mark.parametrize("settings", [(2**40, 0.3, None, 0), (9, 0.0, 0.0, 1), (70, 0.1, -np.inf, 0), (5, 1.0, 1.5, 1)])
def test_a_browser_suppresses_what_native_code_does(shape, settings):
    boxes, scores = np.round(normal(shape[0], shape[2], 4) * 4), np.round(normal(*shape), 1)
    for number, odd in enumerate([np.nan, np.inf, -np.inf, -0.0], 1):
        boxes.ravel()[number::41], scores.ravel()[number::13] = odd, odd
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(suppress(boxes, scores, *settings), in_numpy(boxes, scores, *settings))


def test_unique_orders_bfloat16_where_numpy_has_only_its_bits():
    bits = (np.float32([2, -1, 2, 0.5]).view(np.uint32) >> 16).astype(np.uint16)
    _, first, _, counts = unique(bits.view([("bfloat16", "V2")]), axis=None, ascending=1)
    assert (first.tolist(), counts.tolist()) == ([1, 3, 0], [1, 1, 2])
