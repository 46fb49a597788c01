"""Decides which values are stored, and what each kernel computes on the way.

The graph is visited from its results backward, so that every use of a value is known when its turn comes. A use is a
group and the index, in that group's axes, at which the value is wanted.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ostinato._ir.dim import Shape
from ostinato._ir.graph import Graph
from ostinato._ir.index import MAX_NESTING, at, extents, loops, nesting, volume
from ostinato._ir.kernel import Axes
from ostinato._ir.operators import Op
from ostinato._ir.primitives import Attention, BlockProduct, Convolution, MatMul, Scatter
from ostinato._ir.scalar import Apply, Computed, Expr
from ostinato._ir.tensor import Load, Map, Reduce, Tensor, Value
from ostinato._ir.term import find, walk
from ostinato._passes.estimate import typical
from ostinato._passes.loops import invert

# The longest chain of terms in one kernel. It keeps compile time linear in a model's depth, and recursion shallow.
_MAX_DEPTH = 120
# How many operations on indices alone are repeated at every use rather than stored.
_FREE_OPERATIONS = 8
# In simple operations: a launch, storing an element and loading it again, and a function such as exp.
_LAUNCH_COST = 1 << 12
_STORE_COST = 2
_FUNCTION_COST = 16
_FUNCTIONS = frozenset({Op.DIVIDE, Op.REMAINDER, Op.SQRT, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.POWER})


@dataclass(eq=False)
class Group:
    """A stored value, and the values that are computed wherever it needs them.

    Inlined reductions run over `columns`. A `producer` is a product or a reduction whose kernel also computes this
    group, in place of storing its own result. `root_index` and `producer_index` give each in the other's axes.
    """

    root: Value
    inlined: dict[Value, None] = field(default_factory=dict)
    columns: Axes = ()
    producer: Group | None = None
    root_index: Shape = ()
    producer_index: Shape = ()

    @property
    def domain(self) -> Axes:
        """The axes at whose every point the group's expressions are evaluated."""
        match self.root:
            case Reduce(window=window, axes=axes):
                return loops(axes + window)
            case Scatter(points=points):
                return loops(points)
            case Attention(score=score):
                return loops([dim for load in find(score, Load) for dim in load.index])
        return loops(self.root.axes) if isinstance(self.root, Tensor) else ()

    @property
    def members(self) -> list[Value]:
        """Operands first."""
        return [*(self.producer.members if self.producer else ()), *reversed(self.inlined), self.root]


class _Use(NamedTuple):
    group: Group
    place: Shape
    masked: bool


def fuse(graph: Graph, max_buffers: int) -> dict[Value, Group]:
    """The group of each stored value, operands first."""
    stored = {*graph.results, *(source.value for source in graph.sources.values())}
    while True:
        groups = _Grouping(graph.values, stored).groups
        cuts = {cut for group in groups.values() for cut in _cuts(group, max_buffers)}
        if cuts <= stored:
            return groups
        stored |= cuts


