"""Reads a precompiled engine."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidGraph, NoSuchFile
from ostinato._onnx.files import OpenFile, naming
from ostinato._onnx.model import Model
from ostinato._plan.plan import Target
from ostinato._plan.schema import decode_targets
from ostinato._plan.signature import Signature
from ostinato._storage.bundle import Bundle, programs, weight_keys, within
from ostinato._storage.container import (
    Blobs,
    checksum_of,
    malformed_as_invalid,
    stated_checksum,
    stated_version,
    unpack,
)
from ostinato._storage.context import Context, partition_name
from ostinato._storage.fingerprints import WatchedFile
from ostinato._storage.signature import fixed, signature_from_blob
from ostinato._storage.source import ModelFiles, Source, parse
from ostinato._storage.trust import refuse_native_code


@dataclass(frozen=True)
class EngineContents:
    """One target's part of an engine. `file` is the one that its weights are mapped from, if that is a user's."""

    signature: Signature
    target: Target
    bundle: Bundle
    source: Source | None
    file: WatchedFile | None


def read_engine(
    context: Context, files: ModelFiles, choose: Callable[[tuple[Target, ...]], Target], trusted: bool
) -> EngineContents:
    with naming(files.name):
        if not trusted:
            refuse_native_code(context.targets)
        blobs, version, watched = _contents(context, files)
        with malformed_as_invalid():
            signature = _signature(context, signature_from_blob(blobs["signature"], version), files.dimensions)
            targets = decode_targets(json.loads(bytes(blobs["targets"])), version)
            # The model's claim may be false. A device is given only the code that is listed here under its own name.
            if not trusted:
                refuse_native_code(target.device for target in targets)
            target = choose(targets)
            bundle = Bundle.from_blobs(within(blobs, str(target)), version)
            _require_complete(bundle)
    source = _KeptSource(files.name, kept, watched) if (kept := within(blobs, "source")) else None
    return EngineContents(signature, target, bundle, source, watched)


def kept_model(context: Context, files: ModelFiles) -> Model | None:
    """The source that an engine keeps, if it does. None of the engine's code is loaded."""
    with naming(files.name):
        blobs, _, watched = _contents(context, files)
    return _KeptSource(files.name, kept, watched).read() if (kept := within(blobs, "source")) else None


def engine_file(context: Context, files: ModelFiles) -> OpenFile:
    try:
        return files.folder.open(context.location, "the engine file")
    except NoSuchFile as error:
        raise InvalidGraph(f"{error} Copy it along with the model.") from None


def _contents(context: Context, files: ModelFiles) -> tuple[Blobs, int, WatchedFile | None]:
    if context.embedded:
        data = context.payload
        # The payload is a view of the mapped model, so it shows what is written there later.
        watched = WatchedFile(files.file, lambda _: checksum_of(data), stated_checksum(data)) if files.file else None
        blobs = unpack(data)
    else:
        file = engine_file(context, files)
        data = file.data
        watched = WatchedFile(file, checksum_of, stated_checksum(data))
        with naming(f"its engine file {file.path}"):
            blobs = unpack(data)
    if context.partition != partition_name(stated_checksum(data)):
        engine = watched.file.path if watched and not context.embedded else "inside it"
        raise InvalidGraph(f"the engine {engine} was written for another model. Copy both files, or compile again.")
    return blobs, stated_version(data), watched


def _signature(context: Context, stored: Signature, dimensions: Mapping[str, int]) -> Signature:
    """Metadata is the EPContext model's, where ONNX's tools can edit it."""
    names = tuple(tuple(each.name for each in side) for side in (stored.inputs, stored.outputs))
    if names != (context.inputs, context.outputs):
        raise InvalidGraph("it was altered: its inputs and outputs are not those of its engine. Compile it again.")
    inputs, outputs = fixed(stored.inputs, dimensions), fixed(stored.outputs, dimensions)
    return replace(stored, inputs=inputs, outputs=outputs, metadata=context.metadata)


def _require_complete(bundle: Bundle) -> None:
    missing = {program.key for program in programs(bundle.every_plan)} - bundle.binaries.keys()
    missing |= set(weight_keys(bundle.every_plan)) - bundle.weights.keys()
    if missing or not bundle.plans:
        raise ValueError("a Plan, a weight or a binary is missing")


@dataclass(frozen=True)
class _KeptSource:
    name: str
    blobs: Blobs
    engine: WatchedFile | None

    def read(self) -> Model:
        self.finish_reading()
        with naming(self.name), malformed_as_invalid():
            model, dimensions = self.blobs["model"], json.loads(bytes(self.blobs["dimensions"]))
        return parse(model, self.name, lambda location: self.blobs[f"external/{location}"], dimensions)

    def finish_reading(self) -> None:
        if self.engine:
            self.engine.require_unchanged()
