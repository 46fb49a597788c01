"""Operands that a kernel reads many times, converted once to the type that it computes with."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

from ostinato._codegen.backend import Bucket
from ostinato._codegen.vector.emitter import read
from ostinato._codegen.vector.loops import Machine
from ostinato._dtypes import DType
from ostinato._ir.instructions import is_capacity
from ostinato._ir.kernel import Attention, Buffer, Contraction, Kernel, Pointwise, Store, in_symbols
from ostinato._symbolic.dim import Axis, Symbol, bounds
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import find, substitute

K = TypeVar("K", bound=Kernel)


def slow_operand(kernel: Kernel, machine: Machine, bucket: Bucket) -> str | None:
    """The name of a float16 operand that tiles would widen an element at a time, over and over.

    Even with an instruction for it, that takes the ports that multiply. A single row waits for its weights instead.
    """
    match kernel:
        case Contraction() if bucket.rows > 1 or not machine.has_float16:
            names, uses = ["left"], volume(kernel.columns)
        case Attention(part=None):
            names, uses = ["key", "value"], kernel.queries.extent
        case _:
            return None
    if bounds(uses)[1] <= machine.lanes():
        return None
    buffers = {name: getattr(kernel, name).buffer for name in names}
    return next((name for name in names if buffers[name].dtype is DType.float16 and _is_full(buffers[name])), None)


def with_wide(kernel: K, operand: str, dtype: DType, position: int) -> tuple[Pointwise, K]:
    """A copy of an operand's buffer to one of another type, at a new position, and the kernel that reads the copy."""
    term = getattr(kernel, operand)
    narrow = term.buffer
    wide, place = Buffer(position, dtype, narrow.size, False), Axis(narrow.size, "place")
    copy = Pointwise((Store(wide, place, read(narrow, place)),), (place,))
    return copy, dataclasses.replace(kernel, **{operand: substitute(term, {narrow: wide})})


def _is_full(buffer: Buffer) -> bool:
    """A cache with room to grow may be nearly empty."""
    return not any(map(is_capacity, find(in_symbols(buffer.size), Symbol)))
