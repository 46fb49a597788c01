"""Makes one kernel of consecutive pointwise kernels over the same points, so that a launch can store several values."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from ostinato._ir.dim import Axis, less_than, maximum
from ostinato._ir.index import at, extents
from ostinato._ir.kernel import Axes, Buffer, Fold, Pointwise, Read, Store
from ostinato._ir.scalar import Computed, masked
from ostinato._ir.term import find, substitute, walk
from ostinato._passes.tasks import KernelTask

# Longer kernels gain little from saving a launch, and would only take longer to compile.
_MAX_TERMS = 400
# Up to this many elements at each point of the free axes, a launch costs more than the points that are masked off.
_SMALL = 1 << 13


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
    if not (isinstance(one, Pointwise) and isinstance(two, Pointwise)) or find((one, two), Fold):
        return None
    touched, pairs = {buffer.position for buffer in one.buffers}, _aligned(one.axes, two.axes)
    if pairs is None or any(buffer.position in touched for buffer in two.written):
        return None
    axes = tuple(Axis(maximum(a.extent, b.extent), a.name) for a, b in pairs)
    earlier, stores = _over(one.stores, one.axes, axes), _over(two.stores, tuple(b for _, b in pairs), axes)
    values = {
        Read(store.value.dtype, (), store.buffer, store.offset): store.value for store in earlier if _is_plain(store)
    }
    written = {buffer.position for buffer in one.written}
    if any(read.buffer.position in written and read not in values for read in find(stores, Read)):
        return None
    kept = tuple(store for store in earlier if store.buffer not in dead)
    origins = tuple(dict.fromkeys((*first.provenance.origins, *second.provenance.origins)))
    results = {name: result for name, result in first.results.items() if result[1] not in dead} | dict(second.results)
    kernel = Pointwise(kept + substitute(stores, values), axes)
    return KernelTask(kernel, replace(first.provenance, origins=origins), results)


def _aligned(one: Axes, two: Axes) -> list[tuple[Axis, Axis]] | None:
    """Pairs the axes. Small kernels may differ in the order of outer ones, and in one's extent, such as their heads."""
    if extents(one) == extents(two):
        return list(zip(one, two))
    if len(one) != len(two) or one[-1].extent != two[-1].extent or max(map(_fixed_volume, (one, two))) > _SMALL:
        return None
    partners, unpaired = {one[-1]: two[-1]}, list(two[:-1])
    for axis in one[:-1]:
        if (partner := next((each for each in unpaired if each.extent == axis.extent), None)) is not None:
            partners[axis] = partner
            unpaired.remove(partner)
    match [axis for axis in one if axis not in partners], unpaired:
        case [Axis(int())], [Axis(int()) as partner]:
            return [(each, partners.get(each, partner)) for each in one]
    return None


def _fixed_volume(axes: Axes) -> int:
    return math.prod(size for size in extents(axes) if isinstance(size, int))


def _over(stores: tuple[Store, ...], own: Axes, axes: Axes) -> tuple[Store, ...]:
    """Stores in other axes, masked off where those reach further than their own."""
    mask = tuple(less_than(new, old.extent) for old, new in zip(own, axes) if new.extent != old.extent)
    return tuple(replace(store, mask=(*mask, *store.mask)) for store in masked(at(stores, own, axes), mask))


def _is_plain(store: Store) -> bool:
    """Whether it stores one element at each point, which a scatter may not."""
    return not store.mask and not find(store.offset, Computed)
