"""The types and shapes of a model's outputs, where it leaves them out or only names their sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ostinato._compiler.ops.lowering import Lowered, guards_of, lower_generally
from ostinato._errors import InvalidGraph, Unsupported
from ostinato._ir.graph import SymbolicType, type_of
from ostinato._onnx.model import Declaration, Model
from ostinato._symbolic.dim import Dim, Extremum, Symbol, terms
from ostinato._symbolic.index import symbols
from ostinato._types import ContainerType, TensorType, ValueType

# For each symbol that is an input's axis, the name that the model gives it.
_Names = Mapping[str, str | None]


def inferred_outputs(model: Model, lowered: Lowered) -> tuple[Declaration, ...]:
    """It was `lowered` without an example. It is lowered again only if guards may have decided a missing rank."""
    outputs, names = model.graph.outputs, _names(model, lowered)
    if lowered.graph.results and guards_of(lowered.graph) and any(_lacks_rank(each.type) for each in outputs):
        with suppress(InvalidGraph, Unsupported):
            lowered = lower_generally(model)
    kinds, guards = dict(zip(lowered.outputs, map(type_of, lowered.graph.results))), guards_of(lowered.graph)
    types = {name: _type(kind, guards, names) for name, kind in kinds.items()}
    return tuple(Declaration(each.name, _merged(each.type, types.get(each.name))) for each in outputs)


def _lacks_rank(declared: ValueType | None) -> bool:
    return declared is None or (isinstance(declared, TensorType) and declared.shape is None)


def _names(model: Model, lowered: Lowered) -> _Names:
    names: dict[str, str | None] = {}
    for each in model.graph.inputs:
        if isinstance(each.type, TensorType) and isinstance(kind := lowered.inputs.get(each.name), tuple):
            for size, name in zip(kind[1], each.type.shape or ()):
                if isinstance(size, Symbol) and not isinstance(name, int):
                    names[size.name] = name
    return names


def _type(kind: SymbolicType, guards: Sequence[Dim], names: _Names) -> ValueType:
    """The part of a type that also holds for the inputs that fail the guards."""
    if isinstance(kind, ContainerType):
        return kind
    dtype, shape = kind
    choices = [guard for guard in guards if not _only_bounds_sizes(guard, names)]
    if not all(_only_equates_sizes(guard, names) for guard in choices):
        return TensorType(dtype, None)

    def reported(size: Dim) -> int | str | None:
        if isinstance(size, Symbol) and not choices:
            return names.get(size.name)
        return size if isinstance(size, int) else None

    return TensorType(dtype, tuple(map(reported, shape)))


def _only_bounds_sizes(guard: Dim, names: _Names) -> bool:
    """Whether a guard only bounds input sizes, as from 0. Any other may have fixed a size, a rank or a branch."""
    is_smooth = not any(isinstance(atom, Extremum) for atoms, _ in terms(guard) for atom in atoms)
    return is_smooth and symbols(guard) <= names.keys()


def _only_equates_sizes(guard: Dim, names: _Names) -> bool:
    is_equality = isinstance(guard, Extremum) and guard.first + guard.second == 0
    return is_equality and len(symbols(guard)) > 1 and symbols(guard) <= names.keys()


def _merged(declared: ValueType | None, found: ValueType | None) -> ValueType | None:
    """The declared type wins, except that an inferred size replaces a declared name."""
    if not isinstance(declared, TensorType) or not isinstance(found, TensorType):
        return declared or found
    if declared.shape is None:
        return TensorType(declared.dtype, found.shape)
    if found.shape is None or len(found.shape) != len(declared.shape):
        return declared
    pairs = zip(declared.shape, found.shape)
    shape = (new if old is None or (isinstance(old, str) and isinstance(new, int)) else old for old, new in pairs)
    return TensorType(declared.dtype, tuple(shape))
