"""Memory is given back, and running out of it is an error like any other."""

import gc
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import ostinato
from ostinato._symbolic import term
from tests.support import assert_close, build, mlp, reference, rows, session


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_dropped_session_frees_its_device_at_once(provider, monkeypatch, no_collector):
    ours, made = session(mlp(), provider), weakref.WeakSet()
    device = type(ours._runtime.place.device)
    for name in ("allocate", "upload", "queue"):
        make = getattr(device, name)
        monkeypatch.setattr(device, name, lambda *given, make=make: (each := make(*given), made.add(each))[0])
    for count in (1, 9, 3):
        ours.run(None, rows(count))
    assert made
    del ours
    assert not made


def test_a_compile_leaves_no_terms_behind(provider):
    counts = []
    for _ in range(3):
        session(mlp(), provider).run(None, rows(3))
        while gc.collect():
            pass
        counts.append(sum(issubclass(type(each), term.Interned) for each in gc.get_objects()))
    assert counts[2] <= counts[1]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("can_discard", [True, False])
def test_a_webgpu_record_frees_the_commands_that_it_prepared(webgpu, can_discard, monkeypatch):
    from ostinato._devices.webgpu import record

    monkeypatch.setattr(record, "CAN_DISCARD", can_discard and record.CAN_DISCARD)
    model, x, pages = build("g (float[N] x) => (float[N] y) { y = Neg(x) }"), np.ones(8 << 20, "f"), []
    for _ in range(6):
        ours = session(model, webgpu)
        assert ours.run(None, {"x": x})[0][-1] == ours.run(None, {"x": x})[0][-1] == -1
        del ours
        pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
    # Each session has twice the input's bytes on the device.
    assert (pages[-1] - pages[1]) * 4096 < 4 * x.nbytes


@pytest.mark.parametrize("allocation", ["empty", "ascontiguousarray"])
def test_no_memory_on_the_host_is_an_epfail(provider, allocation, monkeypatch):
    def fail(*_):
        raise MemoryError("Unable to allocate 3 GiB")

    ours, feed = session(mlp(), provider), rows(3)
    ours.run(None, feed)
    with monkeypatch.context() as patch, pytest.raises(ostinato.EPFail, match=r"out of memory .*3 GiB"):
        patch.setattr(np, allocation, fail)
        ours.run(None, feed)
    assert_close(ours.run(None, feed), reference(mlp()).run(None, feed))
