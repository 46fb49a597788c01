"""A batch's caches of keys and values, and its recurrent states."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.config import Architecture
from ostinato._generation.lane import Lane
from ostinato._generation.step_model import LENGTH_AXIS, Layout
from ostinato._runtime.tensor import DeviceTensor, Place

_LEAST_CAPACITY = 256


class Caches:
    """`tensors` is by input. They hold `length` tokens of each row, and have room for `capacity`."""

    def __init__(self, architecture: Architecture, layout: Layout, rows: int, place: Place, lane: Lane) -> None:
        self.length = self.capacity = 0
        self.tensors: dict[str, DeviceTensor] = {}
        self._architecture, self._layout, self._rows, self._place, self._lane = architecture, layout, rows, place, lane

    def grow(self, length: int) -> None:
        """Replaces the tensors with longer ones. What they hold is copied through the host."""
        self._lane.wait()
        capacity = min(max(1 << (length - 1).bit_length(), _LEAST_CAPACITY), self._architecture.context)
        tensors = dict(self.tensors)
        for name, cache in self._layout.caches.items():
            if cache.grows or name not in tensors:
                grown = tensors[name] = self._place.empty(cache.sized(self._rows, capacity), cache.dtype.numpy)
                grown.shape = cache.sized(self._rows, self.length)
                grown.growth = (LENGTH_AXIS, capacity) if cache.grows else None
                if self.length:
                    self._place.fill(grown, self._filled(name))
        self.tensors, self.capacity = tensors, capacity

    def rewind(self, length: int) -> None:
        """Keeps at most this many tokens. Caches that cannot go back start again."""
        if length < self.length:
            if length and self._layout.can_rewind and not self.is_rescaled_between(length, self.length):
                self.length = length
            else:
                self.clear()

    def clear(self) -> None:
        self.length = 0
        for tensor in self.tensors.values():
            if not tensor.growth:
                self._lane.write(tensor, np.zeros(tensor.shape, tensor.dtype))

    def is_rescaled_between(self, shorter: int, longer: int) -> bool:
        """LongRoPE turns all the keys by other angles once a text is long, so those that are cached become wrong."""
        return shorter <= self._architecture.rescaled_after < longer

    def read(self, output: str) -> Array | None:
        self._lane.wait()
        name = next((name for name, cache in self._layout.caches.items() if cache.output == output), None)
        return self._place.read(self._filled(name)) if name else None

    def _filled(self, name: str) -> DeviceTensor:
        return replace(self.tensors[name], shape=self._layout.caches[name].sized(self._rows, self.length))
