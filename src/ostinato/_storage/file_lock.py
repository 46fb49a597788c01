"""A lock between processes, which the system releases if its holder dies.

It only spares work, so whoever cannot have it goes ahead without: in a folder that cannot be written, or after a long
wait for a holder that has been suspended.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from ostinato._locks import after_fork

_MOST_SECONDS = 600
_POLL_SECONDS = 0.02

_files: WeakSet[FileIO] = WeakSet()


@contextmanager
def file_lock(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    file, deadline = None, time.monotonic() + _MOST_SECONDS
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if (file := _try_lock(path)) is None:
            on_wait()
        while file is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            file = _try_lock(path)
    try:
        yield
    finally:
        if file and not file.closed:
            _release(file, path)


def _try_lock(path: Path) -> FileIO | None:
    file = FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600), "w")
    _files.add(file)
    is_held = False
    try:
        is_held = _acquire(file, path)
    finally:
        if not is_held:
            file.close()
    return file if is_held else None


if sys.platform == "win32":
    import msvcrt

    def _acquire(file: FileIO, path: Path) -> bool:
        with suppress(PermissionError):
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            return True
        return False

    def _release(file: FileIO, path: Path) -> None:
        """Windows deletes no file that is open, so if there is a next holder, the file is left to it."""
        file.close()
        with suppress(OSError):
            path.unlink()

else:

    def _acquire(file: FileIO, path: Path) -> bool:
        # Imported here since the browser's Python loads this module too, and takes no lock.
        import fcntl

        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have deleted the file since it was opened.
            return os.path.samestat(os.fstat(file.fileno()), path.stat())
        return False

    def _release(file: FileIO, path: Path) -> None:
        with file, suppress(OSError):
            path.unlink()


@after_fork
def _close_in_child() -> None:
    """A child's copy of a descriptor would keep the lock after its parent had died."""
    for file in list(_files):
        file.close()
