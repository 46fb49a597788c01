"""A model as its file gives it: nodes and weights, with nothing inferred."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._types import ValueType


@dataclass(frozen=True)
class Declaration:
    """An input or an output of a graph. Subgraphs may leave the type out."""

    name: str
    type: ValueType | None


# Text is decoded as UTF-8 with surrogateescape. A tensor, sparse or not, is a dense array; a list is a tuple.
Attribute: TypeAlias = "int | float | str | Array | Graph | ValueType | tuple[Attribute, ...]"


@dataclass(frozen=True, eq=False)
class Node:
    """The default domain is "", and so is the name of an input or output that is left out."""

    name: str
    domain: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Attribute]
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are in topological order, each has a name, and calls of local functions are inlined.

    Weights are read-only arrays, mapped from the file where its layout allows. An input may have a weight of the same
    name, which is its default.
    """

    name: str
    inputs: tuple[Declaration, ...]
    outputs: tuple[Declaration, ...]
    weights: Mapping[str, Array]
    nodes: tuple[Node, ...]
    description: str = ""


@dataclass(frozen=True, eq=False)
class Model:
    graph: Graph
    opsets: Mapping[str, int]
    producer: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    metadata: Mapping[str, str] = field(default_factory=dict)
