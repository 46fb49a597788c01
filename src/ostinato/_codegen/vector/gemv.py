"""One row by large weights (gemv), as in decoding. It is memory-bound: each thread reads its panels once."""

from __future__ import annotations

import itertools

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.nests import shared, sweep, vectors
from ostinato._codegen.vector.panels import Panels
from ostinato._codegen.vector.reductions import emit_reductions, with_own_axes
from ostinato._codegen.vector.tile import accumulate
from ostinato._dtypes import DType
from ostinato._ir.kernel import Contraction, Store
from ostinato._ir.scalar import Accumulator, scalar
from ostinato._symbolic.dim import Dim, bounds, ceil_divide, evaluate, less_than, minimum, product
from ostinato._symbolic.index import extents, point_at, volume
from ostinato._symbolic.term import substitute

FLOAT = DType.float32
# Smaller weights stay in the second-level cache.
_LARGE_BYTES = 192 << 10
# A thread reads this many panels side by side, from places far apart. The processor's prefetcher then keeps more
# lines in flight than for one, and does better alone than with prefetch instructions.
_STREAMS = 4
_FEWEST_UNITS = 6


def suits(kernel: Contraction, panels: Panels) -> bool:
    """Whether it is a plain product with large weights."""
    is_plain = not (panels.groups or kernel.left.mask) and len(kernel.depth) == 1
    is_large = bounds(product(panels.shape[1:]))[0] * panels.dtype.itemsize > _LARGE_BYTES
    return is_plain and is_large and kernel.left.dtype is FLOAT


def lower(code: Emitter, kernel: Contraction, panels: Panels) -> Dim:
    (depth,), width, lanes = kernel.depth, panels.width, min(code.machine.lanes(), panels.width)
    left, stores = substitute((kernel.left, with_own_axes(kernel.stores)), dict.fromkeys(kernel.rows, 0))
    count, columns = evaluate(panels.count, {}), vectors(0, width, lanes)
    streams = min(max(count // _FEWEST_UNITS, 1), _STREAMS)
    weights, sums = code.view(code.element(kernel.right.buffer, 0), panels.dtype), code.local(streams * width, FLOAT)
    units = ceil_divide(count, streams)
    with code.when(less_than(0, volume(kernel.rows))), shared(code, [*extents(panels.batch), units]) as (*at, unit):
        left, stores, matrix = substitute((left, stores, panels.matrix), dict(zip(panels.batch, at)))
        packed = code.view(code.element(weights, matrix * count * depth.extent * width), panels.dtype)
        totals = [[code.variable(scalar(0, FLOAT), each.lane) for each in columns] for _ in range(streams)]
        for steps in sweep(code, depth.extent, 1, 2):
            for step, (stream, partial) in itertools.product(steps, enumerate(totals)):
                start = (minimum(unit + stream * units, count - 1) * depth.extent + step.start) * width
                right = [read(packed, start + each.places) for each in columns]
                accumulate(code, [partial], [substitute(left, {depth: step.start})], right)
        for stream, partial in enumerate(totals):
            code.store(*(Store(sums, stream * width + each.places, a.get()) for each, a in zip(columns, partial)))
        with code.loop(streams) as stream_number, code.when(less_than(panel := unit + stream_number * units, count)):
            first = code.named(panel, count) * width
            for (each,) in sweep(code, code.remaining(volume(panels.columns), first, width), lanes, 1):
                point = point_at(first + each.places, panels.columns)
                total = {Accumulator(FLOAT): read(sums, stream_number * width + each.places)}
                code.store(*emit_reductions(code, substitute(stores, {**point, **total})))
    return costs.parts(volume(panels.batch) * units, volume(panels.batch) * count * depth.extent * width // lanes)
