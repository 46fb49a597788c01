"""Records: CUDA graphs, in which kernels start early and branches run side by side."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cuda

from ostinato._dataclasses import dataclass
from ostinato._devices.cuda.driver import Context, checked
from ostinato._devices.cuda.installation import NODE_CARVEOUT_CUDA, driver_version
from ostinato._devices.cuda.kernels import Call, Kernel
from ostinato._devices.cuda.memory import Memory
from ostinato._devices.device import Work
from ostinato._lazy import cached_property

_MOST_SPREAD = 4
# One of the sizes that the card's shared memory can be set to.
_LESSER_SHARED = 132 << 10
# Branches cost some synchronisation, so they must take this many launches off the longest path, and this share.
_LEAST_SAVED, _LEAST_SHARE = 3, 0.05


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


class Graph:
    """It is built node by node, since another thread's call can spoil a stream's capture.

    With `overlapping`, a kernel may start before those ahead of it have ended, and waits for them by itself.
    """

    def __init__(self, context: Context, work: Work[Memory, Kernel], overlapping: Capacity | None) -> None:
        self.redirects: dict[int, int] = {}
        self._context, self._work = context, work
        self._calls = [Call(work, number) for number in range(len(work.launches))]
        overlapping = overlapping and overlapping.for_kernels([call.kernel for call in self._calls])
        self._parameters = [_parameters(call, overlapping) for call in self._calls]
        self._nodes: list[Any] = []
        with context:
            # A node is named by its handle in this graph when its arguments change, so the graph is kept.
            graph = checked(cuda.cuGraphCreate(0), "make a graph")
            context.own(self, cuda.cuGraphDestroy, graph)
            for call, parameters, numbers in zip(self._calls, self._parameters, predecessors(work)):
                earlier = [self._nodes[number] for number in numbers]
                plain = [] if overlapping else earlier
                added = cuda.cuGraphAddKernelNode(graph, plain or None, len(plain), parameters)
                self._nodes.append(checked(added, f"record kernel '{call.kernel.name}'"))
                if overlapping:
                    _follow_programmatically(graph, self._nodes[-1], earlier)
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


def predecessors(work: Work[Memory, Kernel]) -> list[list[int]]:
    """For each launch, those that it follows directly: the transitive reduction of their order, or else a chain.

    Launches that are timed make a chain too, so that each one's time is its own.
    """
    direct: list[list[int]] = []
    ancestors: list[int] = []
    depths: list[int] = []
    for launch in work.launches:
        own, reached = [], 0
        for number in sorted(launch.after, reverse=True):
            if not reached >> number & 1:
                own.append(number)
                reached |= ancestors[number] | 1 << number
        direct.append(own)
        ancestors.append(reached)
        depths.append(1 + max((depths[number] for number in own), default=0))
    if work.stamps or len(depths) - max(depths, default=0) < max(_LEAST_SAVED, _LEAST_SHARE * len(depths)):
        return [[number - 1] if number else [] for number in range(len(depths))]
    return direct


def _parameters(call: Call, capacity: Capacity | None) -> Any:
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


def _follow_programmatically(graph: Any, node: Any, earlier: list[Any]) -> None:
    """Edges carry data only from CUDA 12.3 on."""
    edge = cuda.CUgraphEdgeData()
    edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    # cuda-bindings 13 dropped the suffix.
    add = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)
    for each in earlier:
        checked(add(graph, [each], [node], [edge], 1), "order the kernels of a graph")
