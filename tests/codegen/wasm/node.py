"""A device that runs WebAssembly kernels in Node, so that they can be tested as any other device's are."""

import json
import subprocess
from pathlib import Path

import numpy as np

from ostinato._devices.cpu.device import CpuQueue, Memory
from ostinato._devices.device import Description
from ostinato._plan.wasm import LOCAL_BYTES, RELAXED, RESERVED_BYTES, TARGET

# Buffers lie between stretches of NaN, which spoil a result if they are read and must never be written.
_FENCE = b"\xff" * 64


class NodeDevice(CpuQueue):
    """It is its own queue. Buffers stay in this process, and each run takes them to Node and back."""

    def __init__(self, relaxed):
        self.description = Description("Node", RELAXED if relaxed else TARGET)
        major = int(subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"]))
        flags = ["--experimental-wasm-relaxed-simd"] * (relaxed and major < 21)
        command = ["node", *flags, Path(__file__).with_name("launcher.mjs")]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def close(self):
        self.process.communicate()

    def can_run(self, target):
        return target == self.description.target

    def allocate(self, nbytes, slot):
        return Memory(np.zeros(nbytes, np.uint8))

    def upload(self, weight):
        return Memory(weight.reshape(-1).view(np.uint8).copy())

    def load(self, programs, binaries):
        return [(program.key, binary) for program, binary in zip(programs, binaries)]

    def queue(self):
        return self

    def record(self, work):
        return work

    def replay(self, work):
        image, places, launches = bytearray(), {}, []

        def place(contents):
            image.extend(_FENCE + contents + _FENCE)
            return len(image) - len(_FENCE) - len(contents)

        for launch in work.launches:
            memories = launch.sizes or work.sizes, work.fault, *launch.buffers
            places |= {each: place(each.bytes.tobytes()) for each in dict.fromkeys(memories) if each not in places}
            table = place(np.uint32([RESERVED_BYTES + places[each] for each in memories]).tobytes())
            launches.append({"key": launch.kernel[0], "table": RESERVED_BYTES + table, "parts": min(*launch.grid, 3)})
        request = json.dumps({"start": RESERVED_BYTES, "localBytes": LOCAL_BYTES, "launches": launches}).encode()
        for message in (request, *(launch.kernel[1] for launch in work.launches), image):
            self.process.stdin.write(len(message).to_bytes(4, "little") + message)
        self.process.stdin.flush()
        failure, after = self._receive(), self._receive()
        assert not failure, failure.decode()
        for memory, start in places.items():
            stretch = slice(start, start + memory.bytes.size)
            memory.view[:] = image[stretch] = after[stretch]
        assert image == after, "a kernel wrote outside its buffers"

    def _receive(self):
        return self.process.stdout.read(int.from_bytes(self.process.stdout.read(4), "little"))
