"""Attention gets a tile for each bucket of queries and keys. With few queries, flash decoding splits the keys.

Each part of the keys then leaves its own attention in scratch memory, with its greatest logit and the sum of its
weights. A second kernel rescales the parts and sums them.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ostinato._codegen.backend import Bucket
from ostinato._compiler.schedule.buckets import Scheduler, Sizes, columns_bucket, least_positive, up_to, within
from ostinato._compiler.schedule.masks import with_unmasked
from ostinato._dtypes import DType
from ostinato._heuristics import MIN_SURVEYED_ROWS
from ostinato._ir.arithmetic import exp, greater
from ostinato._ir.kernel import NORM, PEAK, Attention, Read, Reduction, Rowwise, Store
from ostinato._ir.operators import Op, ZeroedRows
from ostinato._ir.scalar import Accumulator, undecided
from ostinato._ir.schedule import Case
from ostinato._symbolic.dim import Axis, Dim, at_most, bounds, ceil_divide, evaluate, minimum
from ostinato._symbolic.index import extents, ravel, volume
from ostinato._symbolic.term import substitute

_FLOAT = DType.float32
# A part's record fills whole cache lines, and so starts on a whole vector.
_RECORD_ALIGNMENT = 16
_SLICE_ALIGNMENT = 16


def schedule_attention(kernel: Attention, scheduler: Scheduler) -> list[Case]:
    kernel = _in_slices(kernel, scheduler.hardware.attention_width)
    queries, keys, rows = kernel.queries.extent, kernel.keys.extent, volume((*kernel.batch, kernel.queries))
    few = scheduler.hardware.flash_decoding
    # In an encoder there are as many keys as queries, so few queries mean little work, and any tile will do.
    may_be_few = queries != keys and least_positive(queries) <= few.queries and least_positive(rows) <= few.query_rows
    limits = up_to(queries, few.queries) + up_to(rows, few.query_rows)
    decoding = within(limits, _decoding(kernel, scheduler)) if may_be_few else []
    if decoding and not limits:
        return decoding
    sizes: Sizes = {"queries": queries, "query_rows": rows, "keys": keys}
    return decoding + scheduler.by_bucket(sizes, partial(_tiled, kernel, scheduler))


def _tiled(kernel: Attention, scheduler: Scheduler, bucket: Bucket) -> list[Case]:
    hardware = scheduler.hardware
    if bucket.keys <= hardware.unmasked_keys:
        return [Case(scheduler.tiled(kernel, bucket))]
    may_survey = bucket.query_rows > MIN_SURVEYED_ROWS and hardware.spare_bindings(kernel) > 0
    kernel, survey = with_unmasked(kernel, scheduler if may_survey else None)
    first = scheduler.tiled(survey, Bucket(columns=bucket.keys, is_open=True), "survey") if survey else ()
    return [Case(first + scheduler.tiled(kernel, bucket))]


def _in_slices(kernel: Attention, most: int) -> Attention:
    """Wide values are cut into equal slices along a new batch axis. The last may overlap the one before."""
    width = evaluate(kernel.width.extent, {})
    if width <= most:
        return kernel
    count = math.ceil(width / most)
    size = math.ceil(width / count / _SLICE_ALIGNMENT) * _SLICE_ALIGNMENT
    number, inner = Axis(count, "slice"), Axis(size, kernel.width.name)
    start = minimum(number * size, width - size)
    is_own = undecided([at_most(number * size, start + inner)]) or ()
    value, stores = substitute((kernel.value, kernel.stores), {kernel.width: start + inner})
    stores = tuple(replace(store, mask=store.mask + is_own) for store in stores)
    return replace(kernel, stores=stores, batch=(*kernel.batch, number), width=inner, value=value)


def _decoding(kernel: Attention, scheduler: Scheduler) -> list[Case]:
    few, keys = scheduler.hardware.flash_decoding, kernel.keys.extent
    # Few queries come last and see nearly all the keys, unless there is a window.
    if kernel.key_range and kernel.key_range[0] == 0:
        kernel = replace(kernel, key_range=None)
    whole = replace(kernel, part=Axis(1, "part"))
    may_split = bounds(keys)[1] > max(few.keys, few.part_keys) and scheduler.hardware.spare_bindings(kernel) > 0
    parts, combine = _split_keys(kernel, Axis(minimum(ceil_divide(keys, few.part_keys), few.parts), "part"), scheduler)

    def cases_for(bucket: Bucket) -> list[Case]:
        bucket = replace(bucket, queries=min(bucket.queries, few.queries), keys=min(bounds(keys)[1], few.keys))
        if not may_split:
            return [Case(scheduler.tiled(whole, bucket))]
        short = (
            [Case(scheduler.tiled(whole, bucket), up_to(keys, few.keys))] if least_positive(keys) <= few.keys else []
        )
        launches = scheduler.tiled(parts, replace(bucket, keys=few.part_keys))
        return [*short, Case(launches + scheduler.tiled(combine, columns_bucket(volume(combine.columns)), "combine"))]

    return scheduler.by_bucket({"queries": kernel.queries.extent}, cases_for)


def _split_keys(kernel: Attention, part: Axis, scheduler: Scheduler) -> tuple[Attention, Rowwise]:
    width, records = evaluate(kernel.width.extent, {}), (kernel.queries, *kernel.batch, part)
    pitch = ceil_divide(width + 2, _RECORD_ALIGNMENT) * _RECORD_ALIGNMENT
    scratch, record = scheduler.scratch(_FLOAT, volume(records) * pitch), ravel(records, extents(records)) * pitch
    places: list[Dim] = [record + kernel.width, record + width, record + width + 1]
    # A part without a finite logit has a weight of 0, where a peak of -inf would give it NaN.
    values = Accumulator(_FLOAT), greater(PEAK, np.finfo(np.float32).min), NORM
    result, *statistics = (Store(scratch, place, value) for place, value in zip(places, values))
    parts = replace(kernel, stores=(result,), zeroed=ZeroedRows.MASKED, part=part, statistics=tuple(statistics))

    own, peak, norm = (Read(_FLOAT, (), scratch, place) for place in places)
    greatest = Reduction(_FLOAT, Op.MAX, (part,), peak)
    weight = exp(peak - greatest) * norm
    total, weighted = (Reduction(_FLOAT, Op.ADD, (part,), body) for body in (weight, weight * own))
    results = {Accumulator(_FLOAT): kernel.normalized(weighted, total), PEAK: greatest, NORM: total}
    stores = substitute(kernel.stores, results)
    return parts, Rowwise(stores, (*kernel.batch, kernel.queries, kernel.width), (part,), False)
