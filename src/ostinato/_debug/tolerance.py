"""How far apart two values are, and how far rounding alone may take them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import QuantizedMatMul
from ostinato._ir.kernel_graph import KernelGraph
from ostinato._plan.plan import BFLOAT16, FLOAT16, Target

# A tensor whose elements are all smaller than this may be nothing but what is left of a cancellation.
_LEAST_SCALE = 1e-3
# Greater numbers stand for infinity, as in a mask, and say nothing of a tensor's scale.
_GREATEST_SCALE = 1e30


@dataclass(frozen=True)
class Tolerance:
    """An element's error is its difference, over its own magnitude plus the root mean square of its tensor.

    A tensor's error is that of its worst element. With `is_coarse` arithmetic, where rounding may move a few elements
    far, it is their root mean square. For integers, bools and strings, it is the share of elements that differ.
    """

    limit: float
    is_coarse: bool = False
    is_quantized: bool = False

    def error(self, found: Any, expected: Any) -> float:
        """It is infinite if the two differ in kind, in shape, or in where they are not finite."""
        if isinstance(expected, dict):
            is_alike = isinstance(found, dict) and found.keys() == expected.keys()
            return self.error([found[key] for key in expected], list(expected.values())) if is_alike else math.inf
        if isinstance(expected, list):
            is_alike = isinstance(found, list) and len(found) == len(expected)
            return max(map(self.error, found, expected), default=0.0) if is_alike else math.inf
        found, expected = np.asarray(found), np.asarray(expected)
        if found.shape != expected.shape:
            return math.inf
        with np.errstate(all="ignore"):
            return self._tensor_error(found.ravel(), expected.ravel()) if expected.size else 0.0

    def _tensor_error(self, found: Array, expected: Array) -> float:
        dtype = DType.of(expected)
        if dtype.is_float or expected.dtype.kind == "c":
            return self._number_error(found, expected)
        differing = int(np.count_nonzero(found != expected))
        if differing and self.is_quantized and dtype.is_integer:
            is_near = dtype.itemsize <= 2 and np.abs(found.astype(int) - expected.astype(int)).max() == 1
            # A number that lies between two steps may be rounded to either.
            return (differing - 1) / expected.size if is_near else self._number_error(found, expected)
        return differing / expected.size

    def _number_error(self, found: Array, expected: Array) -> float:
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        found, expected = found.astype(wide), expected.astype(wide)
        sizes = np.abs(expected)
        scale = max(_root_mean_square(sizes[sizes < _GREATEST_SCALE]), _LEAST_SCALE)
        is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        errors = np.where(is_same, 0, np.abs(found - expected) / (sizes + scale))
        if not np.isfinite(errors).all():
            return math.inf
        return _root_mean_square(errors) if self.is_coarse else float(errors.max())


def tolerance_for(program: KernelGraph, target: Target) -> Tolerance:
    """That of the coarsest arithmetic that a program may use on a target."""
    nodes = [node for segment in program.segments for node in segment.nodes]
    types = {buffer.dtype for node in nodes for buffer in node.buffers}
    rounds = any(isinstance(node.kernel, QuantizedMatMul) and node.kernel.rounds_left for node in nodes)
    stored = {buffer.dtype for node in nodes for buffer in node.written}
    if not any(dtype.is_float for dtype in types):
        # What the host computes may still be rounded.
        return Tolerance(1e-6)
    if rounds or stored & {DType.int8, DType.uint8, DType.int16, DType.uint16}:
        return Tolerance(3e-2, is_coarse=True, is_quantized=True)
    if DType.bfloat16 in types or BFLOAT16 in target.features:
        return Tolerance(3e-2, is_coarse=True)
    if DType.float16 in types or (DType.float32 in types and {FLOAT16, "tf32"} & {*target.features}):
        return Tolerance(1e-2, is_coarse=True)
    return Tolerance(1e-3 if DType.float32 in types else 1e-6)


def _root_mean_square(values: Array) -> float:
    return float(np.linalg.norm(values)) / math.sqrt(max(values.size, 1))
