"""The processor as a device: targets, memory, stamps and the thread pool."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest

from ostinato._codegen.backend import build
from ostinato._devices import cpu
from ostinato._devices.cpu import pool as thread_pool
from ostinato._devices.device import Launch, Work
from ostinato._errors import EPFail, InvalidArgument
from ostinato._plan.plan import Program, Slot, Target

# Each word of the target becomes 1 more than the word of the source that mirrors it, which another part wrote.
COUNT = Program(
    "count",
    """
define void @kernel_count(ptr %table, i64 %part, i64 %parts) {
entry:
  %source_at = getelementptr ptr, ptr %table, i64 2
  %target_at = getelementptr ptr, ptr %table, i64 3
  %source = load ptr, ptr %source_at
  %target = load ptr, ptr %target_at
  br label %loop
loop:
  %place = phi i64 [%part, %entry], [%next, %loop]
  %mirror = sub i64 63, %place
  %from = getelementptr i64, ptr %source, i64 %mirror
  %to = getelementptr i64, ptr %target, i64 %place
  %value = load i64, ptr %from
  %more = add i64 %value, 1
  store i64 %more, ptr %to
  %next = add i64 %place, %parts
  %goes_on = icmp ult i64 %next, 64
  br i1 %goes_on, label %loop, label %exit
exit:
  ret void
}
""",
)
STEPS = 200


class Relay:
    """Steps that each need all the parts of the one before. A run adds STEPS to every word."""

    def __init__(self, threads, timed=False):
        device = cpu.open_device({}, threads)
        (kernel,) = device.load([COUNT], list(build([COUNT], device.description.target)))
        self.first, second, sizes, fault = (device.allocate(8 * 64, Slot("scratch")) for _ in range(4))
        self.stamps = device.allocate(16 * STEPS, Slot("scratch")) if timed else None
        pairs = [(self.first, second), (second, self.first)] * (STEPS // 2)
        launches = [Launch(kernel, (64,), pair, ()) for pair in pairs]
        self.queue = device.queue()
        self.record = self.queue.record(Work(launches, sizes, fault, self.stamps))

    def run(self, times):
        for _ in range(times):
            self.queue.replay(self.record)
        return set(self.first.bytes.view(np.int64).tolist())


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_each_part_of_each_step_runs_once_and_in_order(threads):
    assert Relay(threads).run(50) == {50 * STEPS}


def test_runs_that_share_a_pool_do_not_disturb_each_other():
    relays = [Relay(2) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda relay: relay.run(100), relays)) == [{100 * STEPS}] * 4


def test_idle_workers_sleep_and_wake_again():
    relay = Relay(3)
    relay.run(1)
    deadline, busy = time.monotonic() + 20, 1.0
    while busy > 0.002 and time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(0.1)
        busy = time.process_time() - before
    assert busy <= 0.002
    assert relay.run(2) == {3 * STEPS}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_old_records_and_new():
    relay = Relay(2)
    relay.run(1)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if relay.run(1) == {2 * STEPS} and Relay(3).run(1) == {STEPS} else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_stamps_are_the_monotonic_clock_in_order():
    relay = Relay(2, timed=True)
    before = time.monotonic_ns()
    relay.run(1)
    stamps = [before, *relay.stamps.bytes.view(np.uint64).tolist(), time.monotonic_ns()]
    assert stamps == sorted(stamps) or sys.platform != "linux"
    assert stamps[1] < stamps[-2]


def test_the_device_imports_no_compiler_and_exits_with_its_workers_awake():
    script = """
import sys
from ostinato._devices import cpu
from ostinato._devices.device import Work
device = cpu.open_device({}, 4)
memory = device.allocate(4, None)
device.queue().launch(Work([], memory, memory))
assert "ostinato._codegen" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


@pytest.mark.parametrize(("system", "triple"), [("windows", "x86_64-pc-windows-msvc"), ("macos", "arm64-apple-darwin")])
def test_the_pool_compiles_for_other_systems(system, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module = llvm.parse_assembly(thread_pool.source(system, "arm" in triple))
    module.verify()
    assert "serve" in llvm.Target.from_triple(triple).create_target_machine().emit_assembly(module)


def test_weights_are_not_copied():
    weight = np.arange(64, dtype=np.uint8)
    weight.flags.writeable = False
    assert cpu.open_device({}, 1).upload(weight).address == weight.ctypes.data


@pytest.mark.parametrize("array", [np.array(3.5), np.arange(6).reshape(2, 3), np.ones((2, 2), ml_dtypes.bfloat16)])
def test_an_array_comes_back_as_it_went(array):
    device = cpu.open_device({}, 1)
    queue, result = device.queue(), np.zeros_like(array)
    first, second = (device.allocate(100, Slot("scratch")) for _ in range(2))
    queue.write(first, array)
    queue.copy(first, second, array.nbytes)
    queue.read(second, result)
    assert result.tobytes() == array.tobytes()


def test_only_code_for_this_system_and_no_greater_processor_can_run():
    device = cpu.open_device({}, 1)
    own = device.description.target
    assert device.can_run(own)
    assert device.can_run(cpu.target_for("sse2", {})) != device.can_run(cpu.target_for("neon", {}))
    assert not device.can_run(Target("cpu", own.architecture, ("plan9",)))
    assert not device.can_run(Target("cpu", own.architecture, (*own.features, "unheard-of")))
    assert not device.can_run(Target("cuda", "sm_90"))


def test_failures_name_their_cause():
    device = cpu.open_device({}, 1)
    with pytest.raises(InvalidArgument, match=r"'z80' is not a CPU architecture.*avx2"):
        cpu.target_for("z80", {})
    with pytest.raises(InvalidArgument, match="'vnni' is not an extension of neon, which has dotprod, i8mm"):
        cpu.target_for("neon+vnni", {})
    with pytest.raises(EPFail, match="not enough memory"):
        device.allocate(1 << 60, Slot("scratch"))
    with pytest.raises(EPFail, match="kernel_count could not be loaded"):
        device.load([COUNT], [b"not an object file"])
