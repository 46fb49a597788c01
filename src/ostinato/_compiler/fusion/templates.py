"""The kernel template of each primitive: its loops, and how it reads its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ostinato._codegen.backend import Hardware
from ostinato._compiler.fusion.layout import (
    Buffers,
    Order,
    Placement,
    innermost,
    order_for,
    order_like,
    row_major,
    takes_planes,
)
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array
from ostinato._heuristics import FEW_CHANNELS, LONG_IMAGE_ROW, SHORT_REDUCTION, SHORT_WINDOW, typical
from ostinato._ir import kernel as kernels
from ostinato._ir.arithmetic import exp
from ostinato._ir.kernel import (
    Axes,
    Buffer,
    Cell,
    Contraction,
    Kernel,
    Pointwise,
    Read,
    Reduction,
    Rowwise,
    Serial,
    Store,
)
from ostinato._ir.operators import Op
from ostinato._ir.primitives import (
    Attention,
    Convolution,
    Earlier,
    Fixpoint,
    GroupedMatMul,
    MatMul,
    QuantizedMatMul,
    Recurrence,
    Scan,
    Scatter,
    Write,
)
from ostinato._ir.scalar import Accumulator, Expr, inside_of, masked, position, undecided
from ostinato._ir.tensor import Load, Reduce, Tensor
from ostinato._symbolic.dim import Axis, Dim, Shape, evaluate
from ostinato._symbolic.index import MAX_NESTING, at, axes_of, extents, loops, nesting, ravel, volume
from ostinato._symbolic.term import find, substitute

Stores = tuple[Store, ...]

_GLANCE = 256


class Memory(Protocol):
    buffers: Buffers
    hardware: Hardware

    def placement(self, tensor: Tensor) -> Placement: ...

    def arranged(self, source: Placement, order: Order) -> Placement: ...


@dataclass(frozen=True)
class KernelTemplate:
    """A kernel without its stores. Its Accumulator is the element at `index`, and is best stored in `order`."""

    index: Shape
    order: Order
    kernel: Callable[[Stores], Kernel]


def template_of(tensor: Tensor, memory: Memory, inline: Callable[[Expr], Expr]) -> KernelTemplate:
    match tensor:
        case MatMul():
            return _matmul(tensor, memory)
        case GroupedMatMul():
            return _grouped_matmul(tensor, memory)
        case QuantizedMatMul():
            return _quantized_matmul(tensor, memory)
        case Convolution():
            return _convolution(tensor, memory)
        case Attention():
            return _attention(tensor, memory, inline)
    assert isinstance(tensor, Reduce)
    return _reduction(tensor, inline(tensor.body))


def scan(tensor: Scan, source: Placement, result: Placement) -> Kernel:
    axes, step = tensor.axes, tensor.axes[tensor.along]
    assert isinstance(step, Axis)
    rows = tuple(axis for axis in loops([axes[k] for k in order_like(result.offset, axes)]) if axis is not step)
    store = Store(result.buffer, result.offset, Accumulator(tensor.dtype))
    return kernels.Scan((store,), rows, step, tensor.op, source.read(axes))


def fixpoint(
    tensor: Fixpoint, start: tuple[Expr, ...], step: tuple[Expr, ...], unsettled: Expr, result: Placement
) -> Kernel:
    point = tensor.axes[:-1]
    stores = tuple(Store(result.buffer, result.offset_at((*point, k)), each) for k, each in enumerate(tensor.results))
    return kernels.Fixpoint(stores, loops(point), start, step, unsettled, tensor.limit)


def recurrence(tensor: Recurrence, first: Sequence[Expr], following: tuple[Expr, ...], result: Placement) -> Kernel:
    point, step = tensor.axes[2:], tensor.step

    def stores(time: Dim, values: Sequence[Expr]) -> Stores:
        return tuple(Store(result.buffer, result.offset_at((time, k, *point)), x) for k, x in enumerate(values))

    sums, (*outer, column) = find(following, Reduction), loops(point)
    weighted = loops([read.offset for read in find(tuple(sums), Read)])
    batch, rows = (tuple(axis for axis in outer if (axis in weighted) == uses) for uses in (True, False))
    earlier = {each: result.read((step, each.part, *each.index)) for each in find(following, Earlier)}
    cell = Cell(stores(step + 1, substitute(following, earlier)), batch, rows, column, sums[0].axes[0])
    return kernels.Recurrence(stores(0, first), step, cell)


def scatter(tensor: Scatter, result: Placement, writes: Sequence[Write]) -> Kernel:
    combines = None if tensor.is_atomic else tensor.op

    def store(write: Write) -> Store:
        value = Expr.apply(combines, result.read(write.index), write.value) if combines else write.value
        kept = undecided(write.mask)
        mask = (-1,) if kept is None else kept
        return Store(result.buffer, result.offset_at(write.index), masked(value, mask), mask, tensor.is_atomic)

    stores = tuple(map(store, writes))
    steps = loops([tensor.points[position] for position in tensor.ordered])
    axes = tuple(axis for axis in loops(tensor.points) if axis not in steps)
    return Serial(stores, axes, steps) if steps or combines else Pointwise(stores, axes)


def _reduction(tensor: Reduce, body: Expr) -> KernelTemplate:
    window, order = loops(tensor.window), order_for(body, tensor.axes)
    axes = loops([tensor.axes[position] for position in order])
    length = volume(window)
    is_short = isinstance(length, int) and length <= (SHORT_WINDOW if _slides(tensor) else SHORT_REDUCTION)
    reduction = Reduction(tensor.dtype, tensor.op, window, body)
    is_short = (is_short and not _searches(tensor)) or reduction.length is not None

    def kernel(stores: Stores) -> Kernel:
        stores = substitute(stores, {Accumulator(tensor.dtype): reduction})
        return (
            Pointwise(stores, axes) if is_short and not find(body, Reduction) else Rowwise(stores, axes, window, False)
        )

    return KernelTemplate(tensor.axes, order, kernel)


def _searches(tensor: Reduce) -> bool:
    """Whether each term is a long chain of lookups. Those wait for one another, so each term needs a lane."""
    return nesting([position for load in find(tensor.body, Load) for position in load.index]) > 2 * MAX_NESTING


def _slides(tensor: Reduce) -> bool:
    window = set(loops(tensor.window))
    positions = (set(loops([position])) for load in find(tensor.body, Load) for position in load.index)
    return any(used & window and used - window for used in positions)


def _matmul(tensor: MatMul, memory: Memory) -> KernelTemplate:
    *outer, row, column = tensor.axes
    (depth,) = axes_of(tensor.left.shape[-1:], "k")
    left, right = (_strided(operand, range(tensor.rank), memory) for operand in (tensor.left, tensor.right))
    right_read = _read(right, (*outer, depth, column))
    batch = tuple(axis for axis in loops(outer) if axis in loops([right_read.offset]))
    rows = tuple(axis for axis in loops([*outer, row]) if axis not in batch)
    groups = batch, rows, loops([column]), loops([depth])
    return _contraction(
        tensor.axes, row_major(tensor.rank), groups, _read(left, (*outer, row, depth)), right_read, memory
    )


def _grouped_matmul(tensor: GroupedMatMul, memory: Memory) -> KernelTemplate:
    group, row, column = tensor.axes
    stack, depth = axes_of(tensor.right.shape[:2], "k")
    left, right = (_strided(operand, range(3), memory) for operand in (tensor.left, tensor.right))
    weights = _read(right, (stack, depth, column))
    if weights.buffer.constant:
        weights = _own_weights(weights, loops([stack, depth, column]), memory)
    picked = at(weights, [stack], [_picked(tensor.picks, tensor.right.shape[0], memory)])
    operands = loops([group]), loops([row]), loops([column]), loops([depth]), _read(left, (group, row, depth)), picked
    return KernelTemplate(tensor.axes, row_major(3), lambda stores: Contraction(stores, *operands))


def _picked(picks: Tensor, matrices: Dim, memory: Memory) -> Dim:
    """The matrix of each point of a product's first axis."""
    return 0 if matrices == 1 else position(memory.placement(picks).read(picks.axes), matrices)


