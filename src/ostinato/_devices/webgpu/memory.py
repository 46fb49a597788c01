"""Device memory of any size, as buffers that each fit one binding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from wgpu import BufferUsage

from ostinato._devices.webgpu.native import Connection, Handle, ffi, lib
from ostinato._dtypes import Array
from ostinato._errors import EPFail
from ostinato._plan.webgpu import MANY_BINDINGS, PIECE_BYTES

_COPIED = BufferUsage.COPY_SRC | BufferUsage.COPY_DST
BOUND = _COPIED | BufferUsage.STORAGE | BufferUsage.UNIFORM
MAPPED = BufferUsage.COPY_DST | BufferUsage.MAP_READ
RESOLVED = BufferUsage.COPY_SRC | BufferUsage.QUERY_RESOLVE


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def as_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


class Memory:
    """Never empty, and a whole number of 16-byte vectors."""

    def __init__(self, connection: Connection, nbytes: int, usage: int = BOUND) -> None:
        if nbytes > MANY_BINDINGS * PIECE_BYTES:
            raise EPFail(
                f"the WebGPU device is out of memory: a tensor takes {nbytes} bytes, and the most that a kernel can "
                f"bind is {MANY_BINDINGS * PIECE_BYTES}. Run less at once."
            )
        self.connection = connection
        self.nbytes = round_up(max(nbytes, 1), 16)
        self.sizes = [size for _, _, size in spans(0, self.nbytes)]
        action = f"allocate {nbytes} bytes"
        self.pieces: list[Handle] = [connection.create("Buffer", action, usage=usage, size=size) for size in self.sizes]

    def write(self, data: Array, start: int = 0) -> None:
        """Takes effect before whatever is submitted next. A last word that is not whole is filled with zeros."""
        whole = len(data) & ~3
        for piece, offset, size in spans(start, whole):
            part = ffi.from_buffer(data[piece * PIECE_BYTES + offset - start :])
            lib.wgpuQueueWriteBuffer(self.connection.queue, self.pieces[piece], offset, part, size)
        if whole < len(data):
            self.write(np.frombuffer(data[whole:].tobytes().ljust(4, b"\0"), np.uint8), start + whole)
        self.connection.check("copy to the device")


def spans(start: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
    """A range of memory, as each piece's number, an offset into it and a length."""
    while nbytes:
        piece, offset = divmod(start, PIECE_BYTES)
        size = min(nbytes, PIECE_BYTES - offset)
        yield piece, offset, size
        start, nbytes = start + size, nbytes - size


def encode_copy(encoder: Handle, source: Memory, destination: Memory, start: int, nbytes: int) -> None:
    """From the start of one memory to `start` in another, in whole words."""
    for piece, _, length in spans(0, round_up(nbytes, 4)):
        done = 0
        for target, offset, size in spans(start + piece * PIECE_BYTES, length):
            lib.wgpuCommandEncoderCopyBufferToBuffer(
                encoder, source.pieces[piece], done, destination.pieces[target], offset, size
            )
            done += size
