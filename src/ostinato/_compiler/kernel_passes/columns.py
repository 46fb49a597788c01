"""Helpers for the passes that rearrange a product's columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ostinato._dtypes import Array
from ostinato._ir.kernel import Buffer, Contraction, Kernel, NextSum, Product, QuantizedMatMul, Read, Store
from ostinato._ir.kernel_graph import BufferTable
from ostinato._ir.scalar import Mask, masked, undecided
from ostinato._symbolic.dim import Axis, evaluate
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import find


def rearrangeable(kernel: Kernel) -> Product | None:
    """The kernel, if it is a product with one matrix of weights, whose columns are one axis and are not paired yet."""
    if not isinstance(kernel, Product) or kernel.batch or kernel.looks_up_weights or find(kernel, NextSum):
        return None
    has_weights = isinstance(kernel, QuantizedMatMul) or kernel.right.buffer.constant
    return kernel if has_weights and len(kernel.columns) == 1 and isinstance(volume(kernel.columns), int) else None


def width(kernel: Product) -> int:
    return evaluate(volume(kernel.columns), {})


def with_columns(
    kernels: Sequence[Product], column: Axis, join: Callable[[list[Array], int], Array], buffers: BufferTable
) -> Product:
    """The first product, with the columns of all. `join` takes their weights, and the axis of the columns in those."""

    def joined(tables: Sequence[Buffer], axis: int) -> Buffer:
        shapes = ((-1, width(kernel)) if axis else (width(kernel), -1) for kernel in kernels)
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


def under(mask: Mask, stores: Iterable[Store]) -> tuple[Store, ...]:
    """The stores, made only where a mask holds too. Those that are then never made are left out."""
    masks = {store: undecided(mask + store.mask) for store in masked(tuple(stores), undecided(mask) or ())}
    return tuple(replace(store, mask=own) for store, own in masks.items() if own is not None)
