"""Products get a tile for each bucket of sizes. With too few results for the device, the depth is split (split-K).

Each part of the depth then leaves its sums in scratch memory, and a second kernel adds them in a fixed order.

Each tile of rows unpacks quantised weights again. With many rows, a first kernel does that once, into scratch memory.
"""

from __future__ import annotations

from dataclasses import replace

from ostinato._codegen.backend import Bucket, Hardware, SizeName
from ostinato._compiler.schedule.buckets import Scheduler, columns_bucket, least_positive, up_to, within
from ostinato._heuristics import (
    DEPTH_PARTS,
    MANY_DEPTH_PARTS,
    MAX_PARTIAL_SUMS_PER_UNIT,
    MAX_UNPACKED_BYTES,
    MIN_DEEP_PART_DEPTH,
    MIN_PART_DEPTH,
    typical,
)
from ostinato._ir.kernel import (
    NEXT_SUM,
    Cell,
    Contraction,
    Pointwise,
    Product,
    QuantizedMatMul,
    Read,
    Reduction,
    Rowwise,
    Store,
    WithPrologue,
)
from ostinato._ir.loops import simplify_loops
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Accumulator
from ostinato._ir.schedule import Case
from ostinato._symbolic.dim import Axis, Dim, bounds
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import find, substitute


def schedule_product(kernel: Product, scheduler: Scheduler) -> list[Case]:
    batch, rows, width, depth = map(volume, (kernel.batch, kernel.rows, kernel.columns, kernel.depth_axes))
    others: dict[SizeName, Dim] = {"depth": depth, "width": width}
    sizes = {name: size for name, size in others.items() if name in scheduler.hardware.buckets and size != rows}
    sizes |= {"batch": batch} if _buckets_batch(kernel, scheduler.hardware) else {"rows": rows}

    def cases_for(bucket: Bucket) -> list[Case]:
        """A size that equals the rows, as in attention, shares their buckets."""
        bucket = replace(bucket, width=bucket.rows) if width == rows else bucket
        return _cases(kernel, scheduler, replace(bucket, depth=bucket.rows) if depth == rows else bucket)

    return scheduler.by_bucket(sizes, cases_for, product_bucket(kernel))


def product_bucket(kernel: Product) -> Bucket:
    """For the sizes that get no buckets. A batch is taken at its least, where the choice of a tile matters most."""
    batch, rows = (least_positive(volume(axes)) for axes in (kernel.batch, kernel.rows))
    width, depth = (max(typical(volume(axes)), 1) for axes in (kernel.columns, kernel.depth_axes))
    return Bucket(batch=batch, rows=rows, width=width, depth=depth)


def is_tiny(kernel: Product, hardware: Hardware) -> bool:
    """Whether it is a batch of products that are better taken as plain loops, with a lane for each result."""
    work = bounds(volume(kernel.rows + kernel.columns + kernel.depth_axes))[1]
    return isinstance(kernel, Contraction) and bool(kernel.batch) and 0 < work <= hardware.tiny_product


def as_dot_products(kernel: Product, hardware: Hardware) -> Rowwise | None:
    """A product with one column, as a reduction of each row. Most of any tile would be empty."""
    if not (hardware.reduces_one_column and isinstance(kernel, Contraction)) or kernel.columns or kernel.left.mask:
        return None
    if not kernel.depth or find(kernel.stores, Reduction):
        return None
    return Rowwise(kernel.decomposed().stores, kernel.batch + kernel.rows, kernel.depth, False)


def schedule_with_prologue(kernel: WithPrologue, scheduler: Scheduler) -> list[Case]:
    """The kernel that would store the left operand is skipped for few rows, so those cannot take a later case."""
    rows = volume(kernel.product.rows)

    def cases_for(bucket: Bucket) -> list[Case]:
        if bucket.rows > kernel.max_rows:
            return _cases(kernel.product, scheduler, bucket)
        return [Case(scheduler.tiled(kernel, bucket), is_final=bucket.rows == kernel.max_rows)]

    return scheduler.by_bucket({"rows": rows}, cases_for, product_bucket(kernel.product))


def schedule_cell(kernel: Cell, scheduler: Scheduler) -> list[Case]:
    """A few rows each read the weights for themselves."""
    rows, few = volume(kernel.rows), scheduler.hardware.untiled_cell_rows
    fewest, most = bounds(rows)
    untiled = [Case(scheduler.tiled(kernel.decomposed(), columns_bucket(kernel.depth.extent)))] if fewest <= few else []
    return within(up_to(rows, few), untiled) + (scheduler.unsplit(kernel, {"rows": rows}) if most > few else [])


def saves_launch(kernel: WithPrologue, rows: int, hardware: Hardware) -> bool:
    """Whether computing the left operand in every block costs less than a launch that stores it."""
    if hardware.timing is None:
        return False
    bucket = replace(product_bucket(kernel.product), rows=rows)
    apart = min(_times(kernel.product, bucket, hardware).values()) + hardware.timing.launch
    return hardware.timing.product(kernel, bucket) < apart


