"""A Device that runs the generated source in Triton's interpreter.

It is stricter than a card. An access outside the kernel's buffers fails, and so does a block that breaks the rule of
dependent launch: until it has waited it may only stamp its start, and load weights and sizes.
"""

import contextlib
import linecache
import math
import time
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from ostinato._devices.device import Description
from ostinato._plan.plan import TUNED

_builder = interpreter.interpreter_builder
_REDUCTIONS = {"add": np.add, "multiply": np.multiply, "lesser": np.minimum, "greater": np.maximum}
_LIBRARY = {name: getattr(np, name) for name in ("fmod", "exp", "log", "sin", "cos", "tanh", "pow", "floor", "ceil")}
_LIBRARY |= {"rint": np.rint, "sqrt_rn": np.sqrt, "div_rn": np.divide, "erf": np.vectorize(math.erf, otypes=[float])}


@dataclass
class Memory:
    """`settled` memory is not written by the kernels that come before."""

    data: np.ndarray
    settled: bool = False


class InterpreterDevice:
    """It is its own queue, and a record is the Work itself."""

    def __init__(self, target):
        self.description = Description("Triton's interpreter", target, emulated=True)

    def can_run(self, target):
        return set(target.features) <= {*self.description.target.features, TUNED}

    def allocate(self, nbytes, slot):
        return Memory(np.zeros(nbytes, np.uint8))

    def upload(self, weight):
        return Memory(_bytes(weight), settled=True)

    def load(self, programs, binaries):
        return list(map(_function, programs))

    def queue(self):
        return self

    def write(self, memory, array):
        memory.data[: array.nbytes] = _bytes(array)

    def read(self, memory, array):
        _bytes(array)[:] = memory.data[: array.nbytes]

    def copy(self, source, destination, nbytes):
        destination.data[:nbytes] = source.data[:nbytes]

    def record(self, work):
        return work

    def launch(self, work):
        overlapping = self.description.target.architecture == "sm_90"
        for number, launch in enumerate(work.launches):
            stamps = Memory(work.stamps.data[16 * number : 16 * number + 16]) if work.stamps else None
            sizes = Memory((launch.sizes or work.sizes).data[launch.sizes_offset :], settled=True)
            memories = [*launch.buffers, sizes, work.fault, stamps]
            _run(launch.kernel, launch.grid[0], memories, _Guard(memories, overlapping))

    replay = launch

    def finish(self):
        pass


class _Guard:
    def __init__(self, memories, overlapping):
        self.stamps, memories = memories[-1], filter(None, memories)
        self.ranges = [(memory.data.ctypes.data, memory.data.nbytes, memory.settled) for memory in memories]
        self.overlapping = overlapping
        self.waited = False

    def wait(self):
        self.waited = True

    def check(self, pointers, mask, storing):
        # The interpreter gives a comparison of two scalars their type.
        mask.data = mask.data.astype(bool)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max()) + pointers.get_element_ty().primitive_bitwidth // 8
            homes = [settled for start, nbytes, settled in self.ranges if start <= low and high <= start + nbytes]
            assert homes, "an access falls outside the kernel's buffers"
            is_stamp = self.stamps is not None and low - self.stamps.data.ctypes.data in (0, 8)
            assert self.waited or is_stamp or (homes[0] and not storing), "an access comes before the wait"

    def load(self, pointers, mask, other, *rest):
        self.check(pointers, mask, storing=False)
        if other is None:
            other = _poison(pointers)
        return type(_builder).create_masked_load(_builder, pointers, mask, other, *rest)

    def store(self, pointers, value, mask, *rest):
        self.check(pointers, mask, storing=True)
        return type(_builder).create_masked_store(_builder, pointers, value, mask, *rest)

    def atomic(self, op, pointers, value, mask, *rest):
        self.check(pointers, mask, storing=True)
        return type(_builder).create_atomic_rmw(_builder, op, pointers, value, mask, *rest)


def _poison(pointers):
    """What a masked lane holds is undefined on a card, so here it is NaN or a large number."""
    dtype = interpreter._get_np_dtype(pointers.get_element_ty())
    data = np.full((*pointers.data.shape, dtype.itemsize), 0x7F, np.uint8)
    data[..., :-1] = 0xFF
    return interpreter.TensorHandle(data.view(dtype)[..., 0], pointers.get_element_ty())


