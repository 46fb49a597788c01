"""A chat that keeps its cache from turn to turn."""

from __future__ import annotations

import json
from collections.abc import Iterator
from time import perf_counter

import numpy as np

from ostinato._generation.errors import InvalidArgument
from ostinato._generation.generator import Generator, GeneratorParams
from ostinato._generation.model import Model
from ostinato._generation.options import SearchOptions
from ostinato._generation.tokenizer import Tokenizer

# Shorter matches are wrong too often to pay for checking them.
_NGRAM_SIZE = 4
# For a model that has no template: it continues what it is given.
_PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"


class Conversation:
    """The last answer had `tokens`, counting the one that ended it, and took `seconds` after the first."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        system: str | None,
        temperature: float | None,
        seed: int | None,
        speculates: bool,
    ) -> None:
        self.context, self.tokens, self.seconds = model._architecture.context, 0, 0.0
        params = GeneratorParams(model)
        params.set_search_options(max_length=self.context, batch_size=1, num_beams=1, num_return_sequences=1)
        if temperature is not None:
            params.set_search_options(do_sample=True, temperature=temperature)
            # Some folders ask for greedy search in this way, under which no temperature would have any effect.
            if params.get_search_options()["top_k"] == 1:
                params.set_search_options(top_k=SearchOptions().top_k)
        if seed is not None:
            params.set_search_options(random_seed=seed)
        params.set_speculative_options(ngram_size=_NGRAM_SIZE if speculates else 0)
        self._generator, self._tokenizer = Generator(model, params), tokenizer
        self._messages = [{"role": "system", "content": system}] if system else []
        self._template = tokenizer._template() or _PLAIN
        tokenizer.update_options(add_special_tokens=self._template is _PLAIN)

    @property
    def room(self) -> int:
        return self.context - self._generator.token_count()

    def ask(self, message: str) -> None:
        """A template may rewrite earlier turns, so the whole text is rendered, and only what differs is run."""
        messages = [*self._messages, {"role": "user", "content": message}]
        tokens = self._tokenizer.encode(
            self._tokenizer.apply_chat_template(json.dumps(messages), template_str=self._template)
        )
        if len(tokens) >= self.context:
            way_out = "Shorten the message" + (", or start a new chat." if len(messages) > 2 else ".")
            raise InvalidArgument(
                f"the conversation would have {len(tokens)} tokens, and the model's context holds {self.context}, "
                f"answer included. {way_out}"
            )
        cached = self._generator.get_sequence(0)[: max(len(tokens) - 1, 0)]
        shared = int(np.append(cached != tokens[: len(cached)], True).argmax())
        self._generator.rewind_to(shared)
        self._generator.append_tokens(tokens[shared:])
        self._messages = messages

    def answer(self, max_tokens: int | None) -> Iterator[str]:
        """What has been given counts as the answer, even if the caller stops early."""
        generator, stream = self._generator, self._tokenizer.create_stream()
        self._messages.append(reply := {"role": "assistant", "content": ""})
        self.tokens, ends, began = 0, set(self._tokenizer.eos_token_ids.tolist()), 0.0
        while self.tokens != max_tokens and not generator.is_done():
            generator.generate_next_token()
            began = began or perf_counter()
            self.tokens, self.seconds = self.tokens + 1, perf_counter() - began
            if (token := int(generator.get_next_tokens()[0])) not in ends:
                reply["content"] += (piece := stream.decode(token))
                yield piece