def _quantized_matmul(tensor: QuantizedMatMul, memory: Memory) -> KernelTemplate:
    *rows, _ = tensor.axes
    column, depth = Axis(tensor.shape[-1], "column"), Axis(tensor.left.shape[-1], "k")
    source = _strided(tensor.left, range(tensor.rank), memory)
    if source.stride(tensor.rank - 1) != 1:
        source = memory.arranged(source, row_major(tensor.rank))

    def table(operand: Tensor) -> Buffer:
        buffer = _own_weights(_read(memory.placement(operand), operand.axes), loops(operand.axes), memory).buffer
        if buffer.constant and not buffer.fits_bfloat16 and _fits_float16(contents := memory.buffers.contents[buffer]):
            return memory.buffers.constant(buffer.dtype, contents, fits_float16=True)
        return buffer

    tables = table(tensor.codes), table(tensor.scales), None if tensor.zeros is None else table(tensor.zeros)
    left, block = _read(source, (*rows, depth)), evaluate(depth.extent // tensor.scales.shape[1], {})
    matrix = 0 if tensor.picks is None else _picked(tensor.picks, tensor.codes.shape[0] // column.extent, memory)
    batch = loops([matrix])

    def kernel(stores: Stores) -> Kernel:
        axes = tuple(axis for axis in loops(rows) if axis not in batch), column, depth
        return kernels.QuantizedMatMul(
            stores, *axes, left, *tables, block, tensor.rounds_left, None, tensor.bits, batch, matrix
        )

    return KernelTemplate((*rows, column), row_major(tensor.rank), kernel)


def _convolution(tensor: Convolution, memory: Memory) -> KernelTemplate:
    filters, channels, *window_shape = tensor.filters.shape
    image, _, *place = tensor.axes
    window = axes_of(tuple(window_shape), "r")
    order = innermost(1, tensor.rank)
    source = _strided(tensor.input, range(tensor.rank), memory, order)
    width = tensor.input.shape[1]
    is_long = takes_planes(tensor, memory.hardware) or typical(tensor.shape[-1]) >= LONG_IMAGE_ROW * typical(
        window_shape[-1]
    )
    if tensor.is_depthwise and is_long and source.stride(tensor.rank - 1) == 1:
        order = row_major(tensor.rank)
    elif source.stride(1) != 1 and not (isinstance(width, int) and width < FEW_CHANNELS):
        source = memory.arranged(source, order)
    moves = zip(place, window, tensor.strides, tensor.dilations, tensor.padding)
    seen = [i * stride + r * dilation - padding for i, r, stride, dilation, padding in moves]
    mask = inside_of(seen, tensor.input.shape[2:])
    group, member, channel = axes_of((tensor.groups, filters // tensor.groups, channels), "c")
    index = (image, group * (filters // tensor.groups) + member, *place)
    pixel = source.read((image, group * channels + channel, *seen), mask)
    weights = _strided(tensor.filters, range(tensor.rank), memory)
    if isinstance(pixel, Read) and not tensor.is_depthwise:
        # The depth ends with the contiguous axis: the channels, or else the rows of a large window, such as a patch.
        by_rows = source.stride(1) != 1 and typical(window_shape[-1]) >= FEW_CHANNELS
        depth = loops([channel, *window] if by_rows else [*window, channel])
        groups = loops([group]), loops([image, *place]), loops([member]), depth
        return _contraction(index, order, groups, pixel, _read(weights, (index[1], channel, *window)), memory)

    # A depthwise convolution is not a matrix product: each lane takes a channel or, as the input lies, a pixel.
    if weights.buffer.constant and order[-1] == 1:
        weights = memory.arranged(weights, innermost(0, tensor.rank))
    summed = Reduction.simplified(pixel.dtype, Op.ADD, window, pixel * weights.read((index[1], channel, *window)))
    axes = loops([index[position] for position in order])
    return KernelTemplate(
        index, order, lambda stores: Pointwise(substitute(stores, {Accumulator(pixel.dtype): summed}), axes)
    )


def _contraction(
    index: Shape, order: Order, groups: tuple[Axes, Axes, Axes, Axes], left: Read, right: Read, memory: Memory
) -> KernelTemplate:
    batch, _, columns, depth = groups
    if right.buffer.constant:
        right = _own_weights(right, tuple(a for a in batch if a in loops([right.offset])) + depth + columns, memory)
    return KernelTemplate(index, order, lambda stores: Contraction(stores, *groups, left, right))


def _own_weights(read: Read, axes: Axes, memory: Memory) -> Read:
    """The same elements in a dense buffer that nothing else reads, so that a target may pack it."""
    shape = extents(axes)
    source = Placement(read.buffer, shape, at(read.offset, axes, axes_of(shape)))
    if not source.is_row_major or read.buffer.size != volume(axes):
        source = memory.arranged(source, row_major(len(shape)))
    buffer = source.buffer
    if buffer.constant:
        weights = memory.buffers.contents[buffer]
        buffer = memory.buffers.constant(buffer.dtype, weights, _fits_bfloat16(weights))
    return Read(read.dtype, (), buffer, ravel(axes, shape))


def _fits_bfloat16(weights: Array) -> bool:
    """Checks the first few weights first, which is enough to rule out most arrays."""
    parts = (weights[:_GLANCE], weights) if weights.dtype == np.float32 else ()
    return bool(parts) and not any(np.bitwise_or.reduce(part.view(np.uint32)) & 0xFFFF for part in parts)


def _fits_float16(weights: Array) -> bool:
    parts = (weights[:_GLANCE], weights) if weights.dtype == np.float32 else ()
    with np.errstate(over="ignore"):
        return bool(parts) and all(np.array_equal(part.astype(np.float16), part) for part in parts)


def _attention(tensor: Attention, memory: Memory, inline: Callable[[Any], Any]) -> KernelTemplate:
    outer, rank = tensor.axes[:-2], tensor.rank
    sizes = (tensor.shape[-2], tensor.key.shape[-1], tensor.key.shape[-2], tensor.shape[-1])
    queries, keys, depth, width = (Axis(size, name) for size, name in zip(sizes, "qkdw"))
    operands = ((tensor.query, queries, depth), (tensor.key, depth, keys), (tensor.value, keys, width))
    reads = [_read(_strided(operand, (rank - 2, rank - 1), memory), (*outer, a, b)) for operand, a, b in operands]
    logits = axes_of((*tensor.shape[:-1], keys.extent))
    score, key_range = at(inline((tensor.score, tensor.key_range)), logits, (*outer, queries, keys))
    length, sink = inline((tensor.length, tensor.sink))

    def kernel(stores: Stores) -> Kernel:
        query, key, value = reads
        if sink is not None:
            result, share = Accumulator(sink.dtype), kernels.NORM / (kernels.NORM + exp(sink - kernels.PEAK))
            stores = substitute(stores, {result: result * share})
        return kernels.Attention(
            stores,
            loops(outer),
            queries,
            keys,
            depth,
            width,
            query,
            key,
            value,
            score,
            tensor.zeroed,
            length,
            key_range,
        )

    return KernelTemplate((*outer, queries, width), row_major(rank), kernel)


def _strided(tensor: Tensor, positions: Sequence[int], memory: Memory, order: Order | None = None) -> Placement:
    """An operand, copied if it is not affine along the given axes."""
    source = memory.placement(tensor)
    if all(source.stride(position) is not None for position in positions):
        return source
    return memory.arranged(source, order or row_major(tensor.rank))


def _read(source: Placement, index: Sequence[Dim]) -> Read:
    return Read(source.buffer.dtype.compute, (), source.buffer, source.offset_at(index))
