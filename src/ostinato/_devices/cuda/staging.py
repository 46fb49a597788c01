"""Copies between ordinary arrays and the card, through pinned memory.

A large array crosses in pieces: several threads copy one piece on the host while another is on the bus.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ostinato._devices.cpu.copying import Copier
from ostinato._devices.cuda.memory import Memory, mapped
from ostinato._devices.cuda.stream import Stream
from ostinato._devices.device import address_of
from ostinato._dtypes import Array
from ostinato._lazy import cached_property

# The bus is idle while the first piece is staged, and each piece costs microseconds to start. So pieces grow.
_FIRST_PIECE_BYTES, _MOST_PIECE_BYTES = 512 << 10, 4 << 20
_MOST_BYTES = 32 << 20
# One thread copies this much sooner than others could join it.
_SMALL_BYTES = 128 << 10


class Staging:
    """The queue calls `deliver_pieces`, waits for the stream, and calls `deliver_rest`: all that is its `finish`."""

    def __init__(self, stream: Stream, threads: int) -> None:
        self._stream, self._threads = stream, threads
        self._pinned, self._used = Memory(0, 0), 0
        # Arrays to fill once the stream is idle, each from the host's memory at an offset.
        self.small_reads: list[tuple[Array, Memory, int]] = []
        # Pieces to copy as each one's event arrives: an array, the piece's start and bytes, and its offset here.
        self.pieces: list[tuple[Array, int, int, int]] = []
        self._events: list[Any] = []

    def write(self, memory: Memory, array: Array, finish: Callable[[], None]) -> None:
        if array.nbytes <= _SMALL_BYTES:
            offset = self._reserve(array.nbytes, finish)
            self._pinned.view(offset, array)[...] = array
            self._stream.copy(self._pinned.address + offset, memory.address, array.nbytes)
            return
        source = address_of(array)
        for start, nbytes in _pieces(array.nbytes):
            offset = self._reserve(nbytes, finish)
            self._copier.copy(source + start, self._pinned.address + offset, nbytes)
            self._stream.copy(self._pinned.address + offset, memory.address + start, nbytes)

    def read(self, memory: Memory, array: Array, finish: Callable[[], None]) -> None:
        if array.nbytes <= _SMALL_BYTES:
            offset = self._reserve(array.nbytes, finish)
            self._stream.copy(memory.address, self._pinned.address + offset, array.nbytes)
            self.small_reads.append((array, self._pinned, offset))
            return
        # Here it is the last piece that nothing overlaps, so pieces shrink.
        for start, nbytes in reversed([*_pieces(array.nbytes)]):
            offset = self._reserve(nbytes, finish)
            self._stream.copy(memory.address + start, self._pinned.address + offset, nbytes)
            if len(self._events) == len(self.pieces):
                self._events.append(self._stream.context.new_event(self))
            self._stream.mark(self._events[len(self.pieces)])
            self.pieces.append((array, start, nbytes, offset))

    def deliver_pieces(self) -> None:
        pieces, self.pieces = self.pieces, []
        for event, (array, start, nbytes, offset) in zip(self._events, pieces):
            self._stream.wait_for(event)
            self._copier.copy(self._pinned.address + offset, address_of(array) + start, nbytes)

    def deliver_rest(self) -> None:
        self._used = 0
        if reads := self.small_reads:
            self.small_reads = []
            for array, memory, offset in reads:
                array[...] = memory.view(offset, array)

    @cached_property
    def _copier(self) -> Copier:
        return Copier(self._threads)

    def _reserve(self, nbytes: int, finish: Callable[[], None]) -> int:
        """The offset of some pinned memory that is free until the queue next finishes."""
        nbytes += -nbytes % 256
        if (needed := self._used + nbytes) > self._pinned.nbytes:
            if self._used:
                finish()
            if self._pinned.nbytes < _MOST_BYTES:
                self._pinned = mapped(self._stream.context, min(max(2 * needed, _SMALL_BYTES), _MOST_BYTES))
        self._used += nbytes
        return self._used - nbytes


def _pieces(nbytes: int) -> Iterator[tuple[int, int]]:
    """Each one's start and bytes."""
    start, size = 0, _FIRST_PIECE_BYTES
    while start < nbytes:
        yield start, min(size, nbytes - start)
        start, size = start + size, min(2 * size, _MOST_PIECE_BYTES)
