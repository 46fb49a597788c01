"""Runs a float32 model's products in float16, by storing their operands so.

Sums, normalisations and all else are still computed in float32, and values that no product reads are stored in it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ostinato._dtypes import DType
from ostinato._ir.kernel import Attention, BlockProduct, Buffer, Contraction, Kernel, Read
from ostinato._ir.term import substitute
from ostinato._passes.layout import Buffers
from ostinato._passes.tasks import KernelTask


def narrow_operands(segment: list[KernelTask], outliving: Collection[object], buffers: Buffers) -> list[KernelTask]:
    """`outliving` are the positions of the buffers that something beyond the segment uses, and so keep their type."""

    def fits(buffer: Buffer) -> bool:
        if buffer.dtype is not DType.float32 or not buffer.constant:
            return buffer.dtype is DType.float32 and buffer.position not in outliving
        return bool(np.abs(buffers.contents[buffer]).max(initial=0) <= np.finfo(np.float16).max)

    families = [_operands(task.kernel) for task in segment]
    chosen = {buffer.position for family in families for buffer in family if fits(buffer)}
    # A kernel's operands have one type, so a buffer that must stay holds back the others, and they hold back more.
    while (
        held := {b.position for family in families if any(b.position not in chosen for b in family) for b in family}
        & chosen
    ):
        chosen -= held
    narrowed = {
        buffer: buffers.constant(DType.float16, buffers.contents[buffer].astype(np.float16)).buffer
        if buffer.constant
        else replace(buffer, dtype=DType.float16)
        for buffer in dict.fromkeys(buffer for task in segment for buffer in task.kernel.buffers)
        if buffer.position in chosen
    }
    return [
        replace(
            task,
            kernel=substitute(task.kernel, narrowed),
            results={name: result for name, result in task.results.items() if result[1] not in narrowed},
        )
        for task in segment
    ]


def _operands(kernel: Kernel) -> list[Buffer]:
    match kernel:
        case Contraction(left=Read(buffer=left), right=Read(buffer=right)):
            return [left, right]
        case BlockProduct(left=Read(buffer=left)):
            return [left]
        case Attention(query=query, key=key, value=value):
            return [query.buffer, key.buffer, value.buffer]
    return []
