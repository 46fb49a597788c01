"""The model that Plans are compiled from."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument
from ostinato._lazy import cached_property
from ostinato._onnx.files import IN_MEMORY, Folder, OpenFile, naming, open_file
from ostinato._onnx.foreign import foreign_kind
from ostinato._onnx.model import Model
from ostinato._storage.cache import Cache, key_of
from ostinato._storage.container import Blobs, to_json
from ostinato._storage.context import Context, find_context, refuse_contexts
from ostinato._storage.fingerprints import WatchedFile, checksum, digest
from ostinato._storage.initializers import Initializers
from ostinato._storage.signature import fixed


class Source(Protocol):
    def read(self) -> Model: ...

    def finish_reading(self) -> None:
        """Raises if what was read cannot be trusted, because a file changed meanwhile."""


class CachedSource(Source, Protocol):
    @property
    def identity(self) -> str | None:
        """A key for all the contents, or None if the cache must not have them."""


class ModelFiles:
    """A model and its external data, held open from the start, so that later Plans come from the same contents."""

    def __init__(
        self,
        model: Path | bytes,
        dimensions: Mapping[str, int],
        cache: Cache,
        folder: Path | None,
        initializers: Initializers | None = None,
    ) -> None:
        self.initializers = initializers or Initializers()
        self.file = open_file(model, "the model") if isinstance(model, Path) else None
        self._bytes = memoryview(b"" if isinstance(model, Path) else model)
        self.name = str(model) if self.file else IN_MEMORY
        self.folder = Folder(model.parent, model) if isinstance(model, Path) else Folder(folder)
        self.dimensions = dict(sorted(dimensions.items()))
        self._cache = cache
        self._model: Model | None = None
        self._watched: dict[OpenFile, WatchedFile] = {}
        # What was learned from the files, and is cached once they prove not to have changed meanwhile.
        self._facts: dict[str, Blobs] = {}
        self._was_read = False

    @property
    def data(self) -> memoryview:
        return self.file.data if self.file else self._bytes

    def context(self) -> Context | None:
        with naming(self.name):
            return find_context(self.data)

    @cached_property
    def identity(self) -> str | None:
        """A key for all the contents, or None if the cache must not have them.

        A model that is given as bytes, or a weight that replaces its own, may have been decrypted so as to stay off the
        disk.
        """
        if self.file is None or self.initializers or not self._cache.is_on:
            return None
        self._watch_model()
        main = self._digest(self.file)
        # The cache remembers which files a model names, to save parsing it.
        if entry := self._cache.get(key := key_of("locations", main)):
            with naming(self.name):
                for location in json.loads(bytes(entry["locations"])):
                    self._open(location)
        else:
            self.read()
            self._facts[key] = {"locations": to_json(list(self.folder.files))}
        return key_of(main, list(map(self._digest, self.folder.files.values())), self.dimensions)

    def read(self) -> Model:
        for watched in self._watched.values():
            watched.require_unchanged()
        if self._model is None:
            self._watch_model()
            self._was_read = True
            model = parse(self.data, self.name, self._open, self.dimensions, self.initializers.arrays)
            if unknown := sorted(self.initializers.required - model.graph.weights.keys()):
                raise InvalidArgument(f"add_external_initializers names {unknown}, which {self.name} does not have.")
            self._model = model
        return self._model

    def finish_reading(self) -> None:
        self._model = None
        for watched in self._watched.values():
            watched.require_unchanged(trusts_stamp=not self._was_read)
            watched.file.unmap()
        self._was_read = False
        while self._facts:
            self._cache.add(*self._facts.popitem())

    def blobs(self) -> Blobs:
        """For an engine that keeps its source."""
        self.initializers.refuse("an engine's kept source would not have them. Leave keep_source out.")
        self._was_read = True
        external = {f"external/{location}": file.data for location, file in self.folder.files.items()}
        return {"model": self.data, "dimensions": to_json(self.dimensions), **external}

    def refuse_to_replace(self, path: Path, writer: str) -> None:
        """Raises if the path leads to one of the files that were read."""
        for file in filter(None, [self.file, *self.folder.files.values()]):
            if os.path.exists(path) and os.path.samestat(path.stat(), file.status):
                raise InvalidArgument(f"{writer} would replace {path}, which {self.name} needs. Name another file.")

    def _watch_model(self) -> None:
        if foreign_kind(self.data):
            # Reject the file now, and not after a long hash.
            parse(self.data, self.name, self._open, self.dimensions)
        if self.file:
            self._watch(self.file)

    def _open(self, location: str) -> memoryview:
        return self._watch(self.folder.open(location)).file.data

    def _watch(self, file: OpenFile) -> WatchedFile:
        if file not in self._watched:
            self._watched[file] = WatchedFile(file, checksum)
        return self._watched[file]

    def _digest(self, file: OpenFile) -> str:
        """A digest is slow, so the cache remembers that of a large file, keyed by its stamp and its checksum."""
        if not file.is_mapped:
            return digest(file.data)
        key = key_of("digest", str(file.path.absolute()), file.stamp, self._watch(file).fingerprint)
        if not (entry := self._cache.get(key)):
            entry = self._facts[key] = {"digest": memoryview(bytes.fromhex(digest(file.data)))}
            self._was_read = True
        return entry["digest"].hex()


def parse(
    data: memoryview,
    name: str,
    external: Callable[[str], memoryview],
    dimensions: Mapping[str, int],
    replacements: Mapping[str, Array] | None = None,
) -> Model:
    from ostinato._onnx.reader import parse_model

    model = parse_model(data, name, external, replacements)
    with naming(name):
        refuse_contexts(model.graph)
    graph = model.graph
    return replace(
        model, graph=replace(graph, inputs=fixed(graph.inputs, dimensions), outputs=fixed(graph.outputs, dimensions))
    )
