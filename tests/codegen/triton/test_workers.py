"""The processes that run Triton: kept between batches, and gone when they are idle or their parent is."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from ostinato._codegen.backend import build
from ostinato._codegen.triton import build as building
from ostinato._devices.cuda import target_for
from ostinato._plan.plan import Program

SOURCE = 'import triton\n@triton.jit\ndef empty(x: "*i32"):\n    pass\n'


def build_one():
    (binary,) = build([Program("empty", SOURCE, {"warps": 1, "stages": 1})], target_for("sm_90", {}))
    assert binary[4:8] == b"\x7fELF"
    return building._server.process.pid


def members(group):
    """The live processes of a group."""
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, own = path.read_text().rpartition(")")[2].split()[:3]
            if int(own) == group and state != "Z":
                found.add(int(path.parent.name))
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_workers_are_kept_replaced_if_killed_and_ended_when_idle(monkeypatch):
    server = build_one()
    kept = members(server)
    assert len(kept) > 1 and members(build_one()) == kept
    for worker in kept - {server}:
        os.kill(worker, signal.SIGKILL)
    assert build_one() == server
    folder = building._server._folder
    monkeypatch.setattr(building, "_IDLE_SECONDS", 0.2)
    build_one()
    eventually(lambda: not members(server) and not folder.exists())


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_workers_end_with_their_parent_though_a_child_of_its_lives_on(tmp_path, ending):
    script = f"""
import os, sys
from tests.codegen.triton.test_workers import build_one
print(build_one(), flush=True)
if not os.fork():
    sys.stdin.read()
    os._exit(0)
{ending}
"""
    environment, root = os.environ | {"TMPDIR": str(tmp_path)}, Path(__file__).parents[3]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, cwd=root, **pipes) as parent:
        server = int(parent.stdout.readline())
        eventually(lambda: not members(server) and not list(tmp_path.glob("ostinato-*")))
