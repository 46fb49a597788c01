"""Computes a decoder's logits for its last positions only, by moving a slice backward through the graph.

The slice passes each node that treats every position by itself, and stops at any value that the caches need whole. In
a transformer it gets as far as the last layer's attention, which spares a prompt the head and one feed-forward.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from ostinato._generation.nodes import PREFIX, Nodes
from ostinato._onnx.model import Graph, Node
from ostinato._symbolic.term import postorder

_ELEMENTWISE = frozenset(
    {"Add", "BiasGelu", "Cast", "Clip", "Div", "Erf", "FastGelu", "Gelu", "Identity", "Mul", "Neg", "Pow", "QuickGelu"}
    | {"Reciprocal", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"}
    | {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
)
_NORMALIZATIONS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
_PRODUCTS = frozenset({"MatMul", "MatMulNBits"})
# A slice that stops early is only slower. This bounds the recursion.
_MOST_NODES = 100


def last_positions(add: Nodes, graph: Graph, tokens: str, logits: str, caches: Iterable[str], count: str) -> str:
    """The last `count` positions of `logits`. The nodes that this makes redundant stay, and are never computed."""
    producers = {name: node for node in graph.nodes for name in node.outputs if name}

    def operands(name: str) -> tuple[str, ...]:
        return producers[name].inputs if name in producers else ()

    whole = set(postorder(caches, operands))
    # The values that have an axis of positions, as far as their dependence on the tokens' values shows.
    varying = {tokens}
    for node in graph.nodes:
        if node.operator not in ("Shape", "Size") and not varying.isdisjoint(node.inputs):
            varying.update(filter(None, node.outputs))

    def constant_shape(name: str) -> tuple[int, ...] | None:
        if node := producers.get(name):
            if node.operator == "Constant":
                return getattr(node.attributes.get("value"), "shape", None)
            inner = constant_shape(node.inputs[0]) if node.operator in ("Cast", "Identity", "Transpose") else None
            return inner if inner is None or node.operator != "Transpose" else inner[::-1]
        return graph.weights[name].shape if name in graph.weights else None

    def is_position_wise(node: Node) -> bool:
        shapes = [constant_shape(name) for name in node.inputs if name and name not in varying]
        if node.operator in _PRODUCTS:
            is_matrix = node.operator != "MatMul" or all(shape and len(shape) == 2 for shape in shapes)
            return is_matrix and [name for name in node.inputs if name in varying] == [node.inputs[0]]
        if node.operator == "ReduceMean":
            return _reduces_last_axis(node, graph, producers)
        is_along_last = node.operator in _NORMALIZATIONS and node.attributes.get("axis", -1) == -1
        is_broadcast = all(shape is not None and shape[-2:-1] in ((), (1,)) for shape in shapes)
        return (is_along_last or node.operator in _ELEMENTWISE) and is_broadcast

    moved: dict[Node, tuple[str, ...]] = {}

    @cache
    def sliced(name: str) -> str:
        node = producers.get(name)
        if node is None or (node not in moved and (name in whole or len(moved) > _MOST_NODES)):
            return slice_of(name)
        if node not in moved:
            if name not in varying or not is_position_wise(node):
                return slice_of(name)
            outputs = moved[node] = tuple(each and f"{PREFIX}last/{each}" for each in node.outputs)
            inputs = tuple(sliced(each) if each in varying else each for each in node.inputs)
            add.nodes.append(replace(node, inputs=inputs, outputs=outputs))
        return moved[node][node.outputs.index(name)]

    def slice_of(name: str) -> str:
        length = add.size(name, -2)
        return add("Slice", name, add("Max", add("Sub", length, count), [0]), length, [-2])

    return sliced(logits)


def _reduces_last_axis(node: Node, graph: Graph, producers: dict[str, Node]) -> bool:
    axes: object = node.attributes.get("axes")
    for name in node.inputs[1:]:
        axes = producers[name].attributes.get("value") if name in producers else graph.weights.get(name)
    return node.attributes.get("keepdims", 1) == 1 and isinstance(axes, Iterable) and list(axes) == [-1]
