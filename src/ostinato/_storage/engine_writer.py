"""Writes a precompiled engine with its EPContext model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ostinato._dataclasses import dataclass
from ostinato._errors import Fail
from ostinato._plan.plan import Target
from ostinato._plan.schema import FORMAT_VERSION
from ostinato._plan.signature import Signature
from ostinato._storage.atomic import write_atomically, write_with_companion
from ostinato._storage.container import stated_checksum, to_json
from ostinato._storage.context import COMPATIBILITY, SOURCE, partition_name
from ostinato._storage.context_writer import context_model


@dataclass(frozen=True)
class Engine:
    """`providers` gives the name of each target's provider."""

    signature: Signature
    providers: Mapping[Target, str]
    container: Sequence[memoryview]
    origin: str

    def model(self, location: str | None) -> list[memoryview]:
        """The EPContext model, with the container inside it or at a location relative to it."""
        attributes: dict[str, int | str] = {
            "embed_mode": int(location is None),
            "main_context": 1,
            "partition_name": partition_name(stated_checksum(self.container[0])),
            "hardware_architecture": ",".join(map(str, self.providers)),
            "ep_sdk_version": _release(),
            "onnx_model_filename": self.origin,
        }
        compatibility = {COMPATIBILITY + name: self._compatibility(name) for name in self.providers.values()}
        signature = replace(self.signature, metadata={**self.signature.metadata, **compatibility})
        return context_model(signature, attributes, [memoryview(os.fsencode(location))] if location else self.container)

    def write(self, model: Path, container: Path | None) -> None:
        try:
            if container:
                write_with_companion(model, self.model, container, self.container)
            else:
                write_atomically(model, self.model(None))
        except OSError as error:
            raise Fail(f"cannot write the engine {error.filename}: {error.strerror}.") from None

    def _compatibility(self, provider: str) -> str:
        targets = [str(target) for target, name in self.providers.items() if name == provider]
        return str(to_json({"format": FORMAT_VERSION, "targets": targets}), "ascii")


def container_path(model: Path, providers: Sequence[str]) -> Path:
    """`model_ctx.onnx` has its engine in `model_<provider>.bin`."""
    provider = providers[0] if len(set(providers)) == 1 else SOURCE
    return model.with_name(f"{model.stem.removesuffix('_ctx')}_{provider}.bin")


def _release() -> str:
    from importlib import metadata

    try:
        return metadata.version("ostinato")
    except metadata.PackageNotFoundError:
        return "unknown"
