import ctypes
import dataclasses
import mmap
import sys

import numpy as np
import pytest

from ostinato._devices import cpu
from ostinato._devices.cpu.device import CpuDevice, Memory


def forbid(page):
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0


class FencedDevice(CpuDevice):
    """Puts each buffer right against a page that cannot be touched: before it if `is_low`, else after it."""

    is_low = False

    def allocate(self, nbytes, slot):
        room = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
        for fence in (0, mmap.PAGESIZE + room):
            forbid(ctypes.c_void_p(pages.ctypes.data + fence))
        start = mmap.PAGESIZE + (0 if self.is_low else room - nbytes)
        return Memory(pages[start : start + nbytes])

    def upload(self, weight):
        memory = self.allocate(weight.nbytes, None)
        memory.bytes[:] = weight.view(np.uint8)
        return memory


def fenced(target):
    host = cpu.open_device({}, 1)
    if not host.can_run(target):
        pytest.skip(f"this host cannot run {target}")
    return FencedDevice(dataclasses.replace(host.description, target=target), 3)


ARCHITECTURES = ["avx512", "avx2", "sse2", "neon"]
# For the tests of integer products.
with_each_extension = pytest.mark.parametrize(
    "device", [*ARCHITECTURES, "avx512+vnni", "avx2+avxvnni", "neon+dotprod", "neon+dotprod+i8mm"], indirect=True
)


@pytest.fixture(params=ARCHITECTURES)
def device(request):
    return fenced(cpu.target_for(request.param, {}))


@pytest.fixture
def host():
    return fenced(cpu.target_for("", {}))
