"""How many threads the process can keep busy."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_processors() -> int:
    """For short work, which gains from each thread of a core and from a part of a core in the CPU quota."""
    return math.ceil(min(len(_allowed()), cpu_quota()))


def usable_cores() -> int:
    """Physical cores, since two threads on one would share its vector units, and no more than the CPU quota.

    The quota is rounded down: threads that overspend it are all suspended for the rest of its period.
    """
    if sys.platform == "win32":
        return _windows_cores()
    return max(1, int(min(len(set(map(_core_of, _allowed()))), cpu_quota())))


def _allowed() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


@cache
def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """In cores: the least that the process's control group, or one above it, allows. Infinite if there is none."""
    try:
        return min(map(_quota_of, _control_groups(process)), default=math.inf)
    except OSError:
        return math.inf


def _control_groups(process: Path) -> Iterator[Path]:
    """The folders of the process's groups and of their ancestors, under cgroup v2 and v1's cpu controller."""
    groups: dict[str, Path] = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, filesystem = line.partition(" - ")
        if group := groups.get(filesystem.partition(" ")[0]):
            # A container may have only its own part of the hierarchy mounted.
            root, folder = mount.split()[3:5]
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (folder / each for each in (inner, *inner.parents))


def _quota_of(group: Path) -> float:
    """A group without a quota has "max" or -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (group / name).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf


@cache
def _core_of(processor: int) -> str:
    try:
        return Path(f"/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(processor)


if sys.platform == "win32":

    def _windows_cores() -> int:
        """Those of the process's processor group that its affinity allows. A process in several groups has no mask."""
        system, allowed, unused = ctypes.windll.kernel32, ctypes.c_uint64(), ctypes.c_uint64()
        system.GetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.byref(allowed), ctypes.byref(unused))
        table, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        is_known = system.GetLogicalProcessorInformation(table, ctypes.byref(size))
        # Each entry has a mask of processors and what they share, where 0 is a core.
        entries = struct.iter_unpack("Qi20x", table.raw[: size.value if is_known else 0])
        return sum(1 for mask, shared in entries if shared == 0 and mask & allowed.value) or os.cpu_count() or 1
