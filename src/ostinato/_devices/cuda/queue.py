"""The queue of a card: a stream, with the pinned memory that its copies go through."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from ostinato._devices.cuda.deferred_reads import DeferredReads
from ostinato._devices.cuda.graph import Capacity, Graph
from ostinato._devices.cuda.kernels import Kernel, launch_each
from ostinato._devices.cuda.memory import Memory, pinned_outputs
from ostinato._devices.cuda.staging import Staging
from ostinato._devices.cuda.stream import Stream
from ostinato._devices.device import Work, address_of
from ostinato._dtypes import Array
from ostinato._errors import EPFail

_LEAST_PINNED_BYTES = 256 << 10


class CudaQueue:
    """Kernels and copies within the card go on `launches`, if that is given, and nothing here waits for it."""

    def __init__(
        self, stream: Stream, overlapping: Capacity | None, threads: int, launches: Stream | None = None
    ) -> None:
        self.redirects: dict[int, int] = {}
        self._stream, self._launches = stream, launches or stream
        self._overlapping = overlapping
        self._staging = Staging(stream, threads)
        self._outputs = pinned_outputs(stream.context)
        self._may_use_mapped = False
        self._deferred: DeferredReads | None = None

    def view(self, memory: Memory, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        host: Any = memory.host
        return None if host is None else np.ndarray(shape, dtype, host)

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if math.prod(shape) * dtype.itemsize > _LEAST_PINNED_BYTES:
            # The system may refuse to pin more, and an ordinary array is only slower.
            with suppress(EPFail):
                return self._outputs.empty(shape, dtype)
        return np.empty(shape, dtype)

    def write(self, memory: Memory, array: Array) -> None:
        if memory.host is None:
            self._staging.write(memory, array, self.finish)
            return
        if self._may_use_mapped:
            self.finish()
        memory.view(0, array)[...] = array

    def read(self, memory: Memory, array: Array) -> None:
        if memory.host is not None:
            self._staging.small_reads.append((array, memory, 0))
        elif self._outputs.owns(array):
            self._stream.copy(memory.address, address_of(array), array.nbytes)
        else:
            self._staging.read(memory, array, self.finish)

    def read_later(self, memory: Memory, array: Array) -> Callable[[], None]:
        self._deferred = self._deferred or DeferredReads(self._stream)
        self._deferred.wanted.append((memory, array))
        return self._deferred.deliver

    def copy(self, source: Memory, destination: Memory, nbytes: int) -> None:
        self._may_use_mapped = True
        self._launches.copy(source.address, destination.address, nbytes)

    def launch(self, work: Work[Memory, Kernel]) -> None:
        self._may_use_mapped = True
        with self._stream.context:
            launch_each(work, self._launches.handle, self.redirects)

    def record(self, work: Work[Memory, Kernel]) -> Graph:
        return Graph(self._stream.context, work, self._overlapping)

    def replay(self, record: Graph) -> None:
        if record.redirects != self.redirects:
            record.redirect(self.redirects)
        self._launches.call("launch a graph", cuda.cuGraphLaunch, record.executable)
        self._may_use_mapped = True

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        if self._staging.pieces:
            self._staging.deliver_pieces()
        if self._deferred and self._deferred.wanted:
            self._deferred.finish()
        else:
            self._stream.call("finish its work", cuda.cuStreamSynchronize)
        self._may_use_mapped = False
        self._staging.deliver_rest()
