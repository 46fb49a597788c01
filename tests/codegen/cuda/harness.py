"""Runs one kernel on a device, and holds it to the oracle."""

import numpy as np

from ostinato._codegen.generator import build, generator_for
from ostinato._devices.device import Launch, Work
from ostinato._dtypes import DType
from ostinato._ir import oracle
from ostinato._ir.dim import evaluate
from ostinato._plan.plan import Slot
from tests.support import assert_close

_TOLERANCES = {DType.float16: 1e-3, DType.bfloat16: 8e-3, DType.float32: 2e-6}


def random_array(dtype, size, seed):
    random = np.random.default_rng(seed)
    if dtype.is_float:
        return random.normal(size=size).astype(dtype.numpy)
    return random.integers(0, 2 if dtype is DType.bool else 256, size * dtype.itemsize, np.uint8).view(dtype.numpy)


def suitable(variants, n):
    return next(each for each in variants if all(evaluate(dim, {"n": n}) <= most for dim, most in each.limits))


def execute(device, kernel, arrays, n=0, wide=False):
    """The arrays after a run on a grid made for a greater n, and the fault word. Scratch memory is used twice."""
    target, queue = device.description.target, device.queue()
    implementation = generator_for(target).implement(kernel, "tested_kernel")
    top = n + n // 4 + 1
    variant = implementation.stages[0][-1] if wide else suitable(implementation.stages[0], top)
    binaries = [b""] if device.description.emulated else list(build([variant.program], target))

    def holding(array):
        memory = device.allocate(array.nbytes, Slot("scratch"))
        if array.size:
            queue.write(memory, array)
        return memory

    packed = [implementation.packings.get(buffer.position, np.asarray)(array) for buffer, array in arrays.items()]
    memories = [device.upload(array) if buffer.constant else holding(array) for buffer, array in zip(arrays, packed)]
    memories += [device.allocate(scratch.bytes, Slot("scratch")) for scratch in implementation.scratch]
    fault = np.zeros(1, np.int32)
    grid = tuple(evaluate(size, {"n": top}) for size in variant.grid)
    launch = Launch(device.load([variant.program], binaries)[0], grid, tuple(memories), ())
    work = Work([launch] * (2 if implementation.scratch else 1), holding(np.int32([n])), holding(fault))
    queue.launch(work)
    results = {buffer: np.empty_like(arrays[buffer]) for buffer in kernel.buffers if buffer in kernel.written}
    for buffer, array in results.items():
        if array.size:
            queue.read(memories[buffer.position], array)
    queue.read(work.fault, fault)
    queue.finish()
    return results, int(fault[0])


def compare(device, kernel, n=0, inputs=(), wide=False):
    """What the device and the oracle store, in pairs. Outputs start as noise, which a masked store must leave."""
    arrays = {b: random_array(b.dtype, evaluate(b.size, {"n": n}), b.position) for b in kernel.buffers}
    arrays |= dict(zip(kernel.buffers, inputs))
    got, fault = execute(device, kernel, arrays, n, wide)
    assert fault == oracle.run(kernel, arrays, {"n": n})
    return [(got[buffer], arrays[buffer]) for buffer in got]


def check(device, kernel, n=0, tolerance=0, wide=False):
    for got, expected in compare(device, kernel, n, wide=wide):
        assert_close(got, expected, tolerance or _TOLERANCES.get(DType.of(got), 0))
