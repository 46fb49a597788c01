"""Writes small ONNX graphs in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ostinato._dtypes import Array, DType
from ostinato._onnx.model import Attribute, Declaration, Graph, Model, Node
from ostinato._types import TensorType

# A value's name, or a constant. Python's ints are int64, and its floats float32.
Operand: TypeAlias = "str | int | float | Sequence[int] | Array | np.generic"

PREFIX = "generation/"
_OPSET = 21


class Nodes:
    """Calling it adds a node, and returns the name of that node's output."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, Array] = {}

    def __call__(self, operator: str, *operands: Operand, output: str = "", **attributes: Attribute) -> str:
        output = output or f"{PREFIX}{len(self.nodes)}"
        self._add(operator, operands, (output,), attributes)
        return output

    def cast(self, x: str, dtype: DType, output: str = "") -> str:
        return self("Cast", x, output=output, to=dtype.value)

    def size(self, x: str, axis: int) -> str:
        """As a vector of one."""
        return self("Gather", self("Shape", x), [axis])

    def range(self, start: Operand, end: Operand) -> str:
        """From two vectors of one."""
        return self("Range", self("Gather", start, 0), self("Gather", end, 0), 1)

    def top_k(self, x: str, count: int) -> tuple[str, str]:
        """The greatest values along the last axis, in order, and their indices."""
        outputs = f"{PREFIX}{len(self.nodes)}", f"{PREFIX}{len(self.nodes)}/indices"
        self._add("TopK", (x, [count]), outputs, {})
        return outputs

    def model(self, inputs: Sequence[Declaration], outputs: Sequence[str]) -> Model:
        declared = tuple(Declaration(name, None) for name in outputs)
        return Model(Graph("generation", tuple(inputs), declared, self.weights, tuple(self.nodes)), {"": _OPSET})

    def _add(
        self, operator: str, operands: Sequence[Operand], outputs: tuple[str, ...], attributes: dict[str, Attribute]
    ) -> None:
        inputs = tuple(map(self._named, operands))
        self.nodes.append(Node(f"{PREFIX}{operator}_{len(self.nodes)}", "", operator, inputs, outputs, attributes))

    def _named(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        name = f"{PREFIX}constant_{len(self.weights)}"
        self.weights[name] = np.asarray(operand, np.float32 if type(operand) is float else None)
        return name


def declare(name: str, dtype: DType, *shape: int | str | None) -> Declaration:
    return Declaration(name, TensorType(dtype, shape))
