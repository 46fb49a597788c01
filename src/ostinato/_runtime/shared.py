"""State that the threads of a session share."""

import os
import threading
import weakref
from typing import Any, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


class Memo(dict[Key, Value]):
    """Results that can be computed again. It starts afresh when full, so neither a hit nor a miss needs a lock."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def remember(self, key: Key, value: Value) -> Value:
        """Returns the value that was remembered first."""
        if len(self) >= self._limit:
            self.clear()
        return self.setdefault(key, value)


def new_lock() -> "threading.RLock":
    """A lock that a forked child finds open, whichever thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _open_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_open_locks)
