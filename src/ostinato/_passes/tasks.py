"""Turns groups into tasks: kernels over buffers, and calls. What depends on constants alone is computed here."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ostinato._ir import oracle
from ostinato._ir.graph import Call, Graph, Handle, Provenance, Result, is_held
from ostinato._ir.index import at, axes_of, loops, ravel, symbols
from ostinato._ir.kernel import Axes, Fold, Kernel, Pointwise, Read, Rowwise, Store
from ostinato._ir.primitives import Convolution, Scan, Scatter
from ostinato._ir.scalar import Accumulator, Computed, Const, Expr, masked
from ostinato._ir.tensor import Constant, Literal, Load, Map, Reduce, Tensor, Value
from ostinato._ir.term import Term, find, transform
from ostinato._passes import forms
from ostinato._passes.fusion import Group, expand, fuse
from ostinato._passes.layout import (
    Buffers,
    Order,
    Placement,
    dense_offset,
    innermost,
    memory_type,
    order_for,
    order_like,
    row_major,
)

T = TypeVar("T")

# A larger result of constants, such as a tiled mask, is computed at run time rather than kept in the Plan.
_FOLDING_GROWTH = 1 << 26


@dataclass(frozen=True)
class KernelTask:
    kernel: Kernel
    provenance: Provenance


@dataclass(frozen=True)
class CallTask:
    """A placement is None for what is absent or stays on the host."""

    call: Call
    arguments: tuple[Placement | None, ...]
    results: tuple[Placement | None, ...]
    provenance: Provenance


Task = KernelTask | CallTask


class Tasks:
    """The tasks of one graph, each after those that it needs. Each result is written to its destination."""

    def __init__(
        self,
        graph: Graph,
        parameters: Mapping[Value, Placement],
        destinations: Mapping[int, Placement],
        buffers: Buffers,
        max_buffers: int,
    ) -> None:
        self.graph, self.buffers = graph, buffers
        self.tasks: list[Task] = []
        self.placements = dict(parameters)
        self._destinations = {graph.results[position]: placement for position, placement in destinations.items()}
        self._orders = _wanted_orders(graph)
        self._copies: dict[tuple[Placement, Order], Placement] = {}
        self._provenance = Provenance()
        for value, group in fuse(graph, max_buffers).items():
            self._provenance = self._provenance_of(group)
            if value not in self.placements:
                self._compute(group)
        for position, destination in destinations.items():
            self._provenance = graph.provenance.get(graph.results[position], Provenance())
            if self.placements[graph.results[position]] != destination:
                self.copy(self.placements[graph.results[position]], destination)
        sources = (graph.sources[name] for name in sorted(graph.symbols & graph.sources.keys()))
        self.fetched = {source.value: self._dense(source.value) for source in sources if source.place is not None}

    def placement(self, tensor: Value) -> Placement:
        return self.placements[tensor]

    def arranged(self, source: Placement, order: Order) -> Placement:
        """A dense copy with its axes in the given order."""
        if (source, order) not in self._copies:
            dense = self.buffers.new(source.buffer.dtype, source.shape, order)
            self._copies[source, order] = self._emit(copy_kernel(source, dense), dense)
        return self._copies[source, order]

    def copy(self, source: Placement, destination: Placement) -> None:
        self.tasks.append(KernelTask(copy_kernel(source, destination), self._provenance))

    def _dense(self, value: Value) -> Placement:
        source = self.placements[value]
        self._provenance = self.graph.provenance.get(value, Provenance())
        return source if source.is_row_major else self.arranged(source, row_major(len(source.shape)))

    def _provenance_of(self, group: Group) -> Provenance:
        """The producer's nodes stand first, as the heaviest."""
        known, main = self.graph.provenance, group.producer or group
        heavy = [member for member in main.members if not isinstance(member, Map)][-1:] or [group.root]
        views = [operand for operand in main.root.operands if isinstance(operand, Map) and operand.is_view]
        members = (known[member] for member in (*heavy, *group.members, *views) if member in known)
        origins = tuple(dict.fromkeys(origin for member in members for origin in member.origins))
        return Provenance(origins, known.get(group.root, Provenance()).conditions)

    def _compute(self, group: Group) -> None:
        match value := group.root:
            case Call():
                self._call(value)
            case Handle() | Result():
                pass
            case Constant(dtype, _, data):
                if dtype.is_numeric:
                    self.placements[value] = self.buffers.constant(dtype, data.array)
            case Literal(dtype, shape, elements) if value.is_constant:
                arrays = [element.array for element in elements if isinstance(element, Const)]
                self.placements[value] = self.buffers.constant(dtype, oracle.narrow(np.reshape(arrays, shape), dtype))  # type: ignore[arg-type]
            case Literal():
                self._map(value, value.choose(ravel(value.axes, value.shape)), ())
            case Map() if group.producer is None:
                self._map(value, self._inline(value.body, group), group.columns)
            case Scatter():
                self._scatter(value, group)
            case Scan():
                result = self._result(value, order_like(self.placements[value.input].offset, value.axes), shared=False)
                self.placements[value] = self._emit(forms.scan(value, self.placements[value.input], result), result)
            case Tensor() if not is_held(value):
                self._produce(value, group)

    def _map(self, tensor: Tensor, body: Expr, columns: Axes) -> None:
        is_view = isinstance(body, Read) and not body.mask and not find(body, Computed)
        if (
            is_view
            and isinstance(body, Read)
            and body.buffer.dtype is tensor.dtype.storage
            and tensor not in self._destinations
        ):
            self.placements[tensor] = Placement(body.buffer, tensor.shape, body.offset)
            return
        order = self._orders.get(tensor) or order_for(body, tensor.axes)
        result = self._result(tensor, order)
        stores = (Store(result.buffer, result.offset, body),)
        axes = tuple(axis for axis in loops([tensor.axes[position] for position in order]) if axis not in columns)
        kernel = Rowwise(stores, axes, columns, True) if find(body, Fold) else Pointwise(stores, axes + columns)
        self.placements[tensor] = self._emit(kernel, result)

    def _produce(self, tensor: Tensor, group: Group) -> None:
        """A product or a reduction, with whatever follows it element by element in its store."""
        main = group.producer or group
        producer = main.root
        assert isinstance(producer, Tensor)
        form = forms.form_of(producer, self, lambda value: self._inline(value, main))
        index, order = tensor.axes, form.order
        value: Expr = Accumulator(producer.dtype.compute)
        if isinstance(tensor, Map) and group.producer:
            index = group.root_index
            value = self._inline(at(tensor.body, tensor.axes, index), group)
            order = order_like(
                at(dense_offset(producer.shape, form.order), producer.axes, group.producer_index), tensor.axes
            )
        result = self._result(tensor, self._orders.get(tensor) or order)
        store = at(Store(result.buffer, result.offset_at(index), value), producer.axes, form.index)
        self.placements[tensor] = self._emit(form.kernel((store,)), result)

    def _scatter(self, tensor: Scatter, group: Group) -> None:
        result = self._result(tensor, row_major(tensor.rank), shared=False)
        self.copy(self.placements[tensor.base], result)
        update = self._inline((tensor.index, tensor.value, tensor.mask), group)
        self.tasks.append(KernelTask(forms.scatter(tensor, result, *update), self._provenance))
        self.placements[tensor] = result

    def _call(self, call: Call) -> None:
        provenance = self._provenance
        arguments = [None if value is None or is_held(value) else self._dense(value) for value in call.arguments]
        results = []
        for value in call.results:
            if isinstance(value, Tensor) and not is_held(value):
                self.placements[value] = self.buffers.new(value.dtype, value.shape)
            results.append(self.placements.get(value))
        self.tasks.append(CallTask(call, tuple(arguments), tuple(results), provenance))

    def _result(self, tensor: Tensor, order: Order, shared: bool = True) -> Placement:
        """A kernel that reads its own result does not share it with the host, where that may be slow."""
        if shared and tensor in self._destinations:
            return self._destinations[tensor]
        return self.buffers.new(tensor.dtype, tensor.shape, order)

    def _inline(self, terms: T, group: Group) -> T:
        """Spells out the group's members, and reads all else from where it is stored."""
        done: dict[Load, Expr] = {}

        def resolve(load: Term) -> Term:
            if not isinstance(load, Load):
                return load
            tensor = load.tensor
            if group.producer and tensor is group.producer.root:
                return Accumulator(load.dtype)
            if tensor not in group.inlined:
                return self.placements[tensor].read(load.index, load.mask)
            if load not in done:
                assert isinstance(tensor, Map | Reduce)
                body = transform(expand(tensor, load.index, group.columns), resolve)
                is_fold = isinstance(tensor, Reduce)
                done[load] = Fold(load.dtype, tensor.op, group.columns, body) if is_fold else masked(body, load.mask)  # type: ignore[union-attr]
            return done[load]

        return transform(terms, resolve)

    def _emit(self, kernel: Kernel, result: Placement) -> Placement:
        """Adds a kernel as a task, or runs it now. Either way, gives where its result is."""
        inputs = [buffer for buffer in kernel.buffers if buffer is not result.buffer]
        size = result.buffer.size
        if isinstance(size, int) and all(buffer.constant for buffer in inputs) and not symbols(kernel):
            arrays = {buffer: self.buffers.contents[buffer] for buffer in inputs}
            modest = size <= _FOLDING_GROWTH + 8 * sum(array.size for array in arrays.values())
            if modest and result not in self._destinations.values():
                arrays[result.buffer] = np.zeros(size, memory_type(result.buffer.dtype))
                if not oracle.run(kernel, arrays):
                    constant = self.buffers.constant(result.buffer.dtype, arrays[result.buffer])
                    return dataclasses.replace(result, buffer=constant.buffer)
        self.tasks.append(KernelTask(kernel, self._provenance))
        return result


def copy_kernel(source: Placement, destination: Placement) -> Kernel:
    axes = axes_of(source.shape)
    offset = destination.offset_at(axes)
    ordered = loops([axes[position] for position in order_like(offset, axes)])
    return Pointwise((Store(destination.buffer, offset, source.read(axes)),), ordered)


def _wanted_orders(graph: Graph) -> dict[Value, Order]:
    """Convolutions want their channels last, and calls and results their tensors row-major."""
    wanted: dict[Value, Order] = {}
    for value in graph.values:
        if isinstance(value, Convolution):
            wanted[value.input] = innermost(1, value.rank)
    arguments = (argument for value in graph.values if isinstance(value, Call) for argument in value.arguments)
    return wanted | {
        value: row_major(value.rank) for value in (*arguments, *graph.results) if isinstance(value, Tensor)
    }
