"""Links code into this process, through LLVM's ORC."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from ostinato._devices.cpu.hardware import SYSTEM
from ostinato._errors import EPFail

_serial = itertools.count()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def link(code: bytes | str, exports: Sequence[str], imports: Mapping[str, int]) -> Any:
    """Links an object file, or IR text. The result maps exports to addresses, and unloads the code when it goes."""
    import llvmlite.binding as llvm

    library = llvm.JITLibraryBuilder().add_current_process()
    (library.add_ir if isinstance(code, str) else library.add_object_img)(code)
    for name in exports:
        library.export_symbol(name)
    for name, address in imports.items():
        library.import_symbol(name, address)
    try:
        with _lock:
            return library.link(_session(), f"library{next(_serial)}")
    except RuntimeError as error:
        raise EPFail(f"the code of {', '.join(exports)} could not be loaded: {error}") from error


@cache
def _session() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=SYSTEM != "windows", suppress_errors=True)
