"""Compiles on several threads at once."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ostinato._compiler.context import Observer
from ostinato._compiler.pipeline import compile_model
from ostinato._devices.cpu import target_for
from ostinato._onnx.reader import read_model
from ostinato._storage.bundle import programs
from ostinato._symbolic.activity import compiling
from tests.support import assert_close, build, mlp, normal, reference, rows, session
from tests.test_locks import assert_succeeds_in_child, meanwhile

TARGET = target_for("avx2", {})


def pooled(first, second):
    return build(
        f"""g (float[N, 4, H, W] x) => (float[N, 4, A, B] y) {{
            a = MaxPool<kernel_shape = [3, 3], strides = [{first}, {second}]>(x)
            y = Conv<strides = [{second}, {first}], pads = [1, 1, 1, 1]>(a, w) }}""",
        w=normal(4, 4, 3, 3),
    )


def sources(model):
    return [program.source for program in programs([compile_model(read_model(model), TARGET, {})])]


def test_a_compile_that_is_held_up_holds_up_no_other_session():
    paused, released = threading.Event(), threading.Event()
    observer = Observer(progress=lambda _: (paused.set(), released.wait(120)))
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(compile_model, read_model(mlp()), TARGET, {}, observer=observer)
        assert paused.wait(60)
        assert_close(session(mlp(1)).run(None, rows(2)), reference(mlp(1)).run(None, rows(2)))
        assert not slow.done()
        released.set()


def test_source_does_not_depend_on_what_else_is_compiled():
    models, alone = [pooled(2, 3), pooled(3, 2)], []
    for model in models:
        gc.collect()
        alone.append(sources(model))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sources, models * 2)) == alone * 2


def test_the_interpreter_is_left_as_it_was():
    before = sys.getswitchinterval(), gc.get_threshold()
    session(pooled(2, 2))
    assert (sys.getswitchinterval(), gc.get_threshold()) == before


def test_a_threshold_that_is_set_during_a_compile_stays():
    before = gc.get_threshold()
    try:
        with compiling():
            gc.set_threshold(1234)
        assert gc.get_threshold()[0] == 1234
    finally:
        gc.set_threshold(*before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_compile_collects_as_usual():
    before = gc.get_threshold()

    def compile(pause):
        with compiling():
            pause()

    with meanwhile(compile):
        assert_succeeds_in_child(lambda: assert_close(gc.get_threshold(), before))
