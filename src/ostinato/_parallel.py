"""Spreads work that releases the GIL over threads: hashing, and copying large arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from ostinato._dtypes import Array
from ostinato._processors import usable_processors

Item = TypeVar("Item")
Result = TypeVar("Result")

# More would only contend for memory.
_MOST_THREADS = 16
# A block of a copy, and its source, stay in the second-level cache.
_BLOCK_BYTES = 128 << 10
_TASK_BYTES = 16 << 20


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The caller's thread takes its share, and all of it where no thread can start."""
    if len(items) <= 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    waiting = iter(range(len(items)))

    def work() -> None:
        try:
            for index in waiting:
                if not errors:
                    results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    threads = []
    with suppress(RuntimeError):
        for _ in range(min(len(items), usable_processors(), _MOST_THREADS) - 1):
            (thread := threading.Thread(target=work)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results


def copy(destination: Array, source: Array) -> None:
    """As `destination[...] = source`, in blocks. NumPy would miss the cache at each element of a large transpose."""
    if destination.nbytes <= _BLOCK_BYTES or np.may_share_memory(destination, source):
        destination[...] = source
        return

    def task(part: tuple[Array, Array]) -> None:
        for to, block in _halved(*part, _BLOCK_BYTES):
            # Rows that lie a power of two apart would evict each other, so the block is made compact first.
            to[...] = block.copy("K")

    parallel_map(task, _halved(destination, np.broadcast_to(source, destination.shape), _TASK_BYTES))


def _halved(destination: Array, source: Array, most_bytes: int) -> list[tuple[Array, Array]]:
    """Cuts the axis whose span in memory is greatest, in whichever array it is the more compact."""
    if destination.nbytes <= most_bytes:
        return [(destination, source)]
    spans = [
        (size > 1) * size * min(abs(to), abs(step) or abs(to))
        for size, to, step in zip(destination.shape, destination.strides, source.strides)
    ]
    axis = spans.index(max(spans))
    middle, before = destination.shape[axis] // 2, (slice(None),) * axis
    halves = (*before, slice(middle)), (*before, slice(middle, None))
    return [part for half in halves for part in _halved(destination[half], source[half], most_bytes)]
