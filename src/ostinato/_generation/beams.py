"""Beam search. The device finds each beam's best continuations, and the host picks among those few."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.decoder import Decoder
from ostinato._generation.errors import InvalidArgument
from ostinato._generation.model import Model
from ostinato._generation.options import SearchOptions
from ostinato._generation.search import Search


class _Hypothesis(NamedTuple):
    score: float
    tokens: Array


class BeamSearch(Search):
    """A prompt's beams are neighbouring rows. `_finished` has its best whole texts, best first."""

    def __init__(self, model: Model, decoder: Decoder, options: SearchOptions) -> None:
        # Enough that the beams can be filled even if every end token is among them.
        self._width = options.num_beams * (1 + max(len(model._ends), 1))
        if self._width > model._architecture.vocabulary:
            raise InvalidArgument(f"num_beams is {options.num_beams}, which is too many for this model's vocabulary.")
        super().__init__(model, decoder, options, self._width)
        self._restart()

    def advance(self) -> None:
        if self.has_logits:
            self.decoder.choose(self.length)
        else:
            self.decoder.step(self.length)
        beams, (scores, tokens) = self.options.num_beams, self.decoder.candidates()
        totals = (self._scores[:, None] + scores).reshape(self.options.batch_size, -1)
        parents = np.arange(self.decoder.rows, dtype=np.int32)
        self.next_tokens = np.full(self.decoder.rows, self._pad, np.int32)
        for prompt in sorted(self._open):
            rows = slice(prompt * beams, (prompt + 1) * beams)
            kept = self._select(prompt, totals[prompt], tokens[rows].reshape(-1))
            parents[rows], self._scores[rows] = rows.start + kept // self._width, totals[prompt, kept]
            self.next_tokens[rows] = tokens[rows].reshape(-1)[kept]
        self.text[: self.length] = self.text[: self.length, parents]
        self.text[self.length], self.has_logits = self.next_tokens, False
        self.length += 1
        self.is_done = not self._open or self.length == self.options.max_length
        self.decoder.write_text(self.text[: self.length])
        if not np.array_equal(parents, np.arange(len(parents))):
            self.decoder.reorder(parents)
            self.decoder.lane.flush()

    def sequence(self, index: int) -> Array:
        prompt, rank = divmod(index, self.options.num_return_sequences)
        rows = range(prompt * self.options.num_beams, (prompt + 1) * self.options.num_beams)
        unfinished = [self._hypothesis(row, self._scores[row]) for row in rows if prompt in self._open]
        return self._as_given(prompt, self._best(self._finished[prompt] + unfinished)[rank].tokens)

    def set_logits(self, logits: Array) -> None:
        self.logits()
        super().set_logits(logits)

    def rewind(self, length: int) -> None:
        super().rewind(length)
        self._restart()

    def _restart(self) -> None:
        self._finished: list[list[_Hypothesis]] = [[] for _ in range(self.options.batch_size)]
        self._open = set(range(self.options.batch_size))
        # All of a prompt's beams start alike, so only the first counts.
        self._scores = np.where(np.arange(self.decoder.rows) % self.options.num_beams, -1e9, 0).astype(np.float32)

    def _select(self, prompt: int, totals: Array, tokens: Array) -> Array:
        """The candidates that go on. One that ends its text is finished, if it would otherwise have been among them."""
        beams, order = self.options.num_beams, np.argsort(-totals, kind="stable")
        is_end = np.isin(tokens[order], list(self._ends))
        ended = [self._hypothesis(prompt * beams + i // self._width, totals[i]) for i in order[:beams][is_end[:beams]]]
        finished = self._finished[prompt] = self._best(self._finished[prompt] + ended)
        may_improve = not self.options.early_stopping and finished and finished[-1].score < self._score(totals.max())
        if len(finished) == beams and not may_improve:
            self._open.remove(prompt)
        return order[~is_end][:beams]

    def _hypothesis(self, row: int, total: float) -> _Hypothesis:
        return _Hypothesis(self._score(total), self.text[: self.length, row].copy())

    def _score(self, total: float) -> float:
        return float(total) / max(self.length, 1) ** self.options.length_penalty

    def _best(self, hypotheses: list[_Hypothesis]) -> list[_Hypothesis]:
        return sorted(hypotheses, key=lambda each: -each.score)[: self.options.num_beams]
