"""The compiler, end to end: from a model to a Plan for one target.

Model ─lower─▶ Graph ─graph passes─▶ Graph ─fuse─▶ KernelGraph ─kernel passes, schedule, assign memory─▶ KernelGraph
      ─emit─▶ Plan
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ostinato._codegen.backend import backend_for
from ostinato._compiler.analysis.updates import updated_inputs
from ostinato._compiler.appending import append_in_place
from ostinato._compiler.context import Context, Observer
from ostinato._compiler.emit import emit
from ostinato._compiler.fusion import fuse
from ostinato._compiler.graph_passes.attention import match_attention
from ostinato._compiler.graph_passes.concatenation import decompose_concatenations
from ostinato._compiler.graph_passes.ensembles import batch_ensembles
from ostinato._compiler.graph_passes.narrow_products import narrow_products
from ostinato._compiler.graph_passes.recurrences import match_recurrences
from ostinato._compiler.graph_passes.signed_bytes import sign_bytes
from ostinato._compiler.graph_passes.string_lookups import fuse_string_lookups
from ostinato._compiler.graph_passes.strings import move_strings_to_host
from ostinato._compiler.kernel_passes.checks import share_checks
from ostinato._compiler.kernel_passes.epilogue import fuse_paired_epilogues
from ostinato._compiler.kernel_passes.float16 import narrow_to_float16
from ostinato._compiler.kernel_passes.horizontal import fuse_horizontally
from ostinato._compiler.kernel_passes.pointwise import fuse_pointwise
from ostinato._compiler.kernel_passes.prologue import fuse_prologues
from ostinato._compiler.kernel_passes.recurrences import loop_recurrences
from ostinato._compiler.kernel_passes.tied_weights import tie_weights
from ostinato._compiler.memory import assign_memory
from ostinato._compiler.ops.inference import inferred_outputs
from ostinato._compiler.ops.lowering import Lowered, likely_sizes, lower_model, serves
from ostinato._compiler.schedule import schedule
from ostinato._compiler.schedule.scatters import schedule_scatters
from ostinato._compiler.schedule.sorting import schedule_sorts
from ostinato._dtypes import Array
from ostinato._ir.graph import Graph
from ostinato._ir.kernel_graph import KernelGraph
from ostinato._ir.verifier import verify
from ostinato._onnx.model import Declaration, Model
from ostinato._plan.plan import APPENDS, Example, Plan, SharedBuffer, Target
from ostinato._symbolic.activity import compiling

GraphPass: TypeAlias = Callable[[Graph, Context], Graph]
KernelPass: TypeAlias = Callable[[KernelGraph, Context], KernelGraph]

GRAPH_PASSES: tuple[GraphPass, ...] = (
    move_strings_to_host,
    fuse_string_lookups,
    batch_ensembles,
    narrow_products,
    sign_bytes,
    decompose_concatenations,
    match_attention,
    match_recurrences,
    schedule_sorts,
    schedule_scatters,
)
KERNEL_PASSES: tuple[KernelPass, ...] = (
    loop_recurrences,
    share_checks,
    fuse_horizontally,
    fuse_pointwise,
    fuse_paired_epilogues,
    narrow_to_float16,
    fuse_prologues,
    tie_weights,
    schedule,
    assign_memory,
)
# The passes that run even with optimisation off.
REQUIRED = frozenset(
    {move_strings_to_host, schedule_sorts, schedule_scatters, narrow_to_float16, schedule, assign_memory}
)

_NOBODY = Observer()


class Stage(NamedTuple):
    """The program, and the name of the pass that made it. A pass that changes nothing gives the same object."""

    name: str
    program: Graph | KernelGraph


def compile_model(
    model: Model,
    target: Target,
    weights: MutableMapping[str, Array],
    example: Example | None = None,
    optimizes: bool = True,
    observer: Observer = _NOBODY,
    draft: Lowered | None = None,
) -> Plan:
    """Adds the Plan's weights to `weights`, as bytes that may still be views of the model's own.

    `draft` is what `analyse` gave. It saves lowering the model again, if it serves the example.
    """
    with compiling():
        lowered = draft if draft and (example is None or serves(draft, example)) else lower_model(model, example)
        if APPENDS in target.features:
            lowered, shared = append_in_place(lowered, backend_for(target).hardware)
            example = replace(example or Example({}), shared=shared)
        context, count = Context(target, optimizes, example.shared if example else ()), len(stage_names())
        for done, (name, program) in enumerate(stages(lowered, context, example), 1):
            # Emitting takes about as long as all the rest.
            observer.progress(done / count / 2)
            if os.environ.get("OSTINATO_VERIFY") == "1":
                verify(program, after=name)
        assert isinstance(program, KernelGraph)
        second_half = replace(observer, progress=lambda fraction: observer.progress((1 + fraction) / 2))
        return replace(
            emit(program, context, weights, second_half, likely_sizes(lowered, example)),
            complete=bool(lowered.graph.results),
            shared=example.shared if example else {},
            updatable=updated_inputs(lowered.graph, lowered.outputs),
        )


def analyse(model: Model) -> tuple[Lowered, tuple[Declaration, ...], Mapping[str, SharedBuffer]]:
    """The model lowered without an example, its outputs' inferred types, and the inputs that are `updatable`."""
    with compiling():
        lowered = lower_model(model, None)
        return lowered, inferred_outputs(model, lowered), updated_inputs(lowered.graph, lowered.outputs)


def stages(lowered: Lowered, context: Context, example: Example | None = None) -> Iterator[Stage]:
    """The program after lowering, and after each pass."""
    graph = lowered.graph
    yield Stage("lower", graph)
    for graph_pass in GRAPH_PASSES:
        if context.optimizes or graph_pass in REQUIRED:
            graph = graph.map_graphs(lambda each: graph_pass(each, context))  # noqa: B023
            yield Stage(graph_pass.__name__, graph)
    kernels = fuse(replace(lowered, graph=graph), context, example.shared if example else {})
    yield Stage("fuse", kernels)
    for kernel_pass in KERNEL_PASSES:
        if context.optimizes or kernel_pass in REQUIRED:
            kernels = kernel_pass(kernels, context)
            yield Stage(kernel_pass.__name__, kernels)


def stage_names() -> list[str]:
    """Those of `stages`, with optimisation on."""
    return ["lower", *(each.__name__ for each in GRAPH_PASSES), "fuse", *(each.__name__ for each in KERNEL_PASSES)]
