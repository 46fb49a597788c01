"""Horizontal fusion: one kernel for the products that share their left operand, as query, key and value do."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ostinato._compiler.context import Context
from ostinato._heuristics import COLUMN_ALIGNMENT
from ostinato._ir.kernel import Contraction, Kernel, Read, Store
from ostinato._ir.kernel_graph import BufferTable, KernelGraph, KernelNode, joined_origins
from ostinato._ir.scalar import masked, undecided
from ostinato._symbolic.dim import Axis, evaluate, less_than
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import substitute


def fuse_horizontally(graph: KernelGraph, context: Context) -> KernelGraph:
    if not context.hardware.masks_columns:
        return graph

    def fused(nodes: Sequence[KernelNode]) -> list[KernelNode]:
        return [_merged(family, graph.buffers) if family[1:] else family[0] for family in _families(nodes, context)]

    return graph.map_nodes(fused)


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


def _shared_part(kernel: Kernel) -> object:
    match kernel:
        case Contraction(_, (), rows, (Axis(int(width)),), depth, left, right):
            if right.buffer.constant and not kernel.looks_up_weights and width % COLUMN_ALIGNMENT == 0:
                return rows, depth, left, right.buffer.dtype
    return None


def _why_apart(family: list[KernelNode], node: KernelNode, max_buffers: int) -> str:
    """The fused kernel runs at the first one's position, so a later one may read only what is ready by then."""
    first, kernel = family[0].kernel, node.kernel
    available = {*first.buffers} - first.written | kernel.written
    if not all(buffer.constant or buffer in available for buffer in kernel.buffers):
        return "its epilogue reads a value that the first product with this operand does not"
    total = {buffer for member in (*family, node) for buffer in member.kernel.buffers}
    return "the kernel would take too many buffers" if len(total) - len(family) > max_buffers else ""


def _merged(family: list[KernelNode], buffers: BufferTable) -> KernelNode:
    kernels = [node.kernel for node in family if isinstance(node.kernel, Contraction)]
    first = kernels[0]
    blocks = [buffers.contents[each.right.buffer].reshape(-1, evaluate(volume(each.columns), {})) for each in kernels]
    weights = buffers.constant(first.right.buffer.dtype, np.concatenate(blocks, axis=1))
    column = Axis(sum(block.shape[1] for block in blocks), "merged")
    stores, start = [], 0
    for kernel, block in zip(kernels, blocks):
        own = column - start
        mask = undecided((own, less_than(own, block.shape[1]))) or ()
        for store in substitute(kernel.stores, {kernel.columns[0]: own}):
            stores.append(Store(store.buffer, store.offset, masked(store.value, mask), mask))
        start += block.shape[1]
    axes = (*first.depth, column)
    right = Read(first.right.dtype, (), weights, ravel(axes, extents(axes)))
    merged = dataclasses.replace(first, stores=tuple(stores), columns=(column,), right=right)
    results = {name: result for node in family for name, result in node.results.items()}
    return KernelNode(merged, joined_origins(*family), results)
