"""Horizontal fusion: one kernel for the products that share their left operand.

Independent ones, such as query, key and value, have their columns side by side. Where one's epilogue reads the other's
result, as in a gated feed-forward layer, their columns alternate, and the two sums meet in registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ostinato._compiler.context import Context
from ostinato._compiler.kernel_passes.columns import rearrangeable, under, width, with_columns
from ostinato._heuristics import COLUMN_ALIGNMENT
from ostinato._ir.kernel import NEXT_SUM, Buffer, Contraction, Kernel, Product, QuantizedMatMul, Read, Store
from ostinato._ir.kernel_graph import BufferTable, KernelGraph, KernelNode, joined_origins
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import Axis, less_than
from ostinato._symbolic.term import find, substitute


def fuse_horizontally(graph: KernelGraph, context: Context) -> KernelGraph:
    if not context.hardware.masks_columns:
        return graph

    def fused(nodes: Sequence[KernelNode]) -> list[KernelNode]:
        nodes = _in_pairs(nodes, graph, context.hardware.max_buffers)
        return [_merged(family, graph.buffers) if family[1:] else family[0] for family in _families(nodes, context)]

    return graph.map_nodes(fused)


def _shared_part(kernel: Kernel) -> object:
    """What products must have in common to be fused, or None if this kernel cannot be."""
    if not (product := rearrangeable(kernel)) or width(product) % COLUMN_ALIGNMENT:
        return None
    if isinstance(product, Contraction):
        return product.rows, product.depth, product.left, product.right.buffer.dtype
    types = tuple(table.dtype for table in product.tables)
    return product.rows, product.depth, product.left, types, product.block, product.bits, product.rounds_left


def _families(nodes: Sequence[KernelNode], context: Context) -> list[list[KernelNode]]:
    families: list[list[KernelNode]] = []
    latest: dict[object, list[KernelNode]] = {}
    for node in nodes:
        key = _shared_part(node.kernel)
        if key in latest:
            if not (reason := _why_apart(latest[key], node, context.hardware.max_buffers)):
                latest[key].append(node)
                continue
            context.missed("horizontal fusion", node.origins, reason)
        families.append([node])
        if key is not None:
            latest[key] = families[-1]
    return families


def _why_apart(family: list[KernelNode], node: KernelNode, max_buffers: int) -> str:
    """The fused kernel runs at the first one's position, so a later one may read only what is ready by then."""
    first, kernel = family[0].kernel, node.kernel
    available = {*first.buffers} - first.written | kernel.written
    if not all(buffer.constant or buffer in available for buffer in kernel.buffers):
        return "its epilogue reads a value that the first product with this operand does not"
    return "the kernel would take too many buffers" if _buffer_count([*family, node]) > max_buffers else ""


def _buffer_count(family: Sequence[KernelNode]) -> int:
    """Of the fused kernel, which has one set of weights."""
    kernel = family[0].kernel
    tables = len(kernel.tables) if isinstance(kernel, QuantizedMatMul) else 1
    return len({buffer for node in family for buffer in node.kernel.buffers}) - (len(family) - 1) * tables


def _merged(family: list[KernelNode], buffers: BufferTable) -> KernelNode:
    kernels = [node.kernel for node in family if isinstance(node.kernel, Product)]
    column = Axis(sum(map(width, kernels)), "merged")
    stores: list[Store] = []
    start = 0
    for kernel in kernels:
        own = column - start
        stores += under((own, less_than(own, width(kernel))), substitute(kernel.stores, {kernel.columns[0]: own}))
        start += width(kernel)
    merged = with_columns(kernels, column, np.concatenate, buffers)
    results = {name: result for node in family for name, result in node.results.items()}
    return KernelNode(replace(merged, stores=tuple(stores)), joined_origins(*family), results)


def _in_pairs(nodes: Sequence[KernelNode], graph: KernelGraph, max_buffers: int) -> list[KernelNode]:
    uses = Counter(buffer.position for node in nodes for buffer in node.buffers)
    fused = list(nodes[:1])
    for node in nodes[1:]:
        dead = {b for b in fused[-1].written if b.position not in graph.escaping and uses[b.position] == 2}
        fits = _can_pair(fused[-1].kernel, node.kernel) and _buffer_count([fused[-1], node]) <= max_buffers
        fused.append(_paired(fused.pop(), node, dead, graph.buffers) if fits else node)
    return fused


def _can_pair(first: Kernel, second: Kernel) -> bool:
    """Whether the second product reads the first one's result, and only where both have the same row and column."""
    if not (isinstance(first, Product) and isinstance(second, Product)) or first.left.dtype is not NEXT_SUM.dtype:
        return False
    if (key := _shared_part(first)) is None or key != _shared_part(second) or width(first) != width(second):
        return False
    store, *others = substitute(first.stores, {first.columns[0]: second.columns[0]})
    reads = [read for read in find(second, Read) if read.buffer.position == store.buffer.position]
    is_apart = {each.position for each in second.written}.isdisjoint(each.position for each in first.buffers)
    return not others and not store.mask and is_apart and reads == [_read_of(store)]


def _paired(first: KernelNode, second: KernelNode, dead: Collection[Buffer], buffers: BufferTable) -> KernelNode:
    one, two = kernels = [node.kernel for node in (first, second) if isinstance(node.kernel, Product)]
    column = Axis(2 * width(one), "paired")
    (store,), later = (substitute(each.stores, {each.columns[0]: column // 2}) for each in kernels)
    later = substitute(substitute(later, {Accumulator(NEXT_SUM.dtype): NEXT_SUM}), {_read_of(store): store.value})
    stores = under((-(column % 2),), later if store.buffer in dead else (store, *later))
    paired = with_columns([one, two], column, lambda tables, axis: np.stack(tables, axis + 1), buffers)
    results = {name: view for name, view in first.results.items() if view.buffer not in dead} | dict(second.results)
    return KernelNode(replace(paired, stores=stores), joined_origins(second, first), results)


def _read_of(store: Store) -> Read:
    return Read(store.value.dtype, (), store.buffer, store.offset)
