"""A compiled shader, and the binding of memory to it."""

from __future__ import annotations

from collections.abc import Sequence

from ostinato._devices.webgpu.memory import Memory
from ostinato._devices.webgpu.native import Connection, Handle, ffi, lib
from ostinato._plan.plan import Program
from ostinato._plan.webgpu import BOUNDS_CHECKED, ENABLE_SUBGROUPS, bound_piece

_UNIFORM_BYTES = 64 << 10
_NO_CHECKS, _BOUNDS_CHECKS = 0, 1
_ENTRY_POINT = ffi.new("char[]", b"main")


class Pipeline:
    def __init__(self, connection: Connection, program: Program, source: bytes) -> None:
        self._connection, self._program = connection, program
        action = f"compile the shader {program.name}"
        module = connection.own(_module(connection, source), lib.wgpuShaderModuleRelease, action)
        stage = {"module": module, "entryPoint": (_ENTRY_POINT, len(b"main"))}
        self.handle = connection.create("ComputePipeline", action, compute=stage)
        self._layout = None
        if program.options:
            layout = lib.wgpuComputePipelineGetBindGroupLayout(self.handle, 0)
            self._layout = connection.own(layout, lib.wgpuBindGroupLayoutRelease, action)

    def bind(self, buffers: Sequence[Memory], sizes: Memory, sizes_offset: int, fault: Memory) -> Handle:
        if self._layout is None:
            return ffi.NULL
        entries, placeholders = [], []
        for name, binding in self._program.options.items():
            if name in ("sizes", "fault"):
                memory, piece = (sizes if name == "sizes" else fault), 0
            else:
                argument, piece = bound_piece(name)
                memory = buffers[argument]
            if piece >= len(memory.pieces):
                # The shader never reaches a piece that the memory lacks.
                memory, piece = Memory(self._connection, 0), 0
                placeholders.append(memory)
            offset = sizes_offset if name == "sizes" else 0
            size = min(memory.nbytes - offset, _UNIFORM_BYTES) if name == "sizes" else memory.sizes[piece]
            entries.append({"binding": binding, "buffer": memory.pieces[piece], "offset": offset, "size": size})
        table = ffi.new("WGPUBindGroupEntry[]", entries)
        action = f"bind the buffers of {self._program.name}"
        return self._connection.create("BindGroup", action, layout=self._layout, entryCount=len(entries), entries=table)


def _module(connection: Connection, source: bytes) -> Handle:
    code = ffi.from_buffer(source.replace(ENABLE_SUBGROUPS.encode(), b""))
    chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
    wgsl = ffi.new("WGPUShaderSourceWGSL *", {"chain": chain, "code": (code, len(code))})
    descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(wgsl.chain)})
    # Kernels keep their own indices in range. wgpu's checks would add a counter to each loop, and stop unrolling.
    checks = _BOUNDS_CHECKS if source.startswith(BOUNDS_CHECKED.encode()) else _NO_CHECKS
    return lib.wgpuDeviceCreateShaderModuleTrusted(connection.device, descriptor, checks)
