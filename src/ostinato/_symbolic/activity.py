"""What holds for the process while any thread compiles. No compile waits for another."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ostinato._locks import after_fork, new_lock
from ostinato._symbolic.memo import clear_memos

# A compile makes many objects that last and few cycles, so the garbage collector's passes would find little.
_ALLOCATIONS_PER_COLLECTION = 1_000_001

_compiles: set[object] = set()
_lock = new_lock()
_usual_allocations = 0


@contextmanager
def compiling() -> Iterator[None]:
    token = object()
    try:
        with _lock:
            _compiles.add(token)
            _collect_seldom()
        yield
    finally:
        with _lock:
            _compiles.discard(token)
            if not _compiles:
                clear_memos()
                _collect_as_usual()


def _collect_seldom() -> None:
    global _usual_allocations
    young, *older = gc.get_threshold()
    if 0 < young < _ALLOCATIONS_PER_COLLECTION:
        _usual_allocations = young
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, *older)


def _collect_as_usual() -> None:
    """A threshold that the program has set meanwhile stays."""
    young, *older = gc.get_threshold()
    if young == _ALLOCATIONS_PER_COLLECTION and _usual_allocations:
        gc.set_threshold(_usual_allocations, *older)


@after_fork
def _end_in_child() -> None:
    _compiles.clear()
    _collect_as_usual()
