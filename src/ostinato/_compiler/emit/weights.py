"""Packs weights and names them by their contents, so that Plans and targets that pack one the same way share it."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import NamedTuple

import numpy as np

from ostinato._dtypes import Array
from ostinato._ir.kernel import Buffer
from ostinato._parallel import parallel_map

# For a smaller weight, threads would spend their time passing the GIL.
_WORTH_A_THREAD = 1 << 20
_HASHED_AT_ONCE = 16 << 20
# WebAssembly has no SHA instructions, and there BLAKE2 takes a third of the time.
_hash = hashlib.blake2b if sys.platform == "emscripten" else hashlib.sha256


class Weight(NamedTuple):
    """A constant buffer, and how a kernel wants it packed, if at all."""

    buffer: Buffer
    pack: Callable[[Array], Array] | None = None


def store_weights(
    weights: Iterable[Weight], contents: Mapping[Buffer, Array], store: MutableMapping[str, Array]
) -> dict[Weight, str]:
    """Adds their bytes to the store, and returns their keys."""

    def stored(weight: Weight) -> str:
        array = contents[weight.buffer]
        raw = np.ascontiguousarray(weight.pack(array) if weight.pack else array).reshape(-1).view(np.uint8)
        store.setdefault(key := _key(raw), raw)
        return key

    sizes = {weight: contents[weight.buffer].nbytes for weight in weights}
    large = sorted((weight for weight in sizes if sizes[weight] >= _WORTH_A_THREAD), key=lambda each: -sizes[each])
    keys = dict(zip(large, parallel_map(stored, large)))
    return {weight: keys.get(weight) or stored(weight) for weight in sizes}


def _key(raw: Array) -> str:
    if raw.size <= _HASHED_AT_ONCE:
        return _hash(raw.data).hexdigest()[:32]
    parts = [raw[start : start + _HASHED_AT_ONCE] for start in range(0, raw.size, _HASHED_AT_ONCE)]
    # Another function joins the parts' digests, or a small weight could be made to have this one's key.
    digests = parallel_map(lambda part: _hash(part.data).digest(), parts)
    return hashlib.sha512(b"".join(digests)).hexdigest()[:32]
