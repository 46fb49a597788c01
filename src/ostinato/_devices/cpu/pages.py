"""Memory for machine code. It is never writable and executable at once."""

from __future__ import annotations

import ctypes
import mmap
import sys
import weakref

from ostinato._devices.cpu.system import FAMILY

if sys.platform == "win32":
    _system = ctypes.WinDLL("kernel32", use_last_error=True)
    _system.VirtualAlloc.restype = ctypes.c_void_p
    _RESERVE_AND_COMMIT, _RELEASE, _READ_WRITE, _EXECUTE_READ, _THIS_PROCESS = 0x3000, 0x8000, 0x04, 0x20, -1

    class Pages:
        """They start as zeros, and are freed with this object."""

        def __init__(self, size: int) -> None:
            self._size = ctypes.c_size_t(size)
            self.address: int = _system.VirtualAlloc(None, self._size, _RESERVE_AND_COMMIT, _READ_WRITE)
            if not self.address:
                raise ctypes.WinError(ctypes.get_last_error())
            free = weakref.finalize(self, _system.VirtualFree, ctypes.c_void_p(self.address), None, _RELEASE)
            free.atexit = False

        def seal(self, contents: bytes) -> None:
            """Writes the first bytes, and makes all of them executable and read-only."""
            start = ctypes.c_void_p(self.address)
            ctypes.memmove(start, contents, len(contents))
            if not _system.VirtualProtect(start, self._size, _EXECUTE_READ, ctypes.byref(ctypes.c_uint32())):
                raise ctypes.WinError(ctypes.get_last_error())
            _system.FlushInstructionCache(ctypes.c_void_p(_THIS_PROCESS), start, self._size)

else:
    _system = ctypes.CDLL(None, use_errno=True)

    class Pages:
        """They start as zeros, and are freed with this object."""

        def __init__(self, size: int) -> None:
            self._mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

        def seal(self, contents: bytes) -> None:
            """Writes the first bytes, and makes all of them executable and read-only."""
            start, end = ctypes.c_void_p(self.address), ctypes.c_void_p(self.address + len(contents))
            self._mapping.write(contents)
            if _system.mprotect(start, ctypes.c_size_t(len(self._mapping)), mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), "the system does not let this process make memory executable")
            if FAMILY == "aarch64":
                ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, end)
