"""The types of ONNX's values: tensors, and sequences, optionals and maps of them."""

from __future__ import annotations

from typing import Literal, TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType


@dataclass(frozen=True)
class TensorType:
    """`shape` is None when even the rank is undeclared. A free axis is its name, or None."""

    dtype: DType
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class ContainerType:
    kind: Literal["sequence", "optional", "map"]
    element: ValueType
    key: DType | None = None


ValueType: TypeAlias = TensorType | ContainerType
