"""Pointwise and Serial kernels: a lane for each point."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial, reduce

from ostinato._codegen.backend import Bucket
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.frame import Block, Body, Writer
from ostinato._codegen.triton.indices import divides
from ostinato._dataclasses import dataclass
from ostinato._heuristics import typical
from ostinato._ir.kernel import Axes, Pointwise, Read, Reduction, Serial, free_axes, in_symbols
from ostinato._ir.scalar import Computed, Expr
from ostinato._symbolic.dim import Axis, bounds, ceil_divide, known_factor, power_of_two
from ostinato._symbolic.index import stride, volume
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Term, find, substitute, transform

# The most steps of a window that are unrolled, so that their loads are in flight together.
_UNROLLED = 32
# How many neighbours a lane may take, while each multiprocessor still has this many lanes.
_JAMS, _JAMMED_POINTS = (4, 2), 512
# A transposition of up to this many points takes a launch's time however it reads. So many elements fill a sector.
_FEW_POINTS, _SECTOR = 1 << 16, 8
# The points that a block of one should have, to be worth starting.
_SQUARE = 1024


@dataclass(frozen=True)
class Tile:
    """With several `rows`, it also spans the transposed axis. Triton then turns the tile in shared memory.

    A lane takes `jam` neighbours along an axis on which a window slides, and loads what they share once.
    """

    points: int
    warps: int
    rows: int = 1
    jam: int = 1


def tiles(kernel: Pointwise | Serial, bucket: Bucket, chip: Chip) -> list[Tile]:
    """Spreads few points over the chip. Many get 32 bytes a thread, since starting a block takes a nanosecond."""
    points = bucket.points
    if isinstance(kernel, Serial):
        return [Tile(min(power_of_two(points), 32), 1)]
    if (shared := _sharing_lookups(kernel)) or kernel.chains_lookups:
        # A chain of dependent loads needs many threads.
        return [shared or Tile(128, 4)]
    if kernel.transposed_axis is not None and points > _FEW_POINTS:
        rows, columns = (_side(axis) for axis in (kernel.transposed_axis, kernel.axes[-1]))
        columns = max(columns, min(_SQUARE // rows, power_of_two(typical(kernel.axes[-1].extent))))
        rows = max(rows, min(_SQUARE // columns, power_of_two(typical(kernel.transposed_axis.extent))))
        # A plain tile holds smaller matrices whole, so the L1 cache turns them.
        if min(rows, columns) >= _SECTOR and 2 * rows * columns >= _SQUARE:
            return [Tile(columns, 4, rows)]
    # A window makes many loads for each point, so they should be vector loads, and no more than one wide.
    least, nbytes = (512, 16) if find(kernel, Reduction) else (128, 32)
    widest = 128 * nbytes // max(2, *(buffer.dtype.itemsize for buffer in kernel.written))
    likeliest = Tile(min(max(power_of_two(points // (4 * chip.multiprocessors)), least), widest), 4)
    shapes = (128, 4), (256, 4), (512, 4), (1024, 4), (256, 1), (512, 2), (512, 8), (2048, 8)
    plain = [likeliest, *(Tile(*shape) for shape in shapes if likeliest.points // 4 <= shape[0] <= points)]
    jams = (jam for jam in _JAMS if points // jam >= _JAMMED_POINTS * chip.multiprocessors and _jammed(kernel, jam))
    lanes = 128 if _slides_along_memory(kernel) else 512
    return [*(Tile(lanes, 4, jam=jam) for jam in itertools.islice(jams, 1)), *plain]


def _slides_along_memory(kernel: Pointwise) -> bool:
    """Such a window is loaded an element at a time, so more points for a thread would only take more registers."""
    reads = ((read, each.axes) for each in find(kernel, Reduction) for read in find(each, Read))
    return any(stride(read.offset, axis) == 1 for read, axes in reads if not read.buffer.constant for axis in axes)


def _side(axis: Axis) -> int:
    """Of a square that takes whole cache lines, unless that would leave many lanes past the axis's end."""
    size = typical(axis.extent)
    sides = [side for side in (64, 32, 16, 8) if -size % side * 4 <= size]
    return sides[0] if sides else min(power_of_two(size), 32)


