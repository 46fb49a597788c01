"""What is installed, found without `cuInit`: after that call, a forked child cannot use CUDA."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import sys

from ostinato._devices.device import Unavailable, Unusable

OLDEST_CAPABILITY = 80
# The versions of CUDA that drivers 535, 545, 570 and 580 bring.
_OLDEST_CUDA, EDGE_DATA_CUDA, NODE_CARVEOUT_CUDA, _CUDA_13 = 12020, 12030, 12080, 13000
_NVML_DRIVER_NOT_LOADED = 9


def driver_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise Unavailable("no NVIDIA driver is installed") from None


def driver_version() -> int:
    """As 1000 * major + 10 * minor, of the newest CUDA that the driver runs."""
    version = ctypes.c_int()
    if driver_library().cuDriverGetVersion(ctypes.byref(version)):
        raise Unavailable("the NVIDIA driver's library is a stub")
    return version.value


def require_packages() -> None:
    """Raises Unavailable unless the driver and cuda-bindings are both installed."""
    driver_version()
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise Unavailable("cuda-bindings is missing: install ostinato[cuda]")


def require_versions() -> None:
    """Raises Unusable unless the driver is new enough, for Ostinato and for cuda-bindings."""
    if (version := driver_version()) < _OLDEST_CUDA:
        raise Unusable(f"{_describe(version)}. Install driver 535 or later")
    if version < _CUDA_13 and not (bindings := _bindings_version()).startswith("12."):
        raise Unusable(
            f"{_describe(version)}, and cuda-bindings {bindings} needs driver 580. "
            "Run pip install 'cuda-bindings<13', or update the driver"
        )


def require_card(capability: int) -> None:
    if capability < OLDEST_CAPABILITY:
        raise Unusable(f"the card is sm_{capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later")
    # Triton assembles for these with CUDA 13.
    if capability >= 100 and (version := driver_version()) < _CUDA_13:
        raise Unusable(f"{_describe(version)}, and kernels for sm_{capability} need driver 580 or later")


def capabilities() -> list[int] | None:
    """Of the machine's cards, as NVML has them, unless CUDA_VISIBLE_DEVICES hides all. None if NVML cannot tell."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if not (first.isdecimal() or first.startswith(("GPU-", "MIG-"))):
        return []
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return None
    if status := nvml.nvmlInit_v2():
        return [] if status == _NVML_DRIVER_NOT_LOADED else None
    count, major, minor, card = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    found = []
    try:
        if nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return None
        for index in range(count.value):
            if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card)):
                return None
            if nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor)):
                return None
            found.append(10 * major.value + minor.value)
    finally:
        nvml.nvmlShutdown()
    return [] if first.isdecimal() and int(first) >= len(found) else found


def _bindings_version() -> str:
    return importlib.import_module("cuda.bindings").__version__


def _describe(version: int) -> str:
    return f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}"
