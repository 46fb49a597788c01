"""Greedy search and sampling: one text for each prompt, whose tokens the device chooses and feeds back by itself.

On a GPU, steps are queued in bursts. The next burst starts as soon as one has been read, so the device works while the
caller handles its tokens. What was computed past the end of a text is dropped.
"""

from __future__ import annotations

from time import perf_counter

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.decoder import Decoder
from ostinato._generation.lookup import draft_from
from ostinato._generation.model import Model
from ostinato._generation.options import SearchOptions, SpeculativeOptions
from ostinato._generation.search import Search

# The device idles for tens of microseconds between two bursts, and a token waits for the end of its burst.
_BURST_SECONDS, _MOST_BURST = 0.006, 16


class SingleSearch(Search):
    """The text is known as far as `_known`, and the device has been told to go on as far as `_queued`."""

    def __init__(self, model: Model, decoder: Decoder, options: SearchOptions, speculation: SpeculativeOptions) -> None:
        super().__init__(model, decoder, options)
        self._known = self._queued = 0
        self._runs_ahead, self._burst, self._began = decoder.runs_ahead, 1, 0.0
        # What was last queued: a draft, or single steps, or else a choice from logits that were there.
        self._drafted: list[int] = []
        self._is_stepping = False
        self._ngram_size = speculation.ngram_size
        if speculation.ngram_size and not self._rules.reads_text:
            self._draft = min(speculation.max_draft_tokens, decoder.longest_draft)
        # The length at which each row has ended.
        self._lengths: dict[int, int] = {}
        self._random = np.random.default_rng(None if options.random_seed == -1 else options.random_seed % 2**64)
        self._draw_noise()

    def advance(self) -> None:
        if self._known <= self.length:
            if self._queued <= self.length:
                self._known = self.length
                self._queue()
            self._collect()
            if self._runs_ahead and not self._ends_before(self._known):
                self._queue()
                self.decoder.lane.flush()
        tokens = self.text[self.length].tolist()
        for row in self._lengths:
            tokens[row] = self._pad
        if not self._ends.isdisjoint(tokens):
            ended = (row for row, token in enumerate(tokens) if token in self._ends)
            self._lengths = dict.fromkeys(ended, self.length + 1) | self._lengths
        self.next_tokens = np.array(tokens, np.int32)
        # As in onnxruntime-genai, the token that ends the last row is reported, but is no part of the text.
        self.is_done = len(self._lengths) == len(tokens)
        if not self.is_done:
            self.length += 1
            self.is_done = self.length == self.options.max_length

    def sequence(self, index: int) -> Array:
        row = self.text[: self.length, index].copy()
        row[self._lengths.get(index, self.length) :] = self._pad
        return self._as_given(index, row)

    def append(self, tokens: Array) -> None:
        super().append(tokens)
        self._lengths = {}

    def rewind(self, length: int) -> None:
        super().rewind(length)
        self._lengths = {}
        self._draw_noise()

    def settle(self) -> None:
        if max(self._known, self._queued) > self.length:
            self.decoder.lane.wait()
            self.has_logits = False
        self._known = self._queued = 0
        self._drafted = []
        super().settle()

    def _queue(self) -> None:
        decoder, known, room = self.decoder, self._known, self.options.max_length - self._known
        self._began, most = perf_counter(), min(self._draft, room - 1)
        if decoder.caches.is_rescaled_between(known, known + most):
            most = 0
        self._is_stepping = False
        if self.has_logits:
            decoder.choose(known)
            self.has_logits, self._queued = False, known + 1
        elif most and len(draft := draft_from(self.text[:known, 0], self._ngram_size - 1, most)):
            self._drafted, end = draft.tolist(), known + len(draft)
            self.text[known:end, 0] = draft
            decoder.write_text(self.text[:end])
            decoder.step(end, len(draft) + 1)
            self._queued = end + 1
        else:
            # Which steps are drafts must not depend on timing, since they round differently.
            count = min(self._burst, room) if self._runs_ahead and not self._draft else 1
            for length in range(known, known + count):
                decoder.step(length)
            self._queued, self._is_stepping = known + count, True

    def _collect(self) -> None:
        known = self._known
        if self._is_stepping:
            self.decoder.prepare(2 * self._burst)
        chosen = self.decoder.text(self._queued)[known:]
        if drafted := self._drafted:
            kept = next((i for i, token in enumerate(drafted) if token != chosen[i, 0]), len(drafted))
            self.decoder.caches.rewind(known + kept)
            self.stats.update(rounds=1, draft_tokens_proposed=len(drafted), draft_tokens_accepted=kept)
            chosen, self._drafted = chosen[: kept + 1], []
        else:
            fitting = int(_BURST_SECONDS * len(chosen) / (perf_counter() - self._began))
            self._burst = max(min(fitting, 2 * len(chosen), _MOST_BURST), 1)
        self._known = self._queued = known + len(chosen)
        self.text[known : self._known] = chosen

    def _ends_before(self, length: int) -> bool:
        rows = enumerate(self.text[self.length : length].T.tolist())
        return length == self.options.max_length or all(
            row in self._lengths or not self._ends.isdisjoint(tokens) for row, tokens in rows
        )

    def _draw_noise(self) -> None:
        if self._rules.top_k != 1:
            self.decoder.write_noise(self._random.random(self.text.shape, np.float32))
