"""The adapters of this machine, best first."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ostinato._devices.device import Description
from ostinato._devices.webgpu.native import Connection, Handle, ffi, lib, text_of
from ostinato._plan.plan import Target
from ostinato._plan.webgpu import ARCHITECTURES, FEATURES, MANY_BINDINGS, SOFTWARE

_ARCHITECTURES = {
    lib.WGPUAdapterType_DiscreteGPU: "discrete",
    lib.WGPUAdapterType_IntegratedGPU: "integrated",
    lib.WGPUAdapterType_CPU: SOFTWARE,
}
_BACKENDS = {
    lib.WGPUBackendType_Vulkan: "Vulkan",
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_D3D12: "D3D12",
}
_OPTIONAL = lib.WGPUFeatureName_ShaderF16, lib.WGPUNativeFeature_Subgroup, lib.WGPUFeatureName_TimestampQuery
# Flags of wgpu.h, which cffi cannot read. OpenGL is left out: it lacks much, and would list the same hardware again.
_VULKAN, _METAL, _DIRECT3D = 1, 4, 8
_STAMPS_IN_NANOSECONDS = 64

_lock = threading.Lock()


class Adapter:
    def __init__(self, handle: Handle, index: int) -> None:
        self._handle = handle
        # A lost connection is kept too, since wgpu still holds its callbacks.
        self._connections: list[Connection] = []
        self._features = [feature for feature in _OPTIONAL if lib.wgpuAdapterHasFeature(handle, feature)]
        self._limits = ffi.new("WGPULimits *")
        lib.wgpuAdapterGetLimits(handle, self._limits)
        present = {
            "f16": lib.WGPUFeatureName_ShaderF16 in self._features,
            "many_bindings": self._limits.maxStorageBuffersPerShaderStage >= MANY_BINDINGS,
            "subgroups": lib.WGPUNativeFeature_Subgroup in self._features,
        }
        name, architecture, properties = _identify(handle)
        target = Target("webgpu", architecture, tuple(feature for feature in FEATURES if present[feature]))
        self.description = Description(name, target, index, architecture == SOFTWARE, properties)

    def connect(self) -> Connection:
        """The same connection each time, so that sessions can share memory, until it is lost."""
        with _lock:
            if not self._connections or self._connections[-1].loss:
                spins = not self.description.emulated
                self._connections.append(Connection(self._handle, self._features, self._limits, spins))
            return self._connections[-1]


def adapters() -> list[Adapter]:
    with _lock:
        return _enumerate()


@cache
def _enumerate() -> list[Adapter]:
    extras = ffi.new("WGPUInstanceExtras *", {"chain": {"sType": lib.WGPUSType_InstanceExtras}})
    extras.backends, extras.flags = _VULKAN | _METAL | _DIRECT3D, _STAMPS_IN_NANOSECONDS
    descriptor = ffi.new("WGPUInstanceDescriptor *", {"nextInChain": ffi.addressof(extras.chain)})
    with _without_display_probe():
        instance = lib.wgpuCreateInstance(descriptor)
        handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL))
        lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    ranked = sorted(handles, key=lambda handle: ARCHITECTURES.index(_identify(handle)[1]))
    return [Adapter(handle, index) for index, handle in enumerate(ranked)]


@contextmanager
def _without_display_probe() -> Iterator[None]:
    """Mesa asks the desktop which GPU to list first, and prints errors where there is no desktop session."""
    is_headless = not {"XDG_RUNTIME_DIR", "NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT"}.intersection(os.environ)
    if is_headless:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if is_headless:
            del os.environ["NODEVICE_SELECT"]


def _identify(handle: Handle) -> tuple[str, str, dict[str, str]]:
    """An adapter's name, architecture and properties."""
    info = ffi.new("WGPUAdapterInfo *")
    lib.wgpuAdapterGetInfo(handle, info)
    properties = {"backend": _BACKENDS.get(info.backendType, "unknown"), "driver": text_of(info.description)}
    identity = text_of(info.device), _ARCHITECTURES.get(info.adapterType, ""), properties
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return identity
