"""Finds shapes for a model's inputs that meet its requirements, for a page that was given no example."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ostinato._compiler.ops.lowering import lower_model
from ostinato._dataclasses import dataclass
from ostinato._heuristics import TYPICAL_SIZE
from ostinato._ir.graph import Call, Graph
from ostinato._ir.tensor import Tensor
from ostinato._onnx.model import Model
from ostinato._symbolic.constraints import Condition
from ostinato._symbolic.dim import Symbol, evaluate
from ostinato._symbolic.index import symbols
from ostinato._types import ContainerType, TensorType

_LARGEST_TRIED = 1024
# Round sizes come first.
_CANDIDATES = tuple(dict.fromkeys([128, 256, 512, 64, 32, 1024, 2048, 4096, 16, 8, 4, 2, *range(1, _LARGEST_TRIED)]))
# An input with more free axes than an image would be too large at the typical size.
_SMALL_SIZE = 16


@dataclass(frozen=True)
class Sample:
    """An input of unknown rank has no shape. `problem` is a requirement that the shapes still fail."""

    shapes: dict[str, tuple[int, ...]]
    problem: str | None


def sample_shapes(model: Model) -> Sample:
    """It starts from typical sizes, and changes them for each condition that fails."""
    lowered = lower_model(model, None)
    shapes = {name: kind[1] for name, kind in lowered.inputs.items() if not isinstance(kind, ContainerType)}
    values: dict[str, int] = {}
    labels: dict[str, object] = {}
    refined = dict(zip(lowered.inputs, lowered.graph.parameters))
    for each in model.graph.inputs:
        if isinstance(parameter := refined.get(each.name), Tensor) and isinstance(each.type, TensorType):
            declared = each.type.shape or ()
            known = [size if isinstance(size, int) else label for size, label in zip(parameter.shape, declared)]
            for size, label, typical in zip(shapes[each.name], declared, _typical(known)):
                if isinstance(size, Symbol):
                    values[size.name], labels[size.name] = typical, label
    values |= _declared_sums(values, labels)
    met: list[Condition] = []
    problem = None
    # Guards count too: a reduced build has no Plan for inputs that fail them.
    for condition in _conditions(lowered.graph):
        if not set() < symbols(condition.holds) <= values.keys():
            continue
        if _meets(values, [condition]):
            met.append(condition)
        elif mended := next(
            (each for each in _changes(condition, values, labels) if _meets(each, [condition, *met])), None
        ):
            values = mended
            met.append(condition)
        elif condition in lowered.graph.conditions:
            problem = _explained(condition, values)
            break
    return Sample({name: tuple(evaluate(size, values) for size in shape) for name, shape in shapes.items()}, problem)


def _conditions(graph: Graph) -> Iterator[Condition]:
    """Those of a branch come last, and are met only if they can be, since it may never run."""
    yield from graph.conditions
    for inner in (each for value in graph.values if isinstance(value, Call) for each in value.graphs):
        yield from _conditions(inner)


def _typical(declared: Sequence[int | str | None]) -> list[int]:
    """A batch has one item."""
    is_batch = [(axis == 0 and len(declared) > 1) or "batch" in str(size).lower() for axis, size in enumerate(declared)]
    free = sum(not isinstance(size, int) and not batch for size, batch in zip(declared, is_batch))
    typical = TYPICAL_SIZE if free <= 2 else _SMALL_SIZE
    return [
        size if isinstance(size, int) and size > 0 else 1 if batch else typical
        for size, batch in zip(declared, is_batch)
    ]


def _declared_sums(values: Mapping[str, int], labels: Mapping[str, object]) -> dict[str, int]:
    """Axes named like "past + new". A model may rely on that only through indices, which no condition shows."""
    by_label = {label: values[name] for name, label in labels.items()}
    terms = {name: [term.strip() for term in str(label).split("+")] for name, label in labels.items()}
    return {
        name: sum(by_label[each] for each in own)
        for name, own in terms.items()
        if len(own) > 1 and by_label.keys() >= set(own)
    }


def _meets(values: Mapping[str, int], conditions: Sequence[Condition]) -> bool:
    return all(evaluate(each.holds, values) >= 0 for each in conditions)


def _changes(failed: Condition, values: dict[str, int], labels: Mapping[str, object]) -> Iterator[dict[str, int]]:
    """Each resizes one axis, alone or with those that the model may need to stay equal to it."""
    names = [name for name in reversed(values) if name in symbols(failed.holds)]
    # A batch grows only if nothing else helps.
    for name in sorted(names, key=lambda name: values[name] == 1):
        sizes = (*sorted({values[other] for other in names}), *_CANDIDATES, *_extrapolated(failed, values, name))
        equal = tuple(other for other in values if values[other] == values[name])
        groups = dict.fromkeys([(name,), tuple(other for other in equal if labels[other] == labels[name]), equal])
        yield from (values | dict.fromkeys(group, size) for size in sizes for group in groups)


def _extrapolated(failed: Condition, values: dict[str, int], name: str) -> list[int]:
    """The sizes around where the condition would hold if it went on as it does for small ones, roundest first."""
    near, far = (evaluate(failed.holds, values | {name: size}) for size in (_LARGEST_TRIED // 2, _LARGEST_TRIED))
    if not near < far < 0:
        return []
    root = _LARGEST_TRIED + -far * (_LARGEST_TRIED // 2) // (far - near)
    # A stride makes the slope uncertain by one step in each `far - near`.
    spread = min(root // (far - near) + 2 * _LARGEST_TRIED // (far - near) + 1, _LARGEST_TRIED)
    return sorted(range(max(root - spread, 1), root + spread), key=lambda size: -math.gcd(size, 20**6))


def _explained(condition: Condition, values: Mapping[str, int]) -> str:
    known = (
        part if isinstance(part, str) or symbols(part) - values.keys() else evaluate(part, values)
        for part in condition.message
    )
    return "".join(map(str, known))
