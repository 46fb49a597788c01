"""Batches the members of an ensemble that a model spells out one by one, as scikit-learn's isolation forests do.

A member is a walk and the maps and reductions around it. Members that differ only in their constants become one, with
a new first axis and with those constants stacked. Neither the kernels nor their number then grow with the ensemble.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from ostinato._compiler.context import Context
from ostinato._heuristics import MAX_MEMBER_DEPTH, MIN_ENSEMBLE
from ostinato._ir.graph import Graph, Provenance
from ostinato._ir.primitives import Fixpoint
from ostinato._ir.scalar import Const
from ostinato._ir.tensor import Load, Map, Reduce, Tensor, Value, constant, contents_of, tabulate
from ostinato._symbolic.dim import Axis
from ostinato._symbolic.index import at, axes_of
from ostinato._symbolic.term import Term, walk


def batch_ensembles(graph: Graph, context: Context) -> Graph:
    if sum(isinstance(value, Fixpoint) for value in graph.values) < MIN_ENSEMBLE:
        return graph
    structures, batches = _Structures(graph.values), _Batches()
    guards = list(accumulate((each.kind == "guard" for each in graph.conditions), initial=0))
    ensembles: dict[Hashable, list[Tensor]] = defaultdict(list)
    for end in _ends_of_members(graph):
        ensembles[structures[end], guards[graph.provenance[end].conditions]].append(end)
    rows: dict[Value, Value] = {
        end: _row(batches.of(tuple(ends)), number)
        for ends in ensembles.values()
        if len(ends) >= MIN_ENSEMBLE
        for number, end in enumerate(ends)
    }
    batched = graph.rewritten(lambda value, original: rows.get(original, value))
    provenance = dict(batched.provenance)
    for members, batch in batches.made.items():
        provenance[batch] = _joined([graph.provenance[each] for each in members])
    return replace(batched, provenance=provenance) if rows else graph


def _ends_of_members(graph: Graph) -> list[Tensor]:
    """The last values that depend on just one walk."""
    walks: dict[Value, set[Value]] = {}
    ends = dict.fromkeys(graph.results)
    for value in graph.values:
        own = set[Value]().union(*(walks[operand] for operand in value.operands))
        if isinstance(value, Fixpoint) or (own and not isinstance(value, Map | Reduce)):
            own.add(value)
        if len(own) > 1:
            # No member goes on past this value, whichever walks lie behind it.
            own = {value, *value.operands[:1]}
            ends |= dict.fromkeys(value.operands)
        walks[value] = own
    return [end for end in ends if len(walks[end]) == 1 and isinstance(end, Tensor)]


class _Structures:
    """Numbers values and terms, alike where they differ only in the contents of constants."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Value | Term, int] = {}
        depths: dict[Value, int] = {}
        for value in values:
            depths[value] = (1 + max((depths[each] for each in value.operands), default=0)) % MAX_MEMBER_DEPTH
            for item in list[Value | Term]((*walk(value.fields), value)):
                if item not in self._known:
                    structure = item if item is value and not depths[value] else self._structure(item)
                    self._known[item] = self._numbers.setdefault(structure, len(self._numbers))

    def __getitem__(self, field: Any) -> Hashable:
        if isinstance(field, tuple):
            return tuple([self[each] for each in field])
        return self._known[field] if isinstance(field, Value | Term) else (field,)

    def _structure(self, item: Value | Term) -> object:
        if isinstance(item, Const):
            return item.dtype
        if isinstance(item, Tensor) and contents_of(item) is not None:
            return item.dtype, item.shape
        is_opaque = item.is_leaf if isinstance(item, Term) else not isinstance(item, Map | Reduce | Fixpoint)
        return item if is_opaque else (type(item), self[item.fields])


class _Batches:
    """Makes one of several tensors that have the same structure."""

    def __init__(self) -> None:
        self.made: dict[tuple[Tensor, ...], Tensor] = {}

    def of(self, members: tuple[Tensor, ...]) -> Tensor:
        if members not in self.made:
            self.made[members] = self._batch(members)
        return self.made[members]

    def _batch(self, members: tuple[Tensor, ...]) -> Tensor:
        first, member, known = members[0], Axis(len(members), "member"), dict[tuple[Any, ...], Any]()
        if arrays := [array for array in map(contents_of, members) if array is not None]:
            return constant(np.stack(arrays))

        def merged(fields: tuple[Any, ...]) -> Any:
            if fields.count(one := fields[0]) == len(fields):
                return one
            if isinstance(one, tuple):
                return tuple(map(merged, zip(*fields)))
            if fields not in known:
                if isinstance(one, Const):
                    known[fields] = constant(np.stack([each.array for each in fields]))[member]
                elif isinstance(one, Load) and len(set(tensors := tuple(each.tensor for each in fields))) > 1:
                    mask, index = merged(tuple((each.mask, each.index) for each in fields))
                    known[fields] = Load.simplified(one.dtype, mask, self.of(tensors), (member, *index))
                else:
                    known[fields] = one.simplified(*merged(tuple(each.fields for each in fields)))
            return known[fields]

        shape = len(members), *first.shape
        rest = at(merged(tuple(each.fields[2:] for each in members)), (member, *first.axes), axes_of(shape))
        return type(first)(first.dtype, shape, *rest)


def _row(batch: Tensor, number: int) -> Tensor:
    return tabulate(batch.dtype, batch.shape[1:], lambda *index: batch[(number, *index)])


def _joined(members: Sequence[Provenance]) -> Provenance:
    origins = dict.fromkeys(origin for each in members for origin in each.origins)
    return Provenance(tuple(origins), min(each.conditions for each in members))
