"""Each opener gives a function that begins a text. That gives another, from the next tokens to the last's logits."""

import numpy as np

from benchmarks.decode.case import HEAD_WIDTH
from benchmarks.runtimes.sessions import import_onnxruntime, open_session, ostinato_session
from examples.generate import PAST, PRESENT, TYPES, Decoder


def open_ostinato(case, settings):
    decoder = Decoder(ostinato_session(str(case.path), settings), case.capacity, HEAD_WIDTH)

    def begin():
        decoder.rewind()
        return decoder.feed

    return begin


def open_transformers(case, settings):
    from benchmarks.decode.seeded import Compiled

    return Compiled(case, settings)


def open_onnxruntime(case, settings):
    onnxruntime = import_onnxruntime()
    session = open_session(onnxruntime, str(case.path), settings, {})
    # An export of onnxruntime-genai's can update a cache of full length in place, as its own generator has it do.
    in_place = session.get_modelmeta().producer_name == "onnxruntime-genai"
    return lambda: _Bound(onnxruntime, session, case.capacity, in_place).feed


class _Bound:
    """The cache never leaves onnxruntime's hands."""

    def __init__(self, onnxruntime, session, capacity, in_place):
        self.session, self.binding, self.in_place, self.length = session, session.io_binding(), in_place, 0
        self.names, self.caches = [each.name for each in session.get_inputs()], []
        caches = [each for each in session.get_inputs() if each.name.startswith(PAST)]
        self.outputs = {each.name: each.name.replace(PAST, PRESENT) for each in caches}
        self.binding.bind_output("logits")
        for each in caches:
            zeros = np.zeros((1, each.shape[1], capacity if in_place else 0, HEAD_WIDTH), TYPES[each.type])
            cache = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
            self.binding.bind_ortvalue_input(each.name, cache)
            self.binding.bind_ortvalue_output(self.outputs[each.name], cache)
            self.caches.append(cache)

    def feed(self, tokens):
        binding, start, self.length = self.binding, self.length, self.length + len(tokens)
        feeds = {"input_ids": tokens, "attention_mask": [1] * self.length, "position_ids": range(start, self.length)}
        for name in feeds.keys() & self.names:
            binding.bind_cpu_input(name, np.array([feeds[name]], np.int64))
        for name in ("logits", *(() if self.in_place else self.outputs.values())):
            binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        for name, present in zip(() if self.in_place else self.outputs, presents):
            binding.bind_ortvalue_input(name, present)
        return logits.numpy()[0, -1]


OPENERS = {"ostinato": open_ostinato, "transformers": open_transformers, "onnxruntime": open_onnxruntime}
