"""Checks the invariants of a Graph and of a KernelGraph, which every pass may rely on and must keep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from weakref import WeakSet

from ostinato._ir.graph import Call, Graph
from ostinato._ir.instructions import Assign, Branch, Check, Loop, Raise, is_runtime_symbol
from ostinato._ir.kernel import (
    Attention,
    Axes,
    Cell,
    Contraction,
    Fixpoint,
    Kernel,
    Pointwise,
    QuantizedMatMul,
    Read,
    Recurrence,
    Reduction,
    Rowwise,
    Scan,
    Serial,
    Size,
    WithPrologue,
    free_axes,
)
from ostinato._ir.kernel_graph import (
    Block,
    HostCall,
    KernelGraph,
    KernelNode,
    Operand,
    Readback,
    Segment,
    View,
    memory_type,
)
from ostinato._ir.scalar import Accumulator, Carried, carried
from ostinato._ir.tensor import Load, Map, Parameter, Reduce
from ostinato._symbolic.dim import Axis, Dim, Symbol
from ostinato._symbolic.index import loops, stride, symbols
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Term, find, terms_in

# A pass that changes nothing hands on the very program that it was given.
_verified: WeakSet[Graph | KernelGraph] = WeakSet()


class VerificationError(AssertionError):
    """A fault of the compiler's, not of the model's."""


def verify(program: Graph | KernelGraph, after: str) -> None:
    """`after` names the pass that made the program."""
    if program not in _verified:
        for problem in _graph_problems(program) if isinstance(program, Graph) else _Walk(program).problems():
            raise VerificationError(f"after {after}: {problem}")
        _verified.add(program)


def _graph_problems(graph: Graph) -> Iterator[str]:
    for value in graph.values:
        if isinstance(value, Parameter) and value not in graph.parameters:
            yield f"{value} {value.name!r} is used, but is no parameter of its graph"
        for load in find(value.fields, Load):
            if len(load.index) != load.tensor.rank or load.dtype is not load.tensor.dtype.compute:
                yield f"{value} loads {load.tensor} with the wrong rank or type"
        if isinstance(value, Map | Reduce):
            if value.body.dtype is not value.dtype.compute:
                yield f"{value} has elements of type {value.body.dtype}"
            yield from _unbound([value.body], loops(value.axes + (value.window if isinstance(value, Reduce) else ())))
        for inner in value.graphs if isinstance(value, Call) else ():
            yield from _graph_problems(inner)


class _Walk:
    """Follows a KernelGraph in order, with the symbols that may be bound and the buffers that may have been written."""

    def __init__(self, graph: KernelGraph) -> None:
        self.graph = graph
        self.bound: set[str] = set()
        self.written: set[int] = set()

    def problems(self) -> Iterator[str]:
        self._define(self.graph.inputs.values())
        yield from self._block(self.graph.body)
        if self.graph.slots:
            yield from _slot_problems(self.graph)

    def _block(self, block: Block) -> Iterator[str]:
        for instruction in block:
            match instruction:
                case Segment(nodes, sizes):
                    yield from self._needs(sizes)
                    for node in nodes:
                        problems = (*self._node(node), *_schedule_problems(node, sizes))
                        yield from (f"the kernel of {[each.name for each in node.origins]} {p}" for p in problems)
                case Check(_, condition) | Branch(condition) | Loop(condition):
                    yield from self._needs(condition)
                case Assign(values):
                    yield from self._needs(tuple(values.values()))
                    self.bound |= values.keys()
                case Readback(_, places):
                    self.bound |= places.keys()
                case HostCall(results=results):
                    self._define(results)
            if isinstance(instruction, Branch):
                yield from self._block(instruction.then)
                yield from self._block(instruction.otherwise)
            elif isinstance(instruction, Loop):
                yield from self._block(instruction.body)
            if _may_end(instruction):
                return

    def _node(self, node: KernelNode) -> Iterator[str]:
        yield from self._needs((node.kernel, *(buffer.size for buffer in node.buffers)))
        yield from _kernel_problems(node.kernel)
        computed = (node.kernel.product.left.buffer,) if isinstance(node.kernel, WithPrologue) else ()
        for buffer in node.kernel.buffers:
            if buffer.constant:
                array = self.graph.buffers.contents.get(buffer)
                if array is None or (array.size, array.dtype) != (buffer.size, memory_type(buffer.dtype)):
                    yield f"reads {buffer}, a constant whose contents are missing or do not fit"
            elif buffer.position not in self.written and buffer not in (*node.written, *computed) and buffer.size != 0:
                yield f"reads {buffer}, which nothing has written"
        if not {view.buffer for view in node.results.values()} <= node.written:
            yield "names a result that it does not store"
        self.written |= {buffer.position for buffer in node.written}

    def _define(self, operands: Iterable[Operand]) -> None:
        for operand in operands:
            self.bound |= {size.name for size in operand.shape or () if isinstance(size, Symbol)}
            self.written |= {operand.buffer.position} if isinstance(operand, View) else set()

    def _needs(self, terms: object) -> Iterator[str]:
        unbound = sorted(name for name in symbols(terms) - self.bound if not is_runtime_symbol(name))
        return (f"uses the symbol {name} before it is bound" for name in unbound)


def _may_end(instruction: object) -> bool:
    """Whether no run gets past an instruction, so that what follows may use what was never made."""
    match instruction:
        case Branch(_, then, otherwise):
            return any(map(_may_end, then)) and any(map(_may_end, otherwise))
        case Check(condition=int(condition)):
            return condition < 0
    return isinstance(instruction, Raise)


def _schedule_problems(node: KernelNode, table: tuple[Dim, ...]) -> Iterator[str]:
    if (schedule := node.schedule) is None:
        return
    if schedule.cases[-1].limits or not schedule.cases[-1].is_final:
        yield "has no case for the greatest sizes"
    if len(node.arguments) != len(schedule.parameters) + len(schedule.scratch_bytes):
        yield "has other arguments than its schedule takes"
    for kernel in dict.fromkeys(kernel for case in schedule.cases for kernel in case.kernels):
        yield from _kernel_problems(kernel)
        sizes = find((kernel, *(axis.extent for axis in find(kernel, Axis))), Size)
        if any(table[size.position : size.position + 1] != (size.value,) for size in sizes):
            yield "reads a size that is not in its segment's table"


def _slot_problems(graph: KernelGraph) -> Iterator[str]:
    """No slot may hold two buffers that are live at once."""
    owners = {graph.slots[position]: position for position in graph.escaping}
    if len(owners) < len(graph.escaping):
        yield "two buffers that outlive a segment share a slot"
    for segment in graph.segments:
        holders, seen = dict(owners), set(graph.escaping)
        for node in segment.nodes:
            used = {buffer.position for buffer in node.buffers if not buffer.constant}
            holders |= {
                graph.slots[position]: position for position in used - seen if graph.slots[position] not in owners
            }
            seen |= used
            lost = (position for position in used if holders[graph.slots[position]] != position)
            yield from (f"buffer{position} is still in use when its slot is given to another" for position in lost)


@memoized
def _kernel_problems(kernel: Kernel) -> list[str]:
    stored = {buffer.position for buffer in kernel.written}
    problems = [f"writes {store.buffer}, a constant" for store in kernel.stores if store.buffer.constant]
    problems += [
        f"stores {s.value.dtype} in {s.buffer}" for s in kernel.stores if s.value.dtype is not s.buffer.dtype.compute
    ]
    if isinstance(kernel, Pointwise | Rowwise | Serial) and find(kernel, Accumulator):
        problems.append("uses the sum of a product, but is none")
    if isinstance(kernel, Contraction | Attention) and any(
        read.buffer.position in stored for read in find(kernel, Read)
    ):
        problems.append("reads a buffer that it writes")
    return problems + list(_axis_problems(kernel))


def _axis_problems(kernel: Kernel) -> Iterator[str]:
    match kernel:
        case Pointwise(stores, axes):
            yield from _unbound(stores, axes)
        case Scan(stores, rows, column, _, body):
            yield from _unbound([*stores, body], (*rows, column))
        case Serial(stores, axes, steps):
            yield from _unbound(stores, axes + steps)
        case Cell(stores):
            yield from _unbound(stores, kernel.point)
        case Recurrence(stores, step, cell):
            yield from _unbound(stores, cell.point)
            yield from _unbound(cell.stores, (step, *cell.point))
        case Fixpoint(stores, axes, start, step, unsettled):
            yield from _unbound((*stores, *start, *step, unsettled), axes)
            if carried(step) != carried(start) or find(start, Carried) or {*find(kernel, Carried)} - {*carried(start)}:
                yield "carries other values than it starts with"
        case Rowwise(stores, rows, columns, per_element):
            yield from _unbound(stores, rows + columns if per_element else rows)
            yield from (
                "reduces over other axes than its columns" for f in find(stores, Reduction) if f.axes != columns
            )
        case Contraction() | QuantizedMatMul():
            parts = () if kernel.part is None else (kernel.part,)
            yield from _unbound(kernel.stores, parts + kernel.batch + kernel.rows + kernel.columns)
            yield from _strided(kernel.left, kernel.batch, kernel.rows + kernel.depth_axes)
            if isinstance(kernel, Contraction):
                yield from _strided(kernel.right, kernel.batch, kernel.depth + kernel.columns)
        case WithPrologue(_, product, left):
            yield from _axis_problems(product)
            yield from _unbound([left], product.rows + product.depth_axes)
        case Attention(stores, batch, queries, keys, depth, width, query, key, value, score):
            parts = () if kernel.part is None else (kernel.part,)
            yield from _unbound(stores, (*parts, *batch, queries, width))
            yield from _unbound(kernel.statistics, (*parts, *batch, queries))
            yield from _unbound(terms_in((kernel.key_range, (kernel.unmasked or ())[:1])), (*batch, queries))
            yield from _unbound([score], (*batch, queries, keys))
            for read, axes in (query, (queries, depth)), (key, (keys, depth)), (value, (keys, width)):
                yield from _strided(read, batch, axes)


def _unbound(terms: Iterable[Term], axes: Iterable[Axis]) -> Iterator[str]:
    free = set[Axis]().union(*map(free_axes, terms)).difference(axes)
    return (f"uses the axis {axis}, which it has no loop for" for axis in free)


def _strided(operand: Read, batch: Axes, axes: Axes) -> Iterator[str]:
    yield from _unbound([operand], batch + axes)
    yield from (
        f"reads {operand.buffer} unevenly along {axis}" for axis in axes if stride(operand.offset, axis) is None
    )
