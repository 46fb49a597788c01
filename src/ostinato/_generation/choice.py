"""The small models that turn logits into tokens on the device, and the one that reorders the caches of beams.

A draw is a function of the logits and of the noise at its position. The text therefore does not depend on how many
steps were queued ahead, or on which of them were drafts.
"""

from __future__ import annotations

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._generation.nodes import PREFIX, Nodes, declare
from ostinato._generation.step_model import LOGITS, TEXT, Layout
from ostinato._onnx.model import Model

# float32[len(SETTING_NAMES)]
SETTINGS, SETTING_NAMES = f"{PREFIX}settings", ("temperature", "top_k", "top_p", "repetition_penalty", "min_length")
# float32[length, rows], uniform from 0 to 1.
NOISE = f"{PREFIX}noise"
LONGER_TEXT = f"{PREFIX}longer_text"
# float32 and int32 [1, rows, candidates]: each beam's best continuations.
SCORES, CANDIDATES = f"{PREFIX}scores", f"{PREFIX}candidates"
# int32[rows]: the beam that each one continues.
PARENTS = f"{PREFIX}parents"

_LOWEST = float(np.finfo(np.float32).min)
# The edge of a nucleus is found to 32 / 16**5 of a logit. All that lies further than 32 below the peak weighs nothing.
_SEARCH_SPAN, _SEARCH_FAN, _SEARCH_ROUNDS = 32.0, 16, 5


@dataclass(frozen=True)
class Rules:
    """The search options that change the graph. The others are in `SETTINGS`, so that changing them compiles nothing.

    `top_k` is an upper bound on that setting: 1 for greedy search, and 0 for the whole vocabulary. `delayed` has the
    tokens that `min_length` forbids. With `candidates`, it is for beams, and chooses nothing.
    """

    rows: int
    vocabulary: int
    top_k: int = 1
    has_top_p: bool = False
    has_penalty: bool = False
    unrepeated_ngram: int = 0
    delayed: tuple[int, ...] = ()
    candidates: int = 0

    @property
    def reads_text(self) -> bool:
        """If so, it takes the logits of one position at a time."""
        return self.has_penalty or self.unrepeated_ngram > 0


def choice_model(rules: Rules) -> Model:
    """Appends a token to `TEXT` for each position of `LOGITS`."""
    add = Nodes()
    inputs = [
        declare(TEXT, DType.int32, None, rules.rows),
        declare(LOGITS, DType.float32, None, rules.rows, rules.vocabulary),
        declare(SETTINGS, DType.float32, len(SETTING_NAMES)),
        declare(NOISE, DType.float32, None, rules.rows),
    ]
    length = add.size(TEXT, 0)
    places = add.range(length, add("Add", length, add.size(LOGITS, 0)))
    logits = _constrained(add, rules, places)
    if rules.candidates:
        scores, candidates = add.top_k(add("LogSoftmax", logits), rules.candidates)
        return add.model(
            inputs, [add("Identity", scores, output=SCORES), add.cast(candidates, DType.int32, CANDIDATES)]
        )
    chosen = add("ArgMax", logits, axis=-1) if rules.top_k == 1 else _sampled(add, rules, logits, places)
    chosen = add.cast(add("Squeeze", chosen, [-1]), DType.int32)
    return add.model(inputs, [add("Concat", TEXT, chosen, axis=0, output=LONGER_TEXT)])


def reordering_model(layout: Layout, rows: int) -> Model:
    add = Nodes()
    inputs = [declare(name, cache.dtype, rows, *cache.shape) for name, cache in layout.caches.items()]
    outputs = [add("Gather", name, PARENTS, output=cache.output) for name, cache in layout.caches.items()]
    return add.model([*inputs, declare(PARENTS, DType.int32, rows)], outputs)


def _setting(add: Nodes, name: str) -> str:
    return add("Gather", SETTINGS, SETTING_NAMES.index(name))


