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
def is_pending(state):
    """Whether any element still has all its bits set."""
    bits = state.to(tl.uint32, bitcast=True)
    if len(bits.shape) > 0:
        bits = tl.reduce(bits, None, greater)
    return bits == 0xFFFFFFFF


@triton.jit
def sleep():
    tl.inline_asm_elementwise("nanosleep.u32 100; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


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
def dequantized(codes, scales, zeros, depth: tl.constexpr, width: tl.constexpr):
    """Dequantises words of codes that are `width` bits wide. `depth` is the dimension that grows."""
    count: tl.constexpr = 32 // width
    shifts = tl.expand_dims(tl.expand_dims(tl.arange(0, count) * width, 0), 2 - 2 * depth)
    # Placed in the low mantissa bits of 2 ** 23, a code becomes a float without a conversion.
    bits = tl.expand_dims(codes, depth + 1) >> shifts.to(tl.uint32) & (1 << width) - 1 | 0x4B000000
    centred = bits.to(tl.float32, bitcast=True) - 8388608.0 - tl.expand_dims(zeros.to(tl.float32), depth + 1)
    weights = centred * tl.expand_dims(scales.to(tl.float32), depth + 1)
    return tl.reshape(weights, (codes.shape[0] * count ** (1 - depth), codes.shape[1] * count**depth))


@triton.jit
def softmax_step(logits, peak, keys: tl.constexpr):
    """One step of online softmax: the weights, the factor that rescales earlier ones, and the new maximum."""
    higher = greater(peak, tl.reduce(logits, keys, greater, keep_dims=True))
    origin = tl.where(higher == float("-inf"), 0.0, higher)
    return tl.exp(logits - origin), tl.exp(peak - origin), higher
