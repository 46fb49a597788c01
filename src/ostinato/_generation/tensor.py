"""onnxruntime-genai's wrapper of an array."""

from __future__ import annotations

from typing import Any

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.errors import InvalidArgument, refusal


class Tensor:
    def __init__(self, array: Any) -> None:
        self._array = np.array(array)

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    data, type = (refusal(f"Tensor.{name}", "view of a tensor but as_numpy") for name in ("data", "type"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)


def token_array(tokens: Any) -> Array:
    try:
        array = np.asarray(tokens)
    except ValueError:
        raise InvalidArgument(
            "the rows of tokens differ in length. Pad them, as Tokenizer.encode_batch does."
        ) from None
    if array.size and array.dtype.kind not in "iuf":
        raise InvalidArgument(f"tokens are integers, and not {array.dtype}. Encode a text with Tokenizer.encode.")
    return array.astype(np.int64)
