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
    """A cache for this processor's target."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, binary: bytes) -> None: ...


class Routines:
    """Gives the address of each export. The code is compiled when the first is asked for, unless it was prepared."""

    def __init__(self, source: str, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        self._source, self._exports, self._imports = source, exports, imports
        self._is_prepared = False
        self._binary: bytes | None = None
        self._library: Library | None = None
        self._lock = new_lock()

    def prepare(self, cache: Binaries) -> None:
        """Takes the code from a cache, or else compiles it on another core and adds it there."""
        if self._is_prepared:
            return
        self._is_prepared, key = True, hashlib.sha256(self._source.encode()).hexdigest()

        def compile_and_add() -> None:
            # A run reports the failure.
            with self._lock, suppress(EPFail):
                cache.put(key, self._compiled())

        if binary := cache.get(key):
            self._binary = binary
        else:
            with suppress(RuntimeError):
                threading.Thread(target=compile_and_add, name="ostinato-build").start()

    def __getitem__(self, name: str) -> int:
        with self._lock:
            if self._library is None:
                self._library = link(self._compiled(), self._exports, self._imports)
                # Native threads may still be running the code while the interpreter shuts down, so it is never freed.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))
            return self._library.exports[name]

    def _compiled(self) -> bytes:
        self._binary = self._binary or _compile(self._source)
        return self._binary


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
