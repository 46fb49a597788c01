"""Makes one kernel of the products that share their left operand, as the query, key and value projections do."""

from __future__ import annotations

import dataclasses

import numpy as np

from ostinato._ir.dim import Axis, evaluate, less_than
from ostinato._ir.graph import Provenance
from ostinato._ir.index import extents, ravel, volume
from ostinato._ir.kernel import Contraction, Read, Store
from ostinato._ir.scalar import masked, undecided
from ostinato._ir.term import substitute
from ostinato._passes.layout import Buffers
from ostinato._passes.tasks import KernelTask

# Each product's columns are a multiple of this, so that few tiles straddle two of them.
_ALIGNMENT = 32


def merge_contractions(segment: list[KernelTask], buffers: Buffers, max_buffers: int) -> list[KernelTask]:
    families: list[list[KernelTask]] = []
    latest: dict[object, list[KernelTask]] = {}
    for task in segment:
        key = _family(task)
        if key in latest and _can_join(latest[key], task, max_buffers):
            latest[key].append(task)
            continue
        families.append([task])
        if key is not None:
            latest[key] = families[-1]
    return [_merged(family, buffers) if len(family) > 1 else family[0] for family in families]


def _family(task: KernelTask) -> object:
    match task.kernel:
        case Contraction(_, (), rows, (Axis(int(width)),), depth, left, right):
            if right.buffer.constant and width % _ALIGNMENT == 0:
                return rows, depth, left, right.buffer.dtype
    return None


def _can_join(family: list[KernelTask], task: KernelTask, max_buffers: int) -> bool:
    """The merged kernel runs where the first did, so a later one may read only what was there by then."""
    first, kernel = family[0].kernel, task.kernel
    available = {*first.buffers} - first.written | kernel.written
    total = {buffer for member in (*family, task) for buffer in member.kernel.buffers}
    return all(b.constant or b in available for b in kernel.buffers) and len(total) - len(family) <= max_buffers


def _merged(family: list[KernelTask], buffers: Buffers) -> KernelTask:
    kernels = [task.kernel for task in family if isinstance(task.kernel, Contraction)]
    first = kernels[0]
    blocks = [buffers.contents[each.right.buffer].reshape(-1, evaluate(volume(each.columns), {})) for each in kernels]
    weights = buffers.constant(first.right.buffer.dtype, np.concatenate(blocks, axis=1))
    column = Axis(weights.shape[1], "merged")
    stores, start = [], 0
    for kernel, block in zip(kernels, blocks):
        own = column - start
        mask = undecided((own, less_than(own, block.shape[1]))) or ()
        for store in substitute(kernel.stores, {kernel.columns[0]: own}):
            stores.append(Store(store.buffer, store.offset, masked(store.value, mask), mask))
        start += block.shape[1]
    axes = (*first.depth, column)
    right = Read(first.right.dtype, (), weights.buffer, ravel(axes, extents(axes)))
    origins = tuple(dict.fromkeys(origin for task in family for origin in task.provenance.origins))
    merged = dataclasses.replace(first, stores=tuple(stores), columns=(column,), right=right)
    results = {name: result for task in family for name, result in task.results.items()}
    return KernelTask(merged, Provenance(origins, family[0].provenance.conditions), results)
