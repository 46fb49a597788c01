"""Makes `fork` safe. The child has only the thread that forked, so a lock that another held would never be released.

Ostinato's own locks are reopened in the child. LLVM and the import system leave their state half changed under theirs,
so the parent waits for those.
"""

import _imp
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

# An import may be waiting for the thread that forks.
_MOST_SECONDS_FOR_IMPORTS = 20

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork = threading.local()

_llvm_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_listing_llvm_locks = threading.RLock()


def new_lock() -> "threading.RLock":
    """A lock that a forked child finds open, whichever thread held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def new_llvm_lock() -> "threading.RLock":
    """A lock that a fork waits for. A thread holds its own while it runs LLVM outside llvmlite's lock."""
    with _listing_llvm_locks:
        _llvm_locks.add(lock := threading.RLock())
    return lock


def after_fork(function: Callable[[], None]) -> Callable[[], None]:
    """Has each forked child call a function."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


def _before_fork() -> None:
    held = _held_for_fork.stack = ExitStack()
    _hold_imports()
    held.callback(_imp.release_lock)
    held.enter_context(_listing_llvm_locks)
    for lock in list(_llvm_locks):
        held.enter_context(lock)
    # llvmlite makes every call into LLVM under one lock.
    if llvm := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        held.enter_context(llvm._lock)


def _release_held() -> None:
    if held := vars(_held_for_fork).pop("stack", None):
        held.close()


def _hold_imports() -> None:
    """Waits for the imports that Ostinato has begun on other threads. It takes the lock that a new one needs."""
    deadline = time.monotonic() + _MOST_SECONDS_FOR_IMPORTS
    while True:
        _imp.acquire_lock()
        others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
        if not any(map(_is_in_our_import, others)) or time.monotonic() > deadline:
            return
        _imp.release_lock()
        time.sleep(0.001)


def _is_in_our_import(innermost: FrameType) -> bool:
    is_importing = False
    for frame, _ in traceback.walk_stack(innermost):
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        if is_importing and str(frame.f_globals.get("__name__")).partition(".")[0] == "ostinato":
            return True
    return False


def _reopen_locks() -> None:
    _release_held()
    for lock in _locks:
        lock._at_fork_reinit()


if hasattr(os, "register_at_fork") and sys.platform != "emscripten":
    # Its hooks, and those of logging, take locks that an import may need. The hook that is registered last runs first.
    import concurrent.futures.thread  # noqa: F401

    os.register_at_fork(before=_before_fork, after_in_parent=_release_held, after_in_child=_reopen_locks)
