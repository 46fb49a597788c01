"""Memory, kernels and records on the host. Everything is done by the time that its call returns."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.array_pool import ArrayPool
from ostinato._devices.cpu import hardware
from ostinato._devices.cpu.linker import Library, link
from ostinato._devices.cpu.pool import Replay, ThreadPool, pool_of
from ostinato._devices.device import NEVER_SET, Description, Launch, StopFlag, Work, address_of
from ostinato._dtypes import Array
from ostinato._errors import EPFail
from ostinato._plan.plan import BFLOAT16, Program, Slot, Target

_ALIGNMENT = 64
# A large input lies just past the start of a page. Stores a little further into theirs would stall its loads.
_PAGE = 4096
# More parts than threads let the others make up for one that is late.
_PARTS_PER_THREAD = 4
# The C library keeps smaller blocks for reuse by itself.
_LEAST_POOLED_BYTES = 128 << 10
_MOST_POOLED_BYTES = 1 << 30


class Memory:
    def __init__(self, data: Array) -> None:
        self.bytes = data
        self.view = memoryview(data)  # type: ignore[arg-type]
        self.address = address_of(data)


@dataclass(frozen=True)
class Loaded:
    address: int
    library: Library


class Record:
    """`replay` points into all that is `kept`. `table` has the kernels' tables of addresses, end to end."""

    def __init__(self, replay: Replay, table: Array, kept: object) -> None:
        self.replay, self.pointer = replay, ctypes.byref(replay)
        self.redirects: dict[int, int] = {}
        self._table, self._own, self._kept = table.data, table.copy(), kept
        self._uses: dict[int, list[int]] = {}

    def redirect(self, redirects: dict[int, int]) -> None:
        table, uses = self._table, self._uses
        for own in self.redirects if self.redirects.keys() != redirects.keys() else ():
            for entry in uses[own]:
                table[entry] = own
        for own, address in redirects.items():
            if own not in uses:
                uses[own] = np.flatnonzero(self._own == own).tolist()
            for entry in uses[own]:
                table[entry] = address
        self.redirects = redirects.copy()


class CpuQueue:
    def __init__(self, pool: ThreadPool, outputs: ArrayPool) -> None:
        self._pool, self._outputs = pool, outputs
        self.redirects: dict[int, int] = {}

    def view(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.ndarray(shape, dtype, memory.bytes)

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        is_large = math.prod(shape) * dtype.itemsize >= _LEAST_POOLED_BYTES
        return self._outputs.empty(shape, dtype) if is_large else np.empty(shape, dtype)

    def write(self, memory: Memory, array: Array) -> None:
        memory.view[: array.nbytes] = _bytes_of(array)

    def read(self, memory: Memory, array: Array) -> None:
        _bytes_of(array)[:] = memory.view[: array.nbytes]

    def copy(self, source: Memory, destination: Memory, nbytes: int) -> None:
        destination.view[:nbytes] = source.view[:nbytes]

    def launch(self, work: Work[Memory, Loaded]) -> None:
        self.replay(self.record(work))

    def record(self, work: Work[Memory, Loaded]) -> Record:
        tables: list[int] = []
        rows = []
        for launch in work.launches:
            rows.append((launch.kernel.address, 8 * len(tables), self._parts(launch)))
            tables += (memory.address for memory in (launch.sizes or work.sizes, work.fault, *launch.buffers))
        addresses, steps = np.array(tables, np.uint64), np.array(rows, np.uint64).reshape(-1, 3)
        steps[:, 1] += np.uint64(addresses.ctypes.data)
        stamps = work.stamps.address if work.stamps else 0
        return Record(Replay(self._pool.address, steps.ctypes.data, len(steps), stamps), addresses, (work, steps))

    def replay(self, record: Record) -> None:
        self.run(record, NEVER_SET)

    def run(self, record: Record, stop: StopFlag) -> bool:
        if record.redirects != self.redirects:
            record.redirect(self.redirects)
        return self._pool.run(record.pointer, stop)

    def repeat(self, record: Record, stop: StopFlag, sizes: Memory, position: int, end: int) -> bool:
        record.redirect(self.redirects)
        replay = Replay.from_buffer_copy(record.replay)
        replay.counter, replay.end = sizes.address + 4 * position, end
        return self._pool.run(ctypes.byref(replay), stop)

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        pass

    def _parts(self, launch: Launch[Memory, Loaded]) -> int:
        (most,), threads = launch.grid, self._pool.size
        if threads == 1 or most <= threads:
            return min(most, threads)
        return threads * min(most // threads, _PARTS_PER_THREAD)


class CpuDevice:
    def __init__(self, description: Description, threads: int, spins: bool = True) -> None:
        self.description = replace(description, properties={"threads": threads})
        self._threads, self._spins = threads, spins
        self._outputs = ArrayPool(partial(_aligned, alignment=_PAGE), _MOST_POOLED_BYTES)

    def can_run(self, target: Target) -> bool:
        rounds_unasked = BFLOAT16 in target.features and BFLOAT16 not in self.description.target.features
        return hardware.can_run(target) and not rounds_unasked

    def allocate(self, nbytes: int, slot: Slot) -> Memory:
        try:
            return _aligned(nbytes)
        except (MemoryError, ValueError) as error:
            raise EPFail(f"there is not enough memory for a buffer of {nbytes:,} bytes. Use smaller inputs.") from error

    def upload(self, weight: Array) -> Memory:
        return Memory(weight.reshape(-1).view(np.uint8))

    def load(self, programs: Sequence[Program], binaries: Sequence[bytes]) -> list[Loaded]:
        symbols = [f"kernel_{program.name}" for program in programs]
        libraries = [link(binary, [symbol], {}) for binary, symbol in zip(binaries, symbols, strict=True)]
        return [Loaded(library.exports[symbol], library) for library, symbol in zip(libraries, symbols)]

    def queue(self) -> CpuQueue:
        return CpuQueue(pool_of(self._threads, self._spins), self._outputs)

    def trim(self) -> None:
        self._outputs.trim()


def _aligned(nbytes: int, alignment: int = _ALIGNMENT) -> Memory:
    block = np.zeros(nbytes + alignment, np.uint8)
    start = -address_of(block) % alignment
    return Memory(block[start : start + nbytes])


def _bytes_of(array: Array) -> memoryview:
    try:
        return array.data.cast("B")
    except (TypeError, ValueError):
        # Python's buffers do not know the types of ml_dtypes.
        return array.reshape(-1).view(np.uint8).data
