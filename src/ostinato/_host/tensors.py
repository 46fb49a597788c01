"""Moving the elements that kernels cannot hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ostinato._dtypes import Array
from ostinato._host.registry import hosted


@hosted
def identity(*values: Any) -> tuple[Any, ...]:
    return values


@hosted
def strings(*, strings: Sequence[str], shape: Sequence[int]) -> Array:
    return np.array(strings, object).reshape(shape)
