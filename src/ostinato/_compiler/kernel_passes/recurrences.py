"""Turns a Recurrence into a loop that launches its cell once for each step."""

from __future__ import annotations

from collections.abc import Iterator

from ostinato._compiler.context import Context
from ostinato._ir.instructions import Assign, Loop
from ostinato._ir.kernel import Pointwise, Recurrence
from ostinato._ir.kernel_graph import Instruction, KernelGraph, KernelNode, Segment
from ostinato._symbolic.dim import Symbol, bounds, less_than
from ostinato._symbolic.term import substitute


def loop_recurrences(graph: KernelGraph, context: Context) -> KernelGraph:
    return graph.expand_segments(_looped)


def _looped(segment: Segment) -> Iterator[Instruction]:
    if not any(isinstance(node.kernel, Recurrence) for node in segment.nodes):
        yield segment
        return
    waiting: list[KernelNode] = []
    for node in segment.nodes:
        if not isinstance(kernel := node.kernel, Recurrence):
            waiting.append(node)
            continue
        counter = Symbol(f"<step of {kernel.cell.history}>", 0, bounds(kernel.step.extent)[1])
        cell = KernelNode(substitute(kernel.cell, {kernel.step: counter}), node.origins)
        yield Segment((*waiting, KernelNode(Pointwise(kernel.stores, kernel.cell.point), node.origins)))
        yield Assign({counter.name: 0})
        yield Loop(less_than(counter, kernel.step.extent), (Segment((cell,)), Assign({counter.name: counter + 1})))
        waiting = []
    if waiting:
        yield Segment(tuple(waiting))
