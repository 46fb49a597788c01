"""Finds shapes for a model's inputs that meet its requirements, for a page that was given no example."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ostinato._compiler.ops.lowering import lower_model
from ostinato._dataclasses import dataclass
from ostinato._heuristics import TYPICAL_SIZE
from ostinato._ir.graph import Call, Graph
from ostinato._onnx.model import Model
from ostinato._symbolic.constraints import Condition
from ostinato._symbolic.dim import Symbol, evaluate
from ostinato._symbolic.index import symbols
from ostinato._types import ContainerType, TensorType

# Round sizes come first.
_CANDIDATES = tuple(dict.fromkeys([128, 256, 512, 64, 32, 1024, 2048, 4096, 16, 8, 4, 2, *range(1, 1024)]))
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
    for each in model.graph.inputs:
        if each.name in shapes and isinstance(each.type, TensorType):
            declared = each.type.shape or ()
            for size, label, typical in zip(shapes[each.name], declared, _typical(declared)):
                if isinstance(size, Symbol):
                    values[size.name], labels[size.name] = typical, label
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
    return [1 if batch else TYPICAL_SIZE if free <= 2 else _SMALL_SIZE for batch in is_batch]


def _meets(values: Mapping[str, int], conditions: Sequence[Condition]) -> bool:
    return all(evaluate(each.holds, values) >= 0 for each in conditions)


def _changes(failed: Condition, values: dict[str, int], labels: Mapping[str, object]) -> Iterator[dict[str, int]]:
    """Each resizes one axis, alone or with those that the model may need to stay equal to it."""
    names = [name for name in reversed(values) if name in symbols(failed.holds)]
    sizes = (*sorted({values[name] for name in names}), *_CANDIDATES)
    # A batch grows only if nothing else helps.
    for name in sorted(names, key=lambda name: values[name] == 1):
        equal = tuple(other for other in values if values[other] == values[name])
        groups = dict.fromkeys([(name,), tuple(other for other in equal if labels[other] == labels[name]), equal])
        yield from (values | dict.fromkeys(group, size) for size in sizes for group in groups)


def _explained(condition: Condition, values: Mapping[str, int]) -> str:
    known = (
        part if isinstance(part, str) or symbols(part) - values.keys() else evaluate(part, values)
        for part in condition.message
    )
    return "".join(map(str, known))
