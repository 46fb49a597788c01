"""Kernels: loop nests over flat buffers. This is all that a back end sees.

There are ten forms. Every group of axes is ordered outermost first and may be empty, which is one iteration. Any
extent may be 0 at run time. An offset counts elements and is in range wherever the axes are and its mask holds.
Offsets are mostly affine in the axes, but may hold any atom. No buffer that is stored to overlaps another, and only a
`Serial` kernel or a `Cell` reads one that it stores to.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from ostinato._dtypes import DType
from ostinato._ir.arithmetic import equal, where
from ostinato._ir.operators import Op, ZeroedRows, identity
from ostinato._ir.scalar import (
    Access,
    Accumulator,
    Apply,
    Checked,
    Computed,
    Expr,
    Holds,
    Mask,
    carried,
    holds,
    scalar,
    undecided,
)
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Atom, Axis, Dim, Range, at_most, bounds, evaluate
from ostinato._symbolic.index import loops, stride, volume
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Term, find, substitute

Axes = tuple[Axis, ...]


class Size(Atom):
    """Entry `position` of the int32 table that a kernel reads its sizes from. The host computes it as `value`."""

    is_leaf: ClassVar[bool] = True
    position: int
    value: Dim

    def range_within(self, ranges: Mapping[str, Range]) -> Range:
        return bounds(self.value, ranges)

    def evaluate(self, values: Mapping[str, int]) -> int:
        return evaluate(self.value, values)

    def __repr__(self) -> str:
        return f"size{self.position}"


@memoized
def in_symbols(dim: Dim) -> Dim:
    """A Dim with each entry of the size table replaced by the expression that the host computes for it."""
    return substitute(dim, {size: size.value for size in find(dim, Size)})


class Buffer(Term):
    """`size` elements of a storage type. A `constant` one holds weights, which no kernel writes.

    It `is_small` if they are int8 within 64 of zero, as a quantiser leaves them when asked to reduce their range.
    It `fits_bfloat16` if they are float32 whose low halves are all zero, as in a model that was trained in bfloat16.
    It `fits_float16` if they are the scales or zero points of blocks, as float32 that float16 holds exactly.
    """

    is_leaf: ClassVar[bool] = True
    position: int
    dtype: DType
    size: Dim
    constant: bool
    is_small: bool = False
    fits_bfloat16: bool = False
    fits_float16: bool = False

    def __repr__(self) -> str:
        return f"buffer{self.position}"


class Read(Access):
    """An element, widened to its compute type. It is 0 where the mask does not hold."""

    buffer: Buffer
    offset: Dim

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        dtype, mask, buffer, offset = fields
        kept = undecided(mask)
        return scalar(0, dtype) if kept is None else cls(dtype, kept, buffer, offset)


class Reduction(Expr):
    """`body` combined over `axes`, in any fixed order, by ADD, MULTIPLY, MIN or MAX."""

    op: Op
    axes: Axes
    body: Expr

    @classmethod
    def simplified(cls, *fields: Any) -> Expr:
        dtype, op, axes, body = fields
        return cls(dtype, op, loops(axes), body) if loops(axes) else body

    @property
    def length(self) -> Dim | None:
        """A number that is looked up, from which on its one axis adds nothing. A loop may stop there."""
        match self.axes, self.body:
            case (axis,), Apply(_, Op.SELECT, (Holds(_, (inside,)), _, rest)):
                length = inside + axis + 1
                is_neutral = rest is scalar(identity(self.op, self.dtype), self.dtype)
                return length if is_neutral and isinstance(length, Computed) and axis not in loops([length]) else None
        return None

    @property
    def is_float_sum(self) -> bool:
        """A sequential float sum accumulates rounding error, so a long one must be summed in blocks."""
        return self.op is Op.ADD and self.dtype.is_float


@memoized
def free_axes(term: Term) -> frozenset[Axis]:
    """The axes that a term's value depends on."""
    if isinstance(term, Axis):
        return frozenset((term,))
    used = frozenset[Axis]().union(*map(free_axes, term.children))
    return used - set(term.axes) if isinstance(term, Reduction) else used


def dependency_levels(reductions: Sequence[Reduction]) -> list[list[Reduction]]:
    """Groups reductions so that each group depends only on earlier ones. Pass inner ones first, as `find` does."""
    levels: dict[Reduction, int] = {}
    for reduction in reductions:
        levels[reduction] = max((levels[inner] + 1 for inner in find(reduction.body, Reduction)), default=0)
    return [[each for each in reductions if levels[each] == level] for level in sorted(set(levels.values()))]