def _sharing_lookups(kernel: Pointwise) -> Tile | None:
    """A tile within one row makes a reduction's lookups once, as scalars, if they are the same for the whole row."""
    last, lookups = kernel.axes[-1:], find(tuple(find(kernel, Reduction)), Computed)
    width = math.gcd(known_factor(in_symbols(volume(last))), 1024)
    is_shared = lookups and width >= 32 and not any(free_axes(lookup).intersection(last) for lookup in lookups)
    return Tile(width, max(width // 256, 1)) if is_shared else None


def body(kernel: Pointwise | Serial, tile: Tile) -> Body:
    if isinstance(kernel, Pointwise) and tile.rows > 1:
        across, last = kernel.transposed_axis, kernel.axes[-1]
        assert across is not None
        outer = tuple(axis for axis in kernel.axes[:-1] if axis is not across)
        squares = {
            "outer": volume(outer),
            "row_tile": ceil_divide(across.extent, tile.rows),
            "tile": ceil_divide(last.extent, tile.points),
        }
        return Body(kernel, squares, partial(_write_square, kernel, outer, across, tile), tile.warps)
    unrolled = _jammed(kernel, tile.jam) if tile.jam > 1 else transform(kernel, _unroll)
    assert unrolled is not None
    counts = {"tile": ceil_divide(volume(unrolled.axes), tile.points)}
    return Body(kernel, counts, partial(_write, unrolled, tile), tile.warps)


def _write(kernel: Pointwise | Serial, tile: Tile, code: Writer, block: Block) -> Iterator[None]:
    code.bind_tile("point", kernel.axes, block.place["tile"], tile.points, 1)
    if isinstance(kernel, Serial):
        yield
        with code.loop("step", volume(kernel.steps)) as step:
            code.bind("step", kernel.steps, step)
            # The thread that loads an element need not be the one that stores it.
            code.store(kernel.stores, barrier=True)
    else:
        code.load_early(kernel.stores, weights_only=True)
        yield
        if tile.jam > 1 and (loops := find(kernel.stores, Reduction)):
            code.reduce(loops)
        code.store(kernel.stores)


def _write_square(
    kernel: Pointwise, outer: Axes, across: Axis, tile: Tile, code: Writer, block: Block
) -> Iterator[None]:
    code.bind("outer", outer, block.place["outer"])
    code.bind_tile("row", (across,), block.place["row_tile"], tile.rows, 0)
    code.bind_tile("point", kernel.axes[-1:], block.place["tile"], tile.points, 1)
    yield
    code.store(kernel.stores)


@memoized
def _jammed(kernel: Pointwise | Serial, count: int) -> Pointwise | None:
    """Unroll and jam, along the axis where that saves the most loads. None unless it saves a third of them."""
    sums = find(kernel, Reduction)
    if not isinstance(kernel, Pointwise) or len(sums) != 1 or sums[0].length is not None or kernel.can_fault:
        return None
    unrolled = transform(kernel, _unroll)

    def along(axis: Axis) -> Pointwise:
        group = Axis(axis.extent // count, axis.name)
        lanes = (substitute(unrolled.stores, {axis: count * group + lane}) for lane in range(count))
        return Pointwise(sum(lanes, ()), tuple(group if each is axis else each for each in kernel.axes))

    slides = (axis for axis in kernel.axes[:-1] if divides(count, axis.extent))
    best = min(map(along, slides), key=lambda jammed: len(find(jammed, Read)), default=None)
    return best if best and 3 * len(find(best, Read)) <= 2 * count * len(find(unrolled, Read)) else None


def _unroll(term: Term) -> Term:
    """Unrolls the innermost axes of a reduction, as far as they are short and constant."""
    if not isinstance(term, Reduction) or find(term.body, Reduction) or term.length is not None:
        return term
    kept = len(term.axes)
    while kept and isinstance(steps := volume(term.axes[kept - 1 :]), int) and 0 < steps <= _UNROLLED:
        kept -= 1
    inner = term.axes[kept:]
    points = itertools.product(*(range(bounds(axis.extent)[1]) for axis in inner))
    bodies = [substitute(term.body, dict(zip(inner, point))) for point in points]
    return Reduction.simplified(term.dtype, term.op, term.axes[:kept], reduce(partial(Expr.apply, term.op), bodies))
