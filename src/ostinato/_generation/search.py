"""What every search keeps: the text on the host, and whether the device has the logits that follow it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.choice import SETTING_NAMES, Rules
from ostinato._generation.decoder import Decoder
from ostinato._generation.model import Model
from ostinato._generation.options import SearchOptions
from ostinato._symbolic.dim import power_of_two


class Search(ABC):
    """`text` is int32[max_length, rows], as on the device, where all the prompts of a batch end together."""

    def __init__(self, model: Model, decoder: Decoder, options: SearchOptions, candidates: int = 0) -> None:
        self.decoder, self.options, self.length, self.is_done = decoder, options, 0, False
        self.text = np.zeros((options.max_length, decoder.rows), np.int32)
        self.next_tokens = np.zeros(decoder.rows, np.int32)
        self.has_logits = False
        # Whether steps are queued before their tokens are asked for, and the most tokens that a draft may have.
        self._runs_ahead, self._draft = False, 0
        self.stats = Counter(rounds=0, draft_tokens_proposed=0, draft_tokens_accepted=0)
        self._ends, self._pad, self._vocabulary = frozenset(model._ends), model._pad, model._architecture.vocabulary
        # A batch's prompts as the caller gave them.
        self._prompts = np.zeros((options.batch_size, 0), np.int32)
        self._rules = replace(_rules(options, decoder.rows, model), candidates=candidates)
        settings = np.array([getattr(options, name) for name in SETTING_NAMES], float)
        decoder.configure(
            self._rules, settings.clip(max=np.finfo(np.float32).max).astype(np.float32), options.chunk_size
        )

    @abstractmethod
    def advance(self) -> None:
        """Chooses `next_tokens`."""

    @abstractmethod
    def sequence(self, index: int) -> Array: ...

    def append(self, tokens: Array) -> None:
        """The tokens are [batch, count]. Those of a batch may have padding at either end."""
        self.settle()
        aligned = tokens if len(tokens) == 1 else np.stack(list(map(self._aligned, tokens)))
        end = self.length + tokens.shape[1]
        self.text[self.length : end] = aligned.repeat(self.options.num_beams, axis=0).T
        self.has_logits = False
        self._feed(end)
        self.decoder.lane.wait()
        self._prompts = tokens if len(tokens) > 1 else self._prompts
        self.length, self.is_done, self.has_logits, self.next_tokens = end, False, True, self.text[end - 1].copy()

    def rewind(self, length: int) -> None:
        self.settle()
        self.decoder.caches.rewind(length)
        self.length, self.is_done, self.has_logits = length, False, False
        self._prompts = self._prompts[:, :length]

    def settle(self) -> None:
        """Drops whatever was computed beyond `length`."""
        self.decoder.caches.rewind(self.length)

    def logits(self) -> Array:
        """Those that the next token will be chosen from."""
        self._go_in_step()
        if not self.has_logits:
            self._feed(self.length)
            self.has_logits = True
        return self.decoder.logits()

    def logits_of(self, positions: range) -> Array:
        self._go_in_step()
        return self.decoder.logits_of(positions)

    def set_logits(self, logits: Array) -> None:
        self._go_in_step()
        self.decoder.write_logits(logits)
        self.has_logits = True

    def _go_in_step(self) -> None:
        """A caller who touches the logits once will do so at every step, and a step that ran ahead would be wasted."""
        self._runs_ahead, self._draft = False, 0
        self.settle()

    def _feed(self, length: int) -> None:
        self.decoder.feed(self.text[:length], self.options.max_length, self._draft)

    def _as_given(self, prompt: int, row: Array) -> Array:
        """A row of the text, with its padding where the caller had it."""
        return np.concatenate([self._prompts[prompt], row[self._prompts.shape[1] :]], dtype=np.int32)

    def _aligned(self, row: Array) -> Array:
        """A padding token inside a prompt is text: chat models often pad with the token that ends a turn."""
        kept = np.flatnonzero(row != self._pad)
        prompt = row[kept[0] : kept[-1] + 1] if len(kept) else row[:1]
        return np.concatenate([np.full(len(row) - len(prompt), self._vocabulary), prompt])


def _rules(options: SearchOptions, rows: int, model: Model) -> Rules:
    vocabulary = model._architecture.vocabulary
    top_k = 1 if not options.samples else options.top_k if options.top_k < vocabulary else 0
    # As in onnxruntime-genai, a top_p of 0 is no limit beside top_k, and alone leaves the likeliest token.
    top_k = 1 if top_k == options.top_p == 0 else top_k
    return Rules(
        rows,
        vocabulary,
        min(power_of_two(top_k), vocabulary) if top_k else 0,
        has_top_p=top_k != 1 and 0 < options.top_p < 1,
        has_penalty=options.repetition_penalty != 1,
        unrepeated_ngram=options.no_repeat_ngram_size,
        delayed=model._ends if options.min_length else (),
    )
