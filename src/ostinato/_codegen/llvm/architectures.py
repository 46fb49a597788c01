"""The supported CPU architectures, each described for vector lowering and for LLVM."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ostinato._codegen.vector.loops import Machine
from ostinato._dataclasses import dataclass
from ostinato._plan.plan import BFLOAT16, Target


@dataclass(frozen=True)
class Architecture:
    family: str
    processor: str
    machine: Machine
    features: str = ""


_AVX2 = Machine(
    32, 16, has_float16=True, has_masked_loads=True, has_pair_dot=True, byte_dot="small", has_nibble_dot=True
)
_NEON = Machine(16, 32, has_float16=True, has_pair_dot=True, pair_dot_registers=12)
_ARCHITECTURES = {
    "avx512": Architecture("x86_64", "x86-64-v4", replace(_AVX2, vector_bytes=64, registers=32, has_gather=True)),
    "avx2": Architecture("x86_64", "x86-64-v3", _AVX2),
    # Without fused multiply-add, products need registers of their own.
    "sse2": Architecture("x86_64", "x86-64", Machine(16, 14, has_pair_dot=True)),
    "neon": Architecture("aarch64", "generic", _NEON, "+neon"),
}
# For each extension, LLVM's features and what it adds to the machine.
_EXTENSIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "vnni": ("+avx512vnni", {"byte_dot": "all"}),
    "amx": ("+amx-tile,+amx-int8,+amx-bf16", {"has_matrices": True}),
    BFLOAT16: ("", {"rounds_to_bfloat16": True}),
    "avxvnni": ("+avxvnni", {"byte_dot": "all"}),
    "dotprod": ("+dotprod", {"has_signed_dot": True}),
    "i8mm": ("+i8mm", {"byte_dot": "all", "has_square_dot": True}),
}
_SYSTEMS = {"linux": "unknown-linux-gnu", "macos": "apple-darwin", "windows": "pc-windows-msvc-elf"}


def architecture_of(target: Target) -> Architecture:
    result = _ARCHITECTURES[target.architecture]
    for features, abilities in (_EXTENSIONS[name] for name in target.features if name in _EXTENSIONS):
        machine = replace(result.machine, **abilities)
        result = replace(result, machine=machine, features=f"{result.features},{features}".strip(","))
    return result


def triple_of(target: Target) -> str:
    (system,) = _SYSTEMS.keys() & set(target.features)
    return f"{architecture_of(target).family}-{_SYSTEMS[system]}"