class Store(Term):
    """Narrows `value` to the buffer's type, rounding to nearest even or wrapping, and writes it under the mask."""

    buffer: Buffer
    offset: Dim
    value: Expr
    mask: Mask = ()
    # It leaves the greater of the value and what is there, atomically. Only for int32, in a Pointwise kernel.
    is_atomic_max: bool = False


class Kernel(Term):
    stores: tuple[Store, ...]

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The kernel's arguments. For a code generator their positions are 0, 1, 2 and so on."""
        return tuple(sorted(find(self, Buffer), key=lambda buffer: buffer.position))

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in self.stores)

    @cached_property
    def can_fault(self) -> bool:
        return bool(find(self, Checked))

    @property
    def chains_lookups(self) -> bool:
        """Whether a reduction looks up an index with another. Its loads then wait for one another."""
        return any(find(lookup.value, Computed) for lookup in find(tuple(find(self, Reduction)), Computed))


class Pointwise(Kernel):
    """Makes its stores at each point of `axes`, in any order.

    A Reduction here runs over axes of its own, usually a short window, as in pooling and depthwise convolution.
    """

    axes: Axes

    @cached_property
    def transposed_axis(self) -> Axis | None:
        """An axis along which a read is contiguous, where the stores are so along the last and that read is not."""
        last = self.axes[-1] if self.axes else None
        if last is None or find(self, Reduction) or any(stride(store.offset, last) != 1 for store in self.stores):
            return None
        crossing = [read.offset for read in find(self, Read) if stride(read.offset, last) not in (0, 1, None)]
        return next((axis for axis in self.axes for offset in crossing if stride(offset, axis) == 1), None)


class Rowwise(Kernel):
    """Reductions and normalisations. Every Reduction runs over exactly `columns`, and so has one value for each row.

    A Reduction's body may use other Reductions. The stores are made once for each element if `per_element`, else for
    each row.
    """

    rows: Axes
    columns: Axes
    per_element: bool

    @cached_property
    def has_adjacent_rows(self) -> bool:
        """Whether neighbours in memory are in different rows, as when channels-last images are pooled."""
        offsets = [read.offset for reduction in find(self, Reduction)[:1] for read in find(reduction, Read)]
        # What several rows read stays in a cache, however it lies.
        own = [offset for offset in offsets if set(self.rows) <= set(loops([offset]))]
        across = any(stride(offset, axis) == 1 for offset in offsets for axis in self.rows)
        return across and not any(stride(offset, axis) == 1 for offset in own for axis in self.columns)


class Scan(Kernel):
    """Stores at each point of `rows` and `column`. Accumulator is `body` combined along `column` as far as that point.

    `op` is ADD or MULTIPLY, and combines in any fixed order. Neither `body` nor the stores have a Reduction.
    """

    rows: Axes
    column: Axis
    op: Op
    body: Expr

    @property
    def columns(self) -> Axes:
        return (self.column,)

    @property
    def neutral(self) -> Expr:
        return scalar(identity(self.op, self.body.dtype), self.body.dtype)

    @property
    def has_adjacent_rows(self) -> bool:
        return any(stride(self.stores[0].offset, axis) == 1 for axis in self.rows)


class Serial(Kernel):
    """For each point of `axes`, in any order, makes its stores at each point of `steps`, in order.

    A step may read what earlier steps of its own point stored. Scatters take this form.
    """

    axes: Axes
    steps: Axes


class Fixpoint(Kernel):
    """At each point of `axes`, takes values from `start` through `step` while they are `unsettled`, and then stores.

    All but `start` have the values as Carried. There are at most `limit` steps. A step leaves settled values as they
    are, so points may go in lockstep. Walks down trees, searches and iterative solvers take this form.
    """

    axes: Axes
    start: tuple[Expr, ...]
    step: tuple[Expr, ...]
    unsettled: Expr
    limit: int

    @property
    def carried(self) -> tuple[Expr, ...]:
        return carried(self.start)


