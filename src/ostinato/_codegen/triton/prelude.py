"""The Triton functions that generated kernels call."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents as gdc_launch_dependents
from triton.language.extra.cuda import gdc_wait as gdc_wait
from triton.language.extra.cuda import globaltimer
from triton.language.extra.cuda import libdevice as libdevice


@triton.jit
def stamp_start(stamps):
    if (stamps.to(tl.int64) != 0) & (tl.program_id(0) == 0):
        tl.store(stamps, globaltimer())


@triton.jit
def stamp_end(stamps):
    """The clock only advances, so the latest block wins over what an earlier run left."""
    if stamps.to(tl.int64) != 0:
        tl.atomic_max(stamps + 1, globaltimer(), sem="relaxed")


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def lesser(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def greater(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(a, b):
    return tl.where(b == 0, 0, a // tl.where(b == 0, 1, b))


@triton.jit
def remainder(a, b):
    return a % tl.where(b == 0, 1, b)


@triton.jit
def quotient(a, b):
    """Floor division by a divisor that is not negative. Triton's own rounds toward zero."""
    return tl.where(b > 0, tl.where(a < 0, a - b + 1, a) // tl.maximum(b, 1), 0)


@triton.jit
def quick_erf(x):
    """Within 1e-6: `1 - 2 ** p(|x|)`, with a polynomial fitted to it."""
    a = tl.abs(x)
    p = a * (-1.627889 + a * (-0.91850937 + a * (-0.14866563 + a * (0.02959004 + a * -0.0029441572))))
    magnitude = 1.0 - tl.exp2(p)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def quick_tanh(x):
    """Within a millionth of itself. Near 0 the exponential's form would cancel, and a series takes over."""
    square = x * x
    series = x + x * square * (-0.33333334 + square * (0.13333334 + square * -0.05288))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (tl.exp2(x * 2.8853900817779268) + 1.0))


