"""A child that is forked while another thread holds a lock."""

import importlib
import multiprocessing
import os
import sys
import threading
import time
from contextlib import contextmanager

import llvmlite.binding as llvm
import pytest

import ostinato
from ostinato._locks import new_llvm_lock
from ostinato._symbolic import activity
from tests.support import assert_close, mlp, reference, rows, session

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def assert_succeeds_in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def meanwhile(work):
    """Starts `work(pause)` on another thread, and enters once that has called `pause`."""
    paused = threading.Event()
    thread = threading.Thread(target=work, args=[lambda: (paused.set(), time.sleep(0.3))])
    thread.start()
    assert paused.wait(60)
    yield
    thread.join()


@pytest.mark.parametrize(
    "lock",
    [llvm.ffi.lib._lock, new_llvm_lock(), activity._lock],
    ids=["llvm", "builder", "ours"],
)
def test_a_child_can_compile(lock):
    expected = reference(mlp()).run(None, rows(2))

    def hold(pause):
        with lock:
            pause()

    with meanwhile(hold):
        assert_succeeds_in_child(lambda: assert_close(session(mlp()).run(None, rows(2)), expected))


def test_a_child_finds_our_imports_complete(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import sys\nsys.pause()\nanswer = 42\n")
    monkeypatch.syspath_prepend(tmp_path)

    def load(pause):
        monkeypatch.setattr(sys, "pause", pause, raising=False)
        exec("import slow_module", {"__name__": "ostinato.example"})

    with meanwhile(load):
        assert_succeeds_in_child(lambda: importlib.import_module("slow_module").answer)


def test_a_child_is_told_that_webgpu_is_its_parents(webgpu):
    ours, value = session(mlp(), webgpu), ostinato.OrtValue.ortvalue_from_numpy(rows(2)["x"], "webgpu")

    def use():
        for attempt in (lambda: ours.run(None, rows(2)), value.numpy):
            with pytest.raises(ostinato.EPFail, match="fork"):
                attempt()
        with pytest.raises(ostinato.EPFail, match="fork"):
            ostinato.OrtValue.ortvalue_from_numpy(rows(2)["x"], "webgpu")

    assert_succeeds_in_child(use)
