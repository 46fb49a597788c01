"""Runs a kernel in NumPy. The compiler folds constants with it, and tests compare every device against it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import (
    NEXT_SUM,
    NORM,
    PEAK,
    Attention,
    Axes,
    Buffer,
    Cell,
    Contraction,
    Fixpoint,
    Kernel,
    Pointwise,
    Product,
    QuantizedMatMul,
    Read,
    Recurrence,
    Reduction,
    Rowwise,
    Scan,
    Serial,
    Store,
    WithPrologue,
)
from ostinato._ir.operators import Op, ZeroedRows, compute, identity, widen
from ostinato._ir.scalar import Accumulator, Apply, Checked, Computed, Const, Expr, Holds, Index, Mask
from ostinato._parallel import copy
from ostinato._symbolic.dim import Axis, Dim, Extremum, Polynomial, Quotient, Symbolic, evaluate
from ostinato._symbolic.index import stride, volume
from ostinato._symbolic.term import Term, find

_REDUCERS = {Op.ADD: np.add, Op.MULTIPLY: np.multiply, Op.MIN: np.minimum, Op.MAX: np.maximum}


def run(kernel: Kernel, arrays: Mapping[Buffer, Array], values: Mapping[str, int] | None = None) -> int:
    """Stores into flat arrays, one for each buffer, and gives the fault code or 0. `values` binds the symbols."""
    space = _Space(kernel, arrays, values or {})
    with np.errstate(all="ignore"):
        match kernel:
            case Pointwise(stores, axes):
                space.store(stores, axes)
            case Rowwise(stores, rows, columns, per_element):
                space.store(stores, rows + columns if per_element else rows)
            case Scan(stores, rows, column, op, body):
                spread = space.spread(space[body], (column,))
                space.accumulate(_REDUCERS[op].accumulate(spread, space.places((column,))[0], spread.dtype))
                space.store(stores, (*rows, column))
            case Serial(stores, axes, steps):
                for step in itertools.product(*(range(space.extents[axis]) for axis in steps)):
                    space.known = {axis: np.array(i) for axis, i in zip(steps, step)}
                    space.store(stores, axes)
            case Cell(stores):
                space.store(stores, kernel.point)
            case Recurrence():
                _recur(kernel, space)
            case Fixpoint():
                _settle(kernel, space)
            case Contraction(_, batch, rows, columns, depth, left, right):
                space.store_sums(kernel, space.product(space[left], space[right], batch, rows, columns, depth))
            case QuantizedMatMul(_, rows, column, depth, left):
                sums = space.product(space[left], space[kernel.weight], kernel.batch, rows, (column,), (depth,))
                space.store_sums(kernel, sums)
            case WithPrologue():
                return _with_prologue(kernel, arrays, space)
            case Attention():
                _attend(kernel, space)
    return space.fault


def _with_prologue(kernel: WithPrologue, arrays: Mapping[Buffer, Array], space: _Space) -> int:
    product, operand = kernel.product, kernel.product.left
    if evaluate(volume(product.rows), space.values) <= kernel.max_rows:
        if operand.buffer not in kernel.written:
            size = evaluate(operand.buffer.size, space.values)
            arrays = space.arrays = {**arrays, operand.buffer: np.zeros(size, arrays[operand.buffer].dtype)}
        space.store([Store(operand.buffer, operand.offset, kernel.left)], product.rows + product.depth_axes)
    return run(product, arrays, space.values) or space.fault


def _recur(kernel: Recurrence, space: _Space) -> None:
    space.store(kernel.stores, kernel.cell.point)
    for step in range(space.extents[kernel.step]):
        space.known = {kernel.step: np.array(step)}
        space.store(kernel.cell.stores, kernel.cell.point)


def _settle(kernel: Fixpoint, space: _Space) -> None:
    space.known = {each: space[value] for each, value in zip(kernel.carried, kernel.start)}
    for _ in range(kernel.limit):
        if not space[kernel.unsettled].any():
            break
        space.known = {each: space[value] for each, value in zip(kernel.carried, kernel.step)}
    space.store(kernel.stores, kernel.axes)


def _attend(kernel: Attention, space: _Space) -> None:
    batch, queries, keys = kernel.batch, (kernel.queries,), (kernel.keys,)
    space.accumulate(space.product(space[kernel.query], space[kernel.key], batch, queries, keys, (kernel.depth,)))
    logits, along = space.spread(space[kernel.score], keys), space.places(keys)
    if kernel.unmasked is not None:
        end, simpler = (space[each] for each in kernel.unmasked)
        logits = np.where(space[kernel.keys] < end, simpler, logits)
    if kernel.key_range is not None:
        first, key, end = (space[each] for each in (kernel.key_range[0], kernel.keys, kernel.key_range[1]))
        logits = np.where((first <= key) & (key < end), logits, np.float32(-np.inf))
    if kernel.part is not None:
        is_own = space[kernel.keys] % max(space.extents[kernel.part], 1) == space[kernel.part]
        logits, batch = np.where(is_own, logits, np.float32(-np.inf)), (*batch, kernel.part)
    peak = logits.max(along, keepdims=True, initial=-np.inf)
    weights = np.exp(logits - np.where(np.isneginf(peak), np.float32(0), peak))
    norm = weights.sum(along, keepdims=True)
    is_zeroed = {ZeroedRows.NONE: False, ZeroedRows.MASKED: norm == 0, ZeroedRows.NAN: ~(norm > 0)}
    weights = np.where(is_zeroed[kernel.zeroed], np.float32(0), weights / norm)
    values = space[kernel.value]
    if kernel.length is not None:
        values = np.where(space[kernel.keys] < space[kernel.length], values, np.float32(0))
    space.accumulate(space.product(weights, values, batch, queries, (kernel.width,), keys))
    space.known |= {PEAK: peak, NORM: norm}
    space.store(kernel.stores, (*batch, kernel.queries, kernel.width))
    space.store(kernel.statistics, (*batch, kernel.queries))


class _Space:
    """Evaluates terms to arrays with a dimension for each of the kernel's axes, of size 1 where it does not vary."""

    def __init__(self, kernel: Kernel, arrays: Mapping[Buffer, Array], values: Mapping[str, int]) -> None:
        self.arrays, self.values = arrays, values
        self.extents = {axis: max(evaluate(axis.extent, values), 0) for axis in find(kernel, Axis)}
        self.known: dict[Term, Array] = {}
        self.fault = 0

    def __getitem__(self, term: Expr | Dim) -> Array:
        if isinstance(term, int):
            return np.array(term)
        if term not in self.known:
            self.known[term] = self._index(term) if isinstance(term, Symbolic) else self._value(term)
        return self.known[term]

    def places(self, axes: Axes) -> tuple[int, ...]:
        return tuple(list(self.extents).index(axis) for axis in axes)

    def shape(self, axes: Sequence[Axis]) -> list[int]:
        return [extent if axis in axes else 1 for axis, extent in self.extents.items()]

    def spread(self, array: Array, axes: Axes) -> Array:
        return np.broadcast_to(array, np.broadcast_shapes(array.shape, tuple(self.shape(axes))))

    def accumulate(self, sums: Array) -> None:
        self.known = {Accumulator(DType.of(sums)): sums}

    def store_sums(self, kernel: Product, sums: Array) -> None:
        """If the depth is split, the first part gets the whole sum and the others get 0."""
        parts = () if kernel.part is None else (kernel.part,)
        self.accumulate(np.where(self[parts[0]] == 0, sums, sums.dtype.type(0)) if parts else sums)
        if NEXT_SUM in find(kernel.stores, Expr):
            self.known[NEXT_SUM] = np.roll(sums, -1, self.places(kernel.columns[-1:]))
        self.store(kernel.stores, parts + kernel.batch + kernel.rows + kernel.columns)

    def product(self, left: Array, right: Array, batch: Axes, rows: Axes, columns: Axes, depth: Axes) -> Array:
        def matrices(array: Array, *groups: Axes) -> Array:
            axes = sum(groups, ())
            moved = np.moveaxis(self.spread(array, axes), self.places(axes), range(len(axes)))
            return moved.reshape([int(np.prod(self.shape(group))) for group in groups])

        axes = batch + rows + columns
        sums = matrices(left, batch, rows, depth) @ matrices(right, batch, depth, columns)
        shape = [self.extents[axis] for axis in axes] + [1] * (len(self.extents) - len(axes))
        return np.moveaxis(sums.reshape(shape), range(len(axes)), self.places(axes))

    def store(self, stores: Sequence[Store], axes: Axes) -> None:
        if 0 in self.shape(axes):
            return
        for store in stores:
            memory, value = self.arrays[store.buffer], store.value
            copied = isinstance(value, Read) and value.buffer.dtype is store.buffer.dtype
            result = (
                self._read(value) if isinstance(value, Read) and copied else narrow(self[value], store.buffer.dtype)
            )
            if (
                not store.mask
                and not store.is_atomic_max
                and (window := self._window(memory, store.offset)) is not None
            ):
                copy(window, result.view(memory.dtype))
                continue
            offset, result, mask = np.broadcast_arrays(self[store.offset], result, self._holds(store.mask))
            if store.is_atomic_max:
                np.maximum.at(memory, offset[mask], result[mask])
            else:
                memory[offset[mask]] = result[mask].view(memory.dtype)

    def _index(self, dim: Symbolic) -> Array:
        match dim:
            case _ if not dim.varies:
                return np.array(dim.evaluate(self.values))
            case Axis():
                return np.arange(self.extents[dim]).reshape(self.shape([dim]))
            case Computed(value=value):
                return self[value].astype(np.int64)
            case Quotient(dividend, divisor):
                return np.asarray(self[dividend] // self[divisor])
            case Extremum(greatest, first, second):
                return np.asarray((np.maximum if greatest else np.minimum)(self[first], self[second]))
        assert isinstance(dim, Polynomial)
        products = (functools.reduce(np.multiply, (self[atom] for atom in atoms), self[c]) for atoms, c in dim.terms)
        return np.asarray(sum(products))

    def _value(self, value: Expr) -> Array:
        match value:
            case Const():
                return value.array
            case Index(dim=dim):
                return self[dim].astype(np.int64)
            case Holds(mask=mask):
                return self._holds(mask)
            case Apply(dtype, op, operands):
                return compute(op, dtype, *(self[operand] for operand in operands))
            case Read(buffer=buffer):
                return widen(self._read(value), buffer.dtype)
            case Reduction(dtype, op, axes, body):
                spread, start = self.spread(self[body], axes), identity(op, dtype)
                # NumPy sums pairwise only along the innermost axis, and drifts along the others.
                wide = np.float64 if value.is_float_sum else dtype.numpy
                total = _REDUCERS[op].reduce(spread, self.places(axes), wide, keepdims=True, initial=start)
                return total.astype(dtype.numpy)
        assert isinstance(value, Checked)
        self.fault = self.fault if self[value.valid].all() else value.code
        return self[value.value]

    def _holds(self, mask: Mask) -> Array:
        return np.asarray(functools.reduce(operator.and_, (self[condition] >= 0 for condition in mask), True))

    def _read(self, read: Read) -> Array:
        memory = self.arrays[read.buffer]
        if not read.mask and (window := self._window(memory, read.offset)) is not None:
            return window
        offset, mask = np.broadcast_arrays(self[read.offset], self._holds(read.mask))
        result = np.zeros(offset.shape, memory.dtype)
        result[mask] = memory[offset[mask]]
        return result

    def _window(self, memory: Array, offset: Dim) -> Array | None:
        """The elements at an affine offset as a strided view, which saves building an index array for large weights."""
        used = find(offset, Axis)
        steps = [stride(offset, axis) for axis in self.extents]
        if find(offset, Computed) or any(step is None or find(step, Axis) for step in steps):
            return None
        if any(axis in self.known and not self.known[axis].shape for axis in used) or 0 in self.shape(used):
            return None
        strides = [evaluate(step, self.values) for step in steps if step is not None]
        start = evaluate(
            offset - sum(axis * step for axis, step in zip(self.extents, steps) if step is not None), self.values
        )
        reach = [step * (size - 1) for step, size in zip(strides, self.shape(used))]
        if (
            start + sum(min(step, 0) for step in reach) < 0
            or start + sum(max(step, 0) for step in reach) >= memory.size
        ):
            raise IndexError(f"offset {offset} leaves a buffer of {memory.size} elements")
        raw = as_strided(
            memory.view(f"u{memory.itemsize}")[start:], self.shape(used), [s * memory.itemsize for s in strides]
        )
        return raw.view(memory.dtype)


def narrow(array: Array, dtype: DType) -> Array:
    """Values of a compute type, as a kernel stores them. A bfloat16 is given as its bits."""
    if dtype is DType.bfloat16:
        bits = compute(Op.ROUND_BFLOAT16, DType.float32, array).view(np.uint32) >> np.uint32(16)
        return np.where(np.isnan(array), 0x7FC0, bits).astype(np.uint16)
    return array.astype(dtype.storage.numpy)
