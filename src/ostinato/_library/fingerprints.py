"""What the contents of files are known by."""

from __future__ import annotations

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from ostinato._errors import Fail
from ostinato._model.files import OpenFile
from ostinato._plan.cache import Cache, key_of
from ostinato._plan.pieces import hash_pieces

_BUILDERS = {"cpu": "llvmlite", "cuda": "triton"}


def digest(data: memoryview) -> str:
    return hashlib.sha256(hash_pieces(data, lambda piece: hashlib.sha256(piece).digest())).hexdigest()


class Watched:
    """A file that must go on having the fingerprint that it had when it was opened.

    A new stamp proves nothing, since deleting or touching a file changes its times too. It only calls for another look.
    """

    def __init__(self, file: OpenFile, take: Callable[[memoryview], str], known: str | None = None) -> None:
        self.file, self._take = file, take
        self.is_settled = file.stamp.is_settled()
        self._stamp = file.stamp
        self.fingerprint = take(file.data) if known is None else known

    def require_unchanged(self) -> None:
        stamp = self.file.restamp()
        if not self.file.is_mapped or (stamp == self._stamp and self.is_settled):
            return
        is_settled = stamp.is_settled()
        if stamp.size != self._stamp.size or self._take(self.file.data) != self.fingerprint:
            raise Fail(
                f"{self.file.path} was overwritten while a session was using it. Open a new session. To replace a "
                "file that is in use, write it under another name and rename it."
            )
        self._stamp, self.is_settled = stamp, is_settled


def digested(file: OpenFile, cache: Cache) -> Watched:
    """Hashing is slow, so the cache remembers a large file's digest by its stamp."""
    if not file.is_mapped:
        return Watched(file, digest)
    key = key_of("digest", str(file.path.absolute()), file.stamp)
    entry = cache.get(key)
    watched = Watched(file, digest, entry["digest"].hex() if entry else None)
    if not entry and watched.is_settled and file.restamp() == file.stamp:
        cache.put(key, {"digest": memoryview(bytes.fromhex(watched.fingerprint))})
    return watched


@cache
def toolchain(device: str) -> str:
    """Changes with this package's source and with the version of what builds a device's kernels. It imports neither."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    builder = importlib.util.find_spec(_BUILDERS[device]) if device in _BUILDERS else None
    if builder and builder.origin:
        files += filter(Path.exists, (Path(builder.origin), Path(builder.origin).with_name("_version.py")))
    contents = hashlib.sha256(b"\0".join(map(Path.read_bytes, files)))
    return key_of(contents.hexdigest(), np.__version__, sys.platform)
