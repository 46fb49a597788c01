"""The signature, which is stored beside a model's Plans so that a start need not parse the model."""

from __future__ import annotations

from collections.abc import Mapping

from ostinato._dataclasses import dataclass
from ostinato._onnx.model import Declaration


@dataclass(frozen=True)
class Signature:
    """What a model says of itself. `optional_inputs` have a default, and may be fed all the same."""

    inputs: tuple[Declaration, ...]
    optional_inputs: tuple[Declaration, ...]
    outputs: tuple[Declaration, ...]
    graph_name: str
    graph_description: str
    producer: str
    domain: str
    description: str
    version: int
    metadata: Mapping[str, str]
