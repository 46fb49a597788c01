"""Recognises a contraction as a convolution, and rewrites it so that its window moves by one tap at each row."""

from __future__ import annotations

from dataclasses import replace

from ostinato._ir.kernel import Contraction, Store
from ostinato._ir.scalar import Mask, masked, undecided
from ostinato._symbolic.dim import Axis, ceil_divide, exact_quotient, less_than
from ostinato._symbolic.index import loops, stride
from ostinato._symbolic.term import substitute

# With more, each phase of an image of unknown size is likely to be tiny.
_MOST_PHASES = 64


def as_sliding(kernel: Contraction) -> Contraction | None:
    """The same work with a depth of taps and then contiguous channels. Each tap axis goes with one of the last rows."""
    if kernel.batch or len(kernel.columns) != 1 or not kernel.rows or not kernel.depth:
        return None
    if stride(kernel.left.offset, kernel.depth[-1]) != 1 or kernel.depth[-1] in loops(kernel.left.mask):
        return None
    kernel = _with_channels_apart(kernel)
    taps, left = kernel.depth[:-1], kernel.left
    if not 0 < len(taps) <= len(kernel.rows):
        return None
    for row, tap in zip(kernel.rows[-len(taps) :], taps):
        steps = [(stride(dim, row), stride(dim, tap)) for dim in (left.offset, *left.mask)]
        pairs = [(step, gap) for step, gap in steps if step is not None and gap is not None]
        dilation = exact_quotient(pairs[0][1], pairs[0][0]) if pairs == steps else None
        if not isinstance(dilation, int) or any(step * dilation != gap for step, gap in pairs):
            return None
        if dilation < 1 or dilation ** len(taps) > _MOST_PHASES:
            return None
        kernel = _in_phases(kernel, row, tap, dilation) if dilation > 1 else kernel
    return kernel


def _masked_store(store: Store, mask: Mask) -> Store:
    return replace(store, value=masked(store.value, mask), mask=(*store.mask, *mask))


def _with_channels_apart(kernel: Contraction) -> Contraction:
    """Without padding, the last taps and the channels are contiguous, and have been made one axis."""
    *outer, last = kernel.depth
    channels = stride(kernel.left.offset, kernel.rows[-1])
    if not (isinstance(channels, int) and isinstance(last.extent, int) and 1 < channels < last.extent):
        return kernel
    if last.extent % channels or kernel.rows[-1] in loops(kernel.left.mask):
        return kernel
    tap, channel = Axis(last.extent // channels, f"{last.name}_tap"), Axis(channels, last.name)
    left, right = substitute((kernel.left, kernel.right), {last: tap * channels + channel})
    return replace(kernel, depth=(*outer, tap, channel), left=left, right=right)


def _in_phases(kernel: Contraction, row: Axis, tap: Axis, dilation: int) -> Contraction:
    """Rows that are a dilation apart share their inputs, so each phase of them is an image of its own."""
    phase, step = Axis(dilation, f"{row.name}_phase"), Axis(ceil_divide(row.extent, dilation), row.name)
    place, first = step * dilation + phase, len(kernel.rows) - len(kernel.depth) + 1
    reached = less_than(place + tap * dilation, row.extent + (tap.extent - 1) * dilation)
    left, stores = substitute((kernel.left, kernel.stores), {row: place})
    inside = undecided([less_than(place, row.extent)]) or ()
    rows = [step if axis is row else axis for axis in kernel.rows]
    return replace(
        kernel,
        stores=tuple(_masked_store(store, inside) for store in stores),
        rows=(*rows[:first], phase, *rows[first:]),
        left=masked(left, (reached,) if inside else ()),
    )
