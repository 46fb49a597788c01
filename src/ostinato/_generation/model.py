"""A decoder, opened on a device."""

from __future__ import annotations

import copy
import os
from contextlib import suppress

from ostinato._api.providers import open_provider
from ostinato._generation.config import Config
from ostinato._generation.decoder import Decoder
from ostinato._generation.errors import as_runtime_errors, refusal
from ostinato._generation.programs import Programs

_DEVICE_TYPES = {"cpu": "CPU", "cuda": "CUDA", "webgpu": "WebGPU"}


class Model:
    """Any number of generators may use it at once, from any threads."""

    @as_runtime_errors()
    def __init__(self, source: Config | str | os.PathLike[str]) -> None:
        # A Config's settings are replaced and never edited, so later changes to it do not reach this copy.
        config = self._config = copy.copy(source) if isinstance(source, Config) else Config(source)
        self._architecture, self._ends, self._pad = config._architecture(), config._end_tokens(), config._pad_token()
        self._programs = Programs(self._architecture, open_provider(config._requests(), config._threads()).device)
        # The decoder of the last generator to be dropped, whose caches and records the next one takes over.
        self._idle: list[Decoder] = []

    @property
    def type(self) -> str:
        return self._config._setting("model.type", str, "")

    @property
    def device_type(self) -> str:
        return _DEVICE_TYPES[self._programs.device.description.target.device]

    create_multimodal_processor = refusal("Model.create_multimodal_processor", "images or audio")
    create_streaming_processor = refusal("Model.create_streaming_processor", "audio")

    def _acquire(self, rows: int) -> Decoder:
        with suppress(IndexError):
            (decoder := self._idle.pop()).lane.wait()
            if decoder.rows == rows:
                decoder.caches.clear()
                return decoder
        return Decoder(self._programs, rows)

    def _release(self, decoder: Decoder) -> None:
        self._idle[:] = [decoder]
