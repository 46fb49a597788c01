"""A folder of containers, of bounded size. Any failure in it counts as a cache miss, not as an error."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from ostinato._errors import InvalidGraph
from ostinato._log import Log
from ostinato._onnx.files import OpenFile
from ostinato._storage.atomic import write_privately
from ostinato._storage.container import Blobs, joined, pack, unpack
from ostinato._storage.file_lock import file_lock

MAX_BYTES = 10 << 30

_BLOCK = 4096
_HOUR = 3600
# The folder may be one that has other things in it, so only files that are named like ours are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{32}\.ostinato")
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.part|[0-9a-f]{32}\.ostinato\.lock")

_unwritable: set[Path] = set()


def key_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class Cache:
    """Entries are replaced whole and never edited, so processes read and write them without locks.

    They hold machine code and weights. So only their writer can read them, and neither an entry nor a folder is used if
    another user could have written to it.
    """

    def __init__(self, folder: Path | None, max_bytes: int = MAX_BYTES, log: Log | None = None) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self.log = log or Log()

    @staticmethod
    def of_user(log: Log | None = None) -> Cache:
        if os.environ.get("OSTINATO_NO_CACHE") == "1":
            return Cache(None, log=log)
        try:
            folder = Path(os.environ.get("OSTINATO_CACHE_DIR") or _user_folder() / "ostinato").absolute()
        except (RuntimeError, OSError):
            return Cache(None, log=log)
        if _is_exposed(folder):
            warnings.warn(
                f"The cache in {folder} is not used, since other users could put machine code there. Make the folder "
                "yours and run `chmod go-w` on it, or set OSTINATO_CACHE_DIR to a new folder, which may be inside it.",
                stacklevel=1,
            )
            return Cache(None, log=log)
        return Cache(folder, log=log)

    @property
    def is_on(self) -> bool:
        return self._folder is not None

    @property
    def folder(self) -> Path | None:
        return self._folder

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """The most recently used first."""
        return _entries(self._folder) if self._folder and self._folder.is_dir() else []

    def clear(self) -> None:
        """Sessions that have an entry open keep its contents."""
        for path, _ in self.entries():
            path.unlink(missing_ok=True)
        if self._folder and self._folder.is_dir():
            _delete_leftovers(self._folder)

    def lock(self, key: str) -> AbstractContextManager[None]:
        """Held while making an entry, so that others wait for it and do not make it too."""
        if self._folder is None or _is_exposed(self._folder):
            return nullcontext()
        path = self._folder / f"{key}.ostinato.lock"
        return file_lock(path, lambda: self.log.info("waiting for another session, which is compiling the same"))

    def has(self, key: str) -> bool:
        return self._folder is not None and os.path.exists(f"{self._folder}/{key}.ostinato")

    def get(self, key: str) -> Blobs | None:
        if self._folder is None or _is_exposed(self._folder):
            return None
        path = self._folder / f"{key}.ostinato"
        try:
            file = _open_entry(path)
            blobs = unpack(file.data)
        except (OSError, InvalidGraph):
            return None
        if blobs.get("key") != memoryview(key.encode()):
            return None
        if time.time() - file.stamp.modified / 1e9 > _HOUR:
            with suppress(OSError):
                os.utime(path)
        return blobs

    def put(self, key: str, blobs: Blobs, confirm: Callable[[], None] = lambda: None) -> Blobs:
        """Returns a copy of the blobs: mapped from the new entry or, if that could not be written, in memory.

        `confirm` is called between taking the checksum and writing, and may raise.
        """
        parts = pack({**blobs, "key": memoryview(key.encode())})
        confirm()
        if path := self._write(key, parts):
            # Another process may have replaced the entry already.
            with suppress(OSError, InvalidGraph):
                if (data := _open_entry(path).data)[: len(parts[0])] == parts[0]:
                    return unpack(data)
        return unpack(joined(parts))

    def add(self, key: str, blobs: Blobs) -> None:
        """As `put`, for a caller that needs no copy."""
        self._write(key, pack({**blobs, "key": memoryview(key.encode())}))

    def _write(self, key: str, parts: Sequence[memoryview]) -> Path | None:
        size = sum(map(len, parts))
        if self._folder and size <= self._max_bytes and not _is_exposed(self._folder):
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                self._make_room(self._folder, size)
                write_privately(path := self._folder / f"{key}.ostinato", parts)
                return path
            except OSError as error:
                self._warn_once(self._folder, error)
        return None

    def _warn_once(self, folder: Path, error: OSError) -> None:
        if folder not in _unwritable:
            _unwritable.add(folder)
            self.log.warning(
                f"the cache in {folder} cannot be written ({error.strerror}), so each start compiles again. "
                "Set OSTINATO_CACHE_DIR to a folder that can, or load a precompiled engine."
            )

    def _make_room(self, folder: Path, size: int) -> None:
        """Listing the folder is slow, so a tally file counts the blocks written since the last time, a byte each."""
        slack = self._max_bytes // 64
        with (folder / "ostinato.tally").open("ab") as tally:
            if tally.tell() * _BLOCK + size <= slack:
                tally.write(bytes(-(-size // _BLOCK)))
                return
            tally.truncate(0)
        if evicted := _trim(folder, self._max_bytes - slack - size):
            self.log.info(f"evicted {evicted} entries from the cache in {folder}, which is full")


def _open_entry(path: Path) -> OpenFile:
    """It is the open file that is checked, since whoever can write to a folder further up could swap this one."""
    file = OpenFile(path)
    if _others_can_write(file.status):
        raise PermissionError(path)
    return file


def _is_exposed(folder: Path) -> bool:
    with suppress(OSError):
        return _others_can_write(folder.stat())
    return False


def _others_can_write(status: os.stat_result) -> bool:
    """Windows has access lists in the place of modes, and those of a user's own folders let nobody else in."""
    if sys.platform == "win32":
        return False
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    entries = []
    for entry in list(os.scandir(folder)):
        with suppress(OSError):
            if _ENTRY.fullmatch(entry.name):
                entries.append((Path(entry), entry.stat()))
    return sorted(entries, key=lambda entry: entry[1].st_mtime_ns, reverse=True)


def _delete_leftovers(folder: Path) -> None:
    """Those of writers that were killed."""
    for entry in list(os.scandir(folder)):
        with suppress(OSError):
            if _TEMPORARY.fullmatch(entry.name) and time.time() - entry.stat().st_mtime > _HOUR:
                os.unlink(entry)


def _trim(folder: Path, most: int) -> int:
    """Deletes the least recently used entries, and returns how many."""
    _delete_leftovers(folder)
    kept = evicted = 0
    for path, status in _entries(folder):
        kept += max(status.st_size, _BLOCK)
        if kept > most:
            with suppress(OSError):
                path.unlink()
                evicted += 1
    return evicted


def _user_folder() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
    default = "Library/Caches" if sys.platform == "darwin" else ".cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / default)
