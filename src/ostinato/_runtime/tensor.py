"""Tensors that stay on a device between runs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Device, Queue
from ostinato._dtypes import Array
from ostinato._errors import out_of_memory
from ostinato._lazy import cached_property
from ostinato._locks import new_lock
from ostinato._plan.plan import Slot


class PendingWork(Protocol):
    """Work that a run has left on the device."""

    def wait(self) -> None: ...


class Place:
    """A device, with a queue for the copies that are no part of a run."""

    def __init__(self, device: Device[Any, Any, Any]) -> None:
        self.device = device
        self.kind = device.description.target.device
        self.index = device.description.index
        self._lock = new_lock()

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}"

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceTensor:
        memory = self.device.allocate(math.prod(shape) * dtype.itemsize, Slot("scratch"))
        return DeviceTensor(self, memory, shape, dtype)

    def fill(self, tensor: DeviceTensor, source: Array | DeviceTensor) -> None:
        if not tensor.nbytes:
            return
        tensor.settle()
        if isinstance(source, DeviceTensor):
            source.settle()
        with self._lock:
            if isinstance(source, DeviceTensor) and source.is_dense and tensor.is_dense:
                self._queue.copy(source.memory, tensor.memory, tensor.nbytes)
            else:
                self._queue.write(tensor.memory, source := tensor.padded(on_host(source)))
            self._queue.finish()

    def read(self, tensor: DeviceTensor) -> Array:
        tensor.settle()
        try:
            array = np.empty(tensor.shape if tensor.is_dense else tensor.padded_shape, tensor.dtype)
            if array.size:
                with self._lock:
                    self._queue.read(tensor.memory, array)
                    self._queue.finish()
            return array if tensor.is_dense else array[tuple(map(slice, tensor.shape))].copy()
        except MemoryError as error:
            raise out_of_memory(error) from error

    @cached_property
    def _queue(self) -> Queue[Any, Any, Any]:
        return self.device.queue()


@dataclass(eq=False)
class DeviceTensor:
    """Row-major. With `growth`, an axis and its capacity, it is laid out as if that axis were full.

    Kernels can use its memory only if that `is_aligned` as the device's own is. `used_by` is a weak reference to the
    work of a run that did not wait, and may still read or write it.
    """

    place: Place
    memory: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    growth: tuple[int, int] | None = None
    is_aligned: bool = True
    used_by: Callable[[], PendingWork | None] | None = None

    def settle(self) -> None:
        """Waits for the runs that use it, and raises if one has failed."""
        if self.used_by and (queued := self.used_by()):
            queued.wait()

    @property
    def span(self) -> tuple[int, int]:
        """The addresses that it lies between. They are 0 on a device that has none."""
        start = getattr(self.memory, "address", 0)
        return start, start and start + math.prod(self.padded_shape) * self.dtype.itemsize

    @cached_property
    def location(self) -> tuple[object, ...]:
        """With its shape and type, all that a run needs to know of it."""
        return self.place, self.span[0], self.growth, self.is_aligned

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return resized(self.shape, *self.growth) if self.growth else self.shape

    @property
    def is_dense(self) -> bool:
        return self.growth is None or self.shape == self.padded_shape or math.prod(self.shape[: self.growth[0]]) <= 1

    def padded(self, array: Array) -> Array:
        """As many elements as this tensor has, in its layout."""
        if self.is_dense:
            return np.ascontiguousarray(array)
        spaced = np.zeros(self.padded_shape, self.dtype)
        spaced[tuple(map(slice, self.shape))] = array.reshape(self.shape)
        return spaced

    def can_hold(self, shape: tuple[int, ...]) -> bool:
        if self.growth is None or len(shape) != len(self.shape):
            return shape == self.shape
        axis, capacity = self.growth
        return shape[axis] <= capacity and resized(shape, axis, 0) == resized(self.shape, axis, 0)


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def on_host(value: Any) -> Any:
    return value.place.read(value) if isinstance(value, DeviceTensor) else value
