"""Seeded weights, the same in every process. Each layer's outputs are of about unit size, so a fault in any shows."""

import zlib
from functools import cache

import numpy as np

from benchmarks.decode.case import BLOCK

# Drawing a billion numbers would take longer than the benchmark, so a matrix repeats a pool of this prime length.
_POOL = 1_048_573
_CODE_DEVIATION = 4.6


def shapes(architecture):
    """Each matrix of a layer as (outputs, inputs), by its name in transformers."""
    width, inner = architecture.width, architecture.inner
    queries, keys = (heads * architecture.head_width for heads in (architecture.heads, architecture.key_heads))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    feed_forward = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"self_attn.{name}_proj": shape for name, shape in attention.items()} | {
        f"mlp.{name}_proj": shape for name, shape in feed_forward.items()
    }


def gains(name, width):
    return _random(name).uniform(0.8, 1.2, width).astype(np.float16)


def floats(name, shape):
    """float16[inputs, outputs], as MatMul takes it."""
    return _drawn(name, (_normal() * _deviation(name, shape)).astype(np.float16), shape[::-1])


def blocks(name, shape):
    """As MatMulNBits takes them: uint8[outputs, blocks, 16] with the even code in the low half, and the scales."""
    count = shape[0], shape[1] // BLOCK
    scales = (np.sign(_normal()) + _normal() / 8) * _deviation(name, shape) / _CODE_DEVIATION
    return _drawn(name, _octets(), (*count, BLOCK // 2)), _drawn(name, scales.astype(np.float16), count)


def _deviation(name, shape):
    gain = 2 if "embed" in name else 0.4 if "o_proj" in name or "down_proj" in name else 1
    return np.float32(gain * shape[1] ** -0.5)


def _drawn(name, pool, shape):
    return np.resize(np.roll(pool, _random(name).integers(_POOL)), shape)


def _random(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


@cache
def _normal():
    return _random("normal").standard_normal(_POOL, np.float32)


@cache
def _octets():
    return _random("octets").integers(0, 256, _POOL, np.uint8)
