"""Work that is spread over threads."""

import numpy as np
import pytest

from ostinato import _parallel
from ostinato._parallel import copy, parallel_map


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(_parallel, "usable_processors", lambda: 4)
    monkeypatch.setattr(_parallel, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(_parallel, "_TASK_BYTES", 1024)


def test_results_keep_their_order_and_an_error_reaches_the_caller():
    assert parallel_map(str, range(100)) == list(map(str, range(100)))
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda n: 1 / (n - 50), range(100))


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.transpose(2, 0, 1), lambda x: x[::-1, ::2].T, lambda x: x[:, :1], lambda x: x[0, 0, 0]],
)
def test_a_copy_in_blocks_is_an_assignment(view):
    source = np.asarray(view(np.arange(7 * 13 * 31, dtype=np.int32).reshape(7, 13, 31)))
    shape = (3, *(5 if size == 1 else size for size in source.shape or (99,)))
    copy(destination := np.zeros(shape, np.int32), source)
    np.testing.assert_array_equal(destination, np.broadcast_to(source, shape))


def test_arrays_that_overlap_are_copied_as_if_they_did_not():
    array = np.arange(1000)
    copy(array[1:], array[:-1])
    assert array.tolist() == [0, *range(999)]
