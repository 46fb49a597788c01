"""The table of lowerings.

A lowering reads like its operator's specification. It takes the node's inputs by position, with None for one that is
left out, and its attributes by keyword. It returns a tensor, or a sequence with at least as many as the node has
outputs; those that nothing uses cost nothing. Three keywords are not attributes: `outputs` is the number of outputs
that the node has, `opset` the version of its domain, and `scope` the graph that it stands in.

A tensor attribute is an array, and a graph attribute is a `Subgraph`. To refuse a node, raise InvalidGraph or
Unsupported with the cause, and the node's name is added.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    """One that is `on_host` is for nodes with an input that kernels cannot hold, unless it is the only one."""

    function: Callable[..., Any]
    since: int
    on_host: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


LOWERINGS: dict[tuple[str, str], list[Lowering]] = {}


def lowers(*operators: str, since: int = 1, domain: str = "", on_host: bool = False) -> Callable[[Function], Function]:
    """Registers a lowering for the opsets from `since` up to the next lowering's."""

    def register(function: Function) -> Function:
        for operator in operators:
            LOWERINGS.setdefault((domain, operator), []).append(Lowering(function, since, on_host))
        return function

    return register


def find_lowering(domain: str, operator: str, opset: int, on_host: bool) -> Lowering | None:
    """The newest for an opset, of the kind asked for if there is one."""
    candidates = [lowering for lowering in LOWERINGS.get((domain, operator), ()) if lowering.since <= opset]
    return max(candidates, key=lambda lowering: (lowering.on_host == on_host, lowering.since), default=None)
