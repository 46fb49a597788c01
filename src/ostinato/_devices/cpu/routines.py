"""The device's own routines, which are written in LLVM IR."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from ostinato._devices.cpu.hardware import llvm_features
from ostinato._devices.cpu.linker import Library, link
from ostinato._devices.cpu.system import SYSTEM
from ostinato._errors import EPFail
from ostinato._locks import new_lock


class Binaries(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, binary: bytes) -> None: ...


_cache: Binaries | None = None


def keep_routines_in(cache: Binaries) -> None:
    """They are loaded once for the process, so they use the cache of whichever session was opened last."""
    global _cache
    _cache = cache


class Routines:
    """Gives the address of each export. The code is compiled when the first is asked for, unless it was prepared."""

    def __init__(self, source: str, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        self._source, self._exports, self._imports = source, exports, imports
        self._key = hashlib.sha256(f"{SYSTEM} {llvm_features()} {source}".encode()).hexdigest()
        self._binary: bytes | None = None
        self._library: Library | None = None
        self._lock = new_lock()

    def prepare(self) -> None:
        """Compiles the code on another core, if the cache does not have it."""

        def compile_code() -> None:
            # A run reports the failure.
            with self._lock, suppress(EPFail):
                self._compiled()

        if not self._stored():
            with suppress(RuntimeError):
                threading.Thread(target=compile_code, name="ostinato-build").start()

    def __getitem__(self, name: str) -> int:
        with self._lock:
            if self._library is None:
                self._library = link(self._compiled(), self._exports, self._imports)
                # Native threads may still be running the code while the interpreter shuts down, so it is never freed.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))
            return self._library.exports[name]

    def _stored(self) -> bytes | None:
        if self._binary is None and _cache and (cached := _cache.get(self._key)):
            self._binary = cached
        return self._binary

    def _compiled(self) -> bytes:
        if (binary := self._stored()) is None:
            binary = self._binary = _compile(self._source)
            if _cache:
                _cache.put(self._key, binary)
        return binary


def _compile(source: str) -> bytes:
    try:
        import llvmlite.binding as llvm
    except (ImportError, OSError) as error:
        raise EPFail(f"llvmlite could not be loaded: {error}") from error
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    family = llvm.Target.from_triple(llvm.get_process_triple() + "-elf" * (SYSTEM == "windows"))
    machine = family.create_target_machine(features=llvm_features(), opt=2, reloc="pic", codemodel="small")
    return machine.emit_object(llvm.parse_assembly(source, llvm.create_context()))
