"""Tensors that stay on a device between runs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ostinato._devices.device import Device, Queue
from ostinato._dtypes import Array
from ostinato._locks import new_lock
from ostinato._plan.plan import Slot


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
        if tensor.nbytes:
            with self._lock:
                if isinstance(source, DeviceTensor):
                    self._queue.copy(source.memory, tensor.memory, tensor.nbytes)
                else:
                    self._queue.write(tensor.memory, source := np.ascontiguousarray(source))
                self._queue.finish()

    def read(self, tensor: DeviceTensor) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        if array.size:
            with self._lock:
                self._queue.read(tensor.memory, array)
                self._queue.finish()
        return array

    @cached_property
    def _queue(self) -> Queue[Any, Any, Any]:
        return self.device.queue()


@dataclass(eq=False)
class DeviceTensor:
    """Dense and row-major. With `growth`, an axis and its greatest size, the memory has room for a longer shape."""

    place: Place
    memory: object
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    growth: tuple[int, int] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def can_hold(self, shape: tuple[int, ...]) -> bool:
        if self.growth is None or len(shape) != len(self.shape):
            return shape == self.shape
        axis, capacity = self.growth
        return shape[axis] <= capacity and resized(shape, axis, 0) == resized(self.shape, axis, 0)


def resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def on_host(value: Any) -> Any:
    return value.place.read(value) if isinstance(value, DeviceTensor) else value
