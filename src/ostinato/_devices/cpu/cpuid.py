"""An x86-64 processor's name and features, from its CPUID instruction."""

from __future__ import annotations

import ctypes

from ostinato._devices.cpu.pages import Pages

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID, _XGETBV = "0fa2", "0f01d0"
# A function that runs one of the two instructions on the four registers that rcx points to.
_FUNCTION = (
    "53 4989c8"  # push rbx; mov r8, rcx
    "418b00 418b4808"  # mov eax, [r8]; mov ecx, [r8 + 8]
    "{}"
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx; mov [r8 + 12], edx
    "5b c3"  # pop rbx; ret
)

_EXTENDED = 0x8000_0000
_HAS_XGETBV = 1 << 27
# The registers that the system must save between threads, as bits of XCR0.
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x6_0000
# By the registers that they need, the leaf, the subleaf and the register of the answer: LLVM's names and their bits.
_FEATURES = {
    (0, 1, 0, _EDX): {"sse2": 26},
    (0, 1, 0, _ECX): {"sse4.2": 20, "movbe": 22, "popcnt": 23},
    (0, 7, 0, _EBX): {"bmi": 3, "bmi2": 8},
    (0, _EXTENDED + 1, 0, _ECX): {"lzcnt": 5},
    (_YMM, 1, 0, _ECX): {"fma": 12, "avx": 28, "f16c": 29},
    (_YMM, 7, 0, _EBX): {"avx2": 5},
    (_YMM, 7, 1, _EAX): {"avxvnni": 4},
    (_ZMM, 7, 0, _EBX): {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (_ZMM, 7, 0, _ECX): {"avx512vnni": 11},
    (_TILES, 7, 0, _EDX): {"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25},
}


def identify() -> tuple[str, frozenset[str]]:
    saved = _run(_XGETBV, 0, 0)[_EAX] if _leaf(1)[_ECX] & _HAS_XGETBV else 0
    features = frozenset(
        name
        for (needed, leaf, subleaf, register), bits in _FEATURES.items()
        if saved & needed == needed and (answer := _leaf(leaf, subleaf)[register])
        for name, bit in bits.items()
        if answer >> bit & 1
    )
    brand = b"".join(word.to_bytes(4, "little") for part in (2, 3, 4) for word in _leaf(_EXTENDED + part))
    return " ".join(brand.partition(b"\0")[0].decode(errors="replace").split()), features


def _leaf(leaf: int, subleaf: int = 0) -> list[int]:
    """Past the last leaf, a processor may answer with that of another."""
    last = _run(_CPUID, leaf & _EXTENDED, 0)[_EAX]
    return _run(_CPUID, leaf, subleaf) if leaf <= last else [0] * 4


def _run(instruction: str, eax: int, ecx: int) -> list[int]:
    code, registers = bytes.fromhex(_FUNCTION.format(instruction)), (ctypes.c_uint32 * 4)(eax, 0, ecx, 0)
    (pages := Pages(len(code))).seal(code)
    # rcx is the first argument on Windows, and the fourth elsewhere.
    ctypes.CFUNCTYPE(None)(pages.address)(registers, None, None, registers)
    return list(registers)