class Cell(Kernel):
    """One step of a recurrent layer. It makes its stores at each `point`, all to one buffer, the `history`.

    It reads the earlier state there, and never what it stores. Each Reduction sums `left * right` over `depth`, in
    float32. They share `left`, which reads the history and does not use `column`. Each `right` reads weights, and does
    not use `rows`. `column` and `depth` have one constant extent. A target may round `left` to the weights' type.
    """

    batch: Axes
    rows: Axes
    column: Axis
    depth: Axis

    @property
    def point(self) -> Axes:
        return (*self.batch, *self.rows, self.column)

    @property
    def history(self) -> Buffer:
        return self.stores[0].buffer

    @property
    def sums(self) -> list[Reduction]:
        return find(self.stores, Reduction)

    @property
    def left(self) -> Read:
        return next(read for read in find(self.sums[0], Read) if read.buffer is self.history)

    @property
    def rights(self) -> list[Read]:
        factors = (factor for each in self.sums for factor in each.body.children)
        return [factor for factor in factors if isinstance(factor, Read) and factor is not self.left]

    def decomposed(self) -> Rowwise:
        """The same work without tiling, which suits few rows."""
        return Rowwise(self.stores, self.point, (self.depth,), False)


class Recurrence(Kernel):
    """Stores an initial state at each point of `cell`, and then runs that for each `step`. No back end sees one."""

    step: Axis
    cell: Cell


class Contraction(Kernel):
    """Matrix products and convolutions: sums `left * right` over `depth`, then stores, with the sum as Accumulator.

    `left` is affine in `rows` and `depth` and does not use `columns`. Its mask, which pads a convolution, is affine
    too. `right` is affine in `depth` and `columns`, does not use `rows`, and has no mask. If its buffer is constant,
    nothing else in the kernel reads that buffer, which is a stack of dense matrices of depth by columns. Each point of
    `batch` takes the next one or, as in a mixture of experts, looks one up. Both operands have the same compute type,
    which the sum has too.

    With `part`, the depth is split among the points of that axis (split-K), in any fixed way. Each makes the stores.
    """

    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes
    left: Read
    right: Read
    part: Axis | None = None

    @property
    def depth_axes(self) -> Axes:
        return self.depth

    @property
    def matrices(self) -> Dim:
        """How many matrices constant weights have."""
        return self.right.buffer.size // volume(self.depth + self.columns)

    @property
    def matrix(self) -> Dim:
        """Which of them a point of `batch` takes."""
        axes = self.depth + self.columns
        return substitute(self.right.offset, dict.fromkeys(axes, 0)) // volume(axes)

    @property
    def looks_up_weights(self) -> bool:
        return bool(find(self.right.offset, Computed))

    def decomposed(self) -> Pointwise:
        """The same work without tiling, for a type that a target has no tiled kernel for."""
        dtype = self.left.dtype
        total = Reduction.simplified(dtype, Op.ADD, self.depth, self.left * self.right)
        return Pointwise(substitute(self.stores, {Accumulator(dtype): total}), self.batch + self.rows + self.columns)


