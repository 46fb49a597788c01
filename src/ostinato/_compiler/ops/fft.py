"""The fast Fourier transform, of any length. A signal is [..., length, part], with real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ostinato._compiler.ops.common import moved_axis, one_of
from ostinato._compiler.ops.loops import Iteration, repeat
from ostinato._compiler.ops.scope import Scope
from ostinato._compiler.ops.slicing import narrowed
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import cos, remainder, sin, where
from ostinato._ir.primitives import concatenate, matmul
from ostinato._ir.scalar import Expr, holds, position, scalar, within
from ostinato._ir.tensor import Tensor, Value, tabulate
from ostinato._symbolic.constraints import require, specialize
from ostinato._symbolic.dim import (
    MAX_SIZE,
    Dim,
    Extremum,
    Symbol,
    at_most,
    bounds,
    indicator,
    less_than,
    maximum,
    product,
    same,
    total,
)

# Up to this length a transform is one product with a stored matrix, and up to twice this if the length is prime.
_LONGEST_MATRIX = 512
# A free or prime length is at most 2 to this power, so that the parts of twice as many points can be counted in int32.
_MOST_BITS = 28


def transform(x: Tensor, bins: Dim, sign: int, scope: Scope) -> Tensor:
    """The first `bins` of `sum(x[j] * exp(sign * 2 pi i * j * k / size))`."""
    *batch, size, _ = x.shape
    parts = one_of("the last size", specialize(x.shape[-1]), 1, 2)

    def coefficient(j: Dim, part: Dim, k: Dim, result_part: Dim) -> Expr:
        return _rotation(j, k, size, sign, x.dtype, part, result_part)

    if isinstance(size, int):
        factor = max((f for f in range(2, math.isqrt(size) + 1) if size % f == 0), default=None)
        if size <= _LONGEST_MATRIX * (1 if factor else 2):
            matrix = tabulate(x.dtype, (size, parts, bins, 2), coefficient).reshape((size * parts, bins * 2))
            return matmul(x.reshape((*(batch or [1]), size * parts)), matrix).reshape((*batch, bins, 2))
        if factor:
            return narrowed(_in_two_steps(x, factor, size // factor, sign, scope), x.rank - 2, 0, bins)
    return _by_convolution(x.broadcast_to((*batch, size, parts)), bins, sign, scope)


def _in_two_steps(x: Tensor, rows: int, columns: int, sign: int, scope: Scope) -> Tensor:
    """Cooley and Tukey's split: transform the columns of a matrix, turn each element, and transform the rows."""
    batch = x.shape[:-2]
    first = transform(moved_axis(x.reshape((*batch, rows, columns, x.shape[-1])), -3, -2), rows, sign, scope)

    def twiddle(k: Dim, j: Dim, part: Dim) -> Expr:
        return _rotation(j, k, rows * columns, sign, x.dtype, 0, part)

    def turned(*index: Dim) -> Expr:
        *row, k, j, part = index
        return _product(lambda p: first[(*row, j, k, p)], lambda p: twiddles[k, j, p], part)

    twiddles = tabulate(x.dtype, (rows, columns, 2), twiddle)
    second = transform(tabulate(x.dtype, (*batch, rows, columns, 2), turned), columns, sign, scope)
    return moved_axis(second, -3, -2).reshape((*batch, rows * columns, 2))


def _rotation(j: Dim, k: Dim, size: Dim, sign: int, dtype: DType, part: Dim, result_part: Dim) -> Expr:
    """An entry of the real 2 by 2 matrix that multiplies by `exp(sign * 2 pi i * j * k / size)`."""
    whole = DType.int32 if bounds(j * k)[1] <= MAX_SIZE else DType.int64
    angle = remainder(scalar(j, whole) * k, size).astype(dtype) / size * (sign * 2 * math.pi)
    return where(holds([same(part, result_part)]), cos(angle), sin(angle) * (result_part - part))


