"""Pointwise fusion: one kernel for consecutive pointwise kernels over the same points, which stores several values."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from ostinato._compiler.context import Context
from ostinato._heuristics import MAX_JOINED_STEPS, MAX_MASKED_POINTS, MAX_POINTWISE_TERMS
from ostinato._ir.kernel import Axes, Buffer, Pointwise, Read, Reduction, Store
from ostinato._ir.kernel_graph import KernelGraph, KernelNode, joined_origins
from ostinato._ir.scalar import Computed, masked
from ostinato._symbolic.dim import Axis, bounds, less_than, maximum
from ostinato._symbolic.index import at, extents, stride, volume
from ostinato._symbolic.term import find, substitute, walk


def fuse_pointwise(graph: KernelGraph, context: Context) -> KernelGraph:
    return graph.map_nodes(lambda nodes: _fused(nodes, graph.escaping, context))


def _fused(nodes: Sequence[KernelNode], escaping: Collection[int], context: Context) -> list[KernelNode]:
    last_use = {buffer.position: place for place, node in enumerate(nodes) for buffer in node.buffers}
    fused = list(nodes[:1])
    for place, node in enumerate(nodes[1:], 1):
        dead = {b for b in fused[-1].written if b.position not in escaping and last_use[b.position] <= place}
        joined = _joined(fused[-1], node, dead, context.hardware.max_buffers)
        if isinstance(joined, KernelNode):
            fused[-1] = joined
            continue
        if joined:
            context.missed("pointwise fusion", node.origins, joined)
        fused.append(node)
    return fused


def _joined(first: KernelNode, second: KernelNode, dead: Collection[Buffer], max_buffers: int) -> KernelNode | str:
    """One kernel for both, or the reason against it, which is empty unless both are pointwise.

    The second may read what the first stores only at the same point, and the stored value is then forwarded to it.
    Reductions are joined only if they are short and fill one buffer, as a row of embedding bags does.
    """
    one, two = first.kernel, second.kernel
    if not (isinstance(one, Pointwise) and isinstance(two, Pointwise)):
        return ""
    if sums := find((one, two), Reduction):
        is_short = sum(bounds(volume(each.axes))[1] for each in sums) <= MAX_JOINED_STEPS
        if not is_short or extents(one.axes) != extents(two.axes) or one.written != two.written:
            return ""
    if (pairs := _aligned(one.axes, two.axes)) is None:
        return "the kernel before it runs over other points"
    axes = tuple(Axis(maximum(a.extent, b.extent), a.name) for a, b in pairs)
    earlier, stores = _over(one.stores, one.axes, axes), _over(two.stores, tuple(b for _, b in pairs), axes)
    overwritten = {buffer.position for buffer in two.written}
    if any(read.buffer.position in overwritten for read in find(one, Read)) or not all(
        _are_disjoint(a, b, axes) for a in earlier for b in stores
    ):
        return "it writes memory that the kernel before it uses"
    values = {
        Read(store.value.dtype, (), store.buffer, store.offset): store.value for store in earlier if _is_plain(store)
    }
    written = {buffer.position for buffer in one.written}
    if any(read.buffer.position in written and read not in values for read in find(stores, Read)):
        return "it reads the result of the kernel before it at other points"
    kernel = Pointwise(tuple(store for store in earlier if store.buffer not in dead) + substitute(stores, values), axes)
    if len(kernel.buffers) > max_buffers or len(walk(kernel)) > MAX_POINTWISE_TERMS:
        return "the kernel would be too large"
    results = {name: view for name, view in first.results.items() if view.buffer not in dead} | dict(second.results)
    return KernelNode(kernel, joined_origins(first, second), results)


def _are_disjoint(first: Store, second: Store, axes: Axes) -> bool:
    """Whether two stores surely miss each other, as those of a concatenation's parts do."""
    if first.buffer.position != second.buffer.position:
        return True
    shift, steps = second.offset - first.offset, [stride(first.offset, axis) for axis in axes]
    strides = [abs(step) for step in steps if isinstance(step, int)]
    if not isinstance(shift, int) or len(strides) < len(axes):
        return False
    span = 1 + sum(step * (bounds(axis.extent)[1] - 1) for step, axis in zip(strides, axes) if step <= abs(shift))
    period = math.gcd(*(step for step in strides if step > abs(shift)))
    return span <= (min(shift % period, -shift % period) if period else abs(shift))


def _aligned(one: Axes, two: Axes) -> list[tuple[Axis, Axis]] | None:
    """Pairs the axes. Small kernels may differ in the order of outer axes, and in one extent, such as their heads."""
    if extents(one) == extents(two):
        return list(zip(one, two))
    if (
        len(one) != len(two)
        or one[-1].extent != two[-1].extent
        or max(map(_fixed_volume, (one, two))) > MAX_MASKED_POINTS
    ):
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
    """Rewrites stores in other axes, and masks them where those are longer than their own."""
    mask = tuple(less_than(new, old.extent) for old, new in zip(own, axes) if new.extent != old.extent)
    return tuple(replace(store, mask=(*mask, *store.mask)) for store in masked(at(stores, own, axes), mask))


def _is_plain(store: Store) -> bool:
    """Whether it stores one element at each point, which a scatter may not."""
    return not store.mask and not store.is_atomic_max and not find(store.offset, Computed)
