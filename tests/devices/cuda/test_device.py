"""Options need no card. Memory and queues do."""

import numpy as np
import pytest

from ostinato import EPFail, InvalidArgument
from ostinato._devices.cuda import open_device, target_for
from ostinato._devices.device import Work
from ostinato._plan.plan import Slot
from tests.support import normal


@pytest.fixture
def device(cuda):
    return open_device({}, 0)


def test_tf32_is_on_by_default():
    assert str(target_for("sm_90", {})) == "cuda:sm_90+tf32"
    assert str(target_for("sm_120", {"use_tf32": "0"})) == "cuda:sm_120"


@pytest.mark.parametrize("architecture", ["sm_75", "90", "sm_9x", ""])
def test_an_old_or_unknown_architecture_is_refused(architecture):
    with pytest.raises(InvalidArgument, match="sm_80 or a later"):
        target_for(architecture, {})


@pytest.mark.parametrize(("key", "value"), [("use_tf32", "2"), ("device_id", "-1"), ("user_compute_stream", "main")])
def test_a_bad_option_is_named(key, value):
    with pytest.raises(InvalidArgument, match=f"{key} is '{value}'"):
        open_device({key: value}, 0)


def test_a_missing_card_is_named(cuda):
    with pytest.raises(InvalidArgument, match="device_id is 99"):
        open_device({"device_id": "99"}, 0)


def test_tf32_code_runs_only_where_tf32_is_allowed(device):
    strict = open_device({"use_tf32": "0"}, 0)
    assert device.can_run(strict.description.target) and not strict.can_run(device.description.target)


@pytest.mark.parametrize("size", [1, 1000, 70_000, 9_000_001])
@pytest.mark.parametrize("role", ["input", "output", "scratch"])
def test_copies_keep_their_order_in_any_memory(device, role, size):
    queue, (first, second) = device.queue(), (normal(size, seed=seed) for seed in range(2))
    source, destination = (device.allocate(4 * size, Slot(each)) for each in (role, "scratch"))
    zeros, earlier, later = np.ones((3, size), np.float32)
    queue.read(destination, zeros)
    queue.write(source, first)
    queue.copy(source, destination, 4 * size)
    queue.write(source, second)
    queue.read(destination, earlier)
    queue.read(source, later)
    queue.finish()
    assert not zeros.any() and (earlier == first).all() and (later == second).all()


def test_running_out_of_memory_says_so_and_leaves_the_device_usable(device):
    with pytest.raises(EPFail, match="out of memory"):
        device.allocate(1 << 42, Slot("scratch"))
    queue, word = device.queue(), device.allocate(4, Slot("scratch"))
    queue.replay(queue.record(Work([], word, word)))
    queue.finish()
