"""The one-node models that transformers.js keeps as bytes in its source, and runs for top k, resizing and the like."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ostinato._dtypes import Array
from ostinato._errors import NoSuchFile
from ostinato._web.reduced import Source

_REGISTRY = Path("node_modules/@huggingface/transformers/src/ops/registry.js")
_MODEL = re.compile(r"this\._(\w+) = wrap\(\s*\[([\d\s,]+)\]")


def _ones(*shape: int) -> Array:
    return np.ones(shape, np.float32)


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


# Some declare no rank, or take axes as an input. These cover the calls that the library's own code makes.
_EXAMPLES: Mapping[str, list[dict[str, Array]]] = {
    "top_k": [{"x": _ones(*[3] * rank), "k": _integers(2)} for rank in (1, 2, 3)],
    "matmul": [{"a": _ones(2, 3), "b": _ones(3, 4)}],
    "rfft": [{"x": _ones(2, 6, 1), "a": np.array(1, np.int64)}],
    "stft": [{"s": _ones(2, 16, 1), "j": np.array(4, np.int64), "w": _ones(8), "l": np.array(8, np.int64)}],
    "slice": [
        {"x": _ones(2, 3, 4, 5)}
        | {"s": _integers(0, 0), "e": _integers(2, 2), "a": _integers(2, 3), "t": _integers(1, 1)}
    ],
}


def embedded_models(folder: Path, provider: str) -> list[Source]:
    """Those of the copy that a program in this folder would import."""
    found = next((path for parent in (folder, *folder.parents) if (path := parent / _REGISTRY).is_file()), None)
    if not (models := found and _MODEL.findall(found.read_text("utf-8"))):
        raise NoSuchFile(
            f"--transformers-js finds no models in {found or folder / _REGISTRY}. Export from your project's folder, "
            "after `npm install @huggingface/transformers@4.3`."
        )
    return [
        Source(
            f"transformers.js {name}", bytes(map(int, re.findall(r"\d+", text))), [provider], _EXAMPLES.get(name, ())
        )
        for name, text in models
    ]
