"""Proves that the rows of a batch are independent, so that requests may be concatenated into one run.

A row is an index on the first axis of the inputs. Row i of each output must depend only on row i of the inputs: not on
other rows, not on their number, and not on i. The proof is a forward dataflow analysis that puts each value in one of
three classes. It is *shared* if it does not depend on the rows, it has a `Layout` if each of its elements belongs to
one row, and otherwise it is *mixed*. Whatever the analysis cannot follow is mixed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._ir.folding import DimFolder
from ostinato._ir.graph import Branch, Call, ContainerValue, Graph, HostCall, Loop, Result
from ostinato._ir.instructions import RUN_NUMBERS
from ostinato._ir.primitives import (
    ArgSort,
    Concatenation,
    Convolution,
    Fixpoint,
    GroupedMatMul,
    MatMul,
    QuantizedMatMul,
    Scan,
    Scatter,
)
from ostinato._ir.scalar import Checked, Computed, Expr
from ostinato._ir.tensor import Literal, Load, Map, Reduce, Tensor, Value
from ostinato._symbolic.dim import Axis, Dim, Shape, Symbol, always, exact_quotient, less_than
from ostinato._symbolic.index import at, axes_of, symbols
from ostinato._symbolic.term import Term, find, postorder, substitute, terms_in

# The host functions that work row by row, each with how many of its first arguments may have rows.
_ROW_BY_ROW = {"concat_strings": 2, "equal_strings": 2} | dict.fromkeys(
    (
        *("count_grams", "couple_pairs", "format_numbers", "match_strings", "murmur_hashes", "parse_numbers"),
        *("pick", "places_among", "strided", "strings_at", "zip_maps"),
    ),
    1,
)
# How many tensors an index that a model computes is followed back through.
_INDEX_STEPS = 64


class DependentRows(Exception):
    """The proof failed. The message says where."""


@dataclass(frozen=True)
class Layout:
    """An axis that is [outer, rows, inner], flattened. Reshapes merge the rows with heads or with positions."""

    axis: int
    rows: Symbol
    outer: Dim = 1
    inner: Dim = 1

    @property
    def row(self) -> Axis:
        return Axis(self.rows, "row")

    def index(self, axes: Shape) -> Shape:
        """The index of any element of `row`."""
        block, offset = axes_of((self.outer, self.inner), "part")
        return _replaced(axes, self.axis, (block * self.rows + self.row) * self.inner + offset)


class _Rowless(Enum):
    SHARED = "shared"
    MIXED = "mixed"


_SHARED, _MIXED = _Rowless.SHARED, _Rowless.MIXED
_Class: TypeAlias = Layout | _Rowless


def prove_rows_independent(graph: Graph, results: Mapping[str, Value], sizes: set[str]) -> list[Dim]:
    """The conditions under which the proof holds for some of a graph's results. Without one it raises DependentRows.

    The parameters have one symbol for their first axis, and `sizes` names all those in the inputs' shapes. The
    conditions use only these, and must hold for the batch and for each part of it: a run that fails one is refused, or
    is served by another graph.
    """
    firsts = {each.shape[0] if isinstance(each, Tensor) and each.rank else None for each in graph.parameters}
    if len(firsts) != 1 or not isinstance(rows := firsts.pop(), Symbol):
        raise DependentRows("not every input can have any number of rows")
    if not graph.results:
        raise DependentRows("it does not declare enough of its inputs to be compiled without an example")
    # The inputs' elements are the other symbols that are bound from the start.
    elements = graph.symbols - sizes - graph.sources.keys()
    proof = _Proof(graph, [Layout(0, rows)] * len(graph.parameters), rows, elements | {rows.name, *RUN_NUMBERS})
    for name, result in results.items():
        if not _is_batch(proof.classes[result]):
            raise DependentRows(proof.blame(result) or f"the first axis of the output {name!r} does not count the rows")
    for condition in graph.conditions:
        if not symbols(condition.holds) <= sizes and (condition.kind == "guard" or proof.varies(condition.holds)):
            raise DependentRows("it takes a size from the values in a tensor")
    return [condition.holds for condition in graph.conditions if symbols(condition.holds) <= sizes]


class _Proof:
    """The classes of one graph's values. `varying` names the symbols that differ from one batch to another."""

    def __init__(self, graph: Graph, parameters: Sequence[_Class], rows: Symbol, varying: set[str]) -> None:
        self._graph, self._rows, self._varying = graph, rows, set(varying)
        self._results: dict[Call, Sequence[_Class]] = {}
        self.classes: dict[Value, _Class] = {}
        given = dict(zip(graph.parameters, parameters))
        binds: dict[Value, list[str]] = {}
        for name, source in graph.sources.items():
            binds.setdefault(source.value, []).append(name)
        for value in graph.values:
            self.classes[value] = self._fitted(value, given[value]) if value in given else self._classify(value)
            if self.classes[value] is not _SHARED:
                self._varying.update(binds.get(value, ()))

    def varies(self, dims: Dim | Shape) -> bool:
        return not self._varying.isdisjoint(symbols(dims))

    def blame(self, value: Value) -> str | None:
        """Names the first node at which a value became mixed."""
        mixed = postorder([value], lambda each: (x for x in each.operands if self.classes[x] is _MIXED))
        provenances = (self._graph.provenance.get(each) for each in mixed if self.classes[each] is _MIXED)
        for origin in (provenance.origins[0] for provenance in provenances if provenance and provenance.origins):
            return f"its {origin.operator} node {origin.name!r} may let one row, or their number, affect another"
        return None

    def _classify(self, value: Value) -> _Class:
        if value.is_constant:
            return _SHARED
        match value:
            case Call():
                # A call's own class is that of the symbols which it binds.
                results = self._results[value] = self._call(value)
                return _SHARED if results and _MIXED not in results else _MIXED
            case Result(call=call, position=position) | ContainerValue(call=Call() as call, position=int(position)):
                return self._fitted(value, self._results[call][position]) if self._results[call] else _MIXED
            case Tensor():
                return next((each for each in self._candidates(value.shape) if self._suits(value, each)), _MIXED)
        return _MIXED

    def _candidates(self, shape: Shape) -> list[_Class]:
        """The classes that a tensor of this shape could have, other than mixed."""
        varying = [axis for axis, size in enumerate(shape) if self.varies(size)]
        if not varying:
            return [_SHARED]
        axis, rows = varying[0], self._rows
        rest = exact_quotient(shape[axis], rows)
        if len(varying) > 1 or rest is None or self.varies(rest):
            return []
        return list(dict.fromkeys([Layout(axis, rows, 1, rest), Layout(axis, rows, rest, 1)]))

    def _fitted(self, value: Value, claimed: _Class) -> _Class:
        return claimed if not isinstance(value, Tensor) or claimed in self._candidates(value.shape) else _MIXED

    def _suits(self, tensor: Tensor, claimed: _Class) -> bool:
        layout = claimed if isinstance(claimed, Layout) else None
        reads = _reads(tensor, layout.index(tensor.axes) if layout else tensor.axes)
        if reads is None or not self._is_local(reads, layout):
            return False
        return not isinstance(tensor, Scatter) or any(
            self._writes_own_row(tensor, layout, points) for points in self._candidates(_extents(tensor.points))
        )

    def _writes_own_row(self, scatter: Scatter, layout: Layout | None, points: _Class) -> bool:
        if not isinstance(points, Layout):
            return layout is None and self._is_local(scatter.writes, None)
        if layout is None:
            return False
        writes = at(scatter.writes, scatter.points, points.index(scatter.points))
        parts = [(self._in_row(write.index, layout, points), write.value, write.mask) for write in writes]
        return self._is_local(tuple(parts), points)

    def _is_local(self, value: object, layout: Layout | None) -> bool:
        """Whether terms that are written for a layout's `row` use only that row's elements, and what is shared."""

        def parts(term: Term) -> list[Term]:
            if isinstance(term, Axis):
                return terms_in(term.extent)
            if isinstance(term, Load) and isinstance(source := self.classes.get(term.tensor), Layout) and layout:
                return terms_in((term.mask, self._in_row(term.index, source, layout)))
            return list(term.children)

        for term in postorder(terms_in(value), parts):
            if isinstance(term, Symbol) and term.name in self._varying:
                return False
            if isinstance(term, Load) and not term.tensor.is_constant:
                source = self.classes.get(term.tensor, _MIXED)
                if source is _MIXED or (source is not _SHARED and layout is None):
                    return False
        return True

    def _in_row(self, index: Shape, source: Layout, reader: Layout) -> Shape:
        """An index into `source`, relative to the reader's row. If it may leave that row, it is `row` itself."""
        index = _without_lookups(index)
        rest = index[source.axis] - reader.row * source.inner
        offset = substitute(rest, {source.rows: 0})
        block = exact_quotient(rest - offset, source.rows * source.inner)
        if block is None or not (always(offset) and always(less_than(offset, source.inner))):
            return (reader.row,)
        return (*_replaced(index, source.axis, offset), block)

    def _call(self, call: Call) -> Sequence[_Class]:
        """Its results' classes, or none if the proof cannot follow it."""
        arguments = [_SHARED if each is None else self.classes[each] for each in call.arguments]
        match call:
            case HostCall(function=function):
                if all(each is _SHARED for each in arguments):
                    return [_SHARED] * len(call.kinds)
                batches = [each for each in arguments[: _ROW_BY_ROW.get(function, 0)] if _is_batch(each)]
                is_alone = len(batches) + arguments.count(_SHARED) == len(arguments)
                return batches[:1] if is_alone and not call.binds else []
            case Branch(then=then, otherwise=otherwise) if not self.varies(call.condition):
                count = len(then.parameters)
                arms = self._nested(then, arguments[:count]), self._nested(otherwise, arguments[count:])
                return arms[0] if arms[0] == arms[1] else []
            case Loop(body=body, carried=carried) if not self.varies((call.condition, *call.start)):
                results = self._nested(body, arguments)
                stacks = [replace(x, axis=x.axis + 1) if isinstance(x, Layout) else x for x in results[carried:]]
                return [*results[:carried], *stacks] if results[:carried] == arguments[:carried] else []
        return []

    def _nested(self, graph: Graph, arguments: Sequence[_Class]) -> list[_Class]:
        """Nothing outside can test a guard of a branch or a loop's body, so the proof stops at one."""
        proof = _Proof(graph, arguments, self._rows, self._varying)
        if any(each.kind == "guard" or proof.varies(each.holds) for each in graph.conditions):
            return []
        return [] if proof.varies(graph.exports) else [proof.classes[result] for result in graph.results]


