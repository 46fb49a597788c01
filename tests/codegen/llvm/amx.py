"""AMX in NumPy, so that its kernels are tested on processors that lack it."""

import ctypes
import dataclasses
from threading import get_ident

import numpy as np

from ostinato._codegen.backend import build
from ostinato._devices.cpu.device import Loaded
from ostinato._devices.cpu.linker import link
from ostinato._dtypes import DType
from ostinato._ir.operators import widen
from tests.codegen.llvm.conftest import FencedDevice

# By thread. A `threading.local` would not last from one callback to the next on the threads of the pool.
_units = {}
_BYTE, _WORD = ctypes.c_uint8, ctypes.c_uint64


def _lines(address, stride):
    return [np.ctypeslib.as_array((_BYTE * 64).from_address(address + i * stride)) for i in range(16)]


def _begin(address):
    _units[get_ident()] = np.zeros((8, 16, 64), np.uint8)


def _load(tile, address, stride):
    _units[get_ident()][tile] = _lines(address, stride)


def _store(tile, address, stride):
    for line, values in zip(_lines(address, stride), _units[get_ident()][tile]):
        line[:] = values


def _dot(left, right):
    @np.errstate(all="ignore")
    def add(c, a, b):
        columns = widen(_units[get_ident()][b], right).reshape(16, 16, -1).transpose(0, 2, 1).reshape(-1, 16)
        _units[get_ident()][c].view(left.compute.numpy)[...] += widen(_units[get_ident()][a], left) @ columns

    return add, _BYTE, _BYTE, _BYTE


_INSTRUCTIONS = {
    name: ctypes.CFUNCTYPE(None, *parameters)(function)
    for name, (function, *parameters) in {
        "ldtilecfg": (_begin, _WORD),
        "tilerelease": (lambda: _units.pop(get_ident()),),
        "tilezero": (lambda tile: _units[get_ident()][tile].fill(0), _BYTE),
        "tileloadd64": (_load, _BYTE, _WORD, _WORD),
        "tileloaddt164": (_load, _BYTE, _WORD, _WORD),
        "tilestored64": (_store, _BYTE, _WORD, _WORD),
        "tdpbusd": _dot(DType.uint8, DType.int8),
        "tdpbssd": _dot(DType.int8, DType.int8),
        "tdpbf16ps": _dot(DType.bfloat16, DType.bfloat16),
    }.items()
}


class EmulatingDevice(FencedDevice):
    """Builds each kernel again, with calls in the place of AMX's instructions."""

    def load(self, programs, binaries):
        (program,) = programs
        source, symbol = program.source, f"kernel_{program.name}"
        for name in _INSTRUCTIONS:
            source = source.replace(f"@llvm.x86.{name}(", f"@{name}(")
        (binary,) = build([dataclasses.replace(program, source=source)], self.description.target)
        imports = {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in _INSTRUCTIONS.items()}
        library = link(binary, [symbol], imports)
        return [Loaded(library.exports[symbol], library)]
