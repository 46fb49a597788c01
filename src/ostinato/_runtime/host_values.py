"""The values that a run has on the host, and how it fetches the others from the device."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ostinato._ir.instructions import HostOperand
from ostinato._plan.plan import DeviceOperand, Operand
from ostinato._runtime.aliasing import AliasedTensors
from ostinato._runtime.arena import Arena
from ostinato._runtime.formula import Values
from ostinato._runtime.tensor import on_host
from ostinato._symbolic.dim import evaluate


class HostValues:
    """A run's feeds, and the results of host calls that it `held`."""

    __slots__ = ("_aliased", "_feeds", "arena", "held")

    def __init__(self, arena: Arena, feeds: Mapping[str, Any], aliased: AliasedTensors | None = None) -> None:
        self.arena, self._feeds, self._aliased = arena, feeds, aliased
        self.held: dict[str, Any] = {}

    def named(self, name: str) -> Any:
        return self.held[name] if name in self.held else on_host(self._feeds[self.arena.fed[name]])

    def gather(self, operands: Sequence[Operand | None], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
        """The device is waited for only if it has one of the operands."""
        arena, gathered, is_remote = self.arena, [], False
        for operand, shape in zip(operands, shapes):
            if isinstance(operand, DeviceOperand):
                if (value := self._at_hand(operand, shape)) is None:
                    value = arena.read(arena.contents(operand.location), np.empty(shape, operand.dtype.numpy))
                    is_remote = True
                gathered.append(value)
            else:
                gathered.append(operand and self.named(operand.name))
        if is_remote:
            arena.synchronize()
        return gathered

    def _at_hand(self, operand: DeviceOperand, shape: tuple[int, ...]) -> Any:
        """A weight or an input, which the host has a copy of, and otherwise None."""
        if isinstance(operand.location, str):
            weight = self.arena.loader.compiled_model.weight(operand.location)
            return weight[: math.prod(shape) * operand.dtype.itemsize].view(operand.dtype.numpy).reshape(shape)
        if (name := self.arena.fed.get(operand.location)) is None:
            return None
        if self._aliased and name in self._aliased.tensors:
            self.arena.synchronize()
            return on_host(replace(self._aliased.tensors[name], shape=shape))
        feed = self._feeds.get(name)
        if not isinstance(feed, np.ndarray):
            return None
        return feed if feed.shape == shape else feed.ravel()[: math.prod(shape)].reshape(shape)


def shapes_of(operands: Sequence[Operand | None], values: Values) -> list[tuple[int, ...]]:
    """Only those on the device have their shapes worked out."""
    return [
        () if each is None or isinstance(each, HostOperand) else tuple([evaluate(size, values) for size in each.shape])
        for each in operands
    ]


def owned(value: Any) -> Any:
    """A host value that shares no array with an input, a weight or another output. Maps are made anew by each run."""
    if type(value) is list:
        return [*value] if value and type(value[0]) is dict else [owned(each) for each in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