def _run(function, blocks, memories, guard):
    types = [tl.str_to_ty(name.strip("'"), None) for name in function.__annotations__.values()]
    addresses = [memory.data.ctypes.data if memory else 0 for memory in memories]
    pointers = [_tensor(np.array([address], np.uint64), kind) for address, kind in zip(addresses, types, strict=True)]
    function.__globals__["gdc_wait"] = guard.wait
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        stack.enter_context(
            mock.patch.multiple(_builder, create_masked_load=guard.load, create_masked_store=guard.store)
        )
        stack.enter_context(mock.patch.multiple(_builder, create_dot=_dot, create_atomic_rmw=guard.atomic))
        stack.enter_context(mock.patch.object(interpreter, "_convert_float", _convert_float))
        stack.enter_context(mock.patch.object(interpreter.ReduceOps, "apply_impl", _reduce))
        stack.enter_context(mock.patch.object(interpreter.ScanOps, "apply_impl", _scan))
        stack.callback(interpreter._patch_lang(function).restore)
        _builder.set_grid_dim(blocks, 1, 1)
        for block in range(blocks):
            guard.waited = not guard.overlapping
            _builder.set_grid_idx(block, 0, 0)
            function(*pointers)
            assert guard.waited, "a block leaves before the wait"


@cache
def _prelude():
    """The real prelude, with stand-ins for the instructions that the interpreter lacks."""
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        from ostinato._codegen.triton import prelude
    for name, value in list(vars(prelude).items()):
        if isinstance(value, interpreter.InterpretedFunction):
            setattr(prelude, name, value.rewrite())
    prelude.libdevice = SimpleNamespace(**{name: _elementwise(function) for name, function in _LIBRARY.items()})
    prelude.globaltimer = lambda: tl.full((), time.perf_counter_ns(), tl.int64)
    prelude.gdc_launch_dependents = prelude.prefetch = lambda *pointers: None
    prelude.prefetch_lines = lambda pointers, mask=True: None
    prelude._dequantized_byte = _dequantized_byte
    prelude.quick_exp2 = _elementwise(np.exp2)
    prelude.round_tf32 = _elementwise(lambda x: np.where(np.isfinite(x), (x.view("u4") + 0x1000).view("f4"), x))


def _dequantized_byte(codes, byte, zeros, scales, offsets):
    nibbles = (codes >> 8 * byte + shift & 15 for shift in (0, 4))
    centred = ((nibble.to(tl.float16) - zeros).to(tl.float32) for nibble in nibbles)
    return tuple((each * scales + offsets).to(tl.float16) for each in centred)


def _function(program):
    _prelude()
    file = f"<{program.key}>"
    linecache.cache[file] = len(program.source), None, program.source.splitlines(keepends=True), file
    scope = {"__name__": program.name}
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        exec(compile(program.source, file, "exec"), scope)
    return scope[program.name].rewrite()


def _bytes(array):
    return array.reshape(-1).view(np.uint8)


def _tensor(data, kind):
    return tl.tensor(interpreter.TensorHandle(data, kind.scalar), kind)


def _elementwise(function):
    def apply(*operands):
        widest = max(operands, key=lambda operand: len(operand.shape))
        data = function(*(operand.handle.data for operand in operands)).astype(widest.handle.data.dtype)
        return _tensor(data, tl.block_type(widest.dtype, list(data.shape)) if widest.shape else widest.dtype)

    return apply


def _reduce(self, tiles):
    data = tiles[0].handle.data
    reduced = _REDUCTIONS[self.combine_fn.__name__].reduce(data, self.axis, data.dtype, keepdims=self.keep_dims)
    return self.to_tensor(reduced, tiles[0].dtype)


def _scan(self, tiles):
    data = tiles[0].handle.data
    return [
        self.to_tensor(_REDUCTIONS[self.combine_fn.__name__].accumulate(data, self.axis, data.dtype), tiles[0].dtype)
    ]


def _convert_float(data, source, target, rounding):
    """The interpreter's own conversion to bfloat16 does not round to even."""
    source, target = (ml_dtypes.bfloat16 if t == tl.bfloat16 else f"f{t.itemsize}" for t in (source, target))
    return data.view(source).astype(target)


def _dot(left, right, addend, precision, *rest):
    if left.dtype == tl.int8:
        return interpreter.TensorHandle(
            left.data.astype(np.int32) @ right.data.astype(np.int32) + addend.data, tl.int32
        )

    def operand(handle):
        if handle.dtype == tl.float32 and precision.name == "TF32":
            return (handle.data.view(np.uint32) & 0xFFFFE000).view(np.float32)
        return _convert_float(handle.data, handle.dtype, tl.float32, None)

    return interpreter.TensorHandle(operand(left) @ operand(right) + addend.data, tl.float32)