class QuantizedMatMul(Kernel):
    """A product with weights of 4 or 8 `bits`: sums `left * weight` over `depth`, then stores the sum as Accumulator.

    `left` is float32 once read, affine in `rows`, dense along `depth`, and has no mask. `column` and `depth` have
    constant extents, and the latter is a multiple of `block`, a power of two from 16 up.

    Three constant buffers, which nothing else in the kernel reads, have a row for each column of each matrix. `codes`
    are unsigned and fill uint32, the first in its lowest bits. `scales` and `zeros` have a float for each block.
    Without `zeros` all are `middle`. Each point of `batch` looks up its `matrix`, as in a mixture of experts.

    If `rounds_left`, a target may round each block of `left` to integers of 8 bits or more, with a scale of its own.
    `part` is as in a Contraction.
    """

    rows: Axes
    column: Axis
    depth: Axis
    left: Read
    codes: Buffer
    scales: Buffer
    zeros: Buffer | None
    block: int
    rounds_left: bool
    part: Axis | None = None
    bits: int = 4
    batch: Axes = ()
    matrix: Dim = 0

    @property
    def tables(self) -> tuple[Buffer, ...]:
        return (self.codes, self.scales, self.zeros) if self.zeros else (self.codes, self.scales)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def matrices(self) -> Dim:
        return self.codes.size * self.per_word // volume((self.column, self.depth))

    @property
    def table_row(self) -> Dim:
        """The row of the three buffers for `column`."""
        return self.matrix * self.column.extent + self.column

    @property
    def looks_up_weights(self) -> bool:
        return self.matrix != 0

    @property
    def columns(self) -> Axes:
        return (self.column,)

    @property
    def depth_axes(self) -> Axes:
        return (self.depth,)

    @property
    def weight(self) -> Expr:
        """The element at `column` and `depth`."""

        def read(buffer: Buffer, run: int) -> Expr:
            offset = self.table_row * (self.depth.extent // run) + self.depth // run
            return Read(buffer.dtype.compute, (), buffer, offset)

        code = read(self.codes, self.per_word) >> self.depth % self.per_word * self.bits & 2 * self.middle - 1
        zero = read(self.zeros, self.block) if self.zeros else self.middle
        return (code.astype(DType.float32) - zero) * read(self.scales, self.block)

    def decomposed(self) -> Rowwise:
        """The same work, unpacking each weight where it is used."""
        total = Reduction(DType.float32, Op.ADD, (self.depth,), self.left * self.weight)
        stores = substitute(self.stores, {Accumulator(DType.float32): total})
        return Rowwise(stores, (*self.batch, *self.rows, self.column), (self.depth,), False)


Product: TypeAlias = Contraction | QuantizedMatMul


class NextSum(Expr):
    """In a product's stores, the sum of the next column.

    The last axis of the columns then has an even extent, and all the stores are masked to its even places.
    """


NEXT_SUM = NextSum(DType.float32)


class WithPrologue(Kernel):
    """A product that, with at most `max_rows` rows, computes its left operand instead of reading it.

    `left` is the operand before it is narrowed to its buffer's type. It uses the product's rows and its one axis of
    depth, over which any Reduction in it runs. The stores are the product's and then, if others read the operand too,
    one of `left`, which is made only where it was computed.
    """

    product: Product
    left: Expr
    max_rows: int


class Attention(Kernel):
    """`softmax(score(query @ key)) @ value`, without storing the scores.

    `query` uses batch, `queries` and `depth`; `key` uses batch, `keys` and `depth`; `value` uses batch, `keys` and
    `width`. The three have one storage type (float32, float16 or bfloat16) and no mask, and are affine outside the
    batch axes. `depth` and `width` have constant extents; any of the four axes may have extent 1.

    `score` gives a logit from the product of a query and a key, as Accumulator. It may use batch, `queries` and `keys`,
    and may be -inf. The stores use batch, `queries` and `width`, with the result as Accumulator, and may use the
    query's Peak and Norm. A row without keys gives 0. The `zeroed` rows have weights of 0.

    `length`, which may use batch, is the number of keys whose values count. The rest count as 0 whatever they hold, as
    the unused part of a cache must: a weight of 0 would not hide a NaN. With None, all count.

    `key_range` has the first key and the end of those that may have any weight, so a tile of other keys may be
    skipped. Both may use batch and `queries`, lie from 0 to the number of keys, and never fall as the query rises.

    `unmasked` has an int32, which may use batch and `queries`, and a simpler score. The keys before that number may
    take this score in the place of the other.

    With `part`, there are few queries, and the keys are split among the points of that axis (flash decoding), in any
    fixed way. Each part makes the stores for its keys alone. It also makes `statistics` for each query, which use its
    Peak and its Norm.
    """

    batch: Axes
    queries: Axis
    keys: Axis
    depth: Axis
    width: Axis
    query: Read
    key: Read
    value: Read
    score: Expr
    zeroed: ZeroedRows
    length: Dim | None = None
    key_range: tuple[Dim, Dim] | None = None
    part: Axis | None = None
    statistics: tuple[Store, ...] = ()
    unmasked: tuple[Expr, Expr] | None = None

    def keys_seen_by(self, first: Dim, last: Dim) -> tuple[Dim, Dim]:
        """The range of keys for the queries from `first` to `last`."""
        start, end = self.key_range or (0, self.keys.extent)
        return substitute(start, {self.queries: first}), substitute(end, {self.queries: last})

    def normalized(self, weighted: Expr, total: Expr) -> Expr:
        """The result, from the sum of the weighted values and the sum of the weights."""
        is_zeroed = {
            ZeroedRows.NONE: holds([at_most(self.keys.extent, 0)]),
            ZeroedRows.MASKED: equal(total, 0),
            ZeroedRows.NAN: ~(total > 0),
        }
        return where(is_zeroed[self.zeroed], 0, weighted * (1 / total))


class Peak(Expr):
    """The greatest logit of a query, or anything down to -inf if it has none that is finite."""


class Norm(Expr):
    """The sum of `exp(logit - Peak)` over a query's keys."""


PEAK, NORM = Peak(DType.float32), Norm(DType.float32)
