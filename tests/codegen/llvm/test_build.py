"""Building on several threads."""

import threading

import pytest

from ostinato import EPFail
from ostinato._codegen.backend import build
from ostinato._plan.plan import Program, Target

TARGET = Target("cpu", "avx2", ("linux",))
PROGRAMS = [Program(f"k{n}", f"define i32 @kernel_k{n}() {{\n  ret i32 {n}\n}}\n") for n in range(24)]


def one_by_one():
    return [binary for program in PROGRAMS for binary in build([program], TARGET)]


def test_a_batch_gives_the_same_binaries_in_the_same_order():
    assert list(build(PROGRAMS, TARGET, 4)) == one_by_one()
    assert list(build([], TARGET)) == []


def test_the_caller_builds_them_all_where_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert list(build(PROGRAMS, TARGET, 4)) == one_by_one()


def test_a_rejected_kernel_is_named_and_leaves_no_thread():
    before = set(threading.enumerate())
    with pytest.raises(EPFail, match="LLVM rejected kernel 'broken'"):
        list(build([*PROGRAMS[:5], Program("broken", "define"), *PROGRAMS[5:]], TARGET, 4))
    assert set(threading.enumerate()) <= before
