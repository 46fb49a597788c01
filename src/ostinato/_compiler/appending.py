"""Lets a model append to its inputs in place, for a runtime whose callers keep the tensors that they fed.

The input is then a prefix of the output, in the same memory. It stays valid as long as no kernel writes to its rows.
"""

from __future__ import annotations

from dataclasses import replace

from ostinato._compiler.ops.lowering import Lowered
from ostinato._dtypes import DType
from ostinato._ir.instructions import KEEPS_PREFIXES
from ostinato._ir.primitives import Concatenation, Scatter, Write
from ostinato._ir.scalar import position, scalar
from ostinato._ir.tensor import Parameter, Tensor, Value
from ostinato._plan.plan import SharedBuffer
from ostinato._symbolic.dim import Dim, always


def append_in_place(lowered: Lowered) -> tuple[Lowered, dict[str, SharedBuffer]]:
    """Shares each input that an output extends along a free axis. Those that reach the same size form a group."""
    read_by_host = {name for name, _ in lowered.elements.values()}
    shared: dict[str, SharedBuffer] = {}
    axes: dict[Value, int] = {}
    groups: dict[Dim, int] = {}
    for output, value in zip(lowered.outputs, lowered.graph.results):
        if isinstance(value, Tensor) and (extended := _extended(value)):
            base, axis = extended
            if base.name not in read_by_host and base.name not in shared and value not in axes:
                shared[base.name] = SharedBuffer(output, axis, groups.setdefault(value.shape[axis], len(groups)))
                axes[value] = axis

    def protected(value: Value, original: Value) -> Value:
        return _keeping_prefix(value, axes[original]) if original in axes and isinstance(value, Scatter) else value

    return replace(lowered, graph=lowered.graph.rewritten(protected)), shared


def _extended(value: Tensor) -> tuple[Parameter, int] | None:
    match value:
        case Concatenation(parts=(Parameter() as base, *_)) | Scatter(base=Parameter() as base):
            grown = [axis for axis, size in enumerate(base.shape) if size != value.shape[axis]]
            if len(grown) == 1 and not isinstance(base.shape[grown[0]], int) and base.dtype is value.dtype:
                return base, grown[0]
    return None


def _keeping_prefix(scatter: Scatter, axis: int) -> Scatter:
    """Data decides where a scatter writes. One that aims at the prefix faults, and goes to the first new row."""
    rows = scatter.base.shape[axis]
    kept = KEEPS_PREFIXES * rows

    def checked(write: Write) -> Write:
        if always(write.index[axis] - rows):
            return write
        past = scalar(write.index[axis] - kept, DType.int32)
        row = kept + position(past, scatter.shape[axis] - kept, "an update would change an earlier output")
        return replace(write, index=(*write.index[:axis], row, *write.index[axis + 1 :]))

    return replace(scatter, writes=tuple(map(checked, scatter.writes)))
