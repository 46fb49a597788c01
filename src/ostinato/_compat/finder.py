"""Answers imports of onnxruntime, and questions about its distribution.

A new process loads this file alone, by its path, so it imports nothing of Ostinato's until it is asked.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

NATIVE = "onnxruntime.capi.onnxruntime_pybind11_state"
_CAPI = (NATIVE, "onnxruntime.capi._pybind_state", "onnxruntime.capi.onnxruntime_inference_collection")
GENAI, GENAI_VARIABLE = "onnxruntime_genai", "OSTINATO_GENAI"
_ALIASES = {
    GENAI: "ostinato.genai",
    "onnxruntime": "ostinato",
    "onnxruntime.backend": "ostinato.backend",
    "onnxruntime.backend.backend": "ostinato.backend",
    **dict.fromkeys(_CAPI, "ostinato._compat.capi"),
    # `from onnxruntime import tools` looks under the package's own name.
    **{f"ostinato.{name}": f"onnxruntime.{name}" for name in ("datasets", "quantization", "tools", "transformers")},
}
_TYPE_HELPER = "onnxruntime.transformers.io_binding_helper"


def add_finder() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def real_spec(name: str) -> ModuleSpec | None:
    """Where the real package, if it is installed, has a module. Nothing is imported."""
    parent = name.rpartition(".")[0]
    if not parent:
        return PathFinder.find_spec(name)
    package = real_spec(parent)
    return package and PathFinder.find_spec(name, list(package.submodule_search_locations or ()))


class _Alias:
    """A loader that puts another module in the place of the one that it was given."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ALIASES[module.__name__])
        # Programs name the exceptions in full after a plain `import onnxruntime`.
        for name in _CAPI if module.__name__ == "onnxruntime" else ():
            importlib.import_module(name)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == GENAI and not _stands_in_for_genai():
            return None
        if (name not in _ALIASES and not name.startswith("onnxruntime.")) or not _has_ostinato():
            return None
        if name in _ALIASES:
            return ModuleSpec(name, _Alias(), is_package=name == "onnxruntime")  # type: ignore[arg-type]
        if real := real_spec(name):
            return real
        if name == _TYPE_HELPER:
            return PathFinder.find_spec(name, [os.path.dirname(__file__)])
        if name in ("onnxruntime.capi", "onnxruntime.transformers"):
            return ModuleSpec(name, None, is_package=True)
        if name.partition(".")[2].startswith(("quantization", "tools", "transformers")):
            message = f"{name} is one of onnxruntime's model tools, which Ostinato leaves to it. Install onnxruntime."
            raise ModuleNotFoundError(message, name=name)
        return None

    def find_distributions(self, context: Any) -> Iterator[Any]:
        """Adds to the usual search alone. An installer that names a folder is told what is really there."""
        name = (context.name or "onnxruntime").lower().replace("_", "-")
        is_known = name in ("onnxruntime", "onnxruntime-gpu") or (
            name == "onnxruntime-genai" and _stands_in_for_genai()
        )
        if is_known and context.path is sys.path and _has_ostinato():
            from ostinato._compat.distribution import distributions

            yield from distributions(name)


def _stands_in_for_genai() -> bool:
    return os.environ.get(GENAI_VARIABLE) == "1"


def _has_ostinato() -> bool:
    """A process in another environment may inherit the finder."""
    return "ostinato" in sys.modules or importlib.util.find_spec("ostinato") is not None
