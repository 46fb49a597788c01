"""Building kernels while the compiler is still at work."""

import os
import threading
from concurrent.futures import wait

import pytest

from ostinato._codegen.llvm import build
from ostinato._runtime.compiled import ahead
from tests import support
from tests.test_locks import assert_succeeds_in_child

FEED = {"v0": support.normal(8, 2)}


@pytest.fixture
def model(monkeypatch):
    """It has eight kernels, each of another size."""
    monkeypatch.setattr(ahead, "build_threads", lambda: 2)
    nodes = " ".join(f"v{k + 1} = MatMul(v{k}, w{k})" for k in range(8))
    weights = {f"w{k}": support.normal(k + 2, k + 3) for k in range(8)}
    return support.build(f"g (float[8, 2] v0) => (float[8, 10] v8) {{ {nodes} }}", **weights)


def before_each_build(monkeypatch, hook):
    def new_builder(target, real=build.new_builder):
        builder = real(target)
        return lambda program: (hook(program), builder(program))[1]

    monkeypatch.setattr(build, "new_builder", new_builder)


@pytest.mark.parametrize("no_cache", "01")
@pytest.mark.parametrize("waits", [False, True])
def test_each_kernel_is_built_once(model, monkeypatch, no_cache, waits):
    built = []
    before_each_build(monkeypatch, lambda program: built.append(program.key))
    monkeypatch.setenv("OSTINATO_NO_CACHE", no_cache)
    ours = support.session(model)
    if waits:
        wait(ours._runtime.compiled_model._ahead._jobs.values(), 60)
        assert len(built) == 8
    support.assert_close(ours.run(None, FEED), support.reference(model).run(None, FEED))
    assert len(built) == len(set(built)) == 8


def test_its_threads_end_by_themselves(model):
    support.session(model)
    builders = [each for each in threading.enumerate() if each.name == "ostinato-build"]
    for each in builders:
        each.join(60)
    assert not any(each.is_alive() for each in builders)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_builds(model, monkeypatch):
    parent, released = os.getpid(), threading.Event()
    before_each_build(monkeypatch, lambda program: os.getpid() == parent and released.wait(60))
    ours, expected = support.session(model), support.reference(model).run(None, FEED)
    assert_succeeds_in_child(lambda: support.assert_close(ours.run(None, FEED), expected))
    released.set()
    support.assert_close(ours.run(None, FEED), expected)
