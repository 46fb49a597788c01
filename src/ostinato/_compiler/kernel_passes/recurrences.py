"""On a device without wavefronts, turns a Recurrence into a loop that launches one kernel at each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from ostinato._compiler.context import Context
from ostinato._ir.instructions import Assign, Loop
from ostinato._ir.kernel import Pointwise, Recurrence, Rowwise
from ostinato._ir.kernel_graph import Instruction, KernelGraph, KernelNode, Segment
from ostinato._symbolic.dim import Symbol, bounds, less_than
from ostinato._symbolic.term import substitute


def loop_recurrences(graph: KernelGraph, context: Context) -> KernelGraph:
    return graph if context.hardware.has_wavefronts else graph.expand_segments(_looped)


def _looped(segment: Segment) -> Iterator[Instruction]:
    if not any(map(_is_recurrence, segment.nodes)):
        yield segment
        return
    for is_recurrence, nodes in groupby(segment.nodes, _is_recurrence):
        if is_recurrence:
            yield from (instruction for node in nodes for instruction in _loop(node))
        else:
            yield Segment(tuple(nodes))


def _is_recurrence(node: KernelNode) -> bool:
    return isinstance(node.kernel, Recurrence)


def _loop(node: KernelNode) -> Iterator[Instruction]:
    kernel = node.kernel
    assert isinstance(kernel, Recurrence)
    counter = Symbol(f"<step of {kernel.history}>", 0, bounds(kernel.step.extent)[1])
    step = Rowwise(substitute(kernel.stores, {kernel.step: counter}), kernel.point, (kernel.depth,), False)
    body = Segment((replace(node, kernel=step, results={}),)), Assign({counter.name: counter + 1})
    yield Segment((KernelNode(Pointwise(kernel.initial, kernel.point), node.origins),))
    yield Assign({counter.name: 0})
    yield Loop(less_than(counter, kernel.step.extent), body)
