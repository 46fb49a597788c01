"""One card."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cuda.bindings import driver as cuda

from ostinato._devices.cpu.cores import default_threads
from ostinato._devices.cuda import installation
from ostinato._devices.cuda.driver import attribute, checked, context_of
from ostinato._devices.cuda.graph import Capacity
from ostinato._devices.cuda.kernels import Kernel
from ostinato._devices.cuda.memory import Memory, mapped, on_card
from ostinato._devices.cuda.queue import CudaQueue
from ostinato._devices.cuda.stream import Stream
from ostinato._devices.device import Description
from ostinato._dtypes import Array
from ostinato._plan.plan import TUNED, Program, Slot, Target

# By role: the most bytes, and the most steps that read them, at which crossing the bus is quicker than a copy.
_MAPPED = {"input": (4 << 10, 2), "output": (256 << 10, 0)}
# Jetson's sm_87 runs no other card's code, and from sm_90 on, Triton's code is for one architecture alone.
_ALSO_RUNS = {"sm_86": ("sm_80",), "sm_89": ("sm_80", "sm_86")}
# These copy faster than the bus can take it.
_MOST_STAGING_THREADS = 8
_CAPACITY = "MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"


class CudaDevice:
    """Given a `stream` of the caller's, all queues run on it. Up to `threads` stage large arrays."""

    def __init__(self, description: Description, stream: int | None, threads: int = 0) -> None:
        self.description = description
        self._context = context_of(description.index)
        self.callers_stream = None if stream is None else Stream(self._context, stream)
        self._threads = min(threads or default_threads(), _MOST_STAGING_THREADS)
        self._stream = self._context.new_stream(self)
        self._overlapping = None
        if _capability(description.target) >= 90 and installation.driver_version() >= installation.EDGE_DATA_CUDA:
            sizes = (attribute(description.index, name) for name in _CAPACITY)
            self._overlapping = Capacity(*sizes)

    def can_run(self, target: Target) -> bool:
        own = self.description.target
        if target.device != own.device or not set(target.features) <= {*own.features, TUNED}:
            return False
        return target.architecture in (own.architecture, *_ALSO_RUNS.get(own.architecture, ()))

    def allocate(self, nbytes: int, slot: Slot) -> Memory:
        most_bytes, most_readers = _MAPPED.get(slot.role, (-1, -1))
        if nbytes <= most_bytes and slot.readers <= most_readers:
            return mapped(self._context, nbytes)
        memory = on_card(self._context, nbytes)
        with self._context:
            checked(cuda.cuMemsetD8Async(memory.address, 0, memory.nbytes, self._stream), "clear a buffer")
            checked(cuda.cuStreamSynchronize(self._stream), "clear a buffer")
        return memory

    def upload(self, weight: Array) -> Memory:
        memory = on_card(self._context, weight.nbytes)
        with self._context:
            copied = cuda.cuMemcpyHtoDAsync(memory.address, weight.ctypes.data, weight.nbytes, self._stream)
            checked(copied, "upload a weight")
            checked(cuda.cuStreamSynchronize(self._stream), "upload a weight")
        return memory

    def load(self, programs: Sequence[Program], binaries: Sequence[bytes]) -> list[Kernel]:
        reserved = self._overlapping.reserved(1) if self._overlapping else 0
        return [Kernel(self._context, program, bytes(binary), reserved) for program, binary in zip(programs, binaries)]

    def queue(self) -> CudaQueue:
        return CudaQueue(self.callers_stream or Stream(self._context, None), self._overlapping, self._threads)

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        # Not every version of cuda-bindings lets this function be given a mode.
        exchange = installation.driver_library().cuThreadExchangeStreamCaptureMode
        mode = ctypes.c_int(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED.value)
        exchange(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange(ctypes.byref(mode))

    def capturing_queue(self) -> CudaQueue:
        return CudaQueue(Stream(self._context, None), self._overlapping, self._threads, launches=self.callers_stream)

    def wrap(self, pointer: int, nbytes: int, owner: object) -> Memory:
        """Another library's memory. Kernels may use it only if it is aligned to 16 bytes."""
        return Memory(pointer, nbytes, owner=owner)

    def address(self, memory: Memory) -> int:
        return memory.address

    def synchronize(self) -> None:
        """Waits for all work on the card, other libraries' too."""
        with self._context:
            checked(cuda.cuCtxSynchronize(), "finish its work")


def _capability(target: Target) -> int:
    return int(target.architecture.removeprefix("sm_"))
