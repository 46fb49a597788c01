"""The metadata that an installed onnxruntime would have."""

from __future__ import annotations

import os
from importlib.metadata import Distribution
from pathlib import Path

from ostinato._api.environment import get_version_string
from ostinato._api.providers import get_device


class _StandIn(Distribution):
    def __init__(self, name: str, version: str, package: str) -> None:
        summary = f"Ostinato, standing in for {package}"
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n",
            "top_level.txt": f"{package}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[2] / path


def distributions(name: str) -> list[Distribution]:
    """Programs take onnxruntime-gpu as a sign that CUDA works, so it is there only if CUDA does."""
    if name == "onnxruntime-genai":
        from ostinato import genai

        return [_StandIn(name, genai.__version__, "onnxruntime_genai")]
    is_there = name == "onnxruntime" or get_device() == "GPU"
    return [_StandIn(name, get_version_string(), "onnxruntime")] if is_there else []
