"""Lets a product of few rows compute its own left operand, where a normalisation or a map has just done so.

Every block of the product then repeats that work, which for a few rows costs less than a launch. The number of rows
is often free, so both kernels stay, and the first is idle whenever the second does its work.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import pairwise

from ostinato._ir.dim import Axis, bounds
from ostinato._ir.index import at, extents, ravel, unravel, volume
from ostinato._ir.kernel import BlockProduct, Contraction, Fed, Fold, Kernel, Pointwise, Read, Rowwise, Store
from ostinato._ir.scalar import Computed, Expr
from ostinato._ir.term import find
from ostinato._passes.loops import simplify_loops
from ostinato._passes.tasks import KernelTask

_MOST_OPERANDS = 2


def feed_products(
    segment: list[KernelTask], outliving: Collection[object], fed_rows: Callable[[Contraction | BlockProduct], int]
) -> list[KernelTask]:
    """`outliving` are the positions of the buffers that something beyond the segment reads."""
    uses = Counter(buffer.position for task in segment for buffer in task.kernel.buffers)
    tasks = segment[:1]
    for source, task in pairwise(segment):
        product = simplify_loops(task.kernel) if isinstance(task.kernel, Contraction | BlockProduct) else None
        if isinstance(product, Contraction | BlockProduct) and (left := _left(source.kernel, product)) is not None:
            rows, most, operand = volume(product.rows), fed_rows(product), product.left.buffer
            if max(bounds(rows)[0], 1) <= most:
                is_wanted = uses[operand.position] > 2 or operand.position in outliving
                stores = product.stores + (Store(operand, product.left.offset, left),) * is_wanted
                origins = tuple(dict.fromkeys((*task.provenance.origins, *source.provenance.origins)))
                results = {**(source.results if is_wanted else {}), **task.results}
                task = KernelTask(Fed(stores, product, left, most), replace(task.provenance, origins=origins), results)
                tasks[-1:] = [replace(source, results={}, idle=(rows, most))] * (bounds(rows)[1] > most)
        tasks.append(task)
    return tasks


def _left(source: Kernel, product: Contraction | BlockProduct) -> Expr | None:
    """What the source stores, in the product's axes, if that is all of the left operand and nothing else."""
    depth = product.depth if isinstance(product.depth, tuple) else (product.depth,)
    axes, left = product.rows + depth, product.left
    if not isinstance(left, Read) or [store.buffer for store in source.stores] != [left.buffer] or len(depth) != 1:
        return None
    if left.mask or left.offset != ravel(axes, extents(axes)) or not _are_apart(source, product):
        return None
    match simplify_loops(source):
        case Rowwise((store,), rows, (Axis(extent),) as columns, True) if extent == depth[0].extent:
            own, index = rows + columns, (*unravel(ravel(product.rows, extents(product.rows)), extents(rows)), *depth)
        case Pointwise((store,), own) if not find(store, Fold):
            index = unravel(left.offset, extents(own))
        case _:
            return None
    is_whole = not store.mask and store.offset == ravel(own, extents(own)) and volume(own) == volume(axes)
    return at(store.value, own, index) if is_whole else None


def _are_apart(source: Kernel, product: Contraction | BlockProduct) -> bool:
    """Whether the source is cheap to repeat, and no block would read what another one writes."""
    operands = {buffer.position for buffer in source.buffers if not buffer.constant and buffer not in source.written}
    touched = {buffer.position for buffer in product.written}
    rereads = any(read.buffer in source.written for read in find(product.stores, Read))
    return len(operands) <= _MOST_OPERANDS and not (operands & touched or rereads or find(source, Computed))
