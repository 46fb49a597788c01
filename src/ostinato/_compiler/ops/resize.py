"""Resize and Upsample, an axis at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from ostinato._compiler.ops.common import (
    along,
    as_shape,
    chosen,
    counted,
    distinct_axes,
    one_of,
    replaced,
    require_shape,
)
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.sampling import cubic_weight, linear_weight
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._heuristics import typical
from ostinato._ir.arithmetic import ceil, clamp, floor, greater, lesser, round_even, where
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, position, scalar, within
from ostinato._ir.shape_values import dim_of, dims_of, floats_of
from ostinato._ir.tensor import Tensor, elementwise, reduce_over, tabulate
from ostinato._symbolic.constraints import assume, assume_same, decide, require, specialize
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Dim,
    Shape,
    at_most,
    ceil_divide,
    indicator,
    maximum,
    minimum,
    product,
    same,
)

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_TRANSFORMS = (*_CENTRED, "asymmetric", "align_corners", "tf_half_pixel_for_nn", "tf_crop_and_resize")
# Whether each mode rounds up, and what it adds first, in halves.
_ROUNDINGS = {"round_prefer_floor": (True, -1), "round_prefer_ceil": (False, 1), "floor": (False, 0), "ceil": (True, 0)}
_FLOAT_BITS = 24
# The fields of a float32, and the bits of 1, 2**-6 and 2**12. Between the last two, a scale's unit fits a size.
_EXPONENT, _MANTISSA, _UNIT = 0x7F800000, 0x007FFFFF, 1 << 23
_ONE, _LEAST_FED, _MOST_FED = (127 * _UNIT, (127 - 6) * _UNIT, (127 + 12) * _UNIT)


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. Its scale is `over / under`, and `region` is the part that is cropped out.

    A scale that `is_rounded` is a float32 as it is, and stands for any ratio within half a unit of `over`.
    """

    axis: int
    old: Dim
    new: Dim
    over: Dim
    under: Dim
    transform: str = "asymmetric"
    region: tuple[Expr, Expr] | None = None
    is_rounded: bool = False

    @property
    def scale(self) -> Expr:
        return _float(self.over) / _float(self.under)

    @property
    def whole_factor(self) -> int | None:
        factor = self.over // self.under
        return factor if isinstance(factor, int) and factor and factor * self.under == self.over else None

    @property
    def changes(self) -> Dim:
        """0 where the axis is left as it is, and 1 elsewhere. For a free size, only a run can tell."""
        return 1 if self.region else 1 - indicator(same(self.over, self.under))

    def source(self, i: Dim) -> Expr:
        """The input coordinate of an output index."""
        place, old, new = _float(i), _float(self.old), _float(self.new)
        centred = (place + 0.5) / self.scale - 0.5
        if self.region:
            start, end = self.region
            spread = start * (old - 1) + place * (end - start) * (old - 1) / (new - 1)
            return within([self.new - 2], spread, 0.5 * (start + end) * (old - 1))
        return {
            "half_pixel": centred,
            "pytorch_half_pixel": within([self.new - 2], centred, 0),
            "half_pixel_symmetric": 0.5 * old * (1 - new / (old * self.scale)) + centred,
            "asymmetric": place / self.scale,
            "align_corners": within([self.new - 2], place * (old - 1) / (new - 1), 0),
            "tf_half_pixel_for_nn": (place + 0.5) / self.scale,
        }[self.transform]

    def exact_source(self, nudges_up: bool) -> tuple[Dim, Dim, Dim]:
        """`source(i)` as `(slope * i + offset) / divisor`, with an even divisor. It does not apply to a region."""
        over, under = self.over, self.under
        if self.is_rounded:
            # What may have been a tie must round as one: 11 / 1.1 is 10, though the float32 is a little over 1.1.
            over, under = 2 * over + (1 if nudges_up else -1), 2 * under
        if self.transform == "align_corners":
            return 2 * (self.old - 1), 0, 2 * maximum(self.new - 1, 1)
        offsets: dict[str, Callable[[], Dim]] = {
            "half_pixel": lambda: under - over,
            "pytorch_half_pixel": lambda: (under - over) * indicator(self.new - 2),
            "half_pixel_symmetric": lambda: under - over + self.old * over - self.new * under,
            "asymmetric": lambda: 0,
            "tf_half_pixel_for_nn": lambda: under * self.changes,
        }
        return 2 * under, offsets[self.transform](), 2 * over


