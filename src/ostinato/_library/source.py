"""The model that Plans are compiled from."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from ostinato._library.context import Context, find_context, refuse_contexts
from ostinato._library.fingerprints import Watched, digest, digested
from ostinato._library.signature import fixed
from ostinato._model.files import IN_MEMORY, Folder, naming, open_file
from ostinato._model.foreign import foreign_kind
from ostinato._model.model import Model
from ostinato._plan.cache import Cache, key_of
from ostinato._plan.container import Blobs, to_json


class Source(Protocol):
    def read(self) -> Model: ...

    def finish_reading(self) -> None:
        """Raises if what was read cannot be trusted, because a file changed meanwhile."""


class ModelFiles:
    """A model and its external data, held open from the start, so that later Plans come from the same contents."""

    def __init__(self, model: Path | bytes, dimensions: Mapping[str, int], cache: Cache, folder: Path | None) -> None:
        self.file = open_file(model, "the model") if isinstance(model, Path) else None
        self._bytes = memoryview(b"" if isinstance(model, Path) else model)
        self.name = str(model) if self.file else IN_MEMORY
        self.folder = Folder(model.parent, model) if isinstance(model, Path) else Folder(folder)
        self.dimensions = dict(sorted(dimensions.items()))
        self._cache = cache
        self._model: Model | None = None
        self._main: Watched | None = None
        self._external: dict[str, Watched] = {}

    @property
    def data(self) -> memoryview:
        return self.file.data if self.file else self._bytes

    def context(self) -> Context | None:
        with naming(self.name):
            return find_context(self.data)

    @cached_property
    def identity(self) -> str:
        """A key for all the contents. The cache remembers which files a model names, to save parsing it."""
        if foreign_kind(self.data):
            # To be refused now, and not after a long hash.
            self.read()
        self._main = digested(self.file, self._cache) if self.file else None
        main = self._main.fingerprint if self._main else digest(self._bytes)
        key = key_of("locations", main)
        if entry := self._cache.get(key):
            with naming(self.name):
                for location in json.loads(bytes(entry["locations"])):
                    self._open(location)
        else:
            self.read()
            self._cache.put(key, {"locations": to_json(list(self._external))}, self._require_unchanged)
        return key_of(main, [each.fingerprint for each in self._external.values()], self.dimensions)

    def read(self) -> Model:
        self._require_unchanged()
        if self._model is None:
            self._model = parse(self.data, self.name, lambda location: self._open(location).file.data, self.dimensions)
        return self._model

    def finish_reading(self) -> None:
        self._require_unchanged()
        self._model = None
        for watched in self._watched():
            watched.file.unmap()

    def blobs(self) -> Blobs:
        """For an engine that keeps its source."""
        external = {f"external/{location}": each.file.data for location, each in self._external.items()}
        return {"model": self.data, "dimensions": to_json(self.dimensions), **external}

    def _open(self, location: str) -> Watched:
        if location not in self._external:
            self._external[location] = digested(self.folder.open(location), self._cache)
        return self._external[location]

    def _watched(self) -> list[Watched]:
        return [*filter(None, [self._main]), *self._external.values()]

    def _require_unchanged(self) -> None:
        for watched in self._watched():
            watched.require_unchanged()


def parse(data: memoryview, name: str, external: Callable[[str], memoryview], dimensions: Mapping[str, int]) -> Model:
    from ostinato._model.reader import parse_model

    model = parse_model(data, name, external)
    with naming(name):
        refuse_contexts(model.graph)
    graph = model.graph
    return replace(
        model, graph=replace(graph, inputs=fixed(graph.inputs, dimensions), outputs=fixed(graph.outputs, dimensions))
    )
