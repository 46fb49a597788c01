"""The table of lowerings.

A lowering reads like its operator's specification. It takes the node's inputs by position, with None for one that is
left out, and its attributes by keyword. It returns a tensor, or a sequence with at least as many as the node has
outputs; those that nothing uses cost nothing. Four keywords are not attributes: `outputs` is the number of outputs
that the node has, `wanted` says of each whether it has a name, `opset` is the version of its domain, and `scope` the
graph that it stands in. A node with an attribute that its lowering does not declare is refused.

A tensor attribute is an array, and a graph attribute is a `Subgraph`. To refuse a node, raise InvalidGraph or
Unsupported with the cause, and the node's name is added.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph, Unsupported
from ostinato._lazy import cached_property
from ostinato._symbolic.memo import memoized

Function = TypeVar("Function", bound=Callable[..., Any])

# The last version of each domain that the lowerings were checked against. As in onnxruntime, a model that does not
# import a domain gets this one.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1, "com.microsoft": 1}


@dataclass(frozen=True, eq=False)
class Lowering:
    """An `on_host` lowering serves the nodes with a host value as input, or all nodes if it is the only one."""

    function: Callable[..., Any]
    since: int
    before: float
    on_host: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @memoized
    def check_call(self, present: tuple[bool, ...], keywords: tuple[str, ...]) -> None:
        """Raises unless it takes inputs of which these are `present`, and these keywords."""
        try:
            bound = self.signature.bind(*present, **dict.fromkeys(keywords, True))
        except TypeError as error:
            raise InvalidGraph(f"its inputs or attributes do not fit the operator: {error}") from None
        for name, is_present in bound.arguments.items():
            declared = self.signature.parameters[name]
            is_optional = declared.default is not inspect.Parameter.empty or "None" in str(declared.annotation)
            if is_present is False and not is_optional:
                raise InvalidGraph(f"its input {name!r} is left out, but is not optional")


LOWERINGS: dict[tuple[str, str], list[Lowering]] = {}


def lowers(
    *operators: str, since: int = 1, before: float = math.inf, domain: str = "", on_host: bool = False
) -> Callable[[Function], Function]:
    """Registers a lowering for the opsets from `since` up to the next lowering's.

    One with `before` is an older form. For the opsets below that, it overrides a lowering with the same `since`.
    """

    def register(function: Function) -> Function:
        for operator in operators:
            LOWERINGS.setdefault((domain, operator), []).append(Lowering(function, since, before, on_host))
        return function

    return register


def find_lowering(domain: str, operator: str, opset: int, on_host: bool) -> Lowering | None:
    """The lowering for an opset, preferring one that matches `on_host`."""
    if opset > (newest := NEWEST_OPSETS.get(domain, opset)):
        raise Unsupported(
            f"the model uses opset {opset} of {domain or 'ai.onnx'}, where {operator} may have changed, and the newest "
            f"that Ostinato knows is {newest}. Export at opset {newest} or earlier, or upgrade Ostinato."
        )
    candidates = [each for each in LOWERINGS.get((domain, operator), ()) if each.since <= opset < each.before]
    return max(candidates, key=lambda each: (each.on_host == on_host, each.since, -each.before), default=None)
