"""Makes one kernel of consecutive pointwise kernels over the same points, so that a launch can store several values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ostinato._ir.index import at, extents
from ostinato._ir.kernel import Buffer, Fold, Pointwise, Read
from ostinato._ir.scalar import Computed
from ostinato._ir.term import find, substitute, walk
from ostinato._passes.tasks import KernelTask

# Longer kernels gain little from saving a launch, and would only take longer to compile.
_MAX_TERMS = 200


def chain_pointwise(segment: list[KernelTask], outliving: Collection[object], max_buffers: int) -> list[KernelTask]:
    """`outliving` are the positions of the buffers that something beyond the segment reads."""
    last_use = {buffer.position: place for place, task in enumerate(segment) for buffer in task.kernel.buffers}
    chained: list[KernelTask] = []
    for place, task in enumerate(segment):
        stored = chained[-1].kernel.written if chained else ()
        dead = {buffer for buffer in stored if buffer.position not in outliving and last_use[buffer.position] <= place}
        joined = _joined(chained[-1], task, dead) if chained else None
        if joined and len(joined.kernel.buffers) <= max_buffers and len(walk(joined.kernel)) <= _MAX_TERMS:
            chained[-1] = joined
        else:
            chained.append(task)
    return chained


def _joined(first: KernelTask, second: KernelTask, dead: Collection[Buffer]) -> KernelTask | None:
    """The second may read what the first stores only at its own point, and then takes the value itself."""
    one, two = first.kernel, second.kernel
    if not (isinstance(one, Pointwise) and isinstance(two, Pointwise) and _is_plain(one) and _is_plain(two)):
        return None
    touched = {buffer.position for buffer in one.buffers}
    if extents(one.axes) != extents(two.axes) or any(buffer.position in touched for buffer in two.written):
        return None
    stores = at(two.stores, two.axes, one.axes)
    values = {Read(store.value.dtype, (), store.buffer, store.offset): store.value for store in one.stores}
    if any(read.buffer in one.written and read not in values for read in find(stores, Read)):
        return None
    kept = tuple(store for store in one.stores if store.buffer not in dead)
    origins = tuple(dict.fromkeys((*first.provenance.origins, *second.provenance.origins)))
    results = {name: result for name, result in first.results.items() if result[1] not in dead} | dict(second.results)
    kernel = Pointwise(kept + substitute(stores, values), one.axes)
    return KernelTask(kernel, replace(first.provenance, origins=origins), results)


def _is_plain(kernel: Pointwise) -> bool:
    """Whether it has no window, and stores one element at each point, which a scatter may not."""
    unmasked = not any(store.mask or find(store.offset, Computed) for store in kernel.stores)
    return unmasked and not find(kernel, Fold)