def _by_convolution(x: Tensor, bins: Dim, sign: int, scope: Scope) -> Tensor:
    """Bluestein's algorithm: as `2jk = j² + k² - (k - j)²`, a transform is a convolution between two chirps.

    That may be padded to any length that is quick to transform. Its tensors are planar: [..., part, length].
    """
    *batch, size, parts = x.shape
    require(at_most(size, 1 << _MOST_BITS), "a transform has length ", size, f", and the limit is {1 << _MOST_BITS}")
    half = (math.isqrt(2 * size) // 8 + 1) ** 2 * 32 if isinstance(size, int) else _half_cycle(size)[0]

    def angle(j: Dim) -> Expr:
        whole = scalar(j, DType.int64)
        return remainder(whole * whole, scalar(size, DType.int64) * 2).astype(x.dtype) / size * (sign * math.pi)

    cycle = _FixedCycle(2 * half, scope) if isinstance(half, int) else _FreeCycle(*_half_cycle(size), scope)
    chirp = _phasors(x.dtype, size, angle)

    def padded(*index: Dim) -> Expr:
        *row, part, j = index
        turned = _product(lambda p: x[(*row, j, p)], lambda p: chirp[p, j], part) if parts == 2 else None
        return within([less_than(j, size)], x[(*row, j, 0)] * chirp[part, j] if turned is None else turned, 0)

    def wrapped(part: Dim, j: Dim) -> Expr:
        behind = within([less_than(2 * half - j, size)], chirp[part, 2 * half - j], 0)
        return within([less_than(j, size)], chirp[part, j], behind) * (1 - 2 * part)

    shape = (*batch, 2, 2 * half)
    signal, taps = cycle.there(tabulate(x.dtype, shape, padded), tabulate(x.dtype, shape[-2:], wrapped))

    # The inverse transform is the forward one with the parts exchanged, before and after.
    def filtered(*index: Dim) -> Expr:
        *row, part, k = index
        return _product(lambda p: signal[(*row, p, k)], lambda p: taps[p, k], 1 - part) / (2 * half)

    convolved = cycle.back(tabulate(x.dtype, shape, filtered))

    def element(*index: Dim) -> Expr:
        *row, k, part = index
        value = _product(lambda p: convolved[(*row, 1 - p, k)], lambda p: chirp[p, k], part)
        # The first bin of a real signal is real, and a rounding error would turn its phase.
        return where(holds([-k, part - 1]), 0, value) if parts == 1 else value

    return tabulate(x.dtype, (*batch, bins, 2), element)


def _half_cycle(size: Dim) -> tuple[Dim, Dim]:
    """Half the padded length, and its exponent. A power of two needs no padding, as the chirp has that period."""
    power, bits = _power_of_two(size)
    halves = indicator(at_most(maximum(power, 2), size))
    half = Extremum(False, power - halves * (size // 2), 1 << _MOST_BITS)
    return Extremum(True, half, 1), Extremum(True, bits - halves, 0)


def _power_of_two(size: Dim) -> tuple[Dim, Dim]:
    """The least that is at least `size`, and its exponent. Each is one atom, which products do not multiply out."""
    exceeds = [indicator(less_than(1 << bit, size)) for bit in range(_MOST_BITS)]
    power = 1 + total(each * (1 << bit) for bit, each in enumerate(exceeds))
    return Extremum(False, power, 1 << _MOST_BITS), Extremum(False, total(exceeds), _MOST_BITS)


@dataclass(frozen=True)
class _FixedCycle:
    """Transforms planar signals of a known length. `back` is the same transform as `there`."""

    length: int
    scope: Scope

    def there(self, signal: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        return self.back(signal), self.back(taps)

    def back(self, spectrum: Tensor) -> Tensor:
        return _swapped(transform(_swapped(spectrum), self.length, -1, self.scope))


@dataclass(frozen=True)
class _FreeCycle:
    """Pease's transform of planar signals of length `2 * half`, where `half` is `2 ** bits`.

    Every round reads and writes the same places, so one loop serves all lengths. `there` leaves the bins with their
    indices' bits reversed, and `back` takes them so, which a convolution never has to undo.
    """

    half: Dim
    bits: Dim
    scope: Scope

    def there(self, signal: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        """By decimation in frequency. The taps go along as one more row."""
        half, rows = self.half, product(signal.shape[:-2])

        def butterflies(x: Tensor, twiddles: Tensor) -> Tensor:
            halves = x.reshape((rows + 1, 2, 2, half))
            return _swapped(_turned(_sums_and_differences(halves), twiddles))

        both = concatenate([signal.reshape((rows, 2, half, 2)), taps.reshape((1, 2, half, 2))], 0)
        spectra = self._rounds(both, butterflies, lambda counter: counter)
        return narrowed(spectra, 0, 0, rows).reshape(signal.shape), narrowed(spectra, 0, rows, 1).reshape(taps.shape)

    def back(self, spectrum: Tensor) -> Tensor:
        """By decimation in time: the same steps transposed, and in the opposite order."""
        half, rows = self.half, product(spectrum.shape[:-2])

        def butterflies(x: Tensor, twiddles: Tensor) -> Tensor:
            return _sums_and_differences(_turned(_swapped(x.reshape((rows, 2, half, 2))), twiddles))

        signal = self._rounds(spectrum.reshape((rows, 2, 2, half)), butterflies, lambda counter: self.bits - counter)
        return signal.reshape(spectrum.shape)

    def _rounds(
        self, x: Tensor, butterflies: Callable[[Tensor, Tensor], Tensor], shift: Callable[[Dim], Dim]
    ) -> Tensor:
        """A round turns the second of each pair, by an angle that ignores the lowest `shift` bits of its index."""
        half = self.half
        # A loop would compute a table that has no operand again in every round.
        angles = tabulate(x.dtype, [half], lambda j: scalar(j, x.dtype) / half * -math.pi)
        table = _phasors(x.dtype, half, lambda j: angles[j])

        def iteration(inner: Scope, counter: Symbol, carried: Sequence[Value]) -> Iteration:
            def twiddle(part: Dim, second: Dim, j: Dim) -> Expr:
                coarse = scalar(j, DType.int32) >> shift(counter) << shift(counter)
                looked_up = inner.capture(table)[part, position(coarse, half)]
                return within([second - 1], looked_up, scalar(1 - part, x.dtype.compute))

            (before,) = carried
            assert isinstance(before, Tensor)
            return Iteration([butterflies(before, tabulate(x.dtype, (2, 2, half), twiddle))])

        (result,) = repeat(self.scope, self.bits + 1, [x], iteration)
        assert isinstance(result, Tensor)
        return result


def _sums_and_differences(pairs: Tensor) -> Tensor:
    """Of [row, part, 2, half]."""
    return tabulate(
        pairs.dtype, pairs.shape, lambda i, part, k, j: pairs[i, part, 0, j] + pairs[i, part, 1, j] * (1 - 2 * k)
    )


def _turned(pairs: Tensor, twiddles: Tensor) -> Tensor:
    def element(i: Dim, part: Dim, k: Dim, j: Dim) -> Expr:
        return _product(lambda p: pairs[i, p, k, j], lambda p: twiddles[p, k, j], part)

    return tabulate(pairs.dtype, pairs.shape, element)


def _phasors(dtype: DType, size: Dim, angle: Callable[[Dim], Expr]) -> Tensor:
    return tabulate(dtype, (2, size), lambda part, j: where(holds([-part]), cos(angle(j)), sin(angle(j))))


def _product(a: Callable[[Dim], Expr], b: Callable[[Dim], Expr], part: Dim) -> Expr:
    """One part of the product of two complex numbers, each given as a function of the part."""
    return a(0) * b(part) + a(1) * b(1 - part) * (2 * part - 1)


def _swapped(x: Tensor) -> Tensor:
    return moved_axis(x, -1, -2)
