"""Tensors, and the two primitives that most operators are made of: map and reduce.

A tensor is the primitive that computes it, so a graph is just its results. Tensors are interned: building the same one
twice gives the same object.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import Arithmetic
from ostinato._ir.folding import DimFolder, always_fits
from ostinato._ir.operators import COMPARISONS, Op, identity, widen
from ostinato._ir.scalar import (
    Access,
    Checked,
    Computed,
    Const,
    Expr,
    Mask,
    keeping_checks,
    masked,
    scalar,
    undecided,
    within,
)
from ostinato._lazy import cached_property
from ostinato._symbolic.constraints import broadcast_size, clash, decide_same, may_differ, require
from ostinato._symbolic.dim import Dim, Shape, maximum, minimum, product, same, terms
from ostinato._symbolic.index import MAX_NESTING, at, axes_of, nesting, ravel, reindex, symbols
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Interned, Term, find, transform, walk

# A tensor of up to this many elements is evaluated element by element at compile time, as long as each expression stays
# short.
_LITERAL_SIZE = 16
_LITERAL_TERMS = 48


class Value(Interned):
    """A vertex of the graph. Its operands are the values in its fields, and those that its expressions load."""

    operands: ClassVar[tuple[Value, ...]]
    is_constant: ClassVar[bool]

    def __post_init__(self) -> None:
        """What follows from the operands is found now, so that a deep graph needs no recursion."""
        loaded = [load.tensor for load in find(self.fields, Load)]
        self.operands = tuple(dict.fromkeys(self.whole_operands + loaded))  # type: ignore[misc]
        self.is_constant = self._is_constant()  # type: ignore[misc]

    @property
    def whole_operands(self) -> list[Value]:
        """The operands that it takes as they are stored, rather than element by element."""
        found = []
        for field in self.fields:
            for item in field if isinstance(field, tuple) else (field,):
                if isinstance(item, Value):
                    found.append(item)
        return found

    @cached_property
    def symbols(self) -> set[str]:
        """The symbols that must be bound before it is computed."""
        return symbols(self.fields)

    def _is_constant(self) -> bool:
        return all(map(operator.attrgetter("is_constant"), self.operands)) and not self.symbols

    def with_operands(self, replacements: Mapping[Value, Value]) -> Self:
        if all(replacements[operand] is operand for operand in self.operands):
            return self

        def reload(term: Term) -> Term:
            return Load(term.dtype, term.mask, replacements[term.tensor], term.index) if type(term) is Load else term  # type: ignore[arg-type]

        return type(self)(*_swap_values(transform(self.fields, reload, Load), replacements))

    def __repr__(self) -> str:
        return type(self).__name__


class Tensor(Value, Arithmetic):
    """Arithmetic on tensors broadcasts. `x[i, j]` is the expression for one element."""

    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    @cached_property
    def axes(self) -> Shape:
        """The index that this tensor's own expressions are written in."""
        return axes_of(self.shape)

    def __getitem__(self, index: Dim | Sequence[Dim]) -> Expr:
        return Load.simplified(self.dtype.compute, (), self, tuple(index) if isinstance(index, Sequence) else (index,))

    def element(self, index: Shape) -> Expr | None:
        """The expression for an element, if inlining it is better than loading it."""
        return None

    def axis(self, axis: int) -> int:
        """Normalises an axis that may be negative."""
        if not -self.rank <= axis < self.rank:
            raise InvalidGraph(f"axis {axis} is out of range for a tensor of rank {self.rank}")
        return axis % self.rank

    @classmethod
    def apply(cls, op: Op, *operands: Any) -> Tensor:
        values = [operand for operand in operands[op is Op.SELECT :] if isinstance(operand, Tensor)]
        if len({value.dtype for value in values}) != 1:
            raise InvalidGraph(f"operands must have one type, but have {[str(value.dtype) for value in values]}")
        dtype = DType.bool if op in COMPARISONS else values[0].dtype
        wraps = dtype.is_integer and op not in (Op.SELECT, Op.MIN, Op.MAX)

        def combine(*elements: Any) -> Expr:
            result = Expr.apply(op, *elements)
            return result.astype(dtype) if wraps else result

        return elementwise(dtype, combine, *operands)

    def astype(self, dtype: DType) -> Tensor:
        """Converts between types that kernels compute with, rounding or wrapping."""
        return self if dtype is self.dtype else elementwise(dtype, lambda x: x.astype(dtype), self)

    def stored_as(self, dtype: DType) -> Tensor:
        """As `astype`, but a narrow float rounds only if it ends up in memory."""
        relabels = dtype.is_float and dtype.compute is self.dtype.compute
        return elementwise(dtype, lambda x: x, self) if relabels else self.astype(dtype)

    def reshape(self, shape: Iterable[Dim]) -> Tensor:
        """The caller ensures that the number of elements stays the same."""
        shape = tuple(shape)
        return tabulate(self.dtype, shape, lambda *index: self[reindex(index, shape, self.shape)])

    def transpose(self, order: Sequence[int]) -> Tensor:
        shape = [self.shape[axis] for axis in order]
        return tabulate(self.dtype, shape, lambda *index: self[[index[order.index(k)] for k in range(self.rank)]])

    def broadcast_to(self, shape: Iterable[Dim]) -> Tensor:
        shape = tuple(shape)
        return tabulate(self.dtype, shape, lambda *index: self.broadcast_element(index, shape))

    def broadcast_element(self, index: Shape, shape: Shape) -> Expr:
        if self.rank > len(shape):
            raise InvalidGraph(f"a tensor of rank {self.rank} does not broadcast to rank {len(shape)}")
        if shape == self.shape and len(index) == len(shape):
            return self[index]
        own = []
        for i, size, target in zip(index[::-1], self.shape[::-1], shape[::-1]):
            if size != 1 and may_differ(size, target):
                require(maximum(same(size, target), same(size, 1)), *clash(size, target))
                own.append(minimum(i, size - 1))
                continue
            follows = size != 1 and decide_same(size, target, usually=True)
            if not follows and size != 1:
                require(same(size, 1), *clash(size, target))
            own.append(i if follows else 0)
        return self[own[::-1]]

    def reduce(self, op: Op, axes: int | Iterable[int]) -> Tensor:
        """Combines along axes, which stay with size 1. The result has the compute type, and for bool int32."""
        reduced = sorted({self.axis(axis) for axis in ((axes,) if isinstance(axes, int) else axes)})
        dtype = DType.int32 if self.dtype is DType.bool else self.dtype.compute

        def element(index: Shape, window: Shape) -> Expr:
            return self[[window[reduced.index(k)] if k in reduced else i for k, i in enumerate(index)]].astype(dtype)

        shape = [1 if k in reduced else size for k, size in enumerate(self.shape)]
        return reduce_over(op, dtype, shape, [self.shape[k] for k in reduced], element)

    def sum(self, axes: int | Iterable[int]) -> Tensor:
        return self.reduce(Op.ADD, axes).stored_as(self.dtype)

    def max(self, axes: int | Iterable[int]) -> Tensor:
        return self.reduce(Op.MAX, axes).stored_as(self.dtype)

    def min(self, axes: int | Iterable[int]) -> Tensor:
        return self.reduce(Op.MIN, axes).stored_as(self.dtype)

    def mean(self, axes: int | Iterable[int]) -> Tensor:
        reduced = {self.axis(axis) for axis in ((axes,) if isinstance(axes, int) else axes)}
        return (self.reduce(Op.ADD, reduced) / product(self.shape[axis] for axis in reduced)).stored_as(self.dtype)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)})"


