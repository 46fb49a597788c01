"""Paired epilogues: a product takes on the pointwise kernel after it, which reads two columns a fixed distance apart.

A rotary embedding does that, and so does a gate whose two halves come from one product. The weights are permuted to
make such columns neighbours, and each pair makes the stores of both.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ostinato._compiler.context import Context
from ostinato._compiler.kernel_passes.columns import rearrangeable, under, width, with_columns
from ostinato._ir.kernel import NEXT_SUM, Axes, Buffer, Pointwise, Product, Read, Reduction, Store, free_axes
from ostinato._ir.kernel_graph import KernelGraph, KernelNode, joined_origins
from ostinato._ir.scalar import TRUE, Accumulator, Checked, Expr, Holds, Mask, undecided
from ostinato._symbolic.dim import Axis, Dim, Position, less_than
from ostinato._symbolic.index import at, axes_of, extents, loops, point_at, ravel, stride, unravel, volume
from ostinato._symbolic.term import Term, find, substitute, transform


class _Anchor(NamedTuple):
    """A read that ties the kernel's points to the product's: its `rows`, and the column at `start` plus `digits`."""

    read: Read
    rows: dict[Axis, Axis]
    digits: Axes
    start: int


def fuse_paired_epilogues(graph: KernelGraph, context: Context) -> KernelGraph:
    if not context.hardware.masks_columns:
        return graph

    def fused(nodes: Sequence[KernelNode]) -> list[KernelNode]:
        last_use = {buffer.position: place for place, node in enumerate(nodes) for buffer in node.buffers}
        result = list(nodes[:1])
        for place, node in enumerate(nodes[1:], 1):
            dead = {b for b in result[-1].written if b.position not in graph.escaping and last_use[b.position] == place}
            joined = _joined(result[-1], node, dead, graph, context)
            result[-1:] = [joined] if joined else [result[-1], node]
        return result

    return graph.map_nodes(fused)


def _joined(
    first: KernelNode, second: KernelNode, dead: Collection[Buffer], graph: KernelGraph, context: Context
) -> KernelNode | None:
    product, kernel = rearrangeable(first.kernel), second.kernel
    if not product or product.left.dtype is not NEXT_SUM.dtype or not isinstance(kernel, Pointwise):
        return None
    uses = Counter(buffer.position for each in (product, kernel) for buffer in each.buffers)
    if find(kernel, Reduction) or any(uses[buffer.position] > 1 for buffer in kernel.written):
        return None
    matrices = _matrices(product)
    distance = _distance(kernel, matrices)
    edges = (width(product), *(edge for each in matrices.values() for edge in (each.start, each.stop)))
    if not distance or any(edge % (2 * distance) for edge in edges):
        return None
    shape = width(product) // (2 * distance), distance
    group, place = pair = axes_of(shape, "pair")
    sides = [2 * distance * group + distance * side + place for side in range(2)]
    stores = _stores(product, kernel, list(_anchors(product, kernel, matrices)), sides)
    if stores is None or len(uses) - len(dead) > context.hardware.max_buffers:
        context.missed("paired epilogue", second.origins, "it reads other columns too, or takes too many buffers")
        return None
    column = Axis(width(product), "paired")
    order = np.arange(width(product)).reshape(-1, 2, distance).swapaxes(1, 2).ravel()
    paired = with_columns([product], column, lambda tables, axis: tables[0].take(order, axis), graph.buffers)
    kept = at(tuple(each for each in stores if each.buffer not in dead), pair, unravel(column // 2, shape))
    results = {name: view for name, view in first.results.items() if view.buffer not in dead} | dict(second.results)
    masked = tuple(_once_a_row(store, column) for store in under((-(column % 2),), kept))
    return KernelNode(replace(paired, stores=masked), joined_origins(first, second), results)


def _once_a_row(store: Store, column: Axis) -> Store:
    """Takes the conditions that pick a store's columns off its lookups and checks that all of a row's columns share."""
    picks = {condition for condition in store.mask if find(condition, Position) == [column]}

    def freed(term: Term) -> Term:
        if isinstance(term, Read) and column not in loops([term.offset]):
            return replace(term, mask=tuple(condition for condition in term.mask if condition not in picks))
        if isinstance(term, Checked):
            valid = substitute(term.valid, {each: TRUE for each in find(term, Holds) if picks.issuperset(each.mask)})
            return term if column in free_axes(valid) else replace(term, valid=valid)
        return term

    return transform(store, freed)


def _matrices(product: Product) -> dict[Buffer, range]:
    """The buffers that the product fills as dense matrices, each with the columns that it holds."""
    (column,), rows, found = product.columns, product.rows, {}
    for store in product.stores:
        count = store.buffer.size // volume(rows)
        start = ravel(rows, extents(rows)) * count + column - store.offset
        if isinstance(count, int) and isinstance(start, int) and 0 <= start <= width(product) - count:
            ends = (substitute(store.mask, {column: each}) for each in (start, start + count - 1))
            if all(undecided(mask) == () for mask in ends):
                found[store.buffer] = range(start, start + count)
    return found


def _anchors(product: Product, kernel: Pointwise, matrices: Mapping[Buffer, range]) -> Iterator[_Anchor]:
    for read in (read for read in find(kernel, Read) if read.buffer in matrices):
        columns = matrices[read.buffer]
        origin = ravel(product.rows, extents(product.rows)) * len(columns)
        rows = {
            axis: row
            for row in product.rows
            for axis in kernel.axes
            if axis.extent == row.extent and stride(read.offset, axis) == stride(origin, row)
        }
        digits = tuple(axis for axis in kernel.axes if axis not in rows)
        start = substitute(read.offset, rows) - origin - ravel(digits, extents(digits))
        if isinstance(start, int) and len(rows) == len(product.rows) and _fits(read, digits, start, len(columns)):
            yield _Anchor(read, rows, digits, columns.start + start)


def _fits(read: Read, digits: Axes, start: int, count: int) -> bool:
    """Whether a read never runs on into the next row. Its mask may cut the outermost digit short."""
    inner, total = volume(digits[1:]), volume(digits)
    if not isinstance(inner, int) or not isinstance(total, int) or not digits or not total or not 0 <= start <= count:
        return False
    fitting = (count - start) // inner
    if fitting * inner >= total:
        return True
    return undecided(substitute(read.mask, {digits[0]: fitting + Axis(total // inner - fitting, "beyond")})) is None


def _distance(kernel: Pointwise, matrices: Collection[Buffer]) -> int:
    """Between the first two results that a store reads at the kernel's first point, or 0."""
    for store in kernel.stores:
        offsets = [read.offset for read in find(store, Read) if read.buffer in matrices]
        firsts = substitute(tuple(offsets), dict.fromkeys(kernel.axes, 0))
        if distances := [abs(step) for each in firsts if isinstance(step := each - firsts[0], int) and step]:
            return min(distances)
    return 0