def _buckets_batch(kernel: Product, hardware: Hardware) -> bool:
    return isinstance(volume(kernel.rows), int) and "batch" in hardware.buckets


def _cases(kernel: Product, scheduler: Scheduler, bucket: Bucket) -> list[Case]:
    hardware = scheduler.hardware
    if isinstance(kernel, QuantizedMatMul) and bucket.rows > hardware.packed_rows and _can_unpack(kernel):
        unpack, plain = _unpacked(kernel, scheduler)
        points = Bucket(points=least_positive(volume(unpack.axes)))
        return [Case(scheduler.tiled(unpack, points, "unpack") + scheduler.tiled(plain, bucket))]
    may_split = len(_part_counts(kernel, bucket, hardware)) > 1 and hardware.spare_bindings(kernel) > 0
    times = _times(kernel, bucket, hardware) if may_split else {1: 0.0}
    parts = min(times, key=times.__getitem__)
    if parts == 1:
        return [Case(scheduler.tiled(kernel, bucket))]
    sums, combine = _split_depth(kernel, Axis(parts, "part"), scheduler)
    if parts in MANY_DEPTH_PARTS:
        # Too many parts for one lane to add up.
        rows = simplify_loops(Rowwise(combine.stores, combine.axes, (Axis(parts, "part"),), False))
        return [Case(scheduler.tiled(sums, bucket) + scheduler.tiled(rows, columns_bucket(parts), "combine"))]
    points = Bucket(points=_results(bucket))
    return [Case(scheduler.tiled(sums, bucket) + scheduler.tiled(simplify_loops(combine), points, "combine"))]


def _can_unpack(kernel: QuantizedMatMul) -> bool:
    nbytes = bounds(volume((kernel.column, kernel.depth)))[1] * kernel.left.buffer.dtype.itemsize
    return not kernel.batch and not kernel.looks_up_weights and nbytes <= MAX_UNPACKED_BYTES


def _unpacked(kernel: QuantizedMatMul, scheduler: Scheduler) -> tuple[Pointwise, Contraction]:
    axes = kernel.column, kernel.depth
    scratch, offset = scheduler.scratch(kernel.left.buffer.dtype, volume(axes)), ravel(axes, extents(axes))
    right = Read(kernel.left.dtype, (), scratch, offset)
    plain = Contraction(kernel.stores, (), kernel.rows, kernel.columns, kernel.depth_axes, kernel.left, right)
    return Pointwise((Store(scratch, offset, kernel.weight),), axes), plain


def _split_depth(kernel: Product, part: Axis, scheduler: Scheduler) -> tuple[Product, Pointwise]:
    dtype, axes = kernel.left.dtype, (part, *kernel.batch, *kernel.rows, *kernel.columns)
    scratch, offset = scheduler.scratch(dtype, volume(axes)), ravel(axes, extents(axes))
    sums = replace(kernel, stores=(Store(scratch, offset, Accumulator(dtype)),), part=part)
    total = Reduction(dtype, Op.ADD, (part,), Read(dtype, (), scratch, offset))
    is_even = tuple(-(axis % 2) for axis in kernel.columns[-1:])
    following = replace(total, body=Read(dtype, is_even, scratch, offset + 1))
    return sums, Pointwise(substitute(kernel.stores, {Accumulator(dtype): total, NEXT_SUM: following}), axes[1:])


def _times(kernel: Product, bucket: Bucket, hardware: Hardware) -> dict[int, float]:
    """The microseconds that a product takes, by the number of parts of its depth."""
    timing, megabytes = hardware.timing, _results(bucket) * kernel.left.dtype.itemsize / 1e6
    assert timing is not None
    times = {1: timing.product(kernel, bucket)}
    for parts in _part_counts(kernel, bucket, hardware)[1:]:
        combining = timing.launch + timing.partial_sums * parts * megabytes
        times[parts] = timing.product(replace(kernel, part=Axis(parts, "part")), bucket) + combining
    return times


def _part_counts(kernel: Product, bucket: Bucket, hardware: Hardware) -> list[int]:
    """The numbers of parts that are worth timing, starting with 1."""
    # Only while the number of results has a bound.
    unbounded = volume(kernel.columns if _buckets_batch(kernel, hardware) else kernel.batch + kernel.columns)
    if hardware.timing is None or bucket.is_open or not isinstance(unbounded, int):
        return [1]
    most = min(bucket.depth // MIN_PART_DEPTH, MAX_PARTIAL_SUMS_PER_UNIT * hardware.units // _results(bucket))
    deepest = 0 if find(kernel.stores, Reduction) else bucket.depth // MIN_DEEP_PART_DEPTH
    many = (parts for parts in MANY_DEPTH_PARTS if parts <= deepest)
    return [1, *(parts for parts in (*DEPTH_PARTS, *many) if parts <= most)]


def _results(bucket: Bucket) -> int:
    return bucket.batch * bucket.rows * bucket.width
