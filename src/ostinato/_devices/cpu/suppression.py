"""Non-maximum suppression in native code, for the host of any device. `suppression.ll` has that code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from ostinato._devices.cpu.routines import Routines
from ostinato._devices.device import address_of
from ostinato._dtypes import Array

_TABLE_ROWS, _TABLE_PADDING = 5, 8


def suppress(boxes: Array, scores: Array, limit: int, allowed: float, floor: float | None, centred: int) -> Array:
    """The image, class and number of each box that is kept. There is at least one score, and the limit is positive."""
    boxes, scores = np.ascontiguousarray(boxes, np.float32), np.ascontiguousarray(scores, np.float32)
    images, classes, count = scores.shape
    if boxes.shape != (images, count, 4):
        raise ValueError(f"the boxes have shape {boxes.shape}, but the scores have {scores.shape}")
    limit = min(limit, count)
    heap, table = np.empty(count + 1, np.int64), np.empty((_TABLE_ROWS, limit + _TABLE_PADDING), np.float32)
    result = np.empty((images * classes * limit, 3), np.int64)
    settings = images, classes, count, limit, allowed, floor or 0.0, floor is not None, centred
    found = _code()(address_of(boxes), address_of(scores), *settings, *map(address_of, (heap, table, result)))
    return result[:found]


@cache
def _code() -> Callable[..., int]:
    routines = Routines(Path(__file__).with_suffix(".ll").read_text(), ["suppress"], {})
    address, whole, real = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
    parameters = *[address] * 2, *[whole] * 4, *[real] * 2, *[whole] * 2, *[address] * 3
    return ctypes.CFUNCTYPE(whole, *parameters)(routines["suppress"])
