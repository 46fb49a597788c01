"""Rewrites an exported decoder so that a step needs nothing from the host but its sizes.

The rewritten model reads its tokens from the text on the device, makes its own mask and positions, and gives the logits
of the last few positions. Prompts, single tokens and drafts all run one Plan of it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._generation.config import Architecture
from ostinato._generation.errors import Unsupported
from ostinato._generation.last_positions import last_positions
from ostinato._generation.nodes import PREFIX, Nodes, declare
from ostinato._lazy import cached_property
from ostinato._onnx.model import Declaration, Model, Node
from ostinato._plan.plan import Example, SharedBuffer
from ostinato._plan.signature import Signature
from ostinato._runtime.shape_matcher import Shapes
from ostinato._types import TensorType

# int32[length, rows], so that appending to all rows is contiguous. Padding is the vocabulary's size.
TEXT = f"{PREFIX}text"
# int32[rows]: how many of each row's first positions are padding. A model of one row does not have it.
PADDING = f"{PREFIX}padding"
# It has no elements. Its shape gives the tokens that are cached, those to add, and how many of those get logits.
SIZES = f"{PREFIX}sizes"
# float32[positions, rows, vocabulary]
LOGITS = f"{PREFIX}logits"
LENGTH_AXIS = 2

_GROUPED = "GroupQueryAttention"
_LAYOUT = f"{PREFIX}layout"
# No two are equal and none is 1, so the Plan assumes nothing of them.
_EXAMPLE = {"rows": 3, "length": 64, "past": 11, "count": 7, "wanted": 5}


@dataclass(frozen=True)
class Cache:
    """One input and its output. `shape` leaves out the rows, and has None for the length of a cache that grows."""

    output: str
    dtype: DType
    shape: tuple[int | None, ...]

    @property
    def grows(self) -> bool:
        return None in self.shape

    def sized(self, rows: int, length: int) -> tuple[int, ...]:
        return (rows, *[length if size is None else size for size in self.shape])


@dataclass(frozen=True)
class Layout:
    """What the loop must know of a step model. It is kept in the signature, so a warm start does not parse the model.

    A model that `counts_mask`, as GroupQueryAttention does, takes only each row's length from the mask. Its caches
    therefore have their padding at the end.
    """

    caches: Mapping[str, Cache]
    counts_mask: bool

    @staticmethod
    def of(signature: Signature) -> Layout:
        outputs, counts_mask = json.loads(signature.metadata[_LAYOUT])
        types: dict[str, Any] = {each.name: each.type for each in signature.inputs}
        caches = {name: Cache(output, types[name].dtype, types[name].shape[1:]) for name, output in outputs.items()}
        return Layout(caches, counts_mask)

    @property
    def can_rewind(self) -> bool:
        """A recurrent state cannot."""
        return all(cache.grows for cache in self.caches.values())

    @property
    def outputs(self) -> dict[str, str]:
        return {name: cache.output for name, cache in self.caches.items()}

    @property
    def shared(self) -> dict[str, SharedBuffer]:
        return {
            name: SharedBuffer(each.output, LENGTH_AXIS if each.grows else None) for name, each in self.caches.items()
        }

    def cache_shapes(self, rows: int, past: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for cache, names in self._alike:
            shapes.update(dict.fromkeys(names, cache.sized(rows, past)))
        return shapes

    def shapes(self, rows: int, length: int, past: int, count: int, wanted: int) -> Shapes:
        shapes = self.cache_shapes(rows, past)
        shapes[TEXT], shapes[SIZES] = (length, rows), (past, count, wanted, 0)
        return shapes if rows == 1 else shapes | {PADDING: (rows,)}

    @cached_property
    def _alike(self) -> list[tuple[Cache, list[str]]]:
        """A cache of each shape, with the names of all that have it."""
        samples = {cache.shape: cache for cache in self.caches.values()}.values()
        return [(one, [name for name, each in self.caches.items() if each.shape == one.shape]) for one in samples]


def step_example(signature: Signature, is_batched: bool) -> Example:
    layout = Layout.of(signature)
    return Example(layout.shapes(**_EXAMPLE | ({} if is_batched else {"rows": 1})), shared=layout.shared)


def step_model(model: Model, architecture: Architecture, is_batched: bool) -> Model:
    graph, add, rows = model.graph, Nodes(), None if is_batched else 1
    declared = {each.name: each for each in graph.inputs if each.name not in graph.weights}
    outputs = {each.name for each in graph.outputs}
    pairs = {name: output for name in declared if (output := _output_of(name, architecture)) in outputs}
    attentions = {name: node for node in graph.nodes if node.operator == _GROUPED for name in node.inputs}
    if architecture.logits not in outputs or architecture.tokens not in declared or not pairs:
        raise Unsupported(
            f"{architecture.file} is not a decoder with a cache, from {architecture.tokens!r} to "
            f"{architecture.logits!r}. With Optimum, export it with --task text-generation-with-past."
        )
    caches = [_cache(declared.pop(name), rows, architecture, attentions.get(name)) for name in pairs]
    wanted = add.size(SIZES, 2)
    values, last_places = _fed_values(add, architecture, is_batched, wanted)
    if unknown := sorted(declared.keys() - values.keys()):
        raise Unsupported(f"{architecture.file} takes the input {unknown[0]!r}, which generation cannot supply.")
    for name, each in declared.items():
        kind, value = _tensor_type(each), values[name]
        if name == architecture.positions and kind.shape and len(kind.shape) == 3:
            # Multimodal rotary embeddings take a position on each of three axes, and for text those are equal.
            value = add("Expand", value, [3, 1, 1])
        add.cast(value, kind.dtype, output=name)
    add.nodes += (_rewired(node, last_places) if node.operator == _GROUPED else node for node in graph.nodes)
    logits = last_positions(add, graph, architecture.tokens, architecture.logits, pairs.values(), wanted)
    # A head may be wider than the vocabulary.
    logits = add("Slice", logits, [0], [architecture.vocabulary], [2])
    add.cast(add("Transpose", logits, perm=(1, 0, 2)), DType.float32, output=LOGITS)

    inputs = [declare(TEXT, DType.int32, None, rows), declare(SIZES, DType.int32, None, None, None, 0)]
    inputs += [declare(PADDING, DType.int32, None)] * is_batched
    results = tuple(Declaration(name, None) for name in (LOGITS, *pairs.values()))
    graph = replace(
        graph, inputs=(*caches, *inputs), outputs=results, weights={**graph.weights, **add.weights}, nodes=(*add.nodes,)
    )
    return replace(model, graph=graph, metadata={_LAYOUT: json.dumps([pairs, bool(attentions)])})


def _fed_values(add: Nodes, architecture: Architecture, is_batched: bool, wanted: str) -> tuple[dict[str, str], str]:
    """What an exported decoder may ask for, by the input's name, and the position of each row's last token."""
    past = add.size(SIZES, 0)
    total = add("Add", past, add.size(SIZES, 1))
    places = add.range(past, total)
    tokens, positions = add("Transpose", add("Gather", TEXT, places)), add("Reshape", places, [1, -1])
    mask = add("Expand", 1, add("Concat", [1], total, axis=0))
    last_places = add.cast(add("Sub", total, 1), DType.int32)
    if is_batched:
        last_places = add("Sub", last_places, PADDING)
        padding = add.cast(add("Reshape", PADDING, [-1, 1]), DType.int64)
        tokens = add("Min", add.cast(tokens, DType.int64), architecture.vocabulary - 1)
        positions = add("Max", add("Sub", positions, padding), 0)
        mask = add("Not", add("Less", add.range([0], total), padding))
    kept = add("Gather", add("Max", wanted, [1]), 0)
    fed = {architecture.tokens: tokens, architecture.mask: mask, architecture.positions: positions}
    return fed | {"num_logits_to_keep": kept}, last_places


def _output_of(name: str, architecture: Architecture) -> str:
    for past, present in (*architecture.caches, *architecture.states):
        if layer := _layer(name, past):
            return present.replace("%d", layer)
    return ""


def _layer(name: str, pattern: str) -> str:
    found = re.fullmatch(re.escape(pattern).replace("%d", "([0-9]+)", 1), name)
    return found[1] if found and found.groups() else ""


def _cache(declared: Declaration, rows: int | None, architecture: Architecture, attention: Node | None) -> Declaration:
    """With every size but the length and the rows made constant."""
    kind = _tensor_type(declared)
    first, *sizes = kind.shape or (0,)
    if grows := any(_layer(declared.name, past) for past, _ in architecture.caches):
        is_nibbles = attention is not None and attention.attributes.get("kv_cache_bit_width") == 4
        known = architecture.heads, None, architecture.head_width // (2 if is_nibbles else 1)
        is_usual = len(sizes) == len(known) and not isinstance(sizes[1], int)
        sizes = [size if isinstance(size, int) else default for size, default in zip(sizes, known)] if is_usual else []
    if not sizes or sum(not (isinstance(size, int) and size) for size in sizes) != grows or first == 0:
        expected = "[batch, heads, length, width], with a free length" if grows else "[batch, ...], with fixed sizes"
        raise Unsupported(f"the cache {declared.name!r} has the shape {kind.shape}, but generation takes {expected}.")
    return declare(declared.name, kind.dtype, rows, *sizes)


def _tensor_type(declared: Declaration) -> TensorType:
    if not isinstance(declared.type, TensorType):
        raise Unsupported(f"the input {declared.name!r} is not a tensor, so generation cannot supply it.")
    return declared.type


def _rewired(attention: Node, last_places: str) -> Node:
    """It is told the lengths, which saves summing the mask.

    It also keeps the whole of a windowed cache. Queueing ahead and speculation both rewind, which a ring could not.
    """
    attributes = {name: value for name, value in attention.attributes.items() if name != "sliding_window_cache"}
    return replace(attention, inputs=(*attention.inputs[:5], last_places, *attention.inputs[6:]), attributes=attributes)
