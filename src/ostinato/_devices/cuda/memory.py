"""Memory on the card, and the host's memory that the card can reach."""

from __future__ import annotations

import ctypes
import mmap
from functools import cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from ostinato._dataclasses import dataclass
from ostinato._devices.array_pool import ArrayPool
from ostinato._devices.cuda.driver import Context, checked
from ostinato._devices.device import address_of
from ostinato._dtypes import Array

# A gather from an empty table reads its first row before it reports the fault.
_LEAST_BYTES = 256
_MOST_PINNED_OUTPUT_BYTES = 512 << 20


@dataclass(eq=False)
class Memory:
    """`host` is the same bytes, if they are the host's. `owner` keeps memory alive that is another library's."""

    address: int
    nbytes: int
    host: ctypes.Array[ctypes.c_char] | None = None
    owner: object = None

    def view(self, offset: int, like: Array) -> Array:
        buffer: Any = self.host
        return np.ndarray(like.shape, like.dtype, buffer, offset)


def on_card(context: Context, nbytes: int) -> Memory:
    nbytes = max(nbytes, _LEAST_BYTES)
    with context:
        address = checked(cuda.cuMemAlloc(nbytes), f"allocate {nbytes:,} bytes")
    memory = Memory(int(address), nbytes)
    context.own(memory, cuda.cuMemFree, address)
    return memory


def mapped(context: Context, nbytes: int) -> Memory:
    """Pinned zeros, at an address that means the same to the host and the card."""
    nbytes = max(nbytes, _LEAST_BYTES)
    flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
    with context:
        address = int(checked(cuda.cuMemHostAlloc(nbytes, flags), f"pin {nbytes:,} bytes of the host's memory"))
    ctypes.memset(address, 0, nbytes)
    memory = Memory(address, nbytes, (ctypes.c_char * nbytes).from_address(address))
    context.own(memory, cuda.cuMemFreeHost, address)
    return memory


@cache
def pinned_outputs(context: Context) -> ArrayPool:
    """One pool serves all the sessions on a card, so its limit is the process's."""
    return ArrayPool(partial(_pinned, context), _MOST_PINNED_OUTPUT_BYTES)


def _pinned(context: Context, nbytes: int) -> Memory:
    """Ordinary pages, pinned. Unlike the driver's own, they are an array's like any other to a forked child."""
    pages = np.empty(nbytes + 2 * mmap.PAGESIZE, np.uint8)
    address = address_of(pages) + -address_of(pages) % mmap.PAGESIZE
    with context:
        registered = cuda.cuMemHostRegister(address, nbytes, cuda.CU_MEMHOSTREGISTER_PORTABLE)
        checked(registered, f"pin {nbytes:,} bytes of the host's memory")
    memory = Memory(address, nbytes, owner=pages)
    # The handle keeps the pages until they are unpinned.
    context.own(memory, lambda handle: cuda.cuMemHostUnregister(handle[0]), (address, pages))
    return memory
