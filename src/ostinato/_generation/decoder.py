"""A batch of texts on the device: their tokens, their caches, and the steps that advance them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ostinato._dtypes import Array
from ostinato._generation.choice import CANDIDATES, LONGER_TEXT, NOISE, PARENTS, SCORES, SETTING_NAMES, SETTINGS, Rules
from ostinato._generation.errors import InvalidArgument, Unsupported
from ostinato._generation.options import MAX_DRAFT
from ostinato._generation.programs import Programs
from ostinato._generation.step_model import LENGTH_AXIS, LOGITS, PADDING, TEXT
from ostinato._generation.stepper import Call, Lane, Stepper
from ostinato._lazy import cached_property
from ostinato._runtime.shape_matcher import Shapes
from ostinato._runtime.sizing import size_class
from ostinato._runtime.tensor import DeviceTensor, resized

# The tokens of a prompt that one step takes, in all rows together. A card needs this many to be kept busy.
_PIECE, _CUDA_PIECE = 512, 4096
# The positions whose logits one step gives, when all are asked for.
_LOGITS_PIECE = 64
_PREPARED = 64
# The CPU's kernels give each of four positions the bits that it would get alone, where activations are integers.
_CPU_DRAFT = 3
# Most texts end far short of a long context, so the caches start no longer than this, and double when they are full.
_LEAST_CAPACITY, _MOST_FIRST_CAPACITY = 256, 8192


class Decoder:
    """Texts are int32[length, rows]. The caches hold the first `past` tokens of the text that was last written.

    Only the methods that return an array wait for the device.
    """

    def __init__(self, programs: Programs, rows: int) -> None:
        self.rows, self.past, self.capacity = rows, 0, 0
        self._programs, self._architecture, self._layout = programs, programs.architecture, programs.layout
        self._runtime = programs.step(rows)
        self.lane = Lane(programs.device.queue())
        self.piece = self.usual_piece = max((_CUDA_PIECE if self._runtime.place.kind == "cuda" else _PIECE) // rows, 1)
        # Steps that run ahead are often undone, and a CPU has nothing to gain by them.
        self.runs_ahead = self._layout.can_rewind and self._runtime.place.kind != "cpu"
        context, vocabulary = self._architecture.context, self._architecture.vocabulary
        self._text, self._noise = (
            self._growing(np.int32, context, rows),
            self._growing(np.float32, context, rows),
        )
        self._logits = self._growing(np.float32, MAX_DRAFT + 1 if rows == 1 else 1, rows, vocabulary)
        self._settings, self._padding = self._growing(np.float32, len(SETTING_NAMES)), self._growing(np.int32, rows)
        self._paddings = np.zeros(rows, np.int32)
        self._caches: dict[str, DeviceTensor] = {}
        self._choosers: dict[Rules, tuple[Stepper, dict[str, DeviceTensor]]] = {}
        self._loaded: set[int] = set()
        self._prepared: dict[int, tuple[Call, ...] | None] = {}

    def configure(self, rules: Rules, settings: Array) -> None:
        """Sets how tokens are chosen from now on."""
        if rules not in self._choosers:
            outputs = {SCORES: np.float32, CANDIDATES: np.int32} if rules.candidates else {}
            results = {name: self._growing(dtype, 1, self.rows, rules.candidates) for name, dtype in outputs.items()}
            tensors = {TEXT: self._text, LOGITS: self._logits, SETTINGS: self._settings, NOISE: self._noise, **results}
            updated = {} if results else {TEXT: LONGER_TEXT}
            self._choosers[rules] = Stepper(self._programs.choice(rules), self.lane, tensors, updated), results
        self._chooser, self._candidates = self._choosers[rules]
        self._prepared = {}
        self.lane.write(self._settings, settings)

    def write_noise(self, noise: Array) -> None:
        self.lane.write(self._noise, noise)

    def write_text(self, text: Array) -> None:
        self.lane.write(self._text, text.copy())

    def write_logits(self, logits: Array) -> None:
        self.lane.write(self._logits, logits)

    def reserve(self, length: int) -> None:
        """Makes the caches long enough. What they hold is copied through the host."""
        if length <= self.capacity:
            return
        self.lane.wait()
        capacity = min(max(1 << (length - 1).bit_length(), _LEAST_CAPACITY), self._architecture.context)
        caches, place = dict(self._caches), self._runtime.place
        for name, cache in self._layout.caches.items():
            if cache.grows or name not in caches:
                grown = place.empty(cache.sized(self.rows, capacity), cache.dtype.numpy)
                grown.shape = cache.sized(self.rows, self.past)
                grown.growth = (LENGTH_AXIS, capacity) if cache.grows else None
                if self.past:
                    place.fill(grown, replace(caches[name], shape=grown.shape))
                caches[name] = grown
        self._caches, self.capacity, self._loaded, self._prepared = caches, capacity, set(), {}
        self._stepper = self._stepper_into(self._logits)
        vars(self).pop("_reordering", None)

    def rewind(self, length: int) -> None:
        """Keeps at most this many tokens in the caches. A model that cannot go back starts again."""
        if length >= self.past:
            return
        is_rescaled = length <= self._architecture.rescaled_after < self.past
        self.past = length if self._layout.can_rewind and not is_rescaled else 0
        if not self.past:
            for tensor in self._caches.values():
                if not tensor.growth:
                    self.lane.write(tensor, np.zeros(tensor.shape, tensor.dtype))

    def feed(self, text: Array, max_length: int, draft: int) -> None:
        """Gives logits to the end of a text that continues what is cached. Builds what the following steps need."""
        self.rewind(len(text) - 1)
        self.reserve(max(len(text), min(max_length, _MOST_FIRST_CAPACITY)))
        if self.rows > 1 and not self.past:
            self._feed_padded(text)
        self.write_text(text)
        calls = [self._call(*piece) for piece in self._pieces(len(text), self.piece)]
        self._stepper.load([*calls, *self._later_calls(draft)])
        self._run(calls, len(text))
        self._programs.collect_garbage_once()

    def step(self, length: int, count: int = 1) -> None:
        """Gives logits to the last `count` of `length` tokens, and overwrites what follows each with its choice."""
        self.rewind(length - count)
        self.reserve(length)
        is_next = count == 1 and self.past + 1 == length and not self._rescales(length)
        if is_next and (pair := self._prepared.get(length)):
            self._run([pair[0]], length, pair[1])
        else:
            calls = [self._call(*piece) for piece in self._pieces(length, self.piece, count)]
            self._run(calls, length, self._choice(length, count))

    def prepare(self, count: int) -> None:
        """Gets ready for so many more steps, while the device is busy.

        Many are worked out together. One by one, each would find the processor's caches full of weights.
        """
        first, last = self.past + 1, min(self.past + _PREPARED, self.capacity, self._architecture.context - 1)
        if first <= (coming := min(self.past + count, last)) and coming not in self._prepared:
            ends = [(self._shapes(length - 1, 1, 1), self._choice_shapes(length, 1)) for length in (first, last)]
            both = zip((self._stepper, self._chooser), *ends)
            self._prepared = dict.fromkeys(range(first, last + 1))
            with suppress(InvalidArgument):
                calls = zip(*(stepper.calls_between(start, end, last - first) for stepper, start, end in both))
                self._prepared |= dict(enumerate(calls, first))
        if self.runs_ahead and (pair := self._prepared.get(coming)):
            self.lane.capture(*pair)

    def choose(self, length: int, count: int = 1) -> None:
        """From the logits that are there."""
        self.lane.run(self._choice(length, count))

    def reorder(self, parents: Array) -> None:
        """Each row takes the caches of its parent."""
        stepper, order = self._reordering
        self.lane.write(order, parents)
        self.lane.run(stepper.call({**self._layout.cache_shapes(self.rows, self.past), PARENTS: (self.rows,)}))

    @cached_property
    def longest_draft(self) -> int:
        """0 if it cannot check one, as when an export gives the last position's logits alone."""
        if self.rows > 1 or not (self._layout.can_rewind and self._has_all_logits):
            return 0
        return _CPU_DRAFT if self._runtime.place.kind == "cpu" else MAX_DRAFT

    def room_for_draft(self, length: int) -> int:
        """A draft must not be what makes a text long, in the sense of `_rescales`."""
        short = self._architecture.rescaled_after
        return (short if length <= short else self._architecture.context) - length

    def text(self, length: int) -> Array:
        return self._read(self._text, length)

    def logits(self) -> Array:
        return self._read(self._logits, 1)

    def candidates(self) -> tuple[Array, Array]:
        return self._read(self._candidates[SCORES], 1)[0], self._read(self._candidates[CANDIDATES], 1)[0]

    def all_logits(self, text: Array, count: int) -> Array:
        """Computes the last `count` positions again, this time with the logits of each."""
        self._require_unpadded("the logits of all positions")
        self.rewind(len(text) - count)
        pieces = list(self._pieces(len(text), _LOGITS_PIECE))
        logits = self._growing(np.float32, max(added for _, added, _ in pieces), *self._logits.shape[1:])
        stepper, found = self._stepper_into(logits), []
        for past, added, _ in pieces:
            wanted = added if self._has_all_logits else 1
            self._run([stepper.call(self._shapes(past, added, wanted))], past + added)
            found.append(self._read(logits, wanted))
        return np.concatenate(found)[-count if self._has_all_logits else -1 :]

    def cache(self, output: str) -> Array | None:
        self.lane.wait()
        for name, cache in self._layout.caches.items():
            if cache.output == output:
                return self._runtime.place.read(replace(self._caches[name], shape=cache.sized(self.rows, self.past)))
        return None

    @cached_property
    def _has_all_logits(self) -> bool:
        self.reserve(2)
        return self._call(0, 2, 2).trace.shapes.get(LOGITS, (1,))[0] == 2

    @cached_property
    def _reordering(self) -> tuple[Stepper, DeviceTensor]:
        order = self._growing(np.int32, self.rows)
        tensors = {**self._caches, PARENTS: order}
        return Stepper(self._programs.reordering(self.rows), self.lane, tensors, self._layout.outputs), order

    def _stepper_into(self, logits: DeviceTensor) -> Stepper:
        tensors = {**self._caches, TEXT: self._text, LOGITS: logits} | (
            {PADDING: self._padding} if self.rows > 1 else {}
        )
        return Stepper(self._runtime, self.lane, tensors, self._layout.outputs)

    def _call(self, past: int, count: int, wanted: int) -> Call:
        return self._stepper.call(self._shapes(past, count, wanted))

    def _choice(self, length: int, count: int) -> Call:
        return self._chooser.call(self._choice_shapes(length, count))

    def _shapes(self, past: int, count: int, wanted: int) -> Shapes:
        return self._layout.shapes(self.rows, self._architecture.context, past, count, wanted)

    def _choice_shapes(self, length: int, count: int) -> Shapes:
        shapes = {TEXT: (length - count + 1, self.rows), LOGITS: (count, *self._logits.shape[1:])}
        return {**shapes, SETTINGS: self._settings.shape, NOISE: self._noise.shape}

    def _run(self, calls: list[Call], length: int, choice: Call | None = None) -> None:
        try:
            for call in calls:
                self.lane.run(call, choice if call is calls[-1] else None)
            self.past = length
        except BaseException:
            # After an interrupt, nothing tells how far a recurrent state has advanced.
            if not self._layout.can_rewind:
                self.past = length
                self.rewind(0)
            raise

    def _pieces(self, length: int, piece: int, wanted: int = 1) -> Iterator[tuple[int, int, int]]:
        """The sizes of the steps from the end of the caches to a length. Only the last has logits."""
        least = 0
        if self._rescales(length):
            self._require_unpadded(f"more than {self._architecture.rescaled_after} tokens from this model")
            self.rewind(0)
            least = self._architecture.rescaled_after + 1
        past = self.past
        while past < length:
            end = max(past + piece, least)
            end = length if end > length - wanted else end
            yield past, end - past, wanted * (end == length)
            past = end

    def _rescales(self, length: int) -> bool:
        """LongRoPE turns all the keys by other angles once a text is long, so those that are cached become wrong."""
        return self.past <= self._architecture.rescaled_after < length

    def _later_calls(self, draft: int) -> Iterator[Call]:
        """A step at each class of lengths, so that none has to wait for its kernels in the middle of a text."""
        for count in {size_class(count)[0] for count in range(1, draft + 2)} - self._loaded:
            past = 1
            # The model may refuse a length that no text will reach.
            with suppress(InvalidArgument):
                while past + count <= self.capacity:
                    yield self._call(past, count, count)
                    past = size_class(past)[1] + 1
            self._loaded.add(count)

    def _feed_padded(self, text: Array) -> None:
        """Sets the padding of a batch whose rows end together."""
        paddings = (text == self._architecture.vocabulary).sum(axis=0, dtype=np.int32)
        if paddings.any() and self._layout.counts_mask:
            # With the padding moved to the end, causality hides it. Later tokens then overwrite it, from the last on.
            self._pad(np.zeros_like(paddings))
            self.write_text(np.stack([np.roll(row, -padding) for row, padding in zip(text.T, paddings)], axis=1))
            self._run([self._call(*piece) for piece in self._pieces(len(text) - 1, self.piece, 0)], len(text) - 1)
        self._pad(paddings)
        if not self._layout.can_rewind:
            self._require_unpadded("text from a model with a recurrent state")

    def _require_unpadded(self, wanted: str) -> None:
        if self._paddings.any():
            raise Unsupported(f"a batch of unequal prompts cannot give {wanted}. Run them one by one.")

    def _pad(self, paddings: Array) -> None:
        if not np.array_equal(paddings, self._paddings):
            self._paddings = paddings
            self.lane.write(self._padding, paddings)

    def _growing(self, dtype: type, *shape: int) -> DeviceTensor:
        """Along its first axis, so that any part of it that is used is dense."""
        return replace(self._runtime.place.empty(shape, np.dtype(dtype)), growth=(0, shape[0]))

    def _read(self, tensor: DeviceTensor, length: int) -> Array:
        array = self.lane.read(tensor, np.empty(resized(tensor.shape, 0, length), tensor.dtype))
        self.lane.wait()
        return array
