"""Turns groups into tasks: kernels over buffers, and calls. A kernel that reads only constants is folded here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from ostinato._compiler.context import Context
from ostinato._compiler.fusion import templates
from ostinato._compiler.fusion.destinations import Destinations
from ostinato._compiler.fusion.grouping import Group, expand, group_values
from ostinato._compiler.fusion.layout import (
    Buffers,
    Order,
    Place,
    Placement,
    dense_offset,
    order_for,
    order_like,
    row_major,
)
from ostinato._dataclasses import dataclass
from ostinato._heuristics import MAX_FOLDING_GROWTH, typical
from ostinato._ir import oracle
from ostinato._ir.graph import Branch, Call, Graph, HostCall, Provenance
from ostinato._ir.kernel import Axes, Kernel, Pointwise, Read, Reduction, Rowwise, Store
from ostinato._ir.kernel_graph import View, memory_type
from ostinato._ir.primitives import Concatenation, Fixpoint, Recurrence, Scan, Scatter
from ostinato._ir.scalar import Accumulator, Computed, Const, Expr, masked
from ostinato._ir.tensor import Constant, Literal, Load, Map, Reduce, Tensor, Value
from ostinato._symbolic.index import MAX_NESTING, at, axes_of, loops, nesting, ravel, symbols, volume
from ostinato._symbolic.term import Term, find, transform

T = TypeVar("T")


@dataclass(frozen=True)
class KernelTask:
    """`results` are the named values that it finishes storing."""

    kernel: Kernel
    provenance: Provenance
    results: Mapping[str, View] = field(default_factory=dict)


@dataclass(frozen=True)
class CallTask:
    call: Call
    arguments: tuple[Place | None, ...]
    results: tuple[Place, ...]
    provenance: Provenance


Task = KernelTask | CallTask


class TaskBuilder:
    """The tasks of one graph, each after those that it needs. Each numeric result is written to its destination."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[Place],
        destinations: Sequence[Place],
        buffers: Buffers,
        context: Context,
    ) -> None:
        self.graph, self.buffers, self.hardware = graph, buffers, context.hardware
        self.tasks: list[Task] = []
        self.places = dict(zip(graph.parameters, arguments, strict=True))
        groups = group_values(graph, context)
        self._destinations = Destinations(graph, groups, dict(self.places), destinations, buffers, self.hardware)
        self._copies: dict[tuple[Placement, Order], Placement] = {}
        self._provenance = Provenance()
        for value, group in groups.items():
            if value not in self.places:
                self._provenance = self._provenance_of(group)
                count = len(self.tasks)
                self._compute(group)
                self._name(value, self.places.get(value))
                if group.why_stored and any(isinstance(task, KernelTask) for task in self.tasks[count:]):
                    context.missed("fusion", graph.provenance.get(value, self._provenance).origins, group.why_stored)
        sources = (graph.sources[name] for name in sorted(graph.symbols & graph.sources.keys()))
        self.readbacks = {source.value: self._dense(source.value) for source in sources if source.place is not None}
        self._deliver()

    def placement(self, tensor: Value) -> Placement:
        place = self.places[tensor]
        assert isinstance(place, Placement)
        return place

    def arranged(self, source: Placement, order: Order) -> Placement:
        """A dense copy with its axes in the given order."""
        if (source, order) not in self._copies:
            dense = self.buffers.place(source.buffer.dtype, source.shape, order)
            self._copies[source, order] = self._emit(copy_kernel(source, dense), dense)
        return self._copies[source, order]

    def _compute(self, group: Group) -> None:
        match value := group.root:
            case Call():
                self._call(value)
            case Constant(dtype, _, data):
                self.places[value] = self.buffers.place_constant(dtype, data.array)
            case Literal(dtype, shape, elements) if all(isinstance(element, Const) for element in elements):
                array = np.array([element.array for element in elements if isinstance(element, Const)])
                self.places[value] = self.buffers.place_constant(
                    dtype, oracle.narrow(array, dtype).reshape(np.array(shape, int))
                )
            case Literal():
                self._map(value, value.choose(ravel(value.axes, value.shape)), ())
            case Map() if group.producer is None:
                self._map(value, self._inline(value.body, group), group.columns)
            case Scatter():
                self._scatter(value, group)
            case Concatenation():
                self._concatenate(value)
            case Scan():
                self._scan(value)
            case Fixpoint():
                terms = self._inline((value.start, value.step, value.unsettled), group)
                self._store(value, row_major(value.rank), partial(templates.fixpoint, value, *terms))
            case Recurrence():
                states = self._inline((value.first, value.following), group)
                self._store(value, row_major(value.rank), partial(templates.recurrence, value, *states))
            case Tensor():
                self._produce(value, group)

    def _map(self, tensor: Tensor, body: Expr, columns: Axes) -> None:
        if isinstance(body, Read) and _is_view(body, tensor) and nesting([body.offset]) < MAX_NESTING:
            self.places[tensor] = Placement(body.buffer, tensor.shape, body.offset)
            return

        def kernel(result: Placement) -> Kernel:
            stores = (Store(result.buffer, result.offset, body),)
            axes = loops([tensor.axes[position] for position in order_like(result.offset, tensor.axes)])
            rows = tuple(axis for axis in axes if axis not in columns)
            return Rowwise(stores, rows, columns, True) if find(body, Reduction) else Pointwise(stores, axes)

        self._store(tensor, order_for(body, tensor.axes), kernel)

    def _produce(self, tensor: Tensor, group: Group) -> None:
        """Emits a product or a reduction, with its elementwise epilogue."""
        main = group.producer or group
        producer = main.root
        assert isinstance(producer, Tensor)
        template = templates.template_of(producer, self, lambda value: self._inline(value, main))
        index, order = tensor.axes, template.order
        value: Expr = Accumulator(producer.dtype.compute)
        if isinstance(tensor, Map):
            index = group.root_index
            value = self._inline(at(tensor.body, tensor.axes, index), group)
            natural = at(dense_offset(producer.shape, template.order), producer.axes, group.producer_index)
            order = order_like(natural, tensor.axes)

        def kernel(result: Placement) -> Kernel:
            return template.kernel(
                (at(Store(result.buffer, result.offset_at(index), value), producer.axes, template.index),)
            )

        self._store(tensor, order, kernel)

    def _store(self, tensor: Tensor, order: Order, kernel_for: Callable[[Placement], Kernel]) -> None:
        """Writes a tensor at its destination, unless it has none or the kernel also reads that buffer."""
        if destination := self._destinations.get(tensor):
            kernel = kernel_for(destination)
            if not _reads(kernel, destination):
                self.places[tensor] = destination
                self._add(kernel)
                return
        result = self.buffers.place(tensor.dtype, tensor.shape, self._destinations.order(tensor) or order)
        self.places[tensor] = self._emit(kernel_for(result), result)

    def _scan(self, tensor: Scan) -> None:
        source = self.placement(tensor.input)
        self._store(tensor, order_like(source.offset, tensor.axes), partial(templates.scan, tensor, source))

    def _scatter(self, tensor: Scatter, group: Group) -> None:
        base, result = self.placement(tensor.base), self._destinations.get(tensor)
        writes = self._inline(tensor.writes, group)
        if tensor.is_atomic:
            # Its base is a table that was cleared for it alone.
            result = base
        elif result is None or _reads(writes, result):
            result = self.buffers.place(tensor.dtype, tensor.shape)
        self.buffers.pieced.discard(result.buffer.position)
        if 0 not in base.shape:
            self._move(base, result.stretch(base.shape, 0, 0))
        self._add(templates.scatter(tensor, result, writes))
        self.places[tensor] = result

    def _concatenate(self, tensor: Concatenation) -> None:
        for part, stretch in zip(tensor.parts, self._destinations.stretches(tensor)):
            self._move(self.placement(part), stretch)
        self.places[tensor] = self._destinations.whole(tensor)

    def _call(self, call: Call) -> None:
        provenance = self._provenance
        # A subgraph takes its arguments in any layout. A host function takes them dense.
        place = self._dense if isinstance(call, HostCall) else self.places.__getitem__
        arguments = tuple(None if value is None else place(value) for value in call.arguments)
        for value in call.results:
            if isinstance(call, HostCall) and value in self._destinations.host_names:
                self.places[value] = self._destinations.host_names[value]
                continue
            wanted = self._destinations.get(value) if isinstance(call, Branch) else None
            is_resizable = wanted is not None and wanted.resized(wanted.shape) == wanted
            self.places[value] = wanted if wanted and is_resizable else self.buffers.place_for(value)
        self.tasks.append(CallTask(call, arguments, tuple(self.places[value] for value in call.results), provenance))

    def _deliver(self) -> None:
        """Copies the results that are not yet at their destinations. Arguments are overwritten last."""
        is_overlaid, late = self._destinations.is_overlaid, []
        for value, destination in self._destinations.results:
            source = self.placement(value)
            self._provenance = self.graph.provenance.get(value, Provenance())
            if not is_overlaid(destination):
                self._move(source, destination)
                self._name(value, destination)
            elif not destination.is_at(source):
                late.append(
                    (
                        self.arranged(source, row_major(len(source.shape))) if is_overlaid(source) else source,
                        destination,
                    )
                )
        for source, destination in late:
            self._move(source, destination)

    def _move(self, source: Placement, destination: Placement) -> None:
        if destination.is_at(source):
            return
        if source.buffer.position == destination.buffer.position:
            source = self.arranged(source, row_major(len(source.shape)))
        self._add(copy_kernel(source, destination))

    def _dense(self, value: Value) -> Place:
        source = self.places[value]
        self._provenance = self.graph.provenance.get(value, Provenance())
        if isinstance(source, str) or source.is_row_major:
            return source
        return self.arranged(source, row_major(len(source.shape)))

    def _inline(self, terms: T, group: Group) -> T:
        """Inlines the group's members, and turns every other load into a read of its buffer."""
        done: dict[Load, Expr] = {}

        def spell_out(load: Load, tensor: Map | Reduce) -> Expr:
            body = transform(expand(tensor, load.index, group.columns), resolve, Load)
            return (
                masked(body, load.mask)
                if isinstance(tensor, Map)
                else Reduction(load.dtype, tensor.op, group.columns, body)
            )

        def resolve(load: Term) -> Term:
            if not isinstance(load, Load):
                return load
            if group.producer and load.tensor is group.producer.root:
                return Accumulator(load.dtype)
            if not isinstance(load.tensor, Map | Reduce) or load.tensor not in group.inlined:
                return self.placement(load.tensor).read(load.index, load.mask)
            if load not in done:
                done[load] = spell_out(load, load.tensor)
            return done[load]

        return transform(terms, resolve, Load)

    def _add(self, kernel: Kernel) -> None:
        self.tasks.append(KernelTask(kernel, self._provenance))

    def _emit(self, kernel: Kernel, result: Placement) -> Placement:
        """Adds a kernel as a task, or constant-folds it. Returns where its result is."""
        inputs, size = [buffer for buffer in kernel.buffers if buffer is not result.buffer], result.buffer.size
        known = all(buffer.constant for buffer in inputs) and not symbols(kernel)
        if known and isinstance(size, int):
            arrays = {buffer: self.buffers.contents[buffer] for buffer in inputs}
            # The oracle holds all the terms of a reduction at once.
            terms = typical(volume(kernel.rows + kernel.columns)) if isinstance(kernel, Rowwise) else 0
            if max(size, terms) <= MAX_FOLDING_GROWTH + 8 * sum(array.size for array in arrays.values()):
                arrays[result.buffer] = np.zeros(size, memory_type(result.buffer.dtype))
                if not oracle.run(kernel, arrays):
                    return replace(result, buffer=self.buffers.constant(result.buffer.dtype, arrays[result.buffer]))
        self._add(kernel)
        return result

    def _provenance_of(self, group: Group) -> Provenance:
        """The nodes of a product or a reduction come first, as the costliest."""
        known, main = self.graph.provenance, group.producer or group
        heavy = [member for member in main.members if not isinstance(member, Map)][-1:] or [group.root]
        views = [operand for operand in main.root.operands if isinstance(operand, Map) and operand.is_view]
        members = (known[member] for member in (*heavy, *group.members, *views) if member in known)
        origins = tuple(dict.fromkeys(origin for member in members for origin in member.origins))
        return Provenance(origins, known.get(group.root, Provenance()).conditions)

    def _name(self, value: Value, place: Place | None) -> None:
        """Gives a value's names to the last task, if that is what stored it."""
        last = self.tasks[-1] if self.tasks else None
        if not (isinstance(value, Tensor) and isinstance(place, Placement) and isinstance(last, KernelTask)):
            return
        if place.buffer in last.kernel.written and not last.results and place.buffer.size == value.size:
            names = self.graph.provenance.get(value, Provenance()).names
            self.tasks[-1] = replace(last, results=dict.fromkeys(names, place.view(value.dtype)))


def copy_kernel(source: Placement, destination: Placement) -> Kernel:
    axes = axes_of(source.shape)
    offset = destination.offset_at(axes)
    ordered = loops([axes[position] for position in order_like(offset, axes)])
    return Pointwise((Store(destination.buffer, offset, source.read(axes)),), ordered)


def _reads(terms: object, place: Placement) -> bool:
    return any(read.buffer.position == place.buffer.position for read in find(terms, Read))


def _is_view(read: Read, tensor: Tensor) -> bool:
    return read.buffer.dtype is tensor.dtype.storage and not read.mask and not find(read, Computed)
