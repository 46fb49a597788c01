"""A model's settings, before it is opened."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath
from typing import Any

from ostinato._api.options import as_text
from ostinato._api.providers import PROVIDERS, Request
from ostinato._dataclasses import dataclass
from ostinato._generation.errors import InvalidArgument, Unsupported, refusal
from ostinato._generation.folders import merged, parse_object, read_folder
from ostinato._generation.options import SearchOptions, SpeculativeOptions

_OTHER_PARTS = {
    "model.vision": "images",
    "model.speech": "audio",
    "model.encoder": "encoders",
    "model.embedding": "separate embedding models",
    "model.draft": "draft models",
    "model.decoder.pipeline": "pipelines of models",
    "model.decoder.inputs.block_table": "paged attention",
}
_DEVICES = {"nvtensorrtrtx": "cuda"}
# The length up to which these types of model use LongRoPE's short factors.
_SHORT_ROPE = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
# Of a context or a vocabulary. Lengths are compared in float32, which is exact this far.
_MOST_SIZE = 2**24
_MOST_THREADS = 1024
_FILTER = refusal("A filter of hardware", "choice of it but the provider option device_id")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Architecture:
    """`caches` and `states` pair the patterns of inputs' and outputs' names. Caches grow, and states do not.

    `heads` and `head_width` are for a file that leaves those sizes of its caches free.
    """

    file: Path
    context: int
    vocabulary: int
    heads: int
    head_width: int
    rescaled_after: int
    tokens: str
    mask: str
    positions: str
    logits: str
    caches: tuple[tuple[str, str], ...]
    states: tuple[tuple[str, str], ...]


class Config:
    """The settings in a folder from onnxruntime-genai's builder, or from Optimum."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder, self._settings = read_folder(path)
        self._providers: dict[str, dict[str, str]] | None = None

    def overlay(self, json: str) -> None:
        """Replaces the settings that a JSON object has, by their places in genai_config.json."""
        self._settings = merged(self._settings, parse_object(json, "the overlay"))

    def clear_providers(self) -> None:
        """The model then runs on the CPU, unless one is appended."""
        self._providers = {}

    def append_provider(self, provider: str) -> None:
        self._providers = self._listed_providers()
        self._providers.setdefault(_provider_named(provider), {})

    def set_provider_option(self, provider: str, name: str, value: str) -> None:
        self._providers = self._listed_providers()
        self._providers.setdefault(_provider_named(provider), {}).update(as_text({name: value}))

    add_model_data = remove_model_data = refusal("Config.add_model_data", "models in memory")
    set_decoder_provider_options_hardware_device_id = clear_decoder_provider_options_hardware_device_id = _FILTER
    set_decoder_provider_options_hardware_device_type = clear_decoder_provider_options_hardware_device_type = _FILTER
    set_decoder_provider_options_hardware_vendor_id = clear_decoder_provider_options_hardware_vendor_id = _FILTER
    from_package_ep = staticmethod(refusal("Config.from_package_ep", "model packages"))

    def _requests(self) -> list[Request]:
        """With none, the best device is taken."""
        requests = list(self._listed_providers().items())
        return requests if requests or self._providers is None else [(PROVIDERS["cpu"], {})]

    def _listed_providers(self) -> dict[str, dict[str, str]]:
        if self._providers is not None:
            return self._providers
        entries = self._setting("model.decoder.session_options.provider_options", list, [])
        if not all(isinstance(entry, dict) and all(isinstance(x, dict) for x in entry.values()) for entry in entries):
            raise InvalidArgument(f'provider_options in {self._folder} must be a list such as [{{"cuda": {{}}}}].')
        listed = {_provider_named(name): as_text(options) for entry in entries for name, options in entry.items()}
        if any("user_compute_stream" in options for options in listed.values()):
            raise InvalidArgument(
                f"the settings of {self._folder} have user_compute_stream, but an address cannot come from a file. "
                "Remove it, and call set_provider_option."
            )
        return listed

    def _threads(self) -> int:
        return self._number("model.decoder.session_options.intra_op_num_threads", 0, _MOST_THREADS, 0)

    def _filename(self) -> str:
        name = self._setting("model.decoder.filename", str)
        # Windows' rules know both separators and drives.
        if PureWindowsPath(name).anchor or os.pardir in PureWindowsPath(name).parts:
            raise InvalidArgument(f"the model {name!r} lies outside its folder, {self._folder}. Move it there.")
        return name

    def _architecture(self) -> Architecture:
        for place, subject in _OTHER_PARTS.items():
            if self._setting(place, object, None):
                raise Unsupported(f"{self._folder} has {place}, but ostinato.genai has no {subject}.")

        def name(side: str, key: str, default: str = "") -> str:
            return self._setting(f"model.decoder.{side}.{key}", str, default or key)

        def pairs(past: str, *kinds: str) -> tuple[tuple[str, str], ...]:
            inputs = (name("inputs", f"past_{kind}_names", f"{past}.%d.{kind}") for kind in kinds)
            return tuple(
                zip(inputs, (name("outputs", f"present_{kind}_names", f"present.%d.{kind}") for kind in kinds))
            )

        context = self._context()
        return Architecture(
            file=self._folder / self._filename(),
            context=context,
            vocabulary=self._number("model.vocab_size", 1, _MOST_SIZE),
            heads=self._number("model.decoder.num_key_value_heads", 0, _MOST_SIZE, 0),
            head_width=self._number("model.decoder.head_size", 0, _MOST_SIZE, 0),
            rescaled_after=_SHORT_ROPE.get(self._setting("model.type", str, ""), context),
            tokens=name("inputs", "input_ids"),
            mask=name("inputs", "attention_mask"),
            positions=name("inputs", "position_ids"),
            logits=name("outputs", "logits"),
            caches=pairs("past_key_values", "key", "value"),
            states=pairs("past", "conv", "recurrent"),
        )

    def _search(self) -> SearchOptions:
        given = self._setting("search", dict, {})
        options = SearchOptions().updated({name: value for name, value in given.items() if value is not None})
        return options.updated({"max_length": options.max_length or self._context()})

    def _speculation(self) -> SpeculativeOptions:
        return SpeculativeOptions().updated(self._setting("speculative", dict, {}))

    def _end_tokens(self) -> tuple[int, ...]:
        given = self._setting("model.eos_token_id", object, [])
        tokens = given if isinstance(given, list) else [given]
        if not all(type(each) is int and abs(each) < _MOST_SIZE for each in tokens):
            raise InvalidArgument(
                f"eos_token_id in {self._folder} is {given!r}, but must be a token or a list of them."
            )
        return tuple(tokens)

    def _pad_token(self) -> int:
        return self._number("model.pad_token_id", -_MOST_SIZE, _MOST_SIZE, (*self._end_tokens(), 0)[0])

    def _context(self) -> int:
        return self._number("model.context_length", 1, _MOST_SIZE)

    def _number(self, place: str, least: int, most: int, default: Any = _REQUIRED) -> int:
        if not least <= (number := self._setting(place, int, default)) <= most:
            raise InvalidArgument(f"{place} in {self._folder} is {number}, but must be from {least} to {most}.")
        return number

    def _setting(self, place: str, kind: type, default: Any = _REQUIRED) -> Any:
        value: Any = self._settings
        for key in place.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is None and default is not _REQUIRED:
            return default
        if not isinstance(value, kind):
            found = "missing" if value is None else repr(value)
            raise InvalidArgument(f"the setting {place} of {self._folder} is {found}, but must be {kind.__name__}.")
        return value


def _provider_named(name: str) -> str:
    """A name that is not known stays, and opening it gives the usual warning."""
    short = name.lower().removesuffix("executionprovider")
    return PROVIDERS.get(_DEVICES.get(short, short), name)
