import numpy as np
import pytest

import ostinato
from ostinato._ray.batching import Batcher
from tests.support import build, mlp, session


def totals(declared, *requests):
    text = f"g (int64[{declared}] ids) => (float[] y) {{ r = Gather(w, ids) y = ReduceSum<keepdims = 0>(r, axes) }}"
    batcher = Batcher(session(build(text, w=np.float32([1, 10, 100]), axes=[1])), None)
    results = batcher.run_all([{"ids": ids} for ids in requests])
    return [each["y"].tolist() if isinstance(each, dict) else type(each) for each in results], batcher.session.stats()


def test_requests_of_one_shape_share_a_run():
    results, stats = totals("N, L", [[0, 1]], [[2]], [[1, 1], [2, 0]], [[0]])
    assert (results, stats["replays"]) == ([[11], [100], [20, 101], [1]], 2)


def test_a_bad_request_fails_alone():
    results, _ = totals("N, L", [[0]], [[7]], [1], [[2**70]], [[0], [0, 1]], [[{}]], [[1]])
    assert results == [[1], *[ostinato.InvalidArgument] * 5, [10]]


def test_a_model_with_a_fixed_batch_runs_each_request_alone():
    results, stats = totals("1, L", [[0]], [[1]])
    assert (results, stats["replays"]) == ([[1], [10]], 2)


def test_an_output_without_rows_is_not_shared_out():
    batcher = Batcher(session(build("g (float[N] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")), None)
    assert [each["y"] for each in batcher.run_all([{"x": [1.0, 2.0]}, {"x": [5.0]}])] == [3, 5]


def test_ray_is_never_started_for_the_caller():
    deployment = pytest.importorskip("ostinato.ray").deployment
    with pytest.raises(ostinato.Fail, match=r"ray\.init"):
        deployment(mlp())
