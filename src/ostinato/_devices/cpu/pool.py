"""The thread pool: native threads that share the steps of a run, and never hold the GIL. `pool.ll` has their code."""

from __future__ import annotations

import ctypes
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ostinato._devices.cpu.routines import Routines
from ostinato._devices.cpu.system import FAMILY, SYSTEM
from ostinato._devices.device import StopFlag
from ostinato._locks import after_fork, new_lock

# In words of 8 bytes.
_HEADER, _WORKER = 32, 16
_ALIGNMENT = 128
# The spins before an idle worker sleeps: some milliseconds, or only enough to bridge two steps of one run.
_PATIENCE, _LEAST_PATIENCE = 100_000, 500
_EXPORTS = "run", "serve"
# CLOCK_MONOTONIC_COARSE and CLOCK_MONOTONIC_RAW_APPROX, which cost a few nanoseconds to read.
_COARSE_CLOCKS = {"linux": 6, "macos": 5}

_POSIX = """
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

define internal void @yield() nounwind {
  call i32 @sched_yield()
  ret void
}

define internal i64 @nanoseconds(i32 %clock) nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %rest_at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %rest = load i64, ptr %rest_at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

define internal void @stamp(ptr %place) nounwind {
  %now = call i64 @nanoseconds(i32 FINE)
  store i64 %now, ptr %place
  ret void
}

define internal i64 @milliseconds() nounwind {
  %fine = call i64 @nanoseconds(i32 COARSE)
  %now = udiv i64 %fine, 1000000
  ret i64 %now
}
"""
_WINDOWS = """
declare i32 @SwitchToThread()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare i64 @GetTickCount64()

define internal i64 @milliseconds() nounwind {
  %now = call i64 @GetTickCount64()
  ret i64 %now
}

define internal void @yield() nounwind {
  call i32 @SwitchToThread()
  ret void
}

define internal void @stamp(ptr %place) nounwind {
  call i32 @QueryPerformanceFrequency(ptr %place)
  %frequency = load i64, ptr %place
  call i32 @QueryPerformanceCounter(ptr %place)
  %ticks = load i64, ptr %place
  %seconds = udiv i64 %ticks, %frequency
  %spare = urem i64 %ticks, %frequency
  %whole = mul i64 %seconds, 1000000000
  %scaled = mul i64 %spare, 1000000000
  %rest = udiv i64 %scaled, %frequency
  %now = add i64 %whole, %rest
  store i64 %now, ptr %place
  ret void
}
"""
_X86 = """
declare void @llvm.x86.sse2.pause()

define internal void @pause() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal void @refetch() nounwind {
  ret void
}
"""
# An instruction barrier also makes the best pause, since `yield` takes no time on most cores.
_ARM = """
declare void @llvm.aarch64.isb(i32)

define internal void @pause() nounwind {
  call void @refetch()
  ret void
}

define internal void @refetch() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}
"""


class Replay(ctypes.Structure):
    """`%replay` of `pool.ll`."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("pool", "steps", "count", "stamps", "counter", "end", "paused")
    )


class ThreadPool:
    """The workers of all the sessions that use one number of threads. They last as long as the process."""

    def __init__(self, size: int, spins: bool) -> None:
        self.size = size
        self._patience = _PATIENCE if spins else _LEAST_PATIENCE
        # With no parameters declared, ctypes converts the arguments at half the cost.
        self._run = ctypes.CFUNCTYPE(ctypes.c_int32)(routines()["run"])
        # Workers may still be watching this memory while the interpreter shuts down, so it is never freed.
        words = _HEADER + size * _WORKER
        start = _python("PyMem_RawMalloc", ctypes.c_size_t)(8 * words + _ALIGNMENT)
        self.address: int = start + -start % _ALIGNMENT
        self._words = np.ctypeslib.as_array((ctypes.c_uint64 * words).from_address(self.address))
        self.reset()

    def run(self, replay: object, stop: StopFlag) -> bool:
        """Takes `byref` of a Replay. Returns whether it finished, which it does unless `stop` is set.

        Python runs signal handlers only between bytecodes of the main thread. On that thread the native loop therefore
        returns at the end of each time slice, and resumes unless a handler raises.
        """
        if not self._is_started:
            self._start()
        step, is_sliced = 0, threading.get_ident() == self._main_thread
        while (step := self._run(replay, ctypes.byref(stop), step, is_sliced)) >= 0:
            if stop.value:
                return False
        return True

    def reset(self) -> None:
        """Forgets the workers, as a forked child must."""
        self._words[:] = 0
        self._words[1] = self.size
        self._is_started = self.size == 1
        self._main_thread = threading.main_thread().ident

    def _start(self) -> None:
        """If the system refuses a thread, the others do its share."""
        with _lock:
            for number in range(1, 1 if self._is_started else self.size):
                lock, worker = _python("PyThread_allocate_lock")(), _HEADER + number * _WORKER
                _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 0)
                self._words[worker + 2 : worker + 6] = lock, self.address, number, self._patience
                spawn = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
                spawn(routines()["serve"], self.address + 8 * worker)
            self._is_started = True


_pools: dict[tuple[int, bool], ThreadPool] = {}
_lock = new_lock()


def pool_of(size: int, spins: bool = True) -> ThreadPool:
    with _lock:
        if (size, spins) not in _pools:
            _pools[size, spins] = ThreadPool(size, spins)
        return _pools[size, spins]


@after_fork
def _reset_pools() -> None:
    for pool in _pools.values():
        pool.reset()


def source(system: str, is_arm: bool) -> str:
    if system == "windows":
        services = _WINDOWS
    else:
        fine, coarse = getattr(time, "CLOCK_MONOTONIC", 0), _COARSE_CLOCKS[system]
        services = _POSIX.replace("FINE", str(fine)).replace("COARSE", str(coarse))
    return Path(__file__).with_suffix(".ll").read_text() + services + (_ARM if is_arm else _X86)


@cache
def routines() -> Routines:
    locks = {name: _address(f"PyThread_{name}") for name in ("acquire_lock", "release_lock")}
    return Routines(source(SYSTEM, FAMILY == "aarch64"), _EXPORTS, locks)


def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _python(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *parameters)(_address(name))
