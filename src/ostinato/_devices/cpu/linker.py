"""Links object files into this process. Loading LLVM for that would take a fifth of a warm start."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cache

from ostinato._dataclasses import dataclass
from ostinato._devices.cpu import orc
from ostinato._devices.cpu.elf import Image, read_image
from ostinato._devices.cpu.pages import Pages
from ostinato._devices.cpu.relocations import ABIS, Site
from ostinato._devices.cpu.system import FAMILY, SYSTEM
from ostinato._errors import EPFail

# An imported symbol's stub, and then its entry of the global offset table.
_IMPORT = struct.Struct("<8sQ")
_TABLE = "_GLOBAL_OFFSET_TABLE_"
_WINDOWS_LIBRARIES = "ucrtbase", "kernel32", "ntdll"


@dataclass(frozen=True, eq=False)
class Library:
    """The code stays loaded as long as its `memory` lives. Its global variables are read-only."""

    exports: Mapping[str, int]
    memory: object


def link(binary: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> Library:
    """The symbols that are not among the `imports` are the C library's."""
    try:
        if SYSTEM == "macos":
            return Library(*orc.link(binary, exports, imports))
        return _load(read_image(binary), exports, imports)
    except (LookupError, OSError, RuntimeError, ValueError, struct.error) as error:
        raise EPFail(f"the code of {', '.join(exports)} could not be loaded: {error}") from error


def _load(image: Image, exports: Sequence[str], imports: Mapping[str, int]) -> Library:
    """The imports take whole pages before the image, which so keeps its alignment."""
    abi = ABIS[FAMILY]
    needed = [name for name, place in image.symbols if place is None and name not in ("", _TABLE)]
    found = {name: imports.get(name) or _of_system(name) for name in needed}
    contents = bytearray().join(_IMPORT.pack(abi.stub, address) for address in found.values())
    contents += bytes(-len(contents) % 4096)
    pages = Pages(len(contents) + image.size)
    table, base = pages.address, pages.address + len(contents)
    contents += image.contents
    for place, kind, number, addend in image.relocations:
        if kind not in abi.relocations:
            raise ValueError(f"it has a relocation of the unknown type {kind}")
        name, definition = image.symbols[number]
        if name in found:
            stub = table + _IMPORT.size * needed.index(name)
            site = Site(base + place, found[name], addend, table, stub + len(abi.stub), stub)
        else:
            symbol = table if definition is None else base + definition
            site = Site(base + place, symbol, addend, table, 0, symbol)
        for field in abi.relocations[kind](site):
            _patch(contents, site.place - table, *field)
    pages.seal(bytes(contents))
    defined = {name: base + place for name, place in image.symbols if place is not None}
    return Library({name: defined[name] for name in exports}, pages)


def _patch(contents: bytearray, start: int, value: int, bits: int, first_bit: int) -> None:
    size, mask = max(bits // 8, 4), ((1 << bits) - 1) << first_bit
    word = int.from_bytes(contents[start : start + size], "little")
    contents[start : start + size] = (word & ~mask | value << first_bit & mask).to_bytes(size, "little")


@cache
def _of_system(name: str) -> int:
    for library in _WINDOWS_LIBRARIES if SYSTEM == "windows" else (None,):
        try:
            return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
        except AttributeError:
            continue
    raise LookupError(f"the system has no function {name!r}")
