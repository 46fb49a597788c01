"""Prints a Graph and a KernelGraph. Names that come from the model are quoted."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from textwrap import indent
from typing import Any

from ostinato._ir import graph as calls
from ostinato._ir.graph import Graph, Provenance
from ostinato._ir.instructions import Branch, Check, HostOperand, Loop, Origin
from ostinato._ir.kernel import Buffer, Kernel, Read, Reduction, Store
from ostinato._ir.kernel_graph import Block, HostCall, KernelGraph, KernelNode, Operand, Readback, Segment
from ostinato._ir.operators import Op
from ostinato._ir.primitives import Earlier
from ostinato._ir.scalar import Apply, Carried, Checked, Computed, Const, Expr, Holds, Index, Mask
from ostinato._ir.schedule import Schedule
from ostinato._ir.size_printer import SizePrinter
from ostinato._ir.tensor import Constant, Data, Load, Tensor, Value
from ostinato._symbolic.dim import Axis, Dim, Symbolic
from ostinato._symbolic.index import loops
from ostinato._symbolic.term import Term, find, substitute, terms_in, walk

_INFIX = {Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*", Op.DIVIDE: "/", Op.LESS: "<", Op.LESS_EQUAL: "<="}
_INFIX |= {Op.EQUAL: "==", Op.NOT_EQUAL: "!=", Op.AND: "&", Op.OR: "|", Op.SHIFT_LEFT: "<<", Op.SHIFT_RIGHT: ">>"}
_REDUCTIONS = {Op.ADD: "sum", Op.MULTIPLY: "product", Op.MIN: "min", Op.MAX: "max"}


def graph_text(graph: Graph) -> str:
    sizes = SizePrinter()
    return sizes.with_legend(_graph(graph, itertools.count(), sizes))


def kernel_graph_text(graph: KernelGraph) -> str:
    printer = _KernelGraphPrinter(graph)
    inputs = (f"input {name!r} = {printer.operand(each)}" for name, each in graph.inputs.items())
    outputs = (f"output {name!r} = {printer.operand(each)}" for name, each in graph.outputs.items())
    return printer.sizes.with_legend([*inputs, *printer.block(graph.body), *outputs, *printer.schedules()])


def indented(lines: Iterable[str]) -> list[str]:
    return [indent(line, "  ") for line in lines]


def origins_text(origins: Sequence[Origin]) -> str:
    """The first node by name, and the others by their operators."""
    if not origins:
        return ""
    others = Counter(each.operator for each in origins[1:])
    counted = ", ".join(operator + f"×{count}" * (count > 1) for operator, count in others.items())
    return f"  # {origins[0].operator} {origins[0].name!r}" + f", with {counted}" * bool(others)


class _Terms:
    """Prints the terms of one value or kernel. What is used twice, or as an index, gets a line and a name."""

    def __init__(self, roots: object, sizes: SizePrinter, name_of: Callable[[Value], str] = repr) -> None:
        self.lines: list[str] = []
        self.sizes, self._name_of = sizes, name_of
        self._texts: dict[Term, str] = {}
        terms = walk(roots)
        uses = Counter([*terms_in(roots), *(child for term in terms for child in term.children)])
        uses.update({term.value: 2 for term in terms if isinstance(term, Computed)})
        for term in (term for term in terms if isinstance(term, Expr)):
            self._texts[term] = self._expression(term)
            if uses[term] > 1 and term.children:
                self.lines.append(f"t{len(self.lines)} = {self[term]}")
                self._texts[term] = f"t{len(self.lines) - 1}"

    def __getitem__(self, field: Any) -> str:
        match field:
            case Expr():
                text = self._texts[field]
                return text[1:-1] if isinstance(field, Apply) and field.op in _INFIX and text[0] == "(" else text
            case Symbolic():
                return self.sizes[self._named(field)]
            case Store(buffer, offset, value, mask, is_atomic_max):
                return f"{buffer}[{self[offset]}{self._where(mask)}] {'max' * is_atomic_max}= {self[value]}"
            case Value():
                return self._name_of(field)
            case tuple():
                return f"({', '.join(self[each] for each in field)})"
            case Term() if not isinstance(field, Buffer):
                return f"{type(field).__name__.lower()}{self[field.fields]}"
        return getattr(field, "name", str(field)).lower() if not isinstance(field, str) else repr(field)

    def _expression(self, term: Expr) -> str:
        match term:
            case Const():
                return str(term.array)
            case Index(dim=dim):
                return f"index({self[dim]})"
            case Holds(mask=mask):
                return f"({self._where(mask).removeprefix(' if ')})"
            case Apply(_, op, operands) if op in _INFIX:
                return f"({f' {_INFIX[op]} '.join(self._texts[each] for each in operands)})"
            case Apply(dtype, op, operands):
                return f"{dtype if op is Op.CAST else op.name.lower()}{self[operands]}"
            case Read(_, mask, buffer, offset):
                return f"{buffer}[{self[offset]}{self._where(mask)}]"
            case Load(_, mask, tensor, index):
                return f"{self[tensor]}[{self[index][1:-1]}{self._where(mask)}]"
            case Reduction(_, op, axes, body):
                return f"{_REDUCTIONS[op]}({self[body]} for {self.axes(axes)})"
            case Earlier(_, part, index):
                return f"earlier{part}[{self[index][1:-1]}]"
            case Carried(_, number):
                return f"carried{number}"
            case Checked(_, value, valid):
                return f"checked{self[value, valid]}"
        return type(term).__name__.lower()

    def _where(self, mask: Mask) -> str:
        return f" if {' and '.join(self.sizes.condition(self._named(each)) for each in mask)}" if mask else ""

    def _named(self, dim: Dim) -> Dim:
        """With the name of each value that it looks up."""
        return substitute(dim, {each: Axis(each.extent, self._texts[each.value]) for each in find(dim, Computed)})

    def axes(self, axes: Sequence[Axis]) -> str:
        return ", ".join(f"{axis} < {self.sizes[axis.extent]}" for axis in axes)


def _graph(graph: Graph, numbers: Iterator[int], sizes: SizePrinter) -> Iterator[str]:
    """A weight stands just before its first use, and the conditions follow the parameters."""
    computed = (value for value in graph.values if not isinstance(value, Constant))
    ordered = (*graph.parameters, *(each for value in computed for each in (*value.operands, value)), *graph.values)
    names = {value: f"%{next(numbers)}" for value in dict.fromkeys(ordered)}
    bound: dict[Value, list[str]] = defaultdict(list)
    for symbol, source in graph.sources.items():
        bound[source.value] += [symbol] if source.place is not None else []

    def lines(value: Value) -> Iterator[str]:
        terms = _Terms(value.fields, sizes, names.__getitem__)
        yield from _value(value, names[value], terms, graph.provenance.get(value, Provenance()))
        for inner in value.graphs if isinstance(value, calls.Call) else ():
            yield from indented(["graph", *indented(_graph(inner, numbers, sizes))])
        for symbol in bound[value]:
            yield f"{sizes.symbol(symbol)} = element {graph.sources[symbol].place} of {names[value]}"

    values, count = list(names), len(graph.parameters)
    yield from (line for value in values[:count] for line in lines(value))
    yield from (sizes.instruction(Check(each.kind, each.holds, ())) for each in graph.conditions)
    yield from (line for value in values[count:] for line in lines(value))
    returned = [*(names[result] for result in graph.results), *(sizes[each] for each in graph.exports)]
    yield sizes.instruction(graph.compile_error) if graph.compile_error else f"return {', '.join(returned)}"


def _value(value: Value, name: str, terms: _Terms, provenance: Provenance) -> Iterator[str]:
    fields = dict(zip(type(value).__match_args__, value.fields))
    body = fields.pop("body") if isinstance(fields.get("body"), Expr) else None
    hidden = "dtype", "shape", "kinds", "attributes", "is_input"
    shown = {key: each for key, each in fields.items() if key not in hidden and not isinstance(each, Data | Graph)}
    arguments = ", ".join(f"{key}={_argument(key, each, terms)}" for key, each in shown.items())
    kind = f": {terms.sizes.tensor_type(value.dtype, value.shape)}" if isinstance(value, Tensor) else ""
    operation = type(value).__name__.lower() + f"({arguments})" * bool(arguments)
    inline = f" {terms[body]}" if body is not None and not terms.lines else ""
    yield f"{name}{kind} = {operation}{inline}{origins_text(provenance.origins)}"
    yield from indented([*terms.lines, *([terms[body]] if body is not None and not inline else ())])


def _argument(key: str, field: Any, terms: _Terms) -> str:
    if key == "window":
        return terms.axes(loops(field))
    return terms.sizes.condition(field) if key == "condition" else terms[field]


def kernel_text(kernel: Kernel, sizes: SizePrinter) -> list[str]:
    """The form with its loops, and below that its operands and its stores."""
    terms, head, body = _Terms(kernel, sizes), [type(kernel).__name__.lower()], []
    for name, field in list(zip(type(kernel).__match_args__, kernel.fields))[1:]:
        if isinstance(field, Kernel):
            body += kernel_text(field, sizes)
        elif isinstance(field, tuple) and field and isinstance(field[0], Store):
            body += map(terms.__getitem__, field)
        elif isinstance(field, Expr | Buffer) or (isinstance(field, Symbolic) and not isinstance(field, Axis)):
            body.append(f"{name} = {terms[field]}")
        elif axes := [each for each in terms_in(field) if isinstance(each, Axis)]:
            head.append(f"{name}({terms.axes(axes)})")
        elif isinstance(field, tuple):
            body += [f"{name} = {terms[each]}" for each in field]
        elif field:
            head.append(name if field is True else f"{name}={terms[field]}")
    return [" ".join(head), *indented([*terms.lines, *body, *(terms[store] for store in kernel.stores)])]


class _KernelGraphPrinter:
    def __init__(self, graph: KernelGraph) -> None:
        self._graph, self.sizes = graph, SizePrinter()
        self._declared: set[Buffer] = set()
        self._schedules: dict[Schedule, int] = {}

    def operand(self, operand: Operand | None) -> str:
        if operand is None or isinstance(operand, HostOperand):
            return operand.name if operand else "none"
        return f"{self._buffer(operand.buffer, typed=False)} as {self.sizes.tensor_type(operand.dtype, operand.shape)}"

    def block(self, block: Block) -> Iterator[str]:
        for instruction in block:
            match instruction:
                case Segment(nodes, sizes):
                    yield self.sizes.table(sizes)
                    for number, (node, after) in enumerate(zip(nodes, self._graph.dependencies(instruction))):
                        yield from indented(self._node(number, node, after))
                case Readback(source, symbols):
                    yield f"{self.sizes.symbols(symbols)} = elements {list(symbols.values())} of {self.operand(source)}"
                case HostCall(origin, function, _, arguments, results):
                    made, given = (", ".join(map(self.operand, each)) for each in (results, arguments))
                    yield f"{made} = host {function}({given}){origins_text([origin])}"
                case Branch(condition, then, otherwise):
                    yield from (f"if {self.sizes.condition(condition)}", *indented(self.block(then)))
                    yield from ("else", *indented(self.block(otherwise)))
                case Loop(condition, body):
                    yield from (f"while {self.sizes.condition(condition)}", *indented(self.block(body)))
                case _:
                    yield self.sizes.instruction(instruction)

    def schedules(self) -> Iterator[str]:
        """Those of the blocks that have been printed. A kernel is spelled out where it first appears."""
        for schedule, number in self._schedules.items():
            yield f"\nschedule {number}({', '.join(map(str, schedule.parameters))})"
            shown: set[Kernel] = set()
            for case in schedule.cases:
                yield f"  where {self.sizes.limits(case.limits)}" if case.limits else "  at any size"
                for launch in case.launches:
                    yield f"    {launch.stage or 'launch'}" + f" with {launch.tiles[0]}" * (launch.tiles[0] is not None)
                    if launch.kernel not in shown:
                        yield from (f"      {line}" for line in kernel_text(launch.kernel, self.sizes))
                    shown.add(launch.kernel)

    def _node(self, number: int, node: KernelNode, after: Sequence[int]) -> Iterator[str]:
        follows = f" after {', '.join(map(str, after))}" if after else ""
        skipped = f" unless {self.sizes.limits(node.skipped_within)}" if node.skipped_within else ""
        yield f"kernel {number}{follows}{skipped}{origins_text(node.origins)}"
        buffers = ", ".join(map(self._buffer, node.buffers))
        if node.schedule is None:
            yield from indented([buffers, *kernel_text(node.kernel, self.sizes)])
        else:
            yield f"  schedule {self._schedules.setdefault(node.schedule, len(self._schedules))}({buffers})"

    def _buffer(self, buffer: Buffer, typed: bool = True) -> str:
        """Its type and its slot stand where it first appears."""
        if buffer in self._declared:
            return str(buffer)
        self._declared.add(buffer)
        kind = f": {'constant ' * buffer.constant}{self.sizes.tensor_type(buffer.dtype, [buffer.size])}" * typed
        slot = f" in slot{self._graph.memory_of(buffer)}" if self._graph.slots and not buffer.constant else ""
        return f"{buffer}{kind}{slot}"
