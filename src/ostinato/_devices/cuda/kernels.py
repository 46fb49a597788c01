"""Loaded kernels, and their launches."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver as cuda

from ostinato._devices.cuda.driver import Context, checked
from ostinato._devices.cuda.memory import Memory
from ostinato._devices.device import Work
from ostinato._plan.plan import Program

# Triton gives every kernel two more pointers than its source shows, to scratch memory that ours do not use.
_HIDDEN_ARGUMENTS = (0, 0)
_STAMP_BYTES = 16


class Kernel:
    """A binary is the bytes of shared memory that a block needs, as a little-endian uint32, and then a cubin."""

    def __init__(self, context: Context, program: Program, binary: bytes, most_reserved: int) -> None:
        self.name = program.name
        self.threads = 32 * program.options["warps"]
        self.is_eager = bool(program.options.get("eager"))
        self.shared_bytes = int.from_bytes(binary[:4], "little")
        action = f"load kernel '{program.name}'"
        with context:
            module = checked(cuda.cuModuleLoadData(binary[4:]), action)
            context.own(self, cuda.cuModuleUnload, module)
            self.function = checked(cuda.cuModuleGetFunction(module, program.name.encode()), action)
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuFuncSetAttribute(self.function, limit, max(self.shared_bytes, most_reserved)), action)
            # A multiprocessor must drain to divide its memory anew, so the next kernel would crowd onto the idle ones.
            carveout = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            checked(cuda.cuFuncSetAttribute(self.function, carveout, 100), action)


class Call:
    """A launch's arguments. `address` is that of pointers to them, as the driver takes them."""

    def __init__(self, work: Work[Memory, Kernel], number: int) -> None:
        launch = work.launches[number]
        self.kernel, self.blocks = launch.kernel, launch.grid[0]
        self.buffers = [memory.address for memory in launch.buffers]
        stamps = work.stamps.address + _STAMP_BYTES * number if work.stamps else 0
        sizes = (launch.sizes or work.sizes).address + launch.sizes_offset
        values = [*self.buffers, sizes, work.fault.address, stamps, *_HIDDEN_ARGUMENTS]
        self._values = (ctypes.c_uint64 * len(values))(*values)
        first = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_uint64 * len(values))(*range(first, first + 8 * len(values), 8))
        self.address = ctypes.addressof(self._pointers)

    def redirect(self, redirects: Mapping[int, int]) -> None:
        self._values[: len(self.buffers)] = [redirects.get(own, own) for own in self.buffers]


def launch_each(work: Work[Memory, Kernel], stream: Any, redirects: Mapping[int, int]) -> None:
    for number in range(len(work.launches)):
        call = Call(work, number)
        call.redirect(redirects)
        kernel = call.kernel
        shape = (call.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        checked(cuda.cuLaunchKernel(kernel.function, *shape, stream, call.address, 0), f"launch kernel '{kernel.name}'")