@triton.jit
def round_tf32(x):
    """Rounds to nearest. Tensor cores would truncate, and that bias adds up over the layers of a model."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def prefetch(buffer, threads, stretch, nbytes):
    """Each thread prefetches its own `stretch` bytes of a buffer, if they are in range."""
    first = tl.minimum(threads, nbytes // stretch + 1) * stretch
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
        "=r,l,r",
        [buffer.to(tl.int64) + first, tl.minimum(nbytes - first, stretch).to(tl.int32)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def prefetch_lines(pointers, mask=True):
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s64 p, $1, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
        "=r,l",
        [tl.where(mask, pointers.to(tl.int64), 0)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def dequantized(codes, scales, zeros, width: tl.constexpr):
    """Dequantises words of codes that are `width` bits wide, each into a run of rows."""
    count: tl.constexpr = 32 // width
    shifts = (tl.arange(0, count) * width).to(tl.uint32)[None, :, None]
    # Placed in the low mantissa bits of 2 ** 23, a code becomes a float without a conversion.
    bits = codes[:, None, :] >> shifts & (1 << width) - 1 | 0x4B000000
    centred = bits.to(tl.float32, bitcast=True) - 8388608.0 - zeros.to(tl.float32)[:, None, :]
    return tl.reshape(centred * scales.to(tl.float32)[:, None, :], (codes.shape[0] * count, codes.shape[1]))


@triton.jit
def _dequantized_byte(codes, byte: tl.constexpr, zeros, scales, offsets):
    """`(code - zero) * scale + offset` for a byte's two codes.

    They go into the mantissas of a pair of 1024s, where the second is 16 times too large.
    """
    return tl.inline_asm_elementwise(
        """{ .reg .b32 pair, a, b;
        prmt.b32 pair, $2, 0, $3; lop3.b32 pair, pair, 0x00F0000F, 0x64006400, 0xEA;
        mov.b32 a, 0x2C003C00; mov.b32 b, 0xD400E400; fma.rn.f16x2 pair, pair, a, b;
        mov.b32 a, {$4, $4}; sub.rn.f16x2 pair, pair, a;
        mov.b32 a, {$5, $5}; mov.b32 b, {$6, $6}; fma.rn.f16x2 pair, pair, a, b;
        mov.b32 {$0, $1}, pair; }""",
        "=h,=h,r,r,h,h,h",
        [codes, tl.full((1, 1), 0x1111 * byte, tl.uint32), zeros, scales, offsets],
        (tl.float16, tl.float16),
        True,
        1,
    )


@triton.jit
def dequantized_halves(codes, scales, zeros):
    """As `dequantized`, for 4-bit codes, in float16 and two at a time."""
    # Only the whole part of a zero point can be subtracted without rounding.
    whole = (zeros.to(tl.float32) + 12582912.0 - 12582912.0).to(tl.float16)
    offsets = (whole - zeros.to(tl.float16)) * scales
    w0, w1 = _dequantized_byte(codes, 0, whole, scales, offsets)
    w2, w3 = _dequantized_byte(codes, 1, whole, scales, offsets)
    w4, w5 = _dequantized_byte(codes, 2, whole, scales, offsets)
    w6, w7 = _dequantized_byte(codes, 3, whole, scales, offsets)
    runs = tl.join(tl.join(tl.join(w0, w4), tl.join(w2, w6)), tl.join(tl.join(w1, w5), tl.join(w3, w7)))
    runs = tl.permute(tl.reshape(runs, (codes.shape[0], codes.shape[1], 8)), (0, 2, 1))
    return tl.reshape(runs, (codes.shape[0] * 8, codes.shape[1]))


@triton.jit
def _unstacked(tile):
    """The slices of a tile along its third dimension, which each lane then holds whole."""
    if tile.shape[2] == 1:
        return (tl.reshape(tile, (tile.shape[0], tile.shape[1])),)
    else:
        halves = tl.reshape(tile, (tile.shape[0], tile.shape[1], 2, tile.shape[2] // 2))
        first, second = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        return _unstacked(first) + _unstacked(second)


@triton.jit
def _product(words, first: tl.constexpr, width: tl.constexpr, element, is_half: tl.constexpr):
    """Of an element with the codes from bit `first` on. It is 2 ** -53 of the true one if the element `is_half`.

    A code is masked where it lies in the mantissa, and the element, which many columns share, makes up for that place.
    The masked bits are a subnormal float as they are, but only float16 leaves the range to make up for that too.
    """
    shift: tl.constexpr = 12 * (first + width > 20)
    bits = words >> shift & (1 << width) - 1 << first - shift
    if is_half:
        return bits.to(tl.float32, bitcast=True) * (element * 2.0 ** (96 + shift - first))
    else:
        return ((bits | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0) * (element * 2.0 ** (shift - first))


@triton.jit
def quantized_products(row, codes, scales, zeros, width: tl.constexpr):
    """For each of the scales, the sum of the products of a row with its run of codes, which are `width` bits wide."""
    lanes: tl.constexpr = scales.shape[1]
    run: tl.constexpr = row.shape[1] // lanes
    is_half: tl.constexpr = row.dtype == tl.float16
    elements = _unstacked(tl.reshape(row, (1, lanes, run)))
    words = _unstacked(tl.reshape(codes, (codes.shape[0], lanes, codes.shape[1] // lanes)))
    sums, total = tl.full(scales.shape, 0, tl.float32), tl.full((1, lanes), 0, tl.float32)
    for i in tl.static_range(run):
        element = elements[i].to(tl.float32)
        sums += _product(words[i * width // 32], i * width % 32, width, element, is_half)
        total += element
    return (sums * 2.0 ** (53 * is_half) - zeros.to(tl.float32) * total) * scales.to(tl.float32)


@triton.jit
def deinterleaved(tile, dimension: tl.constexpr):
    """The elements at even and at odd places along a dimension."""
    if dimension == 0:
        pairs = tl.permute(tl.reshape(tile, (tile.shape[0] // 2, 2, tile.shape[1])), (0, 2, 1))
    else:
        pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2))
    return tl.split(pairs)


@triton.jit
def least(tile):
    return tl.reduce(tl.reduce(tile, 1, lesser), 0, lesser)


@triton.jit
def quick_exp2(x):
    """One instruction, which flushes a subnormal result to zero."""
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def softmax_step(logits, peak, keys: tl.constexpr, scale: tl.constexpr = 1.0):
    """One step of the online softmax of `logits * scale`: the weights, the factor for earlier ones, and the maximum."""
    higher = greater(peak, tl.reduce(logits, keys, greater, keep_dims=True))
    origin = tl.where(higher == float("-inf"), 0.0, higher)
    factor: tl.constexpr = scale * 1.4426950408889634
    return quick_exp2((logits - origin) * factor), quick_exp2((peak - origin) * factor), higher