def _stores(product: Product, kernel: Pointwise, anchors: list[_Anchor], sides: list[Dim]) -> list[Store] | None:
    """Those of both kernels for a pair of columns, unless the second needs a result of the first from elsewhere."""
    own = Accumulator(NEXT_SUM.dtype)
    stores = [
        store
        for side, total in zip(sides, (own, NEXT_SUM))
        for store in under((), substitute(product.stores, {product.columns[0]: side, own: total}))
    ]
    values: dict[tuple[Buffer, Dim], Expr] = {(store.buffer, store.offset): store.value for store in stores}

    def is_at_hand(read: Read, anchor: _Anchor, mask: Mask) -> bool:
        return read.buffer is anchor.read.buffer and (read.buffer, read.offset) in values and {*read.mask} <= {*mask}

    for store in kernel.stores:
        # Every point at which the store is made must have its column.
        usable = [each for each in anchors if set(each.read.mask) <= set(store.mask)]
        if not usable or store.is_atomic_max:
            return None
        anchor = min(usable, key=lambda each: (each.read not in find(store, Read), each.start))
        for side in sides:
            flat = side - anchor.start
            point = point_at(flat, anchor.digits)
            outermost = point[anchor.digits[0]]
            inside = outermost, less_than(outermost, anchor.digits[0].extent)
            for each in under(inside, [substitute(store, anchor.rows | point)]):
                reads = [read for read in find(each, Read) if read.buffer in product.written]
                if not all(is_at_hand(read, anchor, each.mask) for read in reads):
                    return None
                stores.append(substitute(each, {read: values[read.buffer, read.offset] for read in reads}))
    return stores
