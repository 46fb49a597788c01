"""Hashes large data in chunks, on several threads."""

import mmap
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ostinato._parallel import parallel_map

CHUNK = 8 << 20


def hash_chunks(data: memoryview, function: Callable[[memoryview], bytes]) -> bytes:
    """The hashes of the chunks, joined. zlib and hashlib release the GIL."""

    def hashed(start: int) -> bytes:
        result = function(chunk := data[start : start + CHUNK])
        _release(chunk)
        return result

    return b"".join(parallel_map(hashed, range(0, len(data), CHUNK)))


def address_of(data: memoryview) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def _release(chunk: memoryview) -> None:
    """Drops mapped pages, which count as this process's memory. A run may never need most of an embedding table."""
    if isinstance(mapping := chunk.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        start = address_of(chunk) - address_of(memoryview(mapping))
        before = start % mmap.PAGESIZE
        # Pages that the process has locked stay.
        with suppress(OSError):
            mapping.madvise(mmap.MADV_DONTNEED, start - before, before + len(chunk))
