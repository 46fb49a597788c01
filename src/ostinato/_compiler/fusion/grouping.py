"""Fusion decisions: which values are stored, and which are inlined into the kernels that use them.

The graph is visited in reverse topological order, so that all the uses of a value are known when it is reached. A use
is a group and the index, in that group's axes, at which the group reads the value.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, NamedTuple

from ostinato._compiler.context import Context
from ostinato._dataclasses import dataclass
from ostinato._heuristics import FREE_OPERATIONS, LAUNCH_COST, MAX_KERNEL_DEPTH, STORE_COST, operation_count, typical
from ostinato._ir.graph import Graph
from ostinato._ir.kernel import Axes
from ostinato._ir.loops import invert
from ostinato._ir.primitives import Attention, Convolution, GroupedMatMul, MatMul, QuantizedMatMul, Scatter
from ostinato._ir.scalar import Apply, Computed, Expr
from ostinato._ir.tensor import Load, Map, Reduce, Tensor, Value
from ostinato._symbolic.dim import Shape
from ostinato._symbolic.index import MAX_NESTING, at, extents, loops, nesting, volume
from ostinato._symbolic.term import depth, find

_COMPUTING: Any = Apply | Computed


@dataclass(eq=False)
class Group:
    """A fusion group: a stored value, its `root`, and the values that are inlined into it.

    Inlined reductions run over `columns`. A `producer` is a product or a reduction whose kernel computes this group as
    its epilogue, instead of storing its own result. `root_index` and `producer_index` give each in the other's axes.
    `why_stored` says why the root was not fused into its users, unless it is a result.
    """

    root: Value
    inlined: dict[Value, None] = field(default_factory=dict)
    columns: Axes = ()
    producer: Group | None = None
    root_index: Shape = ()
    producer_index: Shape = ()
    why_stored: str = ""

    @property
    def domain(self) -> Axes:
        """The iteration domain: the axes over which the group's expressions are evaluated."""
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


def group_values(graph: Graph, context: Context) -> dict[Value, Group]:
    """The group of each stored value, operands first."""
    stored = {source.value: "the host needs it, for a size or a condition" for source in graph.sources.values()}
    if not context.optimizes:
        stored |= {value: "optimisation is off" for value, known in graph.provenance.items() if known.names}
    stored |= dict.fromkeys(graph.results, "")
    while True:
        groups = _Grouping(graph.values, stored).groups
        cuts = dict(cut for group in groups.values() for cut in _cuts(group, context.hardware.max_buffers).items())
        if cuts.keys() <= stored.keys():
            return groups
        stored = cuts | stored


class _Grouping:
    """`stored` has the values that must be stored, each with the reason."""

    def __init__(self, values: list[Value], stored: Mapping[Value, str]) -> None:
        self.stored = dict(stored)
        self.uses: dict[Value, dict[_Use, None]] = defaultdict(dict)
        self.free = _free(values)
        self.statistics = _statistics(values)
        groups = [group for value in reversed(values) if (group := self._place(value))]
        self.groups = {group.root: group for group in reversed(groups)}

    def _place(self, value: Value) -> Group | None:
        uses = list(self.uses.pop(value, ()))
        reason = self.stored[value] if value in self.stored else self._why_not_inlined(value, uses)
        if reason is None:
            assert isinstance(value, Map | Reduce)
            for group, index, masked in uses:
                if isinstance(value, Reduce):
                    group.columns = self._columns(value, uses[0]) or group.columns
                group.inlined[value] = None
                self._note_loads(group, expand(value, index, group.columns), masked)
            return None
        group = Group(value, columns=loops(value.window) if isinstance(value, Reduce) else ())
        for operand in value.whole_operands:
            self.stored.setdefault(operand, f"{type(value).__name__} reads its operands from memory")
        self._note_loads(group, value.fields, False)
        is_product = isinstance(value, MatMul | GroupedMatMul | QuantizedMatMul | Convolution | Attention)
        if value not in self.stored and isinstance(value, Tensor) and (is_product or isinstance(value, Reduce)):
            reason = self._fuse_epilogue(group, value, uses)
        if reason is None:
            return None
        group.why_stored = reason
        return group

    def _note_loads(self, group: Group, terms: object, masked: bool) -> None:
        for load in find(terms, Load):
            self.uses[load.tensor][_Use(group, load.index, masked or bool(load.mask))] = None

    def _why_not_inlined(self, value: Value, uses: list[_Use]) -> str | None:
        if not isinstance(value, Map | Reduce):
            return f"{type(value).__name__} always stores its result"
        if isinstance(value, Map) and self._is_tangled(value, uses):
            return "its index would nest too deep in its user's"
        if not uses or value in self.free:
            return None
        if len(uses) > 1:
            return _several(uses)
        (use,) = uses
        if self._columns(value, use):
            return None
        if isinstance(value, Reduce):
            return "its user does not run over the same rows"
        size = typical(value.size)
        saved = LAUNCH_COST + (STORE_COST * size if isinstance(use.group.root, Map) else 0)
        repeated = (typical(volume(use.group.domain)) - size) * operation_count(value.body)
        is_cheap = repeated <= (0 if value.is_constant else saved)
        return None if is_cheap else "its user reads each element many times, so storing it is cheaper"

    def _is_tangled(self, value: Map, uses: list[_Use]) -> bool:
        own = nesting([dim for load in find(value.body, Load) for dim in load.index])
        return own > 0 and any(own + nesting(use.place) > max(own, MAX_NESTING) for use in uses)

    def _columns(self, value: Value, use: _Use) -> Axes:
        """The axes along which a use broadcasts a reduced value, if they are the ones that it was reduced over."""
        group = use.group
        if value not in self.statistics or use.masked or group.producer or not isinstance(group.root, Map | Reduce):
            return ()
        if value.is_constant and not group.root.is_constant:
            return ()
        columns = tuple(axis for axis in group.domain if axis not in loops(use.place))
        return columns if extents(columns) == self.statistics[value] and group.columns in ((), columns) else ()

    def _fuse_epilogue(self, group: Group, value: Tensor, uses: list[_Use]) -> str | None:
        """Makes the user of a product or a reduction its epilogue, or returns the reason that it cannot."""
        if len(uses) != 1:
            return _several(uses)
        consumer, index, masked = uses[0]
        if masked:
            return "its user reads only some of it, or pads it"
        if consumer.producer:
            return "its user is already the epilogue of another kernel"
        if consumer.columns or not isinstance(consumer.root, Map):
            return "its user is not elementwise, and so cannot be its epilogue"
        if value.is_constant and not consumer.root.is_constant:
            return "it is a constant"
        inverse = invert(index, consumer.root.axes, value.axes)
        if inverse is None:
            return "its user does not read each of its elements exactly once"
        consumer.producer, consumer.root_index, consumer.producer_index = group, inverse, index
        return None