class _Grouping:
    def __init__(self, values: list[Value], stored: set[Value]) -> None:
        self.stored = set(stored)
        self.uses: dict[Value, dict[_Use, None]] = defaultdict(dict)
        self.free = _free(values)
        self.statistics = _statistics(values)
        groups = [group for value in reversed(values) if (group := self._place(value))]
        self.groups = {group.root: group for group in reversed(groups)}

    def _place(self, value: Value) -> Group | None:
        uses = list(self.uses.pop(value, ()))
        if value not in self.stored and self._is_inlined(value, uses):
            assert isinstance(value, Map | Reduce)
            for group, index, masked in uses:
                group.inlined[value] = None
                self._note_loads(group, expand(value, index, group.columns), masked)
            return None
        group = Group(value, columns=loops(value.window) if isinstance(value, Reduce) else ())
        self.stored.update(value.whole_operands)
        self._note_loads(group, value.fields, False)
        return None if value not in self.stored and self._becomes_producer(group, uses) else group

    def _note_loads(self, group: Group, terms: object, masked: bool) -> None:
        for load in find(terms, Load):
            self.uses[load.tensor][_Use(group, load.index, masked or bool(load.mask))] = None

    def _is_inlined(self, value: Value, uses: list[_Use]) -> bool:
        if isinstance(value, Map) and self._is_tangled(value, uses):
            return False
        if not uses or value in self.free:
            return isinstance(value, Map | Reduce)
        if len(uses) > 1 or not isinstance(value, Map | Reduce):
            return False
        (use,) = uses
        columns = self._columns(value, use)
        if isinstance(value, Reduce):
            use.group.columns = columns or use.group.columns
            return bool(columns)
        size = typical(value.size)
        saved = _LAUNCH_COST + (_STORE_COST * size if isinstance(use.group.root, Map) else 0)
        repeated = (typical(volume(use.group.domain)) - size) * _operations(value)
        return bool(columns) or repeated <= (0 if value.is_constant else saved)

    def _is_tangled(self, value: Map, uses: list[_Use]) -> bool:
        own = nesting([dim for load in find(value.body, Load) for dim in load.index])
        return own > 0 and any(own + nesting(use.place) > max(own, MAX_NESTING) for use in uses)

    def _columns(self, value: Value, use: _Use) -> Axes:
        """The axes along which a use repeats a row's statistic, if they are the ones that it was taken over."""
        group = use.group
        if value not in self.statistics or use.masked or group.producer or not isinstance(group.root, Map | Reduce):
            return ()
        if value.is_constant and not group.root.is_constant:
            return ()
        columns = tuple(axis for axis in group.domain if axis not in loops(use.place))
        return columns if extents(columns) == self.statistics[value] and group.columns in ((), columns) else ()

    def _becomes_producer(self, group: Group, uses: list[_Use]) -> bool:
        value = group.root
        if len(uses) != 1 or not isinstance(value, MatMul | BlockProduct | Convolution | Attention | Reduce):
            return False
        consumer, index, masked = uses[0]
        if masked or consumer.producer or consumer.columns or not isinstance(consumer.root, Map):
            return False
        if value.is_constant and not consumer.root.is_constant:
            return False
        inverse = invert(index, consumer.root.axes, value.axes)
        if inverse is not None:
            consumer.producer, consumer.root_index, consumer.producer_index = group, inverse, index
        return inverse is not None


def expand(value: Map | Reduce, index: Shape, columns: Axes) -> Expr:
    """A value's body at an index. A reduction's runs over the columns."""
    window = loops(value.window) if isinstance(value, Reduce) else ()
    return at(value.body, (*value.axes, *window), (*index, *columns[: len(window)]))


def _free(values: Iterable[Value]) -> set[Value]:
    """The maps that cost no more than reading them would: views, lookups, and a little arithmetic on the index."""
    free: set[Value] = set()
    on_index: dict[Value, int] = {}
    for value in values:
        if isinstance(value, Map):
            cost = _operations(value) + sum(on_index.get(operand, _FREE_OPERATIONS + 1) for operand in value.operands)
            on_index[value] = min(cost, _FREE_OPERATIONS + 1)
            if isinstance(value.body, Load) or cost <= _FREE_OPERATIONS:
                free.add(value)
    return free


def _operations(value: Map) -> int:
    return sum(_FUNCTION_COST if term.op in _FUNCTIONS else 1 for term in find(value.body, Apply))


def _statistics(values: Iterable[Value]) -> dict[Value, Shape]:
    """For each reduction, and each value that follows from one element by element, the sizes that it runs over."""
    found: dict[Value, Shape] = {}
    for value in values:
        if isinstance(value, Reduce):
            found[value] = extents(loops(value.window))
        elif isinstance(value, Map):
            for operand in value.operands:
                if operand in found and isinstance(operand, Tensor) and operand.size == value.size:
                    found[value] = found[operand]
    return found


def _cuts(group: Group, max_buffers: int) -> set[Value]:
    """Members to store after all, so that no kernel is too deep or takes too many buffers."""
    members = dict.fromkeys(group.members)
    cuts: set[Value] = set()
    reads: dict[Value, set[Value]] = {}
    depth: dict[Value, int] = {}
    for member in members:
        while True:
            inner = [operand for operand in member.operands if operand in members and operand not in cuts]
            reads[member] = set(member.operands).difference(inner).union(*(reads[operand] for operand in inner))
            depth[member] = _depth(member) + max((depth[operand] for operand in inner), default=0)
            if inner and len(reads[member]) >= max_buffers:
                cuts.add(max(inner, key=lambda operand: len(reads[operand])))
            elif inner and depth[member] > _MAX_DEPTH:
                cuts.add(max(inner, key=lambda operand: depth[operand]))
            else:
                break
    return cuts


def _depth(value: Value) -> int:
    depths: dict[object, int] = {}
    for term in walk(value.fields):
        depths[term] = isinstance(term, Apply | Computed) + max((depths[child] for child in term.children), default=0)
    return max([1, *depths.values()])
