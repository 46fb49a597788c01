"""Native threads that share the steps of a run. They never hold the GIL. `team.ll` has their code."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ostinato._devices.cpu.hardware import SYSTEM
from ostinato._devices.cpu.linker import link

# In words of 8 bytes.
_HEADER, _SEAT = 32, 16
_ALIGNMENT = 128
_EXPORTS = "run", "count", "serve"

_POSIX = """
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)

define internal void @yield() nounwind {
  call i32 @sched_yield()
  ret void
}

define internal void @stamp(ptr %place) nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 CLOCK, ptr %time)
  %rest_at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %rest = load i64, ptr %rest_at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  store i64 %now, ptr %place
  ret void
}
"""
_WINDOWS = """
declare i32 @SwitchToThread()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)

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
_PAUSE = """
declare void @{name}({type})

define internal void @pause() nounwind {{
  call void @{name}({argument})
  ret void
}}
"""


class Team:
    """The workers of all the sessions that use one number of threads. They last as long as the process."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(_code()["run"])
        self.count = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_int32] * 2)(_code()["count"])
        self.is_started = size == 1
        # Workers may still be watching this memory while the interpreter shuts down, so it is never freed.
        words = _HEADER + size * _SEAT
        start = _python("PyMem_RawMalloc", ctypes.c_size_t)(8 * words + _ALIGNMENT)
        self.address: int = start + -start % _ALIGNMENT
        self._words = np.ctypeslib.as_array((ctypes.c_uint64 * words).from_address(self.address))
        self.disband()

    def start(self) -> None:
        """If the system refuses a thread, the others do its share."""
        with _lock:
            for number in range(1, 1 if self.is_started else self.size):
                lock, seat = _python("PyThread_allocate_lock")(), _HEADER + number * _SEAT
                _python("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)(lock, 0)
                self._words[seat + 2 : seat + 5] = lock, self.address, number
                spawn = _python("PyThread_start_new_thread", ctypes.c_void_p, ctypes.c_void_p)
                spawn(_code()["serve"], self.address + 8 * seat)
            self.is_started = True

    def disband(self) -> None:
        """Forgets the workers, as a forked child must."""
        self._words[:] = 0
        self._words[1] = self.size
        self.is_started = self.size == 1


_teams: dict[int, Team] = {}
_lock = threading.Lock()


def team_of(size: int) -> Team:
    with _lock:
        if size not in _teams:
            _teams[size] = Team(size)
        return _teams[size]


def _after_fork() -> None:
    for team in _teams.values():
        team.disband()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)


def source(system: str, is_arm: bool) -> str:
    if is_arm:
        pause = _PAUSE.format(name="llvm.aarch64.isb", type="i32", argument="i32 15")
    else:
        pause = _PAUSE.format(name="llvm.x86.sse2.pause", type="", argument="")
    services = _WINDOWS if system == "windows" else _POSIX.replace("CLOCK", str(getattr(time, "CLOCK_MONOTONIC", 0)))
    return Path(__file__).with_suffix(".ll").read_text() + services + pause


@cache
def _code() -> dict[str, int]:
    locks = {name: _address(f"PyThread_{name}") for name in ("acquire_lock", "release_lock")}
    library = link(source(SYSTEM, platform.machine().lower() in ("aarch64", "arm64")), _EXPORTS, locks)
    # Unloading the code would pull it from under the workers.
    library.detach()
    return {name: library[name] for name in _EXPORTS}


def _address(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _python(name: str, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *parameters)(_address(name))
