"""Between text and tokens, by Hugging Face's `tokenizers`."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.config import Config
from ostinato._generation.errors import InvalidArgument, NoSuchFile, Unsupported
from ostinato._generation.folders import TOKENIZER, parse_json, read_json, read_template
from ostinato._generation.model import Model
from ostinato._generation.templates import render
from ostinato._generation.tensor import Tensor, token_array

_SWITCHES = {"true": True, "1": True, "false": False, "0": False}


class Tokenizer:
    def __init__(self, source: Model | Config | str | os.PathLike[str]) -> None:
        if not all(map(importlib.util.find_spec, ("tokenizers", "jinja2"))):
            raise Unsupported("tokenising needs the `genai` extra. Run `pip install tokenizers jinja2`.")
        import tokenizers

        source = source._config if isinstance(source, Model) else source
        self._config = source if isinstance(source, Config) else Config(source)
        self._folder = self._config._folder
        if not (file := self._folder / TOKENIZER).is_file():
            raise NoSuchFile(f"there is no {file}. Save one there, with transformers' AutoTokenizer.save_pretrained.")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
        except Exception as error:
            # The library raises no class of its own.
            raise InvalidArgument(f"{file} cannot be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._settings = read_json(self._folder / "special_tokens_map.json")
        self._settings |= read_json(self._folder / "tokenizer_config.json")
        self._options = {"add_special_tokens": False, "skip_special_tokens": True}

    bos_token_id, bot_token_id, eot_token_id, bor_token_id, eor_token_id = (
        property(lambda self, name=name: self._config._setting(f"model.{name}_token_id", int))  # type: ignore[misc]
        for name in ("bos", "bot", "eot", "bor", "eor")
    )

    @property
    def eos_token_ids(self) -> Array:
        return np.array(self._config._end_tokens(), np.int32)

    @property
    def pad_token_id(self) -> int:
        return self._config._pad_token()

    def update_options(self, **options: str | bool) -> None:
        for name, value in options.items():
            if name not in self._options or str(value).lower() not in _SWITCHES:
                raise InvalidArgument(
                    f"{name}={value!r} is no option. {' and '.join(self._options)} take true or false."
                )
            self._options[name] = _SWITCHES[str(value).lower()]

    def encode(self, text: str | bytes) -> Array:
        text = text.decode(errors="surrogateescape") if isinstance(text, bytes) else text
        if found := re.search("[\ud800-\udfff]", text):
            before = text[: found.start()][-20:]
            raise InvalidArgument(f"the text is not valid Unicode after {before!r}. Give it as UTF-8.")
        return np.array(
            self._tokenizer.encode(text, add_special_tokens=self._options["add_special_tokens"]).ids, np.int32
        )

    def encode_batch(self, texts: Sequence[str]) -> Tensor:
        """Shorter rows are padded at the end."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes a list of texts. For one, call encode.")
        rows = list(map(self.encode, texts))
        batch = np.full((len(rows), max(map(len, rows), default=0)), self.pad_token_id, np.int32)
        for padded, row in zip(batch, rows):
            padded[: len(row)] = row
        return Tensor(batch)

    def decode(self, tokens: Any) -> str:
        return self._tokenizer.decode(_ids(tokens), self._options["skip_special_tokens"])

    def decode_batch(self, tokens: Any) -> list[str]:
        return list(map(self.decode, tokens.as_numpy() if isinstance(tokens, Tensor) else tokens))

    def to_token_id(self, text: str) -> int:
        """-1 if the text is not one token."""
        token = self._tokenizer.token_to_id(text)
        return -1 if token is None else token

    def create_stream(self) -> TokenizerStream:
        return TokenizerStream(self)

    def apply_chat_template(
        self,
        messages: str,
        *,
        template_str: str | None = None,
        tools: str | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The messages and the tools are JSON."""
        if not (template := template_str or self._template(has_tools=bool(tools))):
            raise InvalidArgument(f"{self._folder} has no chat template. Pass one as template_str.")
        specials = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self._settings.items()
            if name.endswith("_token") and value
        }
        given = {
            "messages": parse_json(messages, "messages"),
            "tools": parse_json(tools, "tools") if tools else None,
            "add_generation_prompt": bool(add_generation_prompt),
        }
        return render(template, specials | given)

    def _template(self, has_tools: bool = False) -> str:
        if template := read_template(self._folder):
            return template
        key = "chat_template"
        found = self._settings.get(key) or read_json(self._folder / "chat_template.json").get(key)
        if isinstance(found, list):
            named = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
            found = (has_tools and named.get("tool_use")) or named.get("default")
        return found if isinstance(found, str) else ""


class TokenizerStream:
    """Decodes token by token, and holds back a character until its last byte has come."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer = tokenizer._tokenizer
        self._new_stream = partial(DecodeStream, skip_special_tokens=tokenizer._options["skip_special_tokens"])
        self._stream = self._new_stream()

    def decode(self, token: int) -> str:
        return "".join(map(self._step, _ids(token)))

    def _step(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:
            # With SentencePiece's byte tokens, one stray byte spoils its whole run, and the library raises if some of
            # that has been given out. A new stream takes the token twice, as it would strip the first one's space.
            self._stream = self._new_stream()
            self._stream.step(self._tokenizer, token)
            return "\N{REPLACEMENT CHARACTER}" + (self._stream.step(self._tokenizer, token) or "")


def _ids(tokens: Any) -> list[int]:
    """A token that the vocabulary lacks has no text. The library skips those too, but only if they fit its type."""
    return [token for token in token_array(tokens).reshape(-1).tolist() if 0 <= token < 2**32]
