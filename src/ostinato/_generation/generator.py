"""Generator and GeneratorParams, which check a caller's requests and pass them to a search."""

from __future__ import annotations

import operator
import weakref
from dataclasses import asdict
from typing import Any

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.beams import BeamSearch
from ostinato._generation.errors import Fail, InvalidArgument, Unsupported, as_runtime_errors, refusal
from ostinato._generation.model import Model
from ostinato._generation.search import Search
from ostinato._generation.single import SingleSearch
from ostinato._generation.tensor import token_array


class GeneratorParams:
    """It starts with the options in the model's folder."""

    def __init__(self, model: Model) -> None:
        self._search, self._speculation = model._config._search(), model._config._speculation()

    def set_search_options(self, **options: Any) -> None:
        self._search = self._search.updated(options)

    def get_search_options(self) -> dict[str, Any]:
        return asdict(self._search)

    def set_speculative_options(self, **options: Any) -> None:
        self._speculation = self._speculation.updated(options)

    def get_speculative_options(self) -> dict[str, Any]:
        return asdict(self._speculation)

    set_guidance = refusal("GeneratorParams.set_guidance", "constrained decoding")


class Generator:
    """A text, or a batch of them, with its cache. One thread at a time may use it."""

    @as_runtime_errors()
    def __init__(self, model: Model, params: GeneratorParams) -> None:
        options = self._options = params._search
        options.check(model._architecture.context)
        params._speculation.check()
        self._model, decoder = model, model._acquire(options.batch_size * options.num_beams)
        weakref.finalize(self, model._release, decoder).atexit = False
        self._search: Search = (
            BeamSearch(model, decoder, options)
            if options.num_beams > 1
            else SingleSearch(model, decoder, options, params._speculation)
        )
        # The positions of the model's last run, had it run only when a call needed logits, as onnxruntime-genai's does.
        self._last_run = range(0)
        self._is_terminated = False

    @as_runtime_errors()
    def append_tokens(self, tokens: Any) -> None:
        """Runs the model on a prompt: [count], or [batch_size, count] with padding at either end of a row."""
        self._require_running()
        options, length, array = self._options, self._search.length, token_array(tokens)
        if not array.size or array.size % options.batch_size or array.shape[:-1] not in ((), (options.batch_size,)):
            raise InvalidArgument(
                f"the tokens have the shape {list(array.shape)}, but batch_size is {options.batch_size}. Pass that "
                "many rows of at least one token, or set batch_size."
            )
        array, architecture = array.reshape(options.batch_size, -1), self._model._architecture
        if len(unknown := array[(array < 0) | (array >= architecture.vocabulary)]):
            raise InvalidArgument(f"there is no token {unknown[0]}: the vocabulary has {architecture.vocabulary}.")
        if length and self._search.decoder.rows > 1:
            raise InvalidArgument("a batch or a beam search takes its tokens once. Call rewind_to(0) to start again.")
        if (total := length + array.shape[1]) > options.max_length:
            raise InvalidArgument(f"the text would have {total} tokens, but {self._limit()}")
        self._search.append(array)
        self._last_run = range(length, total)

    def generate_next_token(self) -> None:
        self._require_running()
        if self._search.length == self._options.max_length:
            raise InvalidArgument(f"the text has no room for another token, since {self._limit()}")
        self._require_text()
        if not self._search.is_done:
            self._note_run()
            self._search.advance()

    def is_done(self) -> bool:
        self._require_running()
        return self._search.is_done

    def get_next_tokens(self) -> Array:
        """The last token of each row."""
        return self._search.next_tokens

    def get_sequence(self, index: int) -> Array:
        count = self._options.batch_size * self._options.num_return_sequences
        if not 0 <= operator.index(index) < count:
            raise InvalidArgument(f"there is no sequence {index}. There are {count}, counted from 0.")
        return self._search.sequence(index)

    def token_count(self) -> int:
        return self._search.length

    def rewind_to(self, length: int) -> None:
        """Keeps the first tokens and their cache."""
        search, length = self._search, operator.index(length)
        if not 0 <= length <= search.length:
            raise InvalidArgument(f"cannot rewind to {length} tokens, since the text has {search.length}.")
        if 0 < length < search.length and search.decoder.rows > 1:
            raise InvalidArgument(f"a batch or a beam search cannot rewind to {length} tokens, but only to 0.")
        if length < search.length:
            search.rewind(length)
            self._last_run = range(length - 1, length)

    def get_logits(self) -> Array:
        """float32[rows, 1, vocabulary], for the token that comes next."""
        self._require_text()
        self._note_run()
        return self._search.logits().swapaxes(0, 1)

    def set_logits(self, logits: Any) -> None:
        """The next token is chosen from these."""
        self._require_text()
        array, shape = np.array(logits, np.float32), (self._search.decoder.rows, self._model._architecture.vocabulary)
        if array.size != shape[0] * shape[1]:
            raise InvalidArgument(
                f"the logits have the shape {list(array.shape)}, but must be [{shape[0]}, 1, {shape[1]}]."
            )
        self._search.set_logits(array.reshape(-1))

    def get_output(self, name: str) -> Array:
        """A cache, or the logits of the model's last run: a prompt's, or those that the last token was chosen from."""
        self._require_text()
        if name == self._model._architecture.logits:
            return self._search.logits_of(self._last_run).swapaxes(0, 1)
        self._search.logits()
        if (cache := self._search.decoder.caches.read(name)) is None:
            raise Unsupported(f"get_output gives the logits and the caches, and {name!r} is neither.")
        return cache

    def get_speculative_stats(self) -> dict[str, float]:
        stats = self._search.stats
        return {**stats, "acceptance_rate": stats["draft_tokens_accepted"] / max(stats["draft_tokens_proposed"], 1)}

    def set_runtime_option(self, name: str, value: str) -> None:
        """Any thread may set `terminate_session` to "1", which makes the next call raise."""
        if name != "terminate_session" or value not in ("0", "1"):
            raise Unsupported(
                f'the runtime option {name}={value!r} is not supported. terminate_session takes "0" or "1".'
            )
        self._is_terminated = value == "1"

    get_input = refusal("Generator.get_input", "inputs besides tokens")
    set_inputs = refusal("Generator.set_inputs", "images or audio")
    set_model_input = refusal("Generator.set_model_input", "inputs besides tokens")
    set_active_adapter = refusal("Generator.set_active_adapter", "adapters")
    set_hidden_states = refusal("Generator.set_hidden_states", "draft models")
    snapshot_state = refusal("Generator.snapshot_state", "snapshots, though rewind_to works")

    def _note_run(self) -> None:
        if self._last_run.stop != (length := self._search.length):
            self._last_run = range(length - 1, length)

    def _limit(self) -> str:
        most = self._options.max_length
        if most < self._model._architecture.context:
            return f"max_length is {most}. Raise it, or shorten the text."
        return f"the model's context holds {most}. Shorten the text, or rewind it."

    def _require_text(self) -> None:
        if not self._search.length:
            raise InvalidArgument("the generator has no text yet. Call append_tokens first.")

    def _require_running(self) -> None:
        if self._is_terminated:
            raise Fail("Session in Terminated state, exiting!")
