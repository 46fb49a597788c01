"""Destination passing: a value is written straight to its final place when that is safe, which saves a copy.

A graph's caller gives the destinations of its results. Each part of a concatenation goes to its slice of the whole.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ostinato._codegen.backend import Hardware
from ostinato._compiler.fusion.grouping import Group
from ostinato._compiler.fusion.layout import Buffers, Order, Place, Placement, innermost, row_major, takes_planes
from ostinato._ir.graph import Branch, Graph, HostCall, Result
from ostinato._ir.primitives import Concatenation, Convolution, Scatter
from ostinato._ir.tensor import Load, Tensor, Value
from ostinato._symbolic.term import find


class Destinations:
    """A result's destination may be an argument's buffer, as for a cache that grows in place. It `is_overlaid` then."""

    def __init__(
        self,
        graph: Graph,
        groups: Mapping[Value, Group],
        arguments: Mapping[Value, Place],
        results: Sequence[Place],
        buffers: Buffers,
        hardware: Hardware,
    ) -> None:
        self._buffers, self._groups, self._arguments = buffers, groups, arguments
        pairs = dict.fromkeys(zip(graph.results, results))
        self.results = [(value, place) for value, place in pairs if isinstance(place, Placement)]
        self.host_names = {value: place for value, place in pairs if isinstance(place, str)}
        self._uses = Counter([*graph.results, *(operand for value in graph.values for operand in value.operands)])
        self._taken = {place.buffer.position for place in arguments.values() if isinstance(place, Placement)}
        self._orders = _wanted_orders(graph, hardware)
        self._known = {
            value: place
            for value, place in self.results
            if not self.is_overlaid(place) or self._fits_over(value, place)
        }
        self._wholes: dict[Value, Concatenation] = {}
        # A concatenation's size may be known only after a read-back, and then each part is stored separately first.
        for whole in graph.values if not graph.sources else ():
            if isinstance(whole, Concatenation):
                self._wholes |= {part: whole for part in whole.parts if not part.is_constant}

    def get(self, value: Value) -> Placement | None:
        nested = [value]
        while nested[-1] not in self._known and nested[-1] in self._wholes:
            nested.append(self._wholes[nested[-1]])
        # From the outermost concatenation inward, without recursion, so that any depth will do.
        for inner in reversed(nested[:-1]):
            whole = self._wholes[inner]
            self._known[inner] = self.stretches(whole)[[part is inner for part in whole.parts].index(True)]
        return self._known.get(value)

    def order(self, value: Value) -> Order | None:
        return self._orders.get(value)

    def whole(self, whole: Concatenation) -> Placement:
        if self.get(whole) is None:
            producers = (group.producer or group for part in whole.parts if (group := self._groups.get(part)))
            convolved = any(isinstance(group.root, Convolution) for group in producers) and whole.rank > 2
            order = self.order(whole) or (innermost(1, whole.rank) if convolved else None)
            self._known[whole] = self._buffers.place(whole.dtype, whole.shape, order)
            self._buffers.pieced.add(self._known[whole].buffer.position)
        return self._known[whole]

    def stretches(self, whole: Concatenation) -> list[Placement]:
        place = self.whole(whole)
        return [place.stretch(part.shape, whole.along, start) for part, start in zip(whole.parts, whole.starts)]

    def is_overlaid(self, place: Placement) -> bool:
        return place.buffer.position in self._taken

    def _fits_over(self, value: Value, place: Placement) -> bool:
        """Whether a result can safely overwrite the argument at its destination, which may have other readers."""
        match value:
            case Concatenation(parts=(first, *_)):
                return place.stretch(first.shape, 0, 0).is_at(self._arguments.get(first))
            case Scatter(base=base):
                loads_base = any(load.tensor is base for load in find(value.fields, Load))
                is_there = place.stretch(base.shape, 0, 0).is_at(self._arguments.get(base))
                # A scatter among its operands is stored before it begins, and so may read the base too.
                earlier = sum(isinstance(each, Scatter) and base in each.operands for each in value.operands)
                return is_there and self._uses[base] == 1 + earlier and not loads_base
            case Result(call=Branch() as call):
                there = (argument for argument, own in self._arguments.items() if _shares(own, place))
                return all(self._uses[argument] == (argument in call.operands) for argument in there)
        return False


def _shares(place: Place, other: Placement) -> bool:
    return isinstance(place, Placement) and place.buffer.position == other.buffer.position


def _wanted_orders(graph: Graph, hardware: Hardware) -> dict[Value, Order]:
    """Most convolutions prefer channels-last inputs. Host functions and the caller need row-major tensors."""
    wanted: dict[Value, Order] = {
        v.input: row_major(v.rank) if takes_planes(v, hardware) else innermost(1, v.rank)
        for v in graph.values
        if isinstance(v, Convolution)
    }
    arguments = (argument for value in graph.values if isinstance(value, HostCall) for argument in value.arguments)
    return wanted | {v: row_major(v.rank) for v in (*arguments, *graph.results) if isinstance(v, Tensor)}