def _reads(tensor: Tensor, index: Shape) -> tuple[object, ...] | None:
    """Terms that contain all that an element depends on. A fresh axis stands for any index along a dimension."""

    def along(operand: Tensor, known: Shape, axis: int) -> Expr:
        return operand[_replaced(known, axis, _any_index(operand)[axis])]

    match tensor:
        case Literal():
            return tensor.elements
        case Map():
            return (at(tensor.body, tensor.axes, index),)
        case Fixpoint():
            return at((*tensor.start, *tensor.step, tensor.unsettled), tensor.axes, index), index[-1]
        case Reduce():
            return at(tensor.body, tensor.axes, index), tensor.window
        case MatMul(left=left, right=right):
            return along(left, index, tensor.rank - 1), along(right, index, tensor.rank - 2), left.shape[-1]
        case QuantizedMatMul(left=left) | GroupedMatMul(left=left):
            weights = (each for each in tensor.whole_operands if each is not left and isinstance(each, Tensor))
            return along(left, index, tensor.rank - 1), *(each[_any_index(each)] for each in weights)
        case Convolution(input=x, filters=filters):
            sizes = tensor.padding, x.shape[1:], filters.shape
            return x[(index[0], *_any_index(x)[1:])], filters[_any_index(filters)], index[1:], sizes
        case Scan(input=x, along=axis):
            return along(x, index, axis), index[axis]
        case ArgSort(input=x):
            return along(x, index, x.rank - 1), index[-1]
        case Concatenation(parts=parts, along=axis):
            return *(along(part, index, axis) for part in parts), index[axis], tuple(tensor.starts)
        case Scatter(base=base):
            grown = [axis for axis in range(base.rank) if base.shape[axis] != tensor.shape[axis]]
            own = tuple(_any_index(base)[axis] if axis in grown else i for axis, i in enumerate(index))
            return base[own], tuple((index[axis], base.shape[axis]) for axis in grown)
    return None


