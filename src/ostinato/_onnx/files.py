"""Files that are held open, and the rules for those that a model names."""

from __future__ import annotations

import mmap
import os
import stat
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ostinato._errors import InvalidGraph, NoSuchFile, OstinatoError
from ostinato._lazy import cached_property

IN_MEMORY = "the model given as bytes"

# A smaller file is read whole, so a model with a file for each tensor does not run out of descriptors.
_WORTH_MAPPING = 1 << 20
_SECOND = 10**9
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


class Stamp(NamedTuple):
    """A file's identity, size and times, in nanoseconds."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(status: os.stat_result) -> Stamp:
        return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """Whether a later write() must change the stamp. One in the same tick of the file system's clock may not."""
        is_coarse = self.modified % _SECOND == 0 and self.changed % _SECOND == 0
        tick = 2 * _SECOND if is_coarse else _SECOND // 20
        now = time.time_ns()
        return min(abs(now - self.changed), abs(now - self.modified)) > tick


class OpenFile:
    """Stays readable after its name is deleted or given to another file. Opening may raise OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a pipe waits for a writer.
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0))
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self.status = status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "It is a folder" if stat.S_ISDIR(status.st_mode) else "It is not a regular file")
        self.stamp = Stamp.of(status)
        self.is_mapped = status.st_size >= _WORTH_MAPPING
        if not self.is_mapped:
            with open(self._descriptor, "rb", closefd=False) as file:
                self.data = memoryview(file.read())
            self._close()

    @cached_property
    def data(self) -> memoryview:
        return memoryview(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))

    def unmap(self) -> None:
        """The pages go when the last view of them does. `data` maps the file again."""
        if self.is_mapped:
            vars(self).pop("data", None)

    def restamp(self) -> Stamp:
        """The stamp of what `data` shows now: a mapping shows whatever is written to its file."""
        return Stamp.of(os.fstat(self._descriptor)) if self.is_mapped else self.stamp


def open_file(path: Path, what: str) -> OpenFile:
    try:
        return OpenFile(path)
    except (OSError, ValueError) as error:
        raise NoSuchFile(f"cannot open {what} {path}: {getattr(error, 'strerror', error)}.") from None


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says in each error which file was being loaded."""
    try:
        yield
    except OstinatoError as error:
        raise type(error)(f"cannot load {name}: {error}") from None


class Folder:
    """Where a model's external data and engine files must be. Each file is opened once.

    The Hugging Face cache makes a model and its data links into one other folder. So a link may also lead into the
    folders that the model's own links lead to.
    """

    def __init__(self, path: Path | None, model: Path | None = None) -> None:
        self._path = None if path is None else path.absolute()
        self._roots = [Path(os.path.realpath(path))] if path else []
        self._roots += list(_linked_folders(model)) if model else []
        self.files: dict[str, OpenFile] = {}

    def open(self, location: str, what: str = "the external data file") -> OpenFile:
        if location not in self.files:
            self.files[location] = open_file(self._find(location, what), what)
        return self.files[location]

    def _find(self, location: str, what: str) -> Path:
        if self._path is None:
            raise InvalidGraph(
                f"{what} {location!r} cannot be found, because the model was given as bytes. Pass the model's path."
            )
        # Windows' rules know both separators and drives, so a location is refused on every system alike.
        if not location or "\0" in location or PureWindowsPath(location).anchor:
            raise InvalidGraph(f"{what} {location!r} is not a relative path. Save the model with the file beside it.")
        path = self._path / location
        climbs = os.path.normpath(location.replace("\\", "/")).split(os.sep)[0] == os.pardir
        if climbs or not any(map(Path(os.path.realpath(path)).is_relative_to, self._roots)):
            raise InvalidGraph(
                f"{what} {location!r} leaves the model's folder. Save the model with the file beside it."
            )
        return path


def _linked_folders(model: Path) -> Iterator[Path]:
    """The Hub's client links a file into its repository's `blobs`, and may link it on into those that all share."""
    yield Path(os.path.realpath(model)).parent
    if os.path.islink(model):
        own = Path(os.path.realpath((model.parent / model.readlink()).parent))
        shared = own.parent.parent / "blobs"
        if own.name == "blobs" and os.path.exists(shared / _SHARED_BLOBS_MARKER):
            yield from (own, Path(os.path.realpath(shared)))