def _several(uses: list[_Use]) -> str:
    kernels = len({use.group for use in uses})
    return f"{kernels} kernels use it" if kernels != 1 else f"its user reads it at {len(uses)} different indices"


def expand(value: Map | Reduce, index: Shape, columns: Axes) -> Expr:
    """A value's body at an index. For a reduction, `columns` become the reduced axes."""
    window = loops(value.window) if isinstance(value, Reduce) else ()
    return at(value.body, (*value.axes, *window), (*index, *columns[: len(window)]))


def _free(values: Iterable[Value]) -> set[Value]:
    """The maps that cost no more than reading them would: views, lookups, and a little arithmetic on the index."""
    free: set[Value] = set()
    on_index: dict[Value, int] = {}
    for value in values:
        if isinstance(value, Map):
            cost = operation_count(value.body) + sum(
                on_index.get(operand, FREE_OPERATIONS + 1) for operand in value.operands
            )
            on_index[value] = min(cost, FREE_OPERATIONS + 1)
            if isinstance(value.body, Load) or cost <= FREE_OPERATIONS:
                free.add(value)
    return free


def _statistics(values: Iterable[Value]) -> dict[Value, Shape]:
    """The reduced sizes of each reduction, and of each value that is an elementwise function of one."""
    found: dict[Value, Shape] = {}
    for value in values:
        if isinstance(value, Reduce):
            found[value] = extents(loops(value.window))
        elif isinstance(value, Map):
            for operand in value.operands:
                if operand in found and isinstance(operand, Tensor) and operand.size == value.size:
                    found[value] = found[operand]
    return found


def _cuts(group: Group, max_buffers: int) -> dict[Value, str]:
    """The members that must be stored after all, so that no kernel is too deep or takes too many buffers."""
    members = dict.fromkeys(group.members)
    cuts: dict[Value, str] = {}
    reads: dict[Value, set[Value]] = {}
    depths: dict[Value, int] = {}
    for member in members:
        own = max(depth(member.fields, _COMPUTING), 1)
        while True:
            inner = [operand for operand in member.operands if operand in members and operand not in cuts]
            reads[member] = set(member.operands).difference(inner).union(*(reads[operand] for operand in inner))
            depths[member] = own + max((depths[operand] for operand in inner), default=0)
            if inner and len(reads[member]) >= max_buffers:
                cuts[max(inner, key=lambda operand: len(reads[operand]))] = "the kernel would take too many buffers"
            elif inner and depths[member] > MAX_KERNEL_DEPTH:
                cuts[max(inner, key=lambda operand: depths[operand])] = "the kernel would be too deep"
            else:
                break
    return cuts
