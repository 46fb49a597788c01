"""The caches of GroupQueryAttention: how a step's rows are added to one, and how a quantised one holds them."""

from __future__ import annotations

from typing import NamedTuple

from ostinato._compiler.ops.common import chosen, common_type, one_of, replaced, require_shape, shape_of, widened
from ostinato._compiler.ops.encodings import converted, decoded
from ostinato._compiler.ops.microsoft.blocks import unpacked
from ostinato._compiler.ops.packing import pack
from ostinato._compiler.ops.slicing import narrowed, pad
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import clamp, equal, greater, lesser, round_even, where
from ostinato._ir.primitives import Scatter, Write, unwritten
from ostinato._ir.scalar import Mask, position, scalar
from ostinato._ir.tensor import Tensor, elementwise, full
from ostinato._symbolic.constraints import current, decide, decide_same, require, require_same
from ostinato._symbolic.dim import Dim, at_most, indicator, less_than, maximum, minimum, product
from ostinato._symbolic.index import axes_of

INT = DType.int32


@dataclass(frozen=True)
class Step:
    """Each sequence has `starts` tokens before the step and `ends` after it, as [batch, 1]. None has over `total`.

    If it `is_padded`, the rows that follow a sequence's own need not fit in the cache.
    """

    starts: Tensor
    ends: Tensor
    total: Dim
    is_padded: bool


@dataclass(frozen=True)
class Updated:
    """`visible` has the rows that the step attends to, of which the first is at the position `origin`, or at 0."""

    present: Tensor
    visible: Tensor
    origin: Tensor | None = None


def appended(past: Tensor | None, new: Tensor, step: Step) -> Updated:
    """The cache with the new rows at their places. It grows to `total` rows, unless it already has as many."""
    batch, heads, length, width = new.shape
    past, total = full(new.dtype, (batch, heads, 0, width), 0) if past is None else past, step.total
    rows = _capacity(past, new)
    n, head, time, i = points = axes_of(new.shape, "p")
    place, is_own = step.starts[n, 0] + time, Mask()
    if step.is_padded:
        count = position(clamp(step.ends[n, 0] - step.starts[n, 0], 0, length), length + 1)
        place, is_own = lesser(place, step.ends[n, 0] - 1), (less_than(time, count),)
    row = position(place, total, _past_the_end())
    writes = [Write((n, head, row, i), new[points], is_own)]
    if decide(total - rows - 1, usually=True):
        if not step.is_padded and decide_same(total, rows + length, usually=True):
            # A sequence that is shorter than the others leaves some of the added rows unused.
            is_unused = at_most(row - time + length, rows + time)
            writes.append(Write((n, head, rows + time, i), scalar(0, new.dtype.compute), (is_unused,)))
            rows += length
        else:
            past, rows = pad(past, pads=[*[0] * 6, total - rows, 0]), total
    present = Scatter(common_type(past, new), (batch, heads, rows, width), past, points, (), tuple(writes), None)
    return Updated(present, narrowed(present, 2, 0, total))


def slid(past: Tensor | None, new: Tensor, step: Step, window: int) -> Updated:
    """A cache that keeps its size. When full, it drops all but the window's rows, and moves those to its start."""
    if past is None or window < 1:
        raise InvalidGraph("sliding_window_cache needs a past cache and a positive local_window_size")
    capacity, length = _capacity(past, new), new.shape[2]
    require(at_most(window, capacity), f"a windowed cache must have the window's {window} rows, but has ", capacity)
    dropped = capacity - window + 1
    ends = elementwise(INT, lambda end: scalar(position(end, step.total + 1, _past_the_end()), INT), step.ends)
    # The position of the first row, before the step and after it.
    before, after = (greater(count + (dropped - 1 - capacity), 0) / dropped * dropped for count in (step.starts, ends))
    zero, nothing = full(INT, ends.shape, 0), unwritten(past.dtype, 4)
    if decide(maximum(at_most(length, 1), at_most(step.total, capacity)), usually=True):
        # The step attends to no row that it drops, so the cache is updated where it lies.
        most = (window - 1) * indicator(less_than(capacity, step.total))
        moved = where(after > before, step.starts - after, 0)
        kept = _copied(nothing, most, _Rows(past, after - before, zero, moved, most))
        added = _Rows(new, zero, step.starts - after, ends - step.starts, length)
        present = _copied(past, capacity, _Rows(kept, zero, zero, moved, most), added)
        return Updated(present, narrowed(present, 2, 0, minimum(step.total, capacity)), after)
    held = step.starts - before
    both = _Rows(past, zero, zero, held, capacity), _Rows(new, zero, held, zero + length, length)
    staged = _copied(nothing, capacity + length, *both)
    return Updated(_copied(past, capacity, _Rows(staged, after - before, zero, ends - after, capacity)), staged, before)


