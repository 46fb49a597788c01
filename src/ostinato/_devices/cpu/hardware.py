"""What the host's processor can run."""

from __future__ import annotations

import ctypes
import sys
from functools import cache

from ostinato._devices.cpu import cpuid
from ostinato._devices.cpu.system import FAMILY, SYSTEM
from ostinato._devices.device import Description, Unavailable
from ostinato._errors import InvalidArgument
from ostinato._plan.plan import BFLOAT16, Target
from ostinato._processors import usable_cores

_LEVEL_3 = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2"}
_LEVEL_4 = _LEVEL_3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
_AMX = {"amx-tile", "amx-int8", "amx-bf16"}
# Best first, each with the features that it needs, in LLVM's words.
_ARCHITECTURES = {"avx512": _LEVEL_4, "avx2": _LEVEL_3, "sse2": {"sse2"}, "neon": {"neon"}}
# What may be added to each architecture, likewise.
_EXTENSIONS = {
    "avx512": {"vnni": {"avx512vnni"}, "amx": _AMX},
    "avx2": {"avxvnni": {"avxvnni"}},
    "sse2": {},
    "neon": {"dotprod": {"dotprod"}, "i8mm": {"i8mm"}},
}
# Linux's entry of the auxiliary vector (AT_HWCAP or AT_HWCAP2) and its bit, and macOS's sysctl.
_ARM_FEATURES = {"dotprod": (16, 20, b"hw.optional.arm.FEAT_DotProd"), "i8mm": (26, 13, b"hw.optional.arm.FEAT_I8MM")}


@cache
def description() -> Description:
    for architecture in _ARCHITECTURES:
        if can_run(Target("cpu", architecture, (SYSTEM,))):
            extensions = [name for name in _EXTENSIONS[architecture] if _has(architecture, name)]
            target = Target("cpu", architecture, (SYSTEM, *extensions))
            return Description(_host()[0], target, properties={"threads": usable_cores()})
    raise Unavailable(f"the processor is {FAMILY}, but only x86-64 and 64-bit ARM are supported")


def llvm_features() -> str:
    """Those of this processor's architecture, without its extensions."""
    return ",".join(f"+{name}" for name in sorted(_ARCHITECTURES[description().target.architecture]))


def can_run(target: Target) -> bool:
    if target.device != "cpu" or target.architecture not in _ARCHITECTURES or SYSTEM not in target.features:
        return False
    has_extensions = all(_has(target.architecture, name) for name in target.features if name not in (SYSTEM, BFLOAT16))
    return _ARCHITECTURES[target.architecture] <= _host()[1] and has_extensions


def named_target(name: str) -> Target:
    """A target for this operating system, such as `neon+dotprod`. With no name, it is this processor's."""
    if not name:
        return description().target
    architecture, *wanted = name.split("+")
    if architecture not in _ARCHITECTURES:
        raise InvalidArgument(f"{architecture!r} is not a CPU architecture. Use one of {', '.join(_ARCHITECTURES)}.")
    known = _EXTENSIONS[architecture]
    if unknown := [each for each in wanted if each not in known]:
        raise InvalidArgument(
            f"{unknown[0]!r} is not an extension of {architecture}, which has {', '.join(known) or 'none'}."
        )
    return Target("cpu", architecture, (SYSTEM, *(each for each in known if each in wanted)))


def _has(architecture: str, extension: str) -> bool:
    needed = _EXTENSIONS[architecture].get(extension)
    return needed is not None and needed <= _host()[1]


@cache
def _host() -> tuple[str, frozenset[str]]:
    """The processor's name and its features."""
    if FAMILY != "x86_64":
        return FAMILY, frozenset({"neon", *filter(_arm_has, _ARM_FEATURES)} if FAMILY == "aarch64" else ())
    try:
        name, features = cpuid.identify()
    except OSError as error:
        raise Unavailable(f"machine code cannot be loaded: {error}") from error
    return name, features if features >= _AMX and _may_use_amx() else features - _AMX


def _may_use_amx() -> bool:
    """Linux kills a process that uses the registers without having asked, and it may refuse."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def _arm_has(feature: str) -> bool:
    """Only the system may read an ARM processor's features."""
    entry, bit, name = _ARM_FEATURES[feature]
    if SYSTEM == "macos":
        value, size = ctypes.c_int(), ctypes.c_size_t(4)
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return value.value == 1
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(entry)) >> bit & 1)
