"""Whether the rows of different requests may share a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field

from ostinato._dataclasses import dataclass
from ostinato._onnx.model import Declaration, Model
from ostinato._symbolic.dim import Dim, Shape, Symbol, evaluate, same
from ostinato._symbolic.index import symbols
from ostinato._types import TensorType


@dataclass(frozen=True)
class Independence:
    """Rows do not affect each other in a feed of these `inputs`, if the conditions on their sizes hold."""

    inputs: Mapping[str, Shape] = field(default_factory=dict)
    conditions: Sequence[Dim] = ()

    def covers(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        sizes: dict[str, int] = {}
        for name, declared in self.inputs.items():
            if len(shapes[name]) != len(declared):
                return False
            sizes |= {size.name: seen for size, seen in zip(declared, shapes[name]) if isinstance(size, Symbol)}
        return all(evaluate(condition, sizes) >= 0 for condition in self.conditions)


def takes_batches(inputs: Iterable[Declaration]) -> bool:
    """Whether every input is declared with a first axis of any size."""
    shapes = (each.type.shape if isinstance(each.type, TensorType) else None for each in inputs)
    return all(shape and not isinstance(shape[0], int) for shape in shapes)


def independence_of(model: Model, outputs: Sequence[str] | None) -> Independence | str:
    """For some outputs or for all, or else why it cannot be shown. Only the driver calls this, and the compiler."""
    from ostinato._compiler.analysis.row_independence import DependentRows, prove_rows_independent
    from ostinato._compiler.ops.lowering import lower_model

    equals = _declared_equal(model)
    lowered = lower_model(model, None, equals)
    inputs = {name: kind[1] for name, kind in lowered.inputs.items() if isinstance(kind, tuple)}
    wanted = {name: each for name, each in zip(lowered.outputs, lowered.graph.results) if name in (outputs or [name])}
    try:
        conditions = prove_rows_independent(lowered.graph, wanted, symbols(tuple(inputs.values())))
    except DependentRows as error:
        return str(error)
    return Independence(inputs, [*(same(Symbol(name), first) for name, first in equals.items()), *conditions])


def _declared_equal(model: Model) -> dict[str, Symbol]:
    """The inputs have as many rows each, and are taken to agree on another axis where they give it one name."""
    firsts: dict[tuple[int, object], Symbol] = {}
    equals: dict[str, Symbol] = {}
    for each in model.graph.inputs:
        if isinstance(each.type, TensorType) and each.name not in model.graph.weights:
            for axis, size in enumerate(each.type.shape or ()):
                if isinstance(size, str) or (size is None and axis == 0):
                    own = Symbol(f"{each.name}.shape[{axis}]")
                    if (first := firsts.setdefault((axis, axis and size), own)) is not own:
                        equals[own.name] = first
    return equals
