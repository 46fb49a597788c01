"""Compiles LLVM IR to object code. The IR is already optimised, so only LLVM's code generator runs."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from ostinato._codegen.llvm.architectures import architecture_of, triple_of
from ostinato._errors import EPFail
from ostinato._locks import new_llvm_lock
from ostinato._plan.plan import Program, Target

IS_PARALLEL = True


def new_builder(target: Target) -> Callable[[Program], bytes]:
    return _Builder(target)


class _Builder:
    """For one thread. LLVM is safe on several, as long as they share no context and no target machine.

    It calls LLVM outside the one lock under which llvmlite makes every call.
    """

    def __init__(self, target: Target) -> None:
        self._lock = new_llvm_lock()
        self._machine, self._context = _target_machine(target), llvm.create_context()
        self._header = f'target triple = "{self._machine.triple}" target datalayout = "{self._machine.target_data}" '

    def __call__(self, program: Program) -> bytes:
        message = ctypes.c_char_p()
        with self._lock:
            binary = self._compile((self._header + program.source).encode(), ctypes.byref(message))
            reason = (message.value or b"").decode(errors="replace")
            _brief("DisposeString")(message)
        if binary is None:
            raise EPFail(f"LLVM rejected kernel {program.name!r}: {reason}")
        return binary

    def _compile(self, source: bytes, message: object) -> bytes | None:
        if not (module := _lengthy("ParseAssembly")(self._context, source, message)):
            return None
        try:
            if _brief("VerifyModule")(module, message):
                return None
            buffer = _lengthy("TargetMachineEmitToMemory")(self._machine, module, 1, message)
        finally:
            _brief("DisposeModule")(module)
        if not buffer:
            return None
        try:
            return ctypes.string_at(_brief("GetBufferStart")(buffer), _brief("GetBufferSize")(buffer))
        finally:
            _brief("DisposeMemoryBuffer")(buffer)


def _lengthy(name: str) -> Any:
    """A function of llvmlite's library, which releases the GIL."""
    return getattr(ffi.lib, f"LLVMPY_{name}")._cfn


@cache
def _brief(name: str) -> Callable[..., Any]:
    """One that keeps the GIL. While the compiler runs, getting that back takes 5 ms."""
    function = _lengthy(name)
    return ctypes.PYFUNCTYPE(function.restype, *function.argtypes or ())(
        ctypes.cast(function, ctypes.c_void_p).value or 0
    )


def _target_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture = architecture_of(target)
    family = llvm.Target.from_triple(triple_of(target))
    return family.create_target_machine(
        architecture.processor, architecture.features, opt=2, reloc="pic", codemodel="small"
    )
