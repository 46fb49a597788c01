"""Which launches of a record follow which."""

import pytest

from ostinato._devices.device import Launch, Work

pytest.importorskip("cuda.bindings.driver")


def predecessors(afters, stamps=None):
    from ostinato._devices.cuda import graph

    return graph.predecessors(Work([Launch(None, (1,), (), after) for after in afters], None, None, stamps))


def test_an_edge_that_others_imply_is_left_out():
    assert predecessors([(), *[(0,)] * 4, (0, 1, 2), (1, 3, 4, 5)]) == [[], *[[0]] * 4, [2, 1], [5, 4, 3]]


def test_timed_launches_make_a_chain():
    assert predecessors([()] * 5, stamps=object()) == [[], [0], [1], [2], [3]]


def test_a_branch_that_saves_little_joins_the_chain():
    assert predecessors([(), (), (0, 1)]) == [[], [0], [1]]
    assert predecessors([()] * 4 + [(n,) for n in range(3, 99)]) == [[], *[[n] for n in range(99)]]
