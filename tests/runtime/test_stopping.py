"""`terminate` and signals, in the middle of a run."""

import copy
import ctypes
import math
import pickle
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import ostinato
from ostinato._codegen.backend import build as build_programs
from ostinato._devices import cpu
from ostinato._devices.device import Launch, StopFlag, Work
from ostinato._plan.plan import Program, Slot
from ostinato._runtime import backlog
from ostinato._runtime.arena import Arena
from tests.runtime.test_run import COUNT
from tests.support import assert_close, build, graph_id, normal, session

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timers")

# Adds 1 to the first word of its first buffer. If that makes it equal to the second, it sets its second buffer.
TICK = Program(
    "tick",
    """
define void @kernel_tick(ptr %table, i64 %part, i64 %parts) {
  %words_at = getelementptr ptr, ptr %table, i64 2
  %flag_at = getelementptr ptr, ptr %table, i64 3
  %words = load ptr, ptr %words_at
  %flag = load ptr, ptr %flag_at
  %limit_at = getelementptr i64, ptr %words, i64 1
  %limit = load i64, ptr %limit_at
  %count = load i64, ptr %words
  %more = add i64 %count, 1
  store i64 %more, ptr %words
  %is_reached = icmp eq i64 %more, %limit
  %byte = zext i1 %is_reached to i8
  store i8 %byte, ptr %flag
  ret void
}
""",
)


class Ticks:
    """A record of 7 kernels, which count themselves, and set `stop` at `limit`."""

    def __init__(self, limit):
        device, self.words, self.stop = cpu.open_device({}, 1), np.int64([0, limit]), StopFlag()
        (kernel,) = device.load([TICK], list(build_programs([TICK], device.description.target)))
        buffers = device.upload(self.words), device.upload(np.frombuffer(self.stop, ctypes.c_uint8))
        self.sizes, self.queue = device.allocate(4, Slot("scratch")), device.queue()
        self.record = self.queue.record(Work([Launch(kernel, (1,), buffers, ())] * 7, self.sizes, self.sizes))

    def repeat(self, times):
        return self.queue.repeat(self.record, self.stop, self.sizes, 0, times)


@pytest.fixture
def alarm():
    """Has a handler called after some seconds of CPU time."""
    previous = signal.getsignal(signal.SIGVTALRM)

    def arm(handler, seconds, interval=0.0):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, interval)

    yield arm
    # The timer stops first, since the signal's default action ends the process.
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


def test_the_cpu_runs_no_kernel_after_the_flag_is_set():
    ticks = Ticks(3)
    assert not ticks.queue.run(ticks.record, ticks.stop) and ticks.words[0] == 3
    for limit in (14, 17):
        ticks = Ticks(limit)
        assert not ticks.repeat(100) and ticks.words[0] == limit


@needs_timers
def test_a_handler_that_returns_runs_during_a_replay_and_changes_nothing(alarm):
    ticks, seen, times = Ticks(-1), set(), 8_000_000
    alarm(lambda *_: seen.add(ticks.words[0]), 0.001, 0.001)
    assert ticks.repeat(times) and ticks.words[0] == 7 * times
    assert seen - {0, 7 * times}


@needs_timers
def test_ctrl_c_stops_a_run_and_the_session_goes_on(provider, alarm):
    ours, short = session(build(COUNT), provider), {"turns": np.array(3), "x": normal(50_000)}
    for delay in (0.01, 0.023, 0.037):
        assert_close(ours.run(None, short), [normal(50_000) + 3])
        with pytest.raises(KeyboardInterrupt):
            alarm(signal.default_int_handler, delay)
            ours.run(None, short | {"turns": np.array(2**30)})


@pytest.mark.parametrize("key", [0, -1])
def test_no_segment_is_launched_after_terminate(provider, key, monkeypatch):
    ours, options, launched, launch = session(build(COUNT), provider), graph_id(key), [], Arena.launch

    def counting(arena, *arguments):
        launch(arena, *arguments)
        launched.append(arena)
        options.terminate = True

    monkeypatch.setattr(Arena, "launch", counting)
    with pytest.raises(ostinato.Fail, match="terminate"):
        ours.run(None, {"turns": np.array(200), "x": normal(5)}, options)
    assert len(launched) == 1


def test_a_growable_tensor_keeps_its_length_when_a_run_is_stopped(provider, monkeypatch):
    model = build(
        """g (float[P, 2] past, float[N, 2] new) => (float[T, 2] all) { all = Concat<axis = 0>(past, new) }"""
    )
    ours, options, launch = session(model, provider), ostinato.RunOptions(), Arena.launch
    cache, binding = ours.create_growable_ortvalue(normal(3, 2), 0, 16), ours.io_binding()
    binding.bind_ortvalue_input("past", cache)
    binding.bind_ortvalue_output("all", cache)
    binding.bind_cpu_input("new", normal(1, 2, seed=1))
    with monkeypatch.context() as patch, pytest.raises(ostinato.Fail, match="terminate"):
        patch.setattr(Arena, "launch", lambda arena, *arguments: (launch(arena, *arguments), arena.terminate()))
        ours.run_with_iobinding(binding, options)
    assert_close([cache.numpy()], [normal(3, 2)])
    ours.run_with_iobinding(binding, options)
    assert_close([cache.numpy()], [np.concatenate([normal(3, 2), normal(1, 2, seed=1)])])


@pytest.mark.parametrize(("first", "later", "depth"), [(1.0, 1.0, 1), (3e-4, 3e-4, 67), (3e-4, 0.5, 1)])
def test_a_gpu_queue_is_as_deep_as_its_launches_are_short(monkeypatch, first, later, depth):
    clock, queued = SimpleNamespace(now=0.0), backlog.Backlog()
    launch = type("Launch", (), {"seconds": math.inf})()
    monkeypatch.setattr(backlog, "perf_counter", lambda: clock.now)
    for seconds in (first, first, later, later):
        count = 0
        while not queued.is_full:
            queued.add(launch)
            count += 1
        clock.now += count * seconds
        queued.clear()
    assert count == depth


def test_copies_of_run_options_are_terminated_separately():
    options = ostinato.RunOptions(terminate=True)
    copies = [copy.copy(options), copy.deepcopy(options), pickle.loads(pickle.dumps(options))]
    options.terminate = False
    assert [each.terminate for each in (options, *copies)] == [False, True, True, True]