class Load(Access):
    """An element of a tensor. Its value is arbitrary where the mask does not hold."""

    tensor: Tensor
    index: Shape

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        dtype, mask, tensor, index = fields
        if len(index) != tensor.rank:
            raise InvalidGraph(f"a tensor of rank {tensor.rank} stands where one of rank {len(index)} is needed")
        kept: Mask | None = undecided(mask)
        if kept == () and index == tensor.axes and 0 not in tensor.shape:
            element = tensor.element(index)
            return cls(dtype, kept, tensor, index) if element is None else element
        outside = any(isinstance(i, int) and isinstance(n, int) and not 0 <= i < n for i, n in zip(index, tensor.shape))
        if kept is None:
            return scalar(0, dtype)
        if outside or 0 in tensor.shape:
            return keeping_checks(scalar(0, dtype), index, kept)
        plain = tuple(0 if size == 1 else i for i, size in zip(index, tensor.shape))
        element = tensor.element(plain)
        return keeping_checks(
            cls(dtype, kept, tensor, plain) if element is None else masked(element, kept), index, kept
        )


class Parameter(Tensor):
    """An input of the model, or a parameter of a branch or a loop's body."""

    name: str
    is_input: bool = False

    def _is_constant(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Data:
    """An array that is compared by identity, since weights are too large to compare by value."""

    array: Array


class Constant(Tensor):
    data: Data

    def element(self, index: Shape) -> Expr | None:
        known = tuple(i for i in index if isinstance(i, int))
        if len(known) < len(index):
            return None
        return Const(self.dtype.compute, widen(np.asarray(self.data.array[known]), self.dtype).tobytes())


class Literal(Tensor):
    """A small tensor whose elements load nothing: constants, sizes, and arithmetic on them."""

    elements: tuple[Expr, ...]

    def element(self, index: Shape) -> Expr | None:
        flat = ravel(index, self.shape)
        if isinstance(flat, int):
            return self.elements[flat]
        if self.is_constant and len(set(self.elements)) > 1:
            return None
        return self.choose(flat)

    def choose(self, flat: Dim) -> Expr:
        chosen = self.elements[-1]
        for place, element in enumerate(self.elements[:-1]):
            chosen = within([same(flat, place)], element, chosen)
        return chosen


class Map(Tensor):
    """Each element is `body`, at that element's index in `axes`."""

    body: Expr

    @cached_property
    def is_view(self) -> bool:
        """Whether it only reindexes another tensor's elements."""
        body = self.body
        if not isinstance(body, Load) or body.tensor.dtype is not self.dtype:
            return False
        return not (body.mask or find(body, Computed)) and nesting(body.index) < MAX_NESTING

    def element(self, index: Shape) -> Expr | None:
        return at(self.body, self.axes, index) if self.is_view or isinstance(self.body, Const) else None


class Reduce(Tensor):
    """Each element is `body` combined over the axes of `window`."""

    op: Op
    window: Shape
    body: Expr


def tabulate(dtype: DType, shape: Iterable[Dim], element: Callable[..., Expr]) -> Tensor:
    """The tensor whose element at an index is `element(*index)`, which has the compute type and fits `dtype`."""
    shape = tuple(shape)
    axes = axes_of(shape)
    body = scalar(element(*axes), dtype.compute)
    if body.dtype is not dtype.compute:
        raise TypeError(f"an element of a {dtype} tensor cannot be {body.dtype}")
    if isinstance(body, Load) and (body.mask, body.index) == ((), axes) and body.tensor.fields[:2] == (dtype, shape):
        return body.tensor
    if _few_indices(shape) and _loads_only_data(body) and None not in (elements := _elements(body, shape)):
        return Literal(dtype, shape, elements)  # type: ignore[arg-type]
    return Map(dtype, shape, body)


def elementwise(dtype: DType, function: Callable[..., Expr], *operands: Any) -> Tensor:
    """Maps a scalar function over tensors, which broadcast. Any other operand is passed as it is."""
    shape = broadcast_shape(*(operand.shape for operand in operands if isinstance(operand, Tensor)))

    def element(*index: Dim) -> Expr:
        return function(*(x.broadcast_element(index, shape) if isinstance(x, Tensor) else x for x in operands))

    return tabulate(dtype, shape, element)


def reduce_over(
    op: Op, dtype: DType, shape: Iterable[Dim], window: Iterable[Dim], element: Callable[[Shape, Shape], Expr]
) -> Tensor:
    """The tensor that combines `element(index, offset)` over all offsets in a window. `dtype` is a compute type."""
    shape, window = tuple(shape), tuple(window)
    axes, offsets = axes_of(shape), axes_of(window, "r")
    if 0 in window:
        return full(dtype, shape, identity(op, dtype))
    body = element(axes, offsets)
    points = _few_indices(window)
    if points and (len(points) == 1 or (_few_indices(shape) and _loads_only_data(body))):
        parts = [at(body, offsets, point) for point in points]
        return tabulate(dtype, shape, lambda *_: functools.reduce(functools.partial(Expr.apply, op), parts))
    return Reduce(dtype, shape, op, offsets, body)


def constant(array: Array) -> Tensor:
    dtype = DType.of(array)
    if dtype.is_numeric and 0 < array.size <= _LITERAL_SIZE:
        widened = np.ravel(widen(array, dtype))
        return Literal(dtype, array.shape, tuple([Const(dtype.compute, each.tobytes()) for each in widened[:, None]]))
    return Constant(dtype, array.shape, Data(array))


def contents_of(tensor: Tensor) -> Array | None:
    """The array of a constant, if it is at hand without computing or rounding."""
    if isinstance(tensor, Constant) and tensor.dtype.is_numeric:
        return tensor.data.array
    if isinstance(tensor, Literal) and tensor.dtype is tensor.dtype.compute:
        values = [each.array for each in tensor.elements if isinstance(each, Const)]
        return np.stack(values).reshape(np.array(tensor.shape, int)) if len(values) == len(tensor.elements) else None
    return None


def full(dtype: DType, shape: Iterable[Dim], value: Any) -> Tensor:
    """A tensor of one number, Dim or expression."""
    return tabulate(dtype, shape, lambda *_: scalar(value, dtype.compute))


def sizes(dims: Iterable[Dim]) -> Tensor:
    """A vector of int64, as Shape gives."""
    elements = tuple(scalar(dim, DType.int64) for dim in dims)
    return Literal(DType.int64, (len(elements),), elements) if elements else full(DType.int64, (0,), 0)


def broadcast_shape(*shapes: Shape) -> Shape:
    if len(ranked := set(map(tuple, shapes)) - {()}) == 1:
        return ranked.pop()
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(functools.reduce(broadcast_size, column) for column in columns)[::-1]


@memoized
def _elements(body: Expr, shape: Shape) -> tuple[Expr | None, ...]:
    return tuple(_shortest(at(body, axes_of(shape), index)) for index in _few_indices(shape))


@memoized
def _few_indices(shape: Shape) -> list[Shape]:
    """All the indices of a small shape, and none of any other."""
    known = [size for size in shape if isinstance(size, int)]
    if len(known) < len(shape) or not 0 < math.prod(known) <= _LITERAL_SIZE:
        return []
    return list(itertools.product(*map(range, known)))


def _loads_only_data(body: Expr) -> bool:
    return all(isinstance(load.tensor, Literal | Constant) for load in find(body, Load))


def _shortest(element: Expr) -> Expr | None:
    """The simplest form of an element, or None if a Literal cannot hold it."""
    if isinstance(element, Const):
        return element
    parts: list[Term] = walk(element)
    if any(isinstance(part, Load | Checked) for part in parts):
        return None
    if (dim := DimFolder().modular(element)) is not None and _suits_table(dim, parts):
        return scalar(dim, element.dtype)
    return element if len(parts) <= _LITERAL_TERMS else None


def _suits_table(dim: Dim, known: list[Term]) -> bool:
    """Kernels read a Dim's atoms as int32, so folding must not create an atom that could overflow that."""
    return all(atom in known or always_fits(atom, DType.int32) for atoms, _ in terms(dim) for atom in atoms)


def _swap_values(field: Any, replacements: Mapping[Value, Value]) -> Any:
    if isinstance(field, tuple):
        return tuple(_swap_values(item, replacements) for item in field)
    return replacements[field] if isinstance(field, Value) else field
