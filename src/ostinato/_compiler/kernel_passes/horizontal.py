"""Horizontal fusion: one kernel for the products that share their left operand.

Independent ones, such as query, key and value, have their columns side by side. Where one's epilogue reads the other's
result, as in a gated feed-forward layer, their columns alternate, and the two sums meet in registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from ostinato._compiler.context import Context
from ostinato._dtypes import Array
from ostinato._heuristics import COLUMN_ALIGNMENT
from ostinato._ir.kernel import NEXT_SUM, Buffer, Contraction, Kernel, NextSum, Product, QuantizedMatMul, Read, Store
from ostinato._ir.kernel_graph import BufferTable, KernelGraph, KernelNode, joined_origins
from ostinato._ir.scalar import Accumulator, Mask, masked, undecided
from ostinato._symbolic.dim import Axis, evaluate, less_than
from ostinato._symbolic.index import extents, ravel, volume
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
    if not isinstance(kernel, Product) or kernel.batch or kernel.looks_up_weights or find(kernel, NextSum):
        return None
    match kernel.columns, kernel:
        case (Axis(int(width)),), _ if width % COLUMN_ALIGNMENT:
            return None
        case (Axis(int()),), Contraction(right=right) if right.buffer.constant:
            return kernel.rows, kernel.depth, kernel.left, right.buffer.dtype
        case _, QuantizedMatMul():
            types = tuple(table.dtype for table in kernel.tables)
            return kernel.rows, kernel.depth, kernel.left, types, kernel.block, kernel.bits, kernel.rounds_left
    return None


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
    column = Axis(sum(map(_width, kernels)), "merged")
    stores, start = [], 0
    for kernel in kernels:
        own = column - start
        mask = undecided((own, less_than(own, _width(kernel)))) or ()
        stores += _under(mask, substitute(kernel.stores, {kernel.columns[0]: own}))
        start += _width(kernel)
    merged = _with_weights(kernels, column, np.concatenate, buffers)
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
    if (key := _shared_part(first)) is None or key != _shared_part(second) or _width(first) != _width(second):
        return False
    store, *others = substitute(first.stores, {first.columns[0]: second.columns[0]})
    reads = [read for read in find(second, Read) if read.buffer.position == store.buffer.position]
    is_apart = {each.position for each in second.written}.isdisjoint(each.position for each in first.buffers)
    return not others and not store.mask and is_apart and reads == [_read_of(store)]


def _paired(first: KernelNode, second: KernelNode, dead: Collection[Buffer], buffers: BufferTable) -> KernelNode:
    one, two = kernels = [node.kernel for node in (first, second) if isinstance(node.kernel, Product)]
    column = Axis(2 * _width(one), "paired")
    (store,), later = (substitute(each.stores, {each.columns[0]: column // 2}) for each in kernels)
    later = substitute(substitute(later, {Accumulator(NEXT_SUM.dtype): NEXT_SUM}), {_read_of(store): store.value})
    stores = _under((-(column % 2),), later if store.buffer in dead else (store, *later))
    paired = _with_weights([one, two], column, lambda tables, axis: np.stack(tables, axis + 1), buffers)
    results = {name: view for name, view in first.results.items() if view.buffer not in dead} | dict(second.results)
    return KernelNode(replace(paired, stores=stores), joined_origins(second, first), results)


def _with_weights(
    kernels: Sequence[Product], column: Axis, join: Callable[[list[Array], int], Array], buffers: BufferTable
) -> Product:
    """The first product, with the columns of all. `join` takes their weights, and the axis of the columns in those."""

    def joined(tables: Sequence[Buffer], axis: int) -> Buffer:
        shapes = ((-1, _width(kernel)) if axis else (_width(kernel), -1) for kernel in kernels)
        arrays = [buffers.contents[table].reshape(shape) for table, shape in zip(tables, shapes)]
        return buffers.constant(tables[0].dtype, join(arrays, axis))

    first = kernels[0]
    if isinstance(first, QuantizedMatMul):
        tables = zip(*(each.tables for each in kernels if isinstance(each, QuantizedMatMul)))
        codes, scales, *zeros = (joined(alike, 0) for alike in tables)
        return replace(first, column=column, codes=codes, scales=scales, zeros=zeros[0] if zeros else None)
    weights = joined([each.right.buffer for each in kernels if isinstance(each, Contraction)], 1)
    axes = (*first.depth, column)
    return replace(first, columns=(column,), right=Read(first.right.dtype, (), weights, ravel(axes, extents(axes))))


def _under(mask: Mask, stores: Sequence[Store]) -> tuple[Store, ...]:
    return tuple(replace(store, value=masked(store.value, mask), mask=mask + store.mask) for store in stores)


def _read_of(store: Store) -> Read:
    return Read(store.value.dtype, (), store.buffer, store.offset)


def _width(kernel: Product) -> int:
    return evaluate(volume(kernel.columns), {})
