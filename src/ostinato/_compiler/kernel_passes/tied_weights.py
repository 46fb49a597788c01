"""Stores a table once if it is both looked up and multiplied by, as a language model's tied embedding is.

The lookup reads the copy that is packed for the product. Tables are matched by their contents, so it does not matter
whether the model transposes one initializer, reinterprets it or holds two.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ostinato._compiler.context import Context
from ostinato._compiler.schedule import packings_of
from ostinato._dtypes import Array, DType
from ostinato._heuristics import MIN_TIED_BYTES
from ostinato._ir.kernel import Buffer, Contraction, Kernel, Product, QuantizedMatMul, Read
from ostinato._ir.kernel_graph import KernelGraph, KernelNode, memory_type
from ostinato._ir.scalar import Computed, Expr, masked
from ostinato._ir.schedule import ReadablePacking
from ostinato._symbolic.dim import Dim, bounds
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import Term, find, transform

# Gives the element of a flat array at an offset.
Reader = Callable[[Dim], Expr]

_COMPARED_AT_ONCE = 1 << 16


def tie_weights(graph: KernelGraph, context: Context) -> KernelGraph:
    contents = graph.buffers.contents
    products: defaultdict[int, dict[Buffer, Product]] = defaultdict(dict)
    for kernel in (node.kernel for segment in graph.segments for node in segment.nodes):
        for weights in _weights(kernel):
            if isinstance(kernel, Product) and contents[weights].nbytes >= MIN_TIED_BYTES:
                products[contents[weights].nbytes][weights] = kernel

    def may_be_tied(buffer: Buffer) -> bool:
        return buffer.constant and contents[buffer].nbytes in products

    @cache
    def reader_of(table: Buffer) -> Reader | None:
        for weights, product in products[contents[table].nbytes].items():
            packing = packings_of(product, context).get(weights)
            if isinstance(packing, ReadablePacking) and (through := _view(table, weights, product, contents)):
                # Weights are stored by their contents, so the Plan has this array and the product's only once.
                packed = packing(contents[weights]).reshape(-1).view(memory_type(packing.dtype))
                return partial(through, partial(packing.read, graph.buffers.constant(packing.dtype, packed)))
        return None

    def tied_read(read: Term) -> Term:
        if not (isinstance(read, Read) and may_be_tied(read.buffer) and find(read.offset, Computed)):
            return read
        reader = reader_of(read.buffer)
        return masked(reader(read.offset).astype(read.dtype), read.mask) if reader else read

    def tied(node: KernelNode) -> KernelNode:
        kernel = node.kernel
        if not any(may_be_tied(buffer) and buffer not in _weights(kernel) for buffer in kernel.buffers):
            return node
        return replace(node, kernel=replace(kernel, stores=transform(kernel.stores, tied_read, Read)))

    return graph.map_nodes(partial(map, tied)) if products else graph


def _weights(kernel: Kernel) -> Sequence[Buffer]:
    if isinstance(kernel, QuantizedMatMul):
        return kernel.tables
    return [kernel.right.buffer] if isinstance(kernel, Contraction) and kernel.right.buffer.constant else []


def _view(
    table: Buffer, weights: Buffer, product: Product, contents: dict[Buffer, Array]
) -> Callable[[Reader, Dim], Expr] | None:
    """How to read the table through a reader of the weights, if they have the same elements."""
    looked_up, multiplied = _bits(contents[table]), _bits(contents[weights])
    if (table.dtype, weights.dtype) == (DType.uint8, DType.uint32):
        is_equal = _are_equal(looked_up.view(np.uint32), multiplied)
        return (lambda word, offset: word(offset // 4) >> offset % 4 * 8 & 0xFF) if is_equal else None
    if table.dtype is not weights.dtype:
        return None
    if _are_equal(looked_up, multiplied):
        return lambda element, offset: element(offset)
    columns = bounds(volume(product.columns))[1]
    depth = multiplied.size // columns
    if _are_equal(looked_up.reshape(columns, depth), multiplied.reshape(depth, columns).T):
        return lambda element, offset: element(offset % depth * columns + offset // depth)
    return None


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _are_equal(a: Array, b: Array) -> bool:
    """In bands of rows, so that a transposed one stays in the cache, and unequal tables cost only one band."""
    rows = max(_COMPARED_AT_ONCE * len(a) // a.size, 1)
    return all(np.array_equal(a[start : start + rows], b[start : start + rows]) for start in range(0, len(a), rows))
