"""Kernels' binaries in the disk cache. Each is an entry of its own, so models that have a kernel in common share it."""

from __future__ import annotations

from ostinato._plan.plan import Target
from ostinato._storage.cache import Cache, key_of
from ostinato._storage.fingerprints import toolchain


class BinaryCache:
    """For one target, by the programs' keys."""

    def __init__(self, target: Target, cache: Cache) -> None:
        self._target, self._cache = target, cache

    def has(self, key: str) -> bool:
        """A quick look, which takes a damaged entry for a sound one."""
        return self._cache.is_on and self._cache.has(self._entry(key))

    def get(self, key: str) -> bytes | None:
        entry = self._cache.get(self._entry(key)) if self._cache.is_on else None
        return bytes(entry["binary"]) if entry else None

    def put(self, key: str, binary: bytes) -> None:
        if self._cache.is_on:
            self._cache.add(self._entry(key), {"binary": memoryview(binary)})

    def _entry(self, key: str) -> str:
        return key_of("binary", toolchain(self._target.device), self._target, key)