class _Rows(NamedTuple):
    """For each sequence, `length` rows of a tensor from `first` on, which go to `place`. No length is over `most`."""

    source: Tensor
    first: Tensor
    place: Tensor
    length: Tensor
    most: Dim


def _copied(base: Tensor, rows: Dim, *copies: _Rows) -> Tensor:
    batch, heads, _, width = copies[0].source.shape
    n, head, row, i = points = axes_of((batch, heads, maximum(*(each.most for each in copies)), width), "p")

    def write(source: Tensor, first: Tensor, place: Tensor, length: Tensor, most: Dim) -> Write:
        value = source[n, head, position(first[n, 0] + row, source.shape[2]), i]
        is_copied = less_than(row, position(clamp(length[n, 0], 0, most), most + 1))
        return Write((n, head, position(place[n, 0] + row, rows), i), value, (is_copied,))

    writes = tuple(write(*each) for each in copies)
    return Scatter(common_type(base, copies[-1].source), (batch, heads, rows, width), base, points, (), writes, None)


def _capacity(past: Tensor, new: Tensor) -> Dim:
    rows = shape_of(past, 4, "the cache")[2]
    require_shape(past, replaced(new.shape, 2, rows), "the cache")
    return rows


def _past_the_end() -> str:
    return f"{current().subject}: seqlens_k puts a token past total_sequence_length"


@dataclass(frozen=True)
class Encoding:
    """A cache holds its elements divided by `scale`, if there is one: as int8, float8, or four bits with 8 added."""

    dtype: DType
    scale: Tensor | None = None

    @staticmethod
    def of(new: Tensor, past: Tensor | None, name: str, kind: str, bits: int, scale: Tensor | None) -> Encoding:
        if one_of(f"{name}_quant_type", kind, "NONE", "PER_TENSOR", "PER_CHANNEL") == "NONE":
            return Encoding(new.dtype)
        if scale is None:
            raise InvalidGraph(f"{name}_quant_type is {kind}, but there is no {name}_scale")
        dtypes = chosen("kv_cache_bit_width", bits, {4: [DType.uint8], 8: [DType.int8, DType.float8_e4m3fn]})
        if past is not None and past.dtype not in dtypes:
            raise InvalidGraph(f"a cache of {bits} bits must be {' or '.join(map(str, dtypes))}, but is {past.dtype}")
        shape = () if kind == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
        require_same(scale.size, product(shape), f"the size of {name}_scale and the size that {kind} calls for")
        return Encoding(dtypes[0] if past is None else past.dtype, widened(scale).reshape(shape))

    def encode(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        steps = widened(x) * where(equal(self.scale, 0), 1, 1 / self.scale)
        if self.dtype is DType.uint8:
            return pack(clamp(round_even(steps), -8, 7).astype(INT) + 8, bits=4)
        return converted(clamp(round_even(steps), -128, 127) if self.dtype is DType.int8 else steps, self.dtype)

    def decode(self, cache: Tensor, like: Tensor) -> Tensor:
        if self.scale is None:
            return cache
        steps = unpacked(cache, 4).astype(INT) - 8 if self.dtype is DType.uint8 else decoded(cache)
        return (narrowed(steps, 3, 0, like.shape[3]).astype(self.scale.dtype) * self.scale).stored_as(like.dtype)
