from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ostinato._dataclasses import dataclass
from ostinato._devices.device import Description
from ostinato._devices.webgpu.memory import Memory, as_bytes, spans
from ostinato._devices.webgpu.native import Connection
from ostinato._devices.webgpu.pipeline import Pipeline
from ostinato._devices.webgpu.queue import WebGpuQueue
from ostinato._dtypes import Array
from ostinato._plan.plan import Program, Slot, Target
from ostinato._plan.webgpu import PIECE_BYTES


@dataclass(frozen=True)
class WebGpuDevice:
    description: Description
    connection: Connection

    def can_run(self, target: Target) -> bool:
        return target.device == "webgpu" and set(target.features) <= set(self.description.target.features)

    def allocate(self, nbytes: int, slot: Slot) -> Memory:
        return Memory(self.connection, nbytes)

    def upload(self, weight: Array) -> Memory:
        memory, data = Memory(self.connection, weight.nbytes), as_bytes(weight)
        for piece, _, size in spans(0, len(data)):
            memory.write(data[piece * PIECE_BYTES :][:size], piece * PIECE_BYTES)
            # wgpu keeps a copy of what is written until it has been submitted.
            self.connection.wait(self.connection.submit([]))
        return memory

    def load(self, programs: Sequence[Program], binaries: Sequence[bytes]) -> list[Pipeline]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(partial(Pipeline, self.connection), programs, binaries))

    def queue(self) -> WebGpuQueue:
        return WebGpuQueue(self.connection)
