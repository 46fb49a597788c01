"""Finds the outputs that are an input with rows appended or replaced, which a caller may want updated in place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from ostinato._ir.graph import Branch, Graph, Result
from ostinato._ir.primitives import Concatenation, Scatter
from ostinato._ir.tensor import Parameter, Value
from ostinato._plan.plan import SharedBuffer

Arguments: TypeAlias = tuple[Value | None, ...]


def updated_inputs(graph: Graph, outputs: Iterable[str]) -> dict[str, SharedBuffer]:
    """The inputs that a run could share with outputs, assuming that all growing ones have the same capacity."""
    found = ((name, update_of(value)) for name, value in zip(outputs, graph.results))
    return {update[0].name: SharedBuffer(name, update[1]) for name, update in found if update}


def update_of(value: Value) -> tuple[Parameter, int | None] | None:
    """The parameter that a value updates, and the axis on which it grows."""
    match value:
        case Concatenation(parts=(Parameter() as base, *_), along=axis):
            return base, axis
        case Scatter(base=Parameter() as base, shape=shape):
            return base, next((axis for axis, size in enumerate(shape) if size != base.shape[axis]), None)
        case Result(call=Branch() as call, position=position):
            for arm, arguments in arms_of(call):
                if update := arm.results and update_of(arm.results[position]):
                    given = arguments[arm.parameters.index(update[0])]
                    return (given, update[1]) if isinstance(given, Parameter) else None
    return None


def arms_of(branch: Branch) -> list[tuple[Graph, Arguments]]:
    count = len(branch.then.parameters)
    return [(branch.then, branch.arguments[:count]), (branch.otherwise, branch.arguments[count:])]
