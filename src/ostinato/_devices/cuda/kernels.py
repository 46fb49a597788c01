"""Loaded kernels, and the two ways to start them: one by one, or as a graph."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from ostinato._dataclasses import dataclass
from ostinato._devices.cuda.driver import Context, checked
from ostinato._devices.cuda.installation import NODE_CARVEOUT_CUDA, driver_version
from ostinato._devices.cuda.memory import Memory
from ostinato._devices.device import Work
from ostinato._lazy import cached_property
from ostinato._plan.plan import Program

# Triton gives every kernel two more pointers than its source shows, to scratch memory that ours do not use.
_HIDDEN_ARGUMENTS = (0, 0)
_STAMP_BYTES = 16
_MOST_SPREAD = 4
# One of the sizes that the card's shared memory can be set to.
_LESSER_SHARED = 132 << 10


@dataclass(frozen=True)
class Capacity:
    """Of a card whose kernels overlap: its multiprocessors, and the shared memory of each.

    That is `carveout` percent of the most that they can have. The rest is their L1 cache.
    """

    multiprocessors: int
    shared_bytes: int
    carveout: int = 100

    def for_kernels(self, kernels: Sequence[Kernel]) -> Capacity:
        """Eager kernels stream weights into registers, and each load in flight holds a line of the L1 cache."""
        if driver_version() < NODE_CARVEOUT_CUDA or 3 * sum(kernel.is_eager for kernel in kernels) < len(kernels):
            return self
        return Capacity(self.multiprocessors, _LESSER_SHARED, math.floor(100 * _LESSER_SHARED / self.shared_bytes))

    def reserved(self, blocks: int) -> int:
        """Shared memory for a block to ask for, so that no multiprocessor takes more than its share of a small grid.

        Blocks that start while the kernel before still runs would otherwise pile up wherever that has left room.
        """
        share = math.ceil(blocks / self.multiprocessors)
        return self.shared_bytes // (share + 1) // 128 * 128 if share <= _MOST_SPREAD else 0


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


class _Call:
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
        call = _Call(work, number)
        call.redirect(redirects)
        kernel = call.kernel
        shape = (call.blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)
        checked(cuda.cuLaunchKernel(kernel.function, *shape, stream, call.address, 0), f"launch kernel '{kernel.name}'")


class Graph:
    """The launches as a chain. It is built node by node, since another thread's call can spoil a stream's capture.

    With `overlapping`, a kernel may start before the one ahead of it has ended, and waits for that by itself.
    """

    def __init__(self, context: Context, work: Work[Memory, Kernel], overlapping: Capacity | None) -> None:
        self.redirects: dict[int, int] = {}
        self._context, self._work = context, work
        self._calls = [_Call(work, number) for number in range(len(work.launches))]
        overlapping = overlapping and overlapping.for_kernels([call.kernel for call in self._calls])
        self._parameters = [_parameters(call, overlapping) for call in self._calls]
        self._nodes: list[Any] = []
        with context:
            # A node is named by its handle in this graph when its arguments change, so the graph is kept.
            graph = checked(cuda.cuGraphCreate(0), "make a graph")
            context.own(self, cuda.cuGraphDestroy, graph)
            for call, parameters in zip(self._calls, self._parameters):
                after = [] if overlapping else self._nodes[-1:]
                added = cuda.cuGraphAddKernelNode(graph, after or None, len(after), parameters)
                self._nodes.append(checked(added, f"record kernel '{call.kernel.name}'"))
            if overlapping:
                _chain_programmatically(graph, self._nodes)
            if overlapping and overlapping.carveout < 100:
                _carve_out(self._nodes, overlapping.carveout)
            self.executable = checked(cuda.cuGraphInstantiate(graph, 0), "instantiate a graph")
        context.own(self, cuda.cuGraphExecDestroy, self.executable)

    def redirect(self, redirects: dict[int, int]) -> None:
        """Updates the nodes whose buffers have moved. Launches that are already queued keep their arguments."""
        moved = {own for own, _ in redirects.items() ^ self.redirects.items()}
        with self._context:
            for number in {number for own in moved for number in self._users.get(own, ())}:
                self._calls[number].redirect(redirects)
                node, parameters = self._nodes[number], self._parameters[number]
                checked(cuda.cuGraphExecKernelNodeSetParams(self.executable, node, parameters), "update a graph")
        self.redirects = redirects.copy()

    @cached_property
    def _users(self) -> dict[int, list[int]]:
        users = defaultdict(list)
        for number, call in enumerate(self._calls):
            for address in call.buffers:
                users[address].append(number)
        return users


def _parameters(call: _Call, capacity: Capacity | None) -> Any:
    node, kernel = cuda.CUDA_KERNEL_NODE_PARAMS(), call.kernel
    node.func, node.kernelParams = kernel.function, call.address
    node.sharedMemBytes = max(kernel.shared_bytes, capacity.reserved(call.blocks) if capacity else 0)
    node.gridDimX, node.gridDimY, node.gridDimZ = call.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = kernel.threads, 1, 1
    return node


def _carve_out(nodes: list[Any], percent: int) -> None:
    """For these nodes alone, since other graphs launch the same kernels."""
    name, value = (
        cuda.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
        cuda.CUkernelNodeAttrValue(),
    )
    value.sharedMemCarveout = percent
    for node in nodes:
        checked(cuda.cuGraphKernelNodeSetAttribute(node, name, value), "divide the shared memory of a graph")


def _chain_programmatically(graph: Any, nodes: list[Any]) -> None:
    """Edges carry data only from CUDA 12.3 on."""
    edge = cuda.CUgraphEdgeData()
    edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    # cuda-bindings 13 dropped the suffix.
    add = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)
    for earlier, later in itertools.pairwise(nodes):
        checked(add(graph, [earlier], [later], [edge], 1), "order the kernels of a graph")
