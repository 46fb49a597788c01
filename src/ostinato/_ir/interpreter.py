"""Runs a KernelGraph with the oracle, at any stage: with its schedules and its slots, if it has them yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np

from ostinato import _errors
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._errors import Fail, InvalidArgument
from ostinato._ir import oracle
from ostinato._ir.instructions import Assign, Branch, Check, HostOperand, Loop, Raise
from ostinato._ir.kernel import Buffer, Pointwise, Read, Store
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
from ostinato._ir.scalar import Checked
from ostinato._ir.schedule import Limits
from ostinato._symbolic.dim import Shape, Symbol, evaluate, product
from ostinato._symbolic.index import axes_of, loops, ravel
from ostinato._symbolic.term import find

# Takes a host function's name, its arguments and its attributes, and gives its results.
Host = Callable[[str, Sequence[Any], Mapping[str, object]], Sequence[Any]]
# Takes a named value that a kernel has stored, and may give another to store in its place.
Observer = Callable[[str, Array], Array | None]


@dataclass(eq=False)
class GuardFailed(Exception):
    """The graph is for other inputs. `symbols` has what the run had learnt by then."""

    symbols: dict[str, int]


@dataclass(eq=False)
class Interpreter:
    """`symbols` starts with those that a runtime binds."""

    graph: KernelGraph
    host: Host
    symbols: dict[str, int] = field(default_factory=dict)
    observe: Observer | None = None

    def __post_init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._on_host: dict[str, Any] = {}

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        self._write(list(self.graph.inputs.values()), [feeds[name] for name in self.graph.inputs])
        self._block(self.graph.body)
        return {name: self._read(operand) for name, operand in self.graph.outputs.items()}

    def _block(self, block: Block) -> None:
        for instruction in block:
            match instruction:
                case Segment(nodes):
                    self._segment(nodes)
                case Check(kind, condition) if evaluate(condition, self.symbols) < 0:
                    raise (
                        GuardFailed(self.symbols)
                        if kind == "guard"
                        else InvalidArgument(instruction.explain(self.symbols))
                    )
                case Assign(symbols):
                    self.symbols |= {name: evaluate(value, self.symbols) for name, value in symbols.items()}
                case Readback(source, symbols):
                    elements = np.ravel(self._read(source))
                    self.symbols |= {name: int(elements[place]) for name, place in symbols.items()}
                case HostCall(_, function, attributes, arguments, results):
                    given = [None if each is None else self._read(each) for each in arguments]
                    self._write(results, self.host(function, given, attributes))
                case Branch(condition, then, otherwise):
                    self._block(then if evaluate(condition, self.symbols) >= 0 else otherwise)
                case Loop(condition, body):
                    while evaluate(condition, self.symbols) >= 0:
                        self._block(body)
                case Raise(exception, message):
                    raise getattr(_errors, exception, Fail)(message)

    def _segment(self, nodes: Sequence[KernelNode]) -> None:
        """Until slots are assigned, a buffer's memory is freed after its last use."""
        last_use = {buffer.position: node for node in nodes for buffer in node.buffers}
        for node in nodes:
            self._launch(node)
            for position in () if self.graph.slots else (buffer.position for buffer in node.buffers):
                if last_use[position] is node and position not in self.graph.escaping:
                    self._memory.pop(position, None)

    def _launch(self, node: KernelNode) -> None:
        if node.skipped_within and self._hold(node.skipped_within):
            return
        cases = node.schedule.cases if node.schedule else ()
        for kernel in next((case.kernels for case in cases if self._hold(case.limits)), [node.kernel]):
            arrays = {b: self._array(node.arguments[b.position] if cases else b, b) for b in kernel.buffers}
            if code := oracle.run(kernel, arrays, self.symbols):
                raise InvalidArgument(next(check.message for check in find(kernel, Checked) if check.code == code))
        for name, view in node.results.items():
            if self.observe and (replacement := self.observe(name, self._read(view))) is not None:
                self._store(view, replacement)

    def _hold(self, limits: Limits) -> bool:
        return all(evaluate(size, self.symbols) <= most for size, most in limits)

    def _array(self, buffer: Buffer, seen_as: Buffer) -> Array:
        """A buffer's memory, with the type and the size that a kernel takes it to have."""
        if buffer.constant:
            return self.graph.buffers.contents[buffer]
        key, nbytes = (
            self.graph.memory_of(buffer),
            max(evaluate(seen_as.size, self.symbols), 0) * seen_as.dtype.itemsize,
        )
        memory = self._memory.setdefault(key, np.zeros(0, np.uint8))
        if memory.size < nbytes:
            memory = self._memory[key] = np.pad(memory, (0, nbytes - memory.size))
        return memory[:nbytes].view(memory_type(seen_as.dtype))

    def _read(self, operand: Operand) -> Any:
        if isinstance(operand, HostOperand):
            return self._on_host[operand.name]
        return read_view(operand, self._array(operand.buffer, operand.buffer), self.symbols)

    def _write(self, operands: Sequence[Operand], values: Sequence[Any]) -> None:
        """Binds the symbols in the operands' shapes to the sizes found."""
        for operand, value in zip(operands, values):
            shape: Shape = operand.shape or ()
            self.symbols |= {
                s.name: n for s, n in zip(shape, np.shape(value) if shape else ()) if isinstance(s, Symbol)
            }
        for operand, value in zip(operands, values):
            if isinstance(operand, HostOperand):
                self._on_host[operand.name] = value
            else:
                self._store(operand, value)

    def _store(self, view: View, value: Any) -> None:
        array = np.array(value, view.dtype.numpy, order="C")
        _copy(view, self._array(view.buffer, view.buffer), array, self.symbols, is_read=False)


def read_view(view: View, memory: Array, symbols: Mapping[str, int]) -> Array:
    """A row-major copy of a view, from the flat contents of its buffer."""
    array = np.empty([evaluate(size, symbols) for size in view.shape], view.dtype.numpy)
    _copy(view, memory, array, symbols, is_read=True)
    return array


def _copy(view: View, memory: Array, array: Array, symbols: Mapping[str, int], is_read: bool) -> None:
    """Between a view and a row-major array."""
    axes, dtype = axes_of(view.shape), view.buffer.dtype
    dense = Buffer(-1, dtype, product(view.shape), False)
    sides = [(view.buffer, view.offset), (dense, ravel(axes, view.shape))]
    source, destination = sides if is_read else sides[::-1]
    kernel = Pointwise((Store(*destination, Read(dtype.compute, (), *source)),), loops(axes))
    oracle.run(kernel, {dense: array.reshape(-1).view(memory_type(dtype)), view.buffer: memory}, symbols)
