"""A batch of texts on the device, and the steps that advance them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ostinato import _profiler
from ostinato._dtypes import Array
from ostinato._generation.caches import Caches
from ostinato._generation.choice import CANDIDATES, LONGER_TEXT, NOISE, PARENTS, SCORES, SETTING_NAMES, SETTINGS, Rules
from ostinato._generation.errors import InvalidArgument, Unsupported
from ostinato._generation.lane import Lane
from ostinato._generation.options import MAX_DRAFT
from ostinato._generation.programs import Programs
from ostinato._generation.step_model import LOGITS, PADDING, TEXT
from ostinato._generation.stepper import Call, Stepper
from ostinato._lazy import cached_property
from ostinato._runtime.shape_matcher import Shapes
from ostinato._runtime.sizing import size_class
from ostinato._runtime.tensor import DeviceTensor, resized

# The tokens of a prompt that one step takes, in all rows together. A card needs many to be kept busy.
_PIECE, _CUDA_PIECE = 512, 4096
# The positions whose logits one step gives, when all are asked for.
_LOGITS_PIECE = 64
# Those that are prepared together make fewer objects than start Python's collector, and each step frees its own. A full
# collection would stall the text for 40 ms.
_STEPS_PREPARED = 32
# The CPU's kernels give each of four positions the bits that it would get alone, where activations are integers.
_CPU_DRAFT = 3
# Most texts end far short of a long context, so the caches start no longer than this, and double when they are full.
_MOST_FIRST_CAPACITY = 8192


class Decoder:
    """A text is int32[length, rows]. The caches are those of the start of the text that was last written.

    Its methods queue their work. Only those that return an array wait for the device.
    """

    def __init__(self, programs: Programs, rows: int) -> None:
        self._programs, self._architecture, self._layout = programs, programs.architecture, programs.layout
        self._runtime = programs.step(rows)
        place, context = self._runtime.place, self._architecture.context
        self.rows, self.lane = rows, Lane(programs.device.queue())
        self.caches = Caches(self._architecture, self._layout, rows, place, self.lane)
        # Steps that run ahead are often undone, and a CPU has nothing to gain by them.
        self.runs_ahead = self._layout.can_rewind and place.kind != "cpu"
        self._text = self._tensor(np.int32, context, rows)
        self._noise = self._tensor(np.float32, context, rows)
        self._logits = self._new_logits(MAX_DRAFT + 1 if rows == 1 else 1)
        self._settings = self._tensor(np.float32, len(SETTING_NAMES))
        self._padding, self._is_padded = self._tensor(np.int32, rows), False
        # The length of the text that the first of `_logits` follow. It is 0 if they are not the model's own.
        self.logits_after = 0
        self._choosers: dict[Rules, tuple[Stepper, dict[str, DeviceTensor]]] = {}
        # The numbers of tokens a step whose kernels are there for every length.
        self._loaded: set[int] = set()
        # The two calls of a single step, by the text's length.
        self._prepared: dict[int, tuple[Call, ...] | None] = {}

    def configure(self, rules: Rules, settings: Array, piece: int) -> None:
        """Sets how tokens are chosen, and how many of a prompt one step takes, or with 0 the usual number."""
        if rules not in self._choosers:
            outputs = {SCORES: np.float32, CANDIDATES: np.int32} if rules.candidates else {}
            results = {name: self._tensor(dtype, 1, self.rows, rules.candidates) for name, dtype in outputs.items()}
            tensors = {TEXT: self._text, LOGITS: self._logits, SETTINGS: self._settings, NOISE: self._noise, **results}
            updated = {} if results else {TEXT: LONGER_TEXT}
            self._choosers[rules] = Stepper(self._programs.choice(rules), self.lane.queue, tensors, updated), results
        (self._chooser, self._candidates), self._prepared = self._choosers[rules], {}
        self._piece = piece or max((_CUDA_PIECE if self._runtime.place.kind == "cuda" else _PIECE) // self.rows, 1)
        self.lane.write(self._settings, settings)

    def write_noise(self, noise: Array) -> None:
        self.lane.write(self._noise, noise)

    def write_text(self, text: Array) -> None:
        self.lane.write(self._text, text.copy())

    def write_logits(self, logits: Array) -> None:
        self.logits_after = 0
        self.lane.write(self._logits, logits)

    def feed(self, text: Array, max_length: int, draft: int) -> None:
        """Gives logits to the end of a text that continues what is cached. Builds what the following steps need."""
        self.caches.rewind(len(text) - 1)
        self._reserve(max(len(text), min(max_length, _MOST_FIRST_CAPACITY)))
        if self.rows > 1 and not self.caches.length:
            self._set_padding(text)
        self.write_text(text)
        self.logits_after = 0
        calls = self._calls_up_to(len(text), 1)
        self._stepper.load([*calls, *self._later_calls(draft)])
        self._run(calls, len(text))
        self.logits_after = len(text)
        self._programs.collect_garbage_once()

    def step(self, length: int, count: int = 1) -> None:
        """Gives logits to the last `count` of `length` tokens, and overwrites what follows each with its choice."""
        self.caches.rewind(length - count)
        self._reserve(length)
        self.logits_after = 0
        is_next, pair = count == 1 and self.caches.length == length - 1, self._prepared.pop(length, None)
        # A profile watches only the general path, and may have begun since these were prepared.
        if pair and is_next and not (_profiler.is_on or self.caches.is_rescaled_between(length - 1, length)):
            self._run([pair[0]], length, pair[1])
        else:
            self._run(self._calls_up_to(length, count), length, self._chooser.call(self._choice_shapes(length, count)))
        self.logits_after = length - count + 1

    def choose(self, length: int) -> None:
        """From the logits that are there."""
        self.lane.run(self._chooser.call(self._choice_shapes(length, 1)))

    def prepare(self, count: int) -> None:
        """Gets ready for so many more steps. The time to call it is before a wait for the device.

        Many are worked out together. One by one, each would find the processor's caches full of weights.
        """
        past, longest = self.caches.length, min(self.caches.capacity, self._architecture.context - 1)
        if past < (coming := min(past + count, longest)) and coming not in self._prepared:
            first = next(length for length in range(past + 1, coming + 1) if length not in self._prepared)
            last = min(first + _STEPS_PREPARED - 1, longest)
            ends = [(self._shapes(length - 1, 1, 1), self._choice_shapes(length, 1)) for length in (first, last)]
            both = zip((self._stepper, self._chooser), *ends)
            self._prepared = {length: self._prepared.get(length) for length in range(past + 1, last + 1)}
            with suppress(InvalidArgument):
                calls = zip(*(stepper.calls_between(start, end, last - first) for stepper, start, end in both))
                self._prepared |= dict(enumerate(calls, first))
        if self.runs_ahead and (pair := self._prepared.get(coming)):
            self.lane.capture(*pair)

    def reorder(self, parents: Array) -> None:
        """Each row takes the caches of its parent."""
        stepper, order = self._reordering
        self.lane.write(order, parents)
        self.lane.run(stepper.call({**self._layout.cache_shapes(self.rows, self.caches.length), PARENTS: order.shape}))

    @cached_property
    def longest_draft(self) -> int:
        """0 if it cannot check one, as when an export gives the last position's logits alone."""
        if self.rows > 1 or not (self._layout.can_rewind and self._has_all_logits):
            return 0
        return _CPU_DRAFT if self._runtime.place.kind == "cpu" else MAX_DRAFT

    def text(self, length: int) -> Array:
        return self._read(self._text, length)

    def logits(self) -> Array:
        return self._read(self._logits, 1)

    def candidates(self) -> tuple[Array, Array]:
        return self._read(self._candidates[SCORES], 1)[0], self._read(self._candidates[CANDIDATES], 1)[0]

    def logits_of(self, positions: range) -> Array:
        """Unless they are there, it computes those positions again, into a tensor of their own."""
        if (count := len(positions)) == 1 and positions.stop == self.logits_after:
            return self.logits()
        if count > 1:
            self._require_unpadded("the logits of all positions")
        self.caches.rewind(positions.start)
        pieces = self._pieces(positions.stop, _LOGITS_PIECE, 1)
        logits = self._new_logits(max(map(len, pieces)))
        stepper, found = self._stepper_into(logits), []
        for piece in pieces:
            wanted = len(piece) if self._has_all_logits else 1
            self._run([stepper.call(self._shapes(piece.start, len(piece), wanted))], piece.stop)
            found.append(self._read(logits, wanted))
        return np.concatenate(found)[-count if self._has_all_logits else -1 :]

    @cached_property
    def _has_all_logits(self) -> bool:
        self._reserve(2)
        return (
            self._stepper_into(self._new_logits(2)).call(self._shapes(0, 2, 2)).trace.shapes.get(LOGITS, (1,))[0] == 2
        )

    @cached_property
    def _reordering(self) -> tuple[Stepper, DeviceTensor]:
        order, runtime = self._tensor(np.int32, self.rows), self._programs.reordering(self.rows)
        return Stepper(runtime, self.lane.queue, {**self.caches.tensors, PARENTS: order}, self._layout.outputs), order

    def _reserve(self, length: int) -> None:
        if length > self.caches.capacity:
            self.caches.grow(length)
            self._stepper, self._loaded, self._prepared = self._stepper_into(self._logits), set(), {}
            vars(self).pop("_reordering", None)

    def _stepper_into(self, logits: DeviceTensor) -> Stepper:
        padding = {PADDING: self._padding} if self.rows > 1 else {}
        tensors = {**self.caches.tensors, **padding, TEXT: self._text, LOGITS: logits}
        return Stepper(self._runtime, self.lane.queue, tensors, self._layout.outputs)

    def _shapes(self, past: int, count: int, wanted: int) -> Shapes:
        return self._layout.shapes(self.rows, self._architecture.context, past, count, wanted)

    def _choice_shapes(self, length: int, count: int) -> Shapes:
        shapes = {TEXT: (length - count + 1, self.rows), LOGITS: (count, *self._logits.shape[1:])}
        return {**shapes, SETTINGS: self._settings.shape, NOISE: self._noise.shape}

    def _pieces(self, length: int, size: int, last: int) -> list[range]:
        """The positions of each step up to a length. The final one has at least the `last` few.

        Caches that would become wrong on the way are cleared, and the first step then makes the text long at once.
        """
        least = 0
        if self.caches.is_rescaled_between(self.caches.length, length):
            self._require_unpadded(f"more than {self._architecture.rescaled_after} tokens from this model")
            self.caches.clear()
            least = self._architecture.rescaled_after + 1
        past = self.caches.length
        ends = [*range(max(past + size, least), length - max(last, 1) + 1, size), length]
        return list(map(range, [past, *ends], ends))

    def _calls_up_to(self, length: int, wanted: int) -> list[Call]:
        pieces = self._pieces(length, self._piece, wanted)
        return [self._stepper.call(self._shapes(x.start, len(x), wanted * (x.stop == length))) for x in pieces]

    def _later_calls(self, draft: int) -> Iterator[Call]:
        """A step at each class of lengths, so that none has to wait for its kernels in the middle of a text."""
        for count in {size_class(count)[0] for count in range(1, draft + 2)} - self._loaded:
            past = 1
            # The model may refuse a length that no text will reach.
            with suppress(InvalidArgument):
                while past + count <= self.caches.capacity:
                    yield self._stepper.call(self._shapes(past, count, count))
                    past = size_class(past)[1] + 1
            self._loaded.add(count)

    def _run(self, calls: list[Call], length: int, choice: Call | None = None) -> None:
        try:
            for call in calls:
                self.lane.run(call, choice if call is calls[-1] else None)
            self.caches.length = length
        except BaseException:
            # After an interrupt, nothing tells how far a recurrent state has advanced.
            if not self._layout.can_rewind:
                self.caches.clear()
            raise

    def _set_padding(self, text: Array) -> None:
        """For a new batch, whose rows end together."""
        paddings, self._is_padded = (text == self._architecture.vocabulary).sum(axis=0, dtype=np.int32), False
        if paddings.any() and self._layout.counts_mask:
            # Such a model needs the padding at the end, where causality hides it. The rows' last tokens and those
            # that follow then overwrite it.
            self.lane.write(self._padding, np.zeros_like(paddings))
            self.write_text(np.stack([np.roll(row, -padding) for row, padding in zip(text.T, paddings)], axis=1))
            self._run(self._calls_up_to(len(text) - 1, 0), len(text) - 1)
        self.lane.write(self._padding, paddings)
        self._is_padded = bool(paddings.any())
        if not self._layout.can_rewind:
            self._require_unpadded("text from a model with a recurrent state")

    def _require_unpadded(self, wanted: str) -> None:
        if self._is_padded:
            raise Unsupported(f"a batch of unequal prompts cannot give {wanted}. Run them one by one.")

    def _new_logits(self, positions: int) -> DeviceTensor:
        return self._tensor(np.float32, positions, self.rows, self._architecture.vocabulary)

    def _tensor(self, dtype: type, *shape: int) -> DeviceTensor:
        """It may be used in part along its first axis, which keeps it dense."""
        return replace(self._runtime.place.empty(shape, np.dtype(dtype)), growth=(0, shape[0]))

    def _read(self, tensor: DeviceTensor, length: int) -> Array:
        array = self.lane.read(tensor, np.empty(resized(tensor.shape, 0, length), tensor.dtype))
        self.lane.wait()
        return array
