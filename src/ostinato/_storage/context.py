"""The EPContext model: the ONNX file of one node that stands for an engine."""

from __future__ import annotations

from contextlib import suppress
from typing import NoReturn

from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph, InvalidProtobuf
from ostinato._onnx.model import Graph
from ostinato._onnx.wire import Message

OPERATOR, DOMAIN = "EPContext", "com.microsoft"
SOURCE = "OstinatoExecutionProvider"
# The producer_version, at the start of the file, which identifies even a truncated engine.
MARK = "ostinato engine"
COMPATIBILITY = "ep_compatibility_info."


@dataclass(frozen=True)
class Context:
    """`payload` is the engine if it is `embedded`, and otherwise the engine's path.

    `targets` are those that the model claims the engine has.
    """

    payload: memoryview
    embedded: bool
    partition: str
    targets: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    metadata: dict[str, str]

    @property
    def location(self) -> str:
        return str(self.payload, "utf-8", "surrogateescape")


def find_context(data: memoryview) -> Context | None:
    """None for any other model, damaged or not."""
    with suppress(InvalidProtobuf):
        model = Message(data)
        if node := _only_context_node(model):
            return _context(model, node)
    if MARK.encode() in bytes(data[:256]):
        raise InvalidGraph("it is an engine that is truncated or was altered. Copy or compile it again.")
    return None


def _only_context_node(model: Message) -> Message | None:
    """Of most models it reads only the outermost fields."""
    if all(opset.text(1) != DOMAIN for opset in model.messages(8)):
        return None
    nodes = model.message(7, most=(1, 1)).blobs(1)
    return node if len(nodes) == 1 and (node := Message(nodes[0])).text(4) == OPERATOR else None


def _context(model: Message, node: Message) -> Context:
    attributes = {attribute.text(1): attribute for attribute in node.messages(5)}

    def attribute(name: str) -> Message:
        return attributes.get(name) or Message(memoryview(b""))

    if (source := attribute("source").text(4)) != SOURCE:
        _refuse_foreign(source)
    return Context(
        payload=attribute("ep_cache_context").blob(4),
        embedded="embed_mode" not in attributes or attribute("embed_mode").integer(3) != 0,
        partition=attribute("partition_name").text(4),
        targets=tuple(attribute("hardware_architecture").text(4).split(",")),
        inputs=node.texts(1),
        outputs=node.texts(2),
        metadata={key: value for key, value in model.entries(14).items() if not key.startswith(COMPATIBILITY)},
    )


def partition_name(checksum: str) -> str:
    """Ties a model to the engine that was written with it."""
    return f"ostinato_{checksum}"


def refuse_contexts(graph: Graph) -> None:
    for node in graph.nodes:
        if node.operator == OPERATOR:
            if (source := node.attributes.get("source", "")) != SOURCE:
                _refuse_foreign(str(source))
            raise InvalidGraph("it has an engine inside, which cannot be compiled. Use the original model.")


def _refuse_foreign(source: str) -> NoReturn:
    raise InvalidGraph(
        f"it is an EPContext model for the provider {source[:100]!r}, and only that provider can load it. "
        "Open the original model, or compile that with `ostinato compile`."
    )