def _constrained(add: Nodes, rules: Rules, places: str) -> str:
    logits = LOGITS
    if rules.delayed:
        is_early = add("Less", add.cast(add("Reshape", places, [-1, 1, 1]), DType.float32), _setting(add, "min_length"))
        is_delayed = np.isin(np.arange(rules.vocabulary), rules.delayed)
        logits = add("Where", add("And", is_early, is_delayed), _LOWEST, logits)
    if rules.has_penalty:
        penalty = _setting(add, "repetition_penalty")
        lowered = add("Where", add("Less", logits, 0.0), add("Mul", logits, penalty), add("Div", logits, penalty))
        logits = add("Where", _occurring(add, rules, TEXT), lowered, logits)
    if rules.unrepeated_ngram:
        logits = add("Where", _occurring(add, rules, _ngram_ends(add, rules)), _LOWEST, logits)
    return logits


def _occurring(add: Nodes, rules: Rules, text: str) -> str:
    """bool[rows, vocabulary]: whether a row of a text has a token. Padding goes to a column that is cut off."""
    tokens = add("Transpose", text)
    marks = add("Expand", np.int32(1), add("Shape", tokens))
    marked = add(
        "ScatterElements", add("Expand", np.int32(0), [rules.rows, rules.vocabulary + 1]), tokens, marks, axis=1
    )
    return add.cast(add("Slice", marked, [0], [rules.vocabulary], [1]), DType.bool)


def _ngram_ends(add: Nodes, rules: Rules) -> str:
    """The text, with padding in the place of each token that would not complete an n-gram for a second time."""
    if rules.unrepeated_ngram == 1:
        return TEXT
    length, distances = add.size(TEXT, 0), np.arange(1, rules.unrepeated_ngram)[:, None]
    places = add.range([0], length)
    before, latest = (add("Gather", TEXT, add("Max", add("Sub", end, distances), 0)) for end in (places, length))
    matches = add("ReduceMin", add.cast(add("Equal", before, latest), DType.int32), [0], keepdims=0)
    is_whole = add("GreaterOrEqual", add("Unsqueeze", places, [1]), rules.unrepeated_ngram - 1)
    return add("Where", add("And", add.cast(matches, DType.bool), is_whole), TEXT, np.int32(rules.vocabulary))


def _sampled(add: Nodes, rules: Rules, logits: str, places: str) -> str:
    """Inverts the cumulative distribution. The nucleus is the least set of likeliest tokens that weighs `top_p`."""
    logits, tokens = add.top_k(logits, rules.top_k) if rules.top_k else (logits, "")
    logits = add("Div", add("Sub", logits, add("ReduceMax", logits, [-1])), _setting(add, "temperature"))
    weights = add("Exp", logits)
    if tokens:
        is_kept = add("Less", np.arange(rules.top_k, dtype=np.float32), _setting(add, "top_k"))
        weights = add("Where", is_kept, weights, 0.0)
    if rules.has_top_p:
        wanted = add("Mul", add("ReduceSum", weights, [-1]), _setting(add, "top_p"))
        if tokens:
            is_outside = add("GreaterOrEqual", add("CumSum", weights, -1, exclusive=1), wanted)
        else:
            is_outside = add("Less", logits, _nucleus_edge(add, logits, weights, wanted))
        weights = add("Where", is_outside, 0.0, weights)
    # A parallel sum may round upward at a token of no weight, which must still never be drawn.
    sums = add("Where", add("Greater", weights, 0.0), add("CumSum", weights, -1), -1.0)
    drawn = add("Mul", add("ReduceMax", sums, [-1]), add("Unsqueeze", add("Gather", NOISE, places), [-1]))
    first = add("ArgMax", add.cast(add("GreaterOrEqual", sums, drawn), DType.int32), axis=-1)
    return add("GatherElements", tokens, first, axis=-1) if tokens else first


def _nucleus_edge(add: Nodes, logits: str, weights: str, wanted: str) -> str:
    """The greatest logit from which upward there is the wanted weight. A search is quicker than sorting all of them."""
    logits, weights = (add("Unsqueeze", each, [-2]) for each in (logits, weights))
    edge, span = add("Identity", -_SEARCH_SPAN), _SEARCH_SPAN
    for _ in range(_SEARCH_ROUNDS):
        span /= _SEARCH_FAN
        tried = add("Add", edge, np.arange(_SEARCH_FAN, dtype=np.float32) * span)
        is_above = add("GreaterOrEqual", logits, add("Unsqueeze", tried, [-1]))
        weighed = add("ReduceSum", add("Where", is_above, weights, 0.0), [-1], keepdims=0)
        edge = add("ReduceMax", add("Where", add("GreaterOrEqual", weighed, wanted), tried, edge), [-1])
    return edge
