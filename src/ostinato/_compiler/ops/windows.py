"""The geometry that convolutions and pools share: a sliding window's positions, and what it covers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ostinato._compiler.ops.common import counted, one_of, positive
from ostinato._dataclasses import dataclass
from ostinato._ir.scalar import Mask, inside_of
from ostinato._symbolic.constraints import decide, require
from ostinato._symbolic.dim import Dim, Shape, ceil_divide, maximum, minimum


@dataclass(frozen=True)
class Slide:
    """A sliding window along one axis of `size` elements, which has padding `before` and `after` it."""

    size: Dim
    taps: Dim
    stride: int
    dilation: int
    before: Dim = 0
    after: Dim = 0
    rounds_up: bool = False

    @property
    def reach(self) -> Dim:
        return (self.taps - 1) * self.dilation + 1

    @property
    def stops(self) -> Dim:
        room = self.before + self.size + self.after - self.reach
        if not self.rounds_up:
            return room // self.stride + 1
        # A window may hang over the end, but may not start in the padding there.
        return minimum(ceil_divide(room, self.stride) + 1, ceil_divide(self.before + self.size, self.stride))

    @property
    def spread(self) -> Dim:
        """The inverse, for a transposed convolution: the length that `size` positions of the window cover."""
        return (self.size - 1) * self.stride + self.reach

    def source(self, stop: Dim, tap: Dim) -> Dim:
        return stop * self.stride + tap * self.dilation - self.before

    def taps_between(self, stop: Dim, low: Dim, high: Dim) -> Dim:
        """How many taps fall on indices from `low` up to, but not including, `high`."""
        start = self.source(stop, 0)
        first = maximum(ceil_divide(low - start, self.dilation), 0)
        return minimum(ceil_divide(high - start, self.dilation), self.taps) - first


def slides(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int | None = None,
) -> list[Slide]:
    """One for each spatial axis, from the attributes as ONNX has them. Only a pool has a `ceil_mode`."""
    result = []
    for slide in padded_slides(sizes, kernel, strides, dilations, pads, auto_pad):
        if auto_pad.startswith("SAME"):
            needed = (ceil_divide(slide.size, slide.stride) - 1) * slide.stride + slide.reach - slide.size
            slide = with_padding(slide, maximum(needed, 0), auto_pad)
        padded = slide.before + slide.size + slide.after
        fits = padded - slide.reach if ceil_mode is None else replace(slide, rounds_up=True).stops - 1
        require(fits, "a window of ", slide.reach, " does not fit an axis whose padded size is ", padded)
        # onnxruntime rounds toward zero, so it also pools an axis that is a little shorter than the window.
        result.append(replace(slide, rounds_up=bool(ceil_mode) or not decide(padded - slide.reach, usually=True)))
    return result


def padded_slides(
    sizes: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str = "NOTSET",
) -> list[Slide]:
    """Checks the attributes and fills in their defaults. Automatic padding is left at 0."""
    rank = len(sizes)
    explicit = one_of("auto_pad", auto_pad or "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") == "NOTSET"
    pads = counted("pads", pads if pads and explicit else [0] * 2 * rank, 2 * rank)
    for taps in counted("the kernel's shape", kernel, rank):
        require(taps - 1, "the kernel's sizes must be at least 1, but one is ", taps)
    require(min(pads, default=0), f"pads cannot be negative, but are {list(pads)}")
    strides = [positive("a stride", stride) for stride in counted("strides", strides or [1] * rank, rank)]
    dilations = [positive("a dilation", gap) for gap in counted("dilations", dilations or [1] * rank, rank)]
    return list(map(Slide, sizes, kernel, strides, dilations, pads[:rank], pads[rank:]))


def with_padding(slide: Slide, amount: Dim, auto_pad: str) -> Slide:
    """Splits padding between the two ends. Only SAME_UPPER puts an odd element at the end."""
    before = amount // 2 if auto_pad == "SAME_UPPER" else amount - amount // 2
    return replace(slide, before=before, after=amount - before)


def covered(window: Sequence[Slide], stop: Sequence[Dim], tap: Sequence[Dim]) -> tuple[Shape, Mask]:
    """The input index under a tap of a window, and the conditions for it to be in range."""
    place = tuple(map(Slide.source, window, stop, tap))
    return place, inside_of(place, [slide.size for slide in window])