def _without_lookups(index: Shape) -> Shape:
    """Models address rows with tensors too, such as a Range over the batch. Those become arithmetic on the index."""
    known: dict[Load, Dim | None] = {}

    def followed(value: Expr) -> Dim | None:
        if isinstance(value, Checked):
            return folder.modular(value.value) if folder.exact(value.valid) == 1 else None
        if not isinstance(value, Load):
            return None
        if value not in known:
            tensor = value.tensor.decomposed() if isinstance(value.tensor, Concatenation) else value.tensor
            known[value] = None
            if isinstance(tensor, Map) and len(known) <= _INDEX_STEPS:
                known[value] = folder.modular(at(tensor.body, tensor.axes, value.index))
        return known[value]

    folder = DimFolder(followed)
    dims = {lookup: folder.modular(lookup.value) for lookup in find(index, Computed)}
    return substitute(index, {lookup: dim for lookup, dim in dims.items() if dim is not None})


def _is_batch(found: _Class) -> bool:
    return isinstance(found, Layout) and found == Layout(0, found.rows)


def _any_index(tensor: Tensor) -> Shape:
    return axes_of(tensor.shape, "any")


def _extents(axes: Shape) -> Shape:
    return tuple(axis.extent if isinstance(axis, Axis) else 1 for axis in axes)


def _replaced(index: Shape, axis: int, place: Dim) -> Shape:
    return (*index[:axis], place, *index[axis + 1 :])
