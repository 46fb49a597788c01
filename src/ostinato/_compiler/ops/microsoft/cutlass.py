"""Weights that an exporter has laid out for CUTLASS's products of halves by integers, put back in order."""

from __future__ import annotations

import numpy as np

from ostinato._errors import InvalidGraph, Unsupported
from ostinato._ir.tensor import Constant, Tensor, constant

# Neighbouring columns take turns, this many codes at a time.
_TURN = 64
_CACHED_BYTES = 1 << 17


def unshuffled(codes: Tensor, bits: int, depth: int, interleaves: bool = True) -> Tensor:
    """A row of bytes for each column. The layout for Ampere `interleaves` columns, and that for Hopper does not.

    In both, four words hold a group of codes. Word `a` has pair `a` of each eight: the first codes of those pairs in
    its low half, and the second ones in its high half.
    """
    if bits not in (4, 8) or not isinstance(codes, Constant):
        raise Unsupported("prepacked weights must be constant, and have 4 or 8 bits. Export them without prepacking.")
    source, columns = codes.data.array, 16 // bits if interleaves else 1
    if source.dtype != np.uint8 or depth % _TURN or source.size % (columns * depth * bits // 8):
        raise InvalidGraph(f"prepacked weights must be uint8, in whole tiles of {columns} columns by {_TURN} codes")
    tiles = np.ascontiguousarray(source).reshape(-1, depth // _TURN, columns, _TURN * bits // 8).view(np.uint32)
    result, mask = np.empty((len(tiles), columns * depth // 2), f"u{bits // 4}"), (1 << bits) - 1
    count = max(_CACHED_BYTES // tiles[0].nbytes, 1)
    for first in range(0, len(tiles), count):
        groups = tiles[first : first + count].swapaxes(1, 2).reshape(-1, 4)
        pairs = result[first : first + count].reshape(len(groups), -1, 4)
        for eight, shift in enumerate(range(0, 16, bits)):
            pairs[:, eight] = groups >> shift & mask | (groups >> 16 + shift & mask) << bits
    return constant(result.view(np.uint8).reshape(-1, depth * bits // 8))