@lowers("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform = one_of("coordinate_transformation_mode", coordinate_transformation_mode, *_TRANSFORMS)
    axes = distinct_axes(axes or range(x.rank), x.rank)
    if sizes is not None and sizes.size != 0:
        stretches = _to_sizes(x, axes, dims_of(sizes), keep_aspect_ratio_policy)
    elif scales is not None:
        stretches = _by_tensor(x, axes, scales)
    else:
        raise InvalidGraph("it needs scales or sizes")
    stretches = [replace(stretch, transform=transform) for stretch in stretches]
    if transform == "tf_crop_and_resize":
        stretches = _cropped(stretches, roi)
    if one_of("mode", mode, "nearest", "linear", "cubic") == "nearest":
        y = functools.reduce(functools.partial(_nearest, nearest_mode), _changing(x, stretches), x)
    else:
        weight, radius = (linear_weight, 1) if mode == "linear" else (lambda d: cubic_weight(d, cubic_coeff_a), 2)
        y = _interpolated(x, stretches, _Filter(weight, radius, bool(antialias), bool(exclude_outside)))
    return _extrapolated(y, stretches, extrapolation_value) if transform == "tf_crop_and_resize" else y


@lowers("Upsample")
def upsample(x: Tensor, *, scales: Sequence[float], mode: str = "nearest") -> Tensor:
    return _upsampled(x, _by_scales(x, range(x.rank), scales), mode)


def _upsampled(x: Tensor, stretches: Sequence[_Stretch], mode: str) -> Tensor:
    if one_of("mode", mode, "nearest", "linear", "bilinear") != "nearest":
        return _interpolated(x, stretches, _Filter(linear_weight, 1))
    for stretch in _changing(x, stretches):
        x = _nearest("ceil" if decide(stretch.under - stretch.over - 1, usually=False) else "floor", x, stretch)
    return x


@lowers("Upsample", since=9)
@lowers("Resize", since=10)
def upsample_by_input(x: Tensor, scales: Tensor, *, mode: str = "nearest") -> Tensor:
    return _upsampled(x, _by_tensor(x, range(x.rank), scales), mode)


def _by_tensor(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[_Stretch]:
    """A scale that only a run knows is read back, so that one Plan serves all its values."""
    if scales.is_constant or scales.dtype is not DType.float32 or scales.rank != 1:
        return _by_scales(x, axes, floats_of(scales))
    patterns = dims_of(elementwise(DType.int32, lambda scale: scale.bitcast(DType.int32), scales))
    counted("scales", patterns, len(axes))
    # All are read before any is tested, so that the run stops only once.
    fed = [None if isinstance(bits, int) else _fed(x, axes[k], scales[k]) for k, bits in enumerate(patterns)]
    stretches = []
    for axis, bits, stretch in zip(axes, patterns, fed):
        if stretch and axis < min(2, x.rank - 2) and assume(same(bits, _ONE)):
            stretches += _by_scales(x, [axis], [1.0])
        elif stretch and assume(bits - _LEAST_FED) and assume(_MOST_FED - bits):
            require(2**30 - 1 - stretch.new, f"axis {axis} would grow to 2**30 or more")
            stretches.append(stretch)
        else:
            stretches += _by_scales(x, [axis], [float(np.int32(specialize(bits)).view(np.float32))])
    return stretches


def _fed(x: Tensor, axis: int, scale: Expr) -> _Stretch:
    bits = clamp(scale.bitcast(DType.int32), _LEAST_FED, _MOST_FED)
    # 2**23 over the scale's power of two.
    unit = (2 * _ONE - (bits & _EXPONENT) + 23 * _UNIT).bitcast(DType.float32)
    length = lesser(floor(_float(x.shape[axis]) * bits.bitcast(DType.float32)), 2.0**30)

    def read(value: Expr, least: int, most: int) -> Dim:
        return minimum(maximum(dim_of(tabulate(DType.int32, [], lambda: value.astype(DType.int32))), least), most)

    over = read((bits & _MANTISSA) + _UNIT, _UNIT, 2 * _UNIT)
    return _Stretch(axis, x.shape[axis], read(length, 0, 2**30), over, read(unit, 1, 2**29), is_rounded=True)


def _by_scales(x: Tensor, axes: Sequence[int], scales: Sequence[float]) -> list[_Stretch]:
    stretches = []
    for axis, scale in zip(axes, counted("scales", scales, len(axes))):
        require(0 if 0 < scale < math.inf else -1, f"a scale must be positive and finite, but is {scale}")
        # Past these, a scale makes an empty axis or one that is too long.
        old, scale = x.shape[axis], min(max(scale, 2.0**-32), 2.0**32)
        stretches.append(_Stretch(axis, old, _scaled(old, scale), *_simplest_ratio(scale)))
    return stretches


def _scaled(size: Dim, scale: float) -> Dim:
    """`floor(size * scale)` in float32, as in onnxruntime: 10 times 0.7 is 7, but 90 times 1.3 is 116."""
    over, under = scale.as_integer_ratio()
    if (over, under) == _simplest_ratio(scale):
        return size * over // under
    # A product rounds up to a whole number from half a unit in its last place below it.
    half_unit = minimum(_leading_bit(size * over // 2**_FLOAT_BITS), under // 2)
    return (size * over + half_unit) // under


def _leading_bit(size: Dim) -> Dim:
    """The greatest power of two that is not above a size, or 0."""
    bit = minimum(size, 1)
    for shift in (16, 8, 4, 2, 1):
        bit = maximum(bit, minimum(bit * 2**shift, MAX_SIZE * (size - bit * 2**shift + 1)))
    return bit


def _simplest_ratio(scale: float) -> tuple[int, int]:
    """The simplest fraction that rounds to a float32 scale, so that 10 times 0.7 is 7."""
    ratios = (Fraction(scale).limit_denominator(4**digits) for digits in range(76))
    return next(ratio for ratio in ratios if np.float32(float(ratio)) == np.float32(scale)).as_integer_ratio()


def _to_sizes(x: Tensor, axes: Sequence[int], sizes: Sequence[Dim], policy: str) -> list[_Stretch]:
    wanted = as_shape(counted("sizes", sizes, len(axes)))
    stretches = []
    for axis, new in zip(axes, wanted):
        # The batch and the channels hardly ever change, and a guard spares a pass over each.
        stays = axis < min(2, x.rank - 2) and assume_same(new, x.shape[axis])
        size = x.shape[axis] if stays else new
        stretches.append(_Stretch(axis, x.shape[axis], size, size, x.shape[axis]))
    sign = chosen("keep_aspect_ratio_policy", policy, {"stretch": 0, "not_larger": 1, "not_smaller": -1})
    if not sign:
        return stretches
    over, under = stretches[0].over, stretches[0].under
    for other in stretches[1:]:
        if not decide(sign * at_most(over * other.under, other.over * under), usually=True):
            over, under = other.over, other.under
    return [replace(s, new=(2 * s.old * over + under) // (2 * under), over=over, under=under) for s in stretches]


def _cropped(stretches: Sequence[_Stretch], roi: Tensor | None) -> list[_Stretch]:
    count = len(stretches)
    if roi is None:
        raise InvalidGraph("tf_crop_and_resize needs roi")
    require_shape(roi, [2 * count], "roi")
    ends = roi.astype(DType.float32)
    return [replace(stretch, region=(ends[k], ends[count + k])) for k, stretch in enumerate(stretches)]


def _changing(x: Tensor, stretches: Sequence[_Stretch]) -> list[_Stretch]:
    changing = [stretch for stretch in stretches if stretch.over != stretch.under or stretch.region]
    size = product({s.axis: s.new for s in stretches}.get(axis, old) for axis, old in enumerate(x.shape))
    for stretch in changing:
        require(maximum(stretch.old - 1, -size), f"axis {stretch.axis} is empty, so it cannot grow")
    return changing


def _nearest(rounding: str, x: Tensor, stretch: _Stretch) -> Tensor:
    rounds_up, halves = chosen("nearest_mode", rounding, _ROUNDINGS)
    repeats = rounding.startswith("round") if stretch.transform in _CENTRED else rounding == "floor"
    if repeats and stretch.transform in (*_CENTRED, "asymmetric") and (factor := stretch.whole_factor):
        return along(x, stretch.axis, stretch.new, lambda i: i // factor)

    def exact(i: Dim, nudges_up: bool) -> Expr:
        """In integers, since a rounding error would decide a tie."""
        slope, offset, divisor = stretch.exact_source(nudges_up)
        offset += halves * (divisor // 2) + rounds_up * (divisor - 1)
        return _floor_quotient(scalar(i, DType.int64) * slope + offset, scalar(divisor, DType.int64))

    def source(i: Dim) -> Expr:
        if stretch.region:
            place = (ceil if rounds_up else floor)(stretch.source(i) + halves / 2)
        elif stretch.is_rounded and stretch.transform == "half_pixel_symmetric":
            # A greater scale moves the two halves of the axis in opposite directions.
            place = (lesser if rounds_up else greater)(exact(i, True), exact(i, False))
        else:
            place = exact(i, rounds_up)
        return clamp(place, 0, stretch.old - 1).astype(DType.int32)

    sources = tabulate(DType.int32, [stretch.new], source)
    return along(x, stretch.axis, stretch.new, lambda i: position(sources[i], stretch.old))


def _floor_quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Corrects a float32 estimate by its exact remainder, since few devices can divide int64 quickly."""
    quotient, rest = scalar(0, DType.int64), dividend
    for _ in range(2):
        quotient += floor(rest.astype(DType.float32) / divisor.astype(DType.float32)).astype(DType.int64)
        rest = dividend - quotient * divisor
    return where(rest < 0, quotient - 1, where(rest < divisor, quotient, quotient + 1))


@dataclass(frozen=True)
class _Filter:
    """`weight` is a function of the distance, and is 0 from `radius` on."""

    weight: Callable[[Expr], Expr]
    radius: int
    antialias: bool = False
    excludes_outside: bool = False

    def taps(self, stretch: _Stretch) -> tuple[Tensor, Tensor]:
        """For each tap and each output index, the input index that contributes, and its weight.

        On an axis that does not change, all taps read the same index: a neighbour's weight of 0 would not stop a NaN.
        """
        radius = maximum(ceil_divide(self.radius * stretch.under, stretch.over), self.radius)
        radius = radius if self.antialias else self.radius
        changing, shape = [stretch.changes - 1], [2 * radius, stretch.new]

        def place(tap: Dim, i: Dim) -> Expr:
            return within(changing, floor(stretch.source(i)) + (tap - radius + 1), _float(i))

        def weight(tap: Dim, i: Dim) -> Expr:
            at = place(tap, i)
            distance = abs(at - stretch.source(i))
            value = self.weight(distance * lesser(stretch.scale, 1) if self.antialias else distance)
            value = where((at >= 0) & (at < stretch.old), value, 0) if self.excludes_outside else value
            return within(changing, value, 0.5 / self.radius)

        places = tabulate(DType.int32, shape, lambda *i: clamp(place(*i), 0, stretch.old - 1).astype(DType.int32))
        weights = tabulate(DType.float32, shape, weight)
        return places, weights / weights.sum(0) if self.antialias or self.excludes_outside else weights

    def applied(self, x: Tensor, stretch: _Stretch) -> Tensor:
        axis, (places, weights) = stretch.axis, self.taps(stretch)
        shape = replaced(x.shape, axis, stretch.new)

        def term(index: Shape, tap: Shape) -> Expr:
            value = x[replaced(index, axis, position(places[tap[0], index[axis]], stretch.old))]
            return value * weights[tap[0], index[axis]].astype(x.dtype)

        if self.antialias:
            return reduce_over(Op.ADD, x.dtype, shape, weights.shape[:1], term)
        taps = range(2 * self.radius)
        return tabulate(x.dtype, shape, lambda *i: functools.reduce(operator.add, (term(i, (tap,)) for tap in taps)))


def _interpolated(x: Tensor, stretches: Sequence[_Stretch], filter: _Filter) -> Tensor:
    y = x.stored_as(x.dtype.compute if x.dtype.is_float else DType.float32)
    y = functools.reduce(filter.applied, sorted(_changing(x, stretches), key=_turn), y)
    if x.dtype.is_integer:
        y = clamp(round_even(y), np.iinfo(x.dtype.numpy).min, np.iinfo(x.dtype.numpy).max)
    return y.stored_as(x.dtype)


def _turn(stretch: _Stretch) -> tuple[bool, int]:
    """Each element is gathered by itself along the last axis, so that goes when the tensor is at its smallest."""
    grows = typical(stretch.new) >= typical(stretch.old)
    return grows, -stretch.axis if grows else stretch.axis


def _extrapolated(y: Tensor, stretches: Sequence[_Stretch], value: float) -> Tensor:
    def element(*index: Dim) -> Expr:
        result = y[index]
        for stretch in stretches:
            source = stretch.source(index[stretch.axis])
            result = where((source < 0) | (source > stretch.old - 1), value, result)
        return result

    return tabulate(y.dtype, y.shape, element)


def _float(dim: Dim) -> Expr:
    return scalar(dim, DType.float32)
