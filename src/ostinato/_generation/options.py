"""The options of a search, under onnxruntime-genai's names."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from ostinato._generation.errors import InvalidArgument, Unsupported

# With the token before it, a draft then fills a class of sizes.
MAX_DRAFT = 15
_MOST_ROWS = 4096


@dataclass(frozen=True)
class _Options:
    def updated(self, values: Mapping[str, Any]) -> Self:
        kinds = {each.name: type(each.default) for each in fields(self)}
        if unknown := sorted(values.keys() - kinds.keys()):
            raise InvalidArgument(f"there is no option {unknown[0]!r}. The options are {', '.join(sorted(kinds))}.")
        return replace(self, **{name: _converted(name, value, kinds[name]) for name, value in values.items()})

    def _require(self, name: str, least: float, most: float = math.inf) -> None:
        if not least <= (value := getattr(self, name)) <= most:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise InvalidArgument(f"{name} is {value}, but must be {limits}.")


@dataclass(frozen=True)
class SearchOptions(_Options):
    """Lengths count the prompt too. A `random_seed` of -1 gives another text each time."""

    batch_size: int = 1
    chunk_size: int = 0
    diversity_penalty: float = 0.0
    do_sample: bool = False
    early_stopping: bool = True
    length_penalty: float = 1.0
    max_length: int = 0
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    num_return_sequences: int = 1
    past_present_share_buffer: bool = True
    random_seed: int = -1
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0

    @property
    def samples(self) -> bool:
        # Beyond float32's range, the likeliest token has all the weight.
        return self.do_sample and self.top_k != 1 and self.temperature >= float(np.finfo(np.float32).tiny)

    def check(self, context: int) -> None:
        if self.max_length > context:
            raise InvalidArgument(
                f"max_length is {self.max_length}, but the model's context holds {context} tokens. Ask for fewer."
            )
        self._require("max_length", 1)
        self._require("batch_size", 1, _MOST_ROWS)
        self._require("num_beams", 1, _MOST_ROWS // self.batch_size)
        for name in ("chunk_size", "min_length", "top_k", "temperature"):
            self._require(name, 0)
        self._require("no_repeat_ngram_size", 0, context)
        self._require("num_return_sequences", 1, self.num_beams)
        self._require("top_p", 0, 1)
        if self.repetition_penalty <= 0:
            raise InvalidArgument(f"repetition_penalty is {self.repetition_penalty}, but must be above 0. 1 is none.")
        if self.samples and self.num_beams > 1:
            raise InvalidArgument("a beam search cannot sample. Set do_sample=False, or num_beams=1.")
        if self.diversity_penalty and self.num_beams > 1:
            raise Unsupported("diversity_penalty is not supported, as there are no groups of beams. Set it to 0.")


@dataclass(frozen=True)
class SpeculativeOptions(_Options):
    """With an `ngram_size`, a draft is what last followed the text's final `ngram_size - 1` tokens."""

    cooldown: bool = False
    max_draft_tokens: int = 3
    min_adaptive_k: int = 0
    ngram_chained_lookup: bool = False
    ngram_size: int = 0

    def check(self) -> None:
        self._require("max_draft_tokens", 1, MAX_DRAFT + 1)
        if self.ngram_size:
            self._require("ngram_size", 2, 16)


def _converted(name: str, value: Any, kind: type) -> Any:
    is_switch = isinstance(value, bool | np.bool_)
    is_number = isinstance(value, Real) and not is_switch
    if is_switch if kind is bool else (is_number and abs(value) <= sys.float_info.max and kind(value) == value):
        return kind(value)
    wanted = {bool: "True or False", int: "a whole number", float: "a finite number"}[kind]
    raise InvalidArgument(f"the option {name} is {value!r}, but it takes {wanted}.")
