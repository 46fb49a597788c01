"""Scheduling: decides, once for all devices, how each kernel's work is spread at each range of sizes.

It reads the target's `Hardware`, may turn a kernel into several, and asks the back end only for inner tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from ostinato._compiler.context import Context
from ostinato._compiler.schedule.attention import schedule_attention
from ostinato._compiler.schedule.buckets import Scheduler
from ostinato._compiler.schedule.outlining import SizeTable, arguments_of, with_parameters
from ostinato._compiler.schedule.products import (
    as_dot_products,
    is_tiny,
    schedule_cell,
    schedule_product,
    schedule_with_prologue,
)
from ostinato._compiler.schedule.reductions import as_column_sums, schedule_reduction
from ostinato._compiler.schedule.scans import schedule_scan
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import (
    Attention,
    Buffer,
    Cell,
    Contraction,
    Fixpoint,
    Kernel,
    Pointwise,
    QuantizedMatMul,
    Rowwise,
    Scan,
    Serial,
    WithPrologue,
)
from ostinato._ir.kernel_graph import KernelGraph, KernelNode, Segment
from ostinato._ir.loops import simplify_loops
from ostinato._ir.schedule import Case, Schedule
from ostinato._symbolic.index import volume


def schedule(graph: KernelGraph, context: Context) -> KernelGraph:
    simplified = cache(simplify_loops)
    schedule_of = cache(lambda kernel: schedule_kernel(kernel, Scheduler(context.backend, len(kernel.buffers))))

    def scheduled(node: KernelNode, table: SizeTable) -> KernelNode:
        arguments = arguments_of(node.kernel)
        found = schedule_of(table.applied(simplified(with_parameters(node.kernel, arguments))))
        scratch = (graph.buffers.new(DType.uint8, nbytes) for nbytes in found.scratch_bytes)
        return replace(node, schedule=found, arguments=(*arguments, *scratch))

    def with_schedules(segment: Segment) -> Segment:
        table = SizeTable()
        nodes = tuple(scheduled(node, table) for node in segment.nodes)
        return Segment(nodes, tuple(table.entries))

    return graph.map_segments(with_schedules)


def packings_of(kernel: Kernel, context: Context) -> dict[Buffer, Callable[[Array], Array]]:
    """How a kernel's weights will be packed, once it is scheduled."""
    arguments = arguments_of(kernel)
    outlined = SizeTable().applied(simplify_loops(with_parameters(kernel, arguments)))
    found = schedule_kernel(outlined, Scheduler(context.backend, len(outlined.buffers)))
    return {arguments[position]: pack for position, pack in found.packings.items()}


def schedule_kernel(kernel: Kernel, scheduler: Scheduler) -> Schedule:
    """For a kernel whose buffers are numbered from 0, and whose sizes are entries of a table."""
    *cases, last = _cases(kernel, scheduler)
    return Schedule(kernel.buffers, (*cases, replace(last, is_final=True)))


def _cases(kernel: Kernel, scheduler: Scheduler) -> Sequence[Case]:
    match kernel:
        case Pointwise(axes=axes) | Serial(axes=axes) | Fixpoint(axes=axes):
            return scheduler.unsplit(kernel, {"points": volume(axes)})
        case Cell():
            return schedule_cell(kernel, scheduler)
        case Rowwise():
            return schedule_reduction(kernel, scheduler)
        case Scan():
            return schedule_scan(kernel, scheduler)
        case Contraction() if sums := as_column_sums(kernel, scheduler.hardware):
            return schedule_reduction(sums, scheduler)
        case Contraction() | QuantizedMatMul():
            if not scheduler.backend.can_tile(kernel) or is_tiny(kernel, scheduler.hardware):
                return _cases(kernel.decomposed(), scheduler)
            rows = as_dot_products(kernel, scheduler.hardware)
            return schedule_reduction(rows, scheduler) if rows else schedule_product(kernel, scheduler)
        case WithPrologue():
            return schedule_with_prologue(kernel, scheduler)
        case Attention():
            return schedule_attention(kernel, scheduler)
    raise TypeError(f"{type(kernel).__name__} is not a form of kernel")
