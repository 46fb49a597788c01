"""What is being debugged: a model, lowered for a target as a session would lower it for given inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ostinato._compiler.context import Context
from ostinato._compiler.fusion import fuse
from ostinato._compiler.ops.lowering import Lowered, guards_of, lower_model
from ostinato._compiler.pipeline import Stage, stages
from ostinato._compiler.schedule.sorting import schedule_sorts
from ostinato._dataclasses import dataclass
from ostinato._errors import Fail
from ostinato._ir.graph import Call, Graph, Provenance
from ostinato._ir.instructions import RUN_NUMBERS, Check, instructions
from ostinato._ir.interpreter import GuardFailed, Interpreter, Observer
from ostinato._ir.kernel_graph import KernelGraph, KernelNode
from ostinato._lazy import cached_property
from ostinato._onnx.model import Model
from ostinato._plan.plan import Example, Target
from ostinato._runtime import host
from ostinato._runtime.shape_matcher import Shapes
from ostinato._types import ContainerType


@dataclass(frozen=True, eq=False)
class Subject:
    model: Model
    target: Target
    feeds: Mapping[str, Any]
    lowered: Lowered

    @cached_property
    def reference(self) -> KernelGraph:
        """The program with optimisation off, and neither narrowed nor scheduled. It stores each node's result."""
        programs = (stage.program for stage in stages(self.lowered, Context(self.target, optimizes=False)))
        return self._watched(next(each for each in programs if isinstance(each, KernelGraph)))

    def runnable(self, stage: Stage) -> KernelGraph:
        """A stage as kernels. A Graph is fused with optimisation off."""
        program = stage.program
        if isinstance(program, Graph):
            context = Context(self.target, optimizes=False)
            # A sort has no kernel of its own.
            graph = program.map_graphs(lambda each: schedule_sorts(each, context))
            program = fuse(replace(self.lowered, graph=graph), context, {})
        return self._watched(program)

    def interpret(self, program: KernelGraph, observe: Observer | None = None) -> dict[str, Any]:
        """Random operators draw what they do in the first run after `set_seed(0)`."""
        return Interpreter(program, host.call, dict.fromkeys(RUN_NUMBERS, 0), observe).run(self.feeds)

    def _watched(self, program: KernelGraph) -> KernelGraph:
        """Leaves each name to one kernel, so that the nth value stored under it is the same one in every stage."""
        unclaimed = set(self._unambiguous_names)

        def claiming(node: KernelNode) -> KernelNode:
            results = {name: view for name, view in node.results.items() if name in unclaimed}
            unclaimed.difference_update(results)
            return replace(node, results=results)

        return program.map_nodes(lambda nodes: map(claiming, nodes))

    @cached_property
    def _unambiguous_names(self) -> list[str]:
        """Two subgraphs may use one name, and a subgraph may be lowered more than once."""
        return [name for name, count in Counter(_names(self.lowered.graph)).items() if count == 1]


def specialize(model: Model, target: Target, feeds: Mapping[str, Any], shapes: Shapes) -> Subject:
    """Lowers the model until the feeds pass its guards. The oracle runs it only as far as the last of them."""
    tried: list[Example] = []
    values: dict[str, int] = {}
    refusals = 0
    while True:
        subject = Subject(model, target, feeds, lower_model(model, tried[-1] if tried else None))
        if _takes(subject.lowered, shapes):
            try:
                if guards_of(subject.lowered.graph):
                    subject.interpret(_up_to_last_guard(subject.reference))
                return subject
            except GuardFailed as failed:
                values = values | {name: value for name, value in failed.symbols.items() if name not in RUN_NUMBERS}
                refusals += 1
        if (example := Example(shapes, values, refusals=refusals)) in tried:
            raise Fail("the program that was compiled for these inputs refuses them.")
        tried.append(example)


def _takes(lowered: Lowered, shapes: Shapes) -> bool:
    return lowered.inputs.keys() == shapes.keys() and all(
        isinstance(kind, ContainerType) or len(kind[1]) == len(shapes[name] or ())
        for name, kind in lowered.inputs.items()
    )


def _up_to_last_guard(program: KernelGraph) -> KernelGraph:
    body = list(program.body)
    while body and not any(isinstance(each, Check) and each.kind == "guard" for each in instructions((body[-1],))):
        body.pop()
    return replace(program, body=tuple(body), outputs={})


def _names(graph: Graph) -> Iterator[str]:
    for value in graph.values:
        yield from graph.provenance.get(value, Provenance()).names
        for inner in value.graphs if isinstance(value, Call) else ():
            yield from _names(inner)
