"""A record: a flat list of pipelines, bind groups and grids."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TypeAlias

from ostinato._devices.device import Work
from ostinato._devices.webgpu.memory import RESOLVED, Memory, encode_copy
from ostinato._devices.webgpu.native import CAN_DISCARD, Connection, Handle, discard, ffi, lib
from ostinato._devices.webgpu.pipeline import Pipeline
from ostinato._errors import EPFail

Dispatch: TypeAlias = tuple[Handle, Handle, int, int, int]

# A set holds at most 4,096 queries, and a dispatch takes two.
_DISPATCHES_PER_SET = 2048


class Record:
    """A command buffer can be submitted only once, so a replay needs a new one. `prepare` makes it ahead of time."""

    def __init__(self, connection: Connection, work: Work[Memory, Pipeline]) -> None:
        self._connection, self._stamps = connection, work.stamps
        self._dispatches: list[Dispatch] = []
        for launch in work.launches:
            x, y, z = (*launch.grid, 1, 1, 1)[:3]
            group = launch.kernel.bind(launch.buffers, launch.sizes or work.sizes, launch.sizes_offset, work.fault)
            self._dispatches.append((launch.kernel.handle, group, x, y, z))
        starts = range(0, len(self._dispatches), _DISPATCHES_PER_SET) if work.stamps else ()
        self._timestamps = [_Timestamps(connection, self._dispatches[start:][:_DISPATCHES_PER_SET]) for start in starts]
        # An encoder, or with CAN_DISCARD the command buffer that it was finished into.
        self._prepared: list[Handle] = []
        if CAN_DISCARD:
            weakref.finalize(self, _discard_all, self._prepared).atexit = False

    def prepare(self) -> None:
        if not self._prepared:
            self._prepared.append(self.commands() if CAN_DISCARD else self._encode())

    def commands(self) -> Handle:
        if self._prepared and CAN_DISCARD:
            return self._prepared.pop()
        return self._connection.commands(self._prepared.pop() if self._prepared else self._encode())

    def _encode(self) -> Handle:
        encoder = self._connection.encoder()
        if self._stamps:
            for number, timestamps in enumerate(self._timestamps):
                timestamps.encode(encoder, self._stamps, 16 * _DISPATCHES_PER_SET * number)
        else:
            _encode_pass(encoder, ffi.NULL, self._dispatches)
        return encoder


def _discard_all(prepared: list[Handle]) -> None:
    for commands in prepared:
        discard(commands)


class _Timestamps:
    """Times dispatches. WebGPU stamps only passes, so each gets its own."""

    def __init__(self, connection: Connection, dispatches: Sequence[Dispatch]) -> None:
        if not connection.has_stamps:
            raise EPFail("this WebGPU adapter has no timestamp queries, so its kernels cannot be profiled.")
        self._dispatches, self._count = dispatches, 2 * len(dispatches)
        self._queries = connection.create("QuerySet", "profile", type=lib.WGPUQueryType_Timestamp, count=self._count)
        self._resolved = Memory(connection, 8 * self._count, RESOLVED)
        self._writes = ffi.new(
            "WGPUPassTimestampWrites[]", [(ffi.NULL, self._queries, i, i + 1) for i in range(0, self._count, 2)]
        )
        self._passes = [
            ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": self._writes + i})
            for i in range(len(dispatches))
        ]

    def encode(self, encoder: Handle, stamps: Memory, start: int) -> None:
        for descriptor, dispatch in zip(self._passes, self._dispatches):
            _encode_pass(encoder, descriptor, (dispatch,))
        lib.wgpuCommandEncoderResolveQuerySet(encoder, self._queries, 0, self._count, self._resolved.pieces[0], 0)
        encode_copy(encoder, self._resolved, stamps, start, 8 * self._count)


def _encode_pass(encoder: Handle, descriptor: Handle, dispatches: Sequence[Dispatch]) -> None:
    set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch, nothing = lib.wgpuComputePassEncoderDispatchWorkgroups, ffi.NULL
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    for pipeline, group, x, y, z in dispatches:
        set_pipeline(compute, pipeline)
        if group:
            set_group(compute, 0, group, 0, nothing)
        dispatch(compute, x, y, z)
    lib.wgpuComputePassEncoderEnd(compute)
    lib.wgpuComputePassEncoderRelease(compute)
