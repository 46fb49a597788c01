"""Ostinato and onnxruntime-genai, which are called alike."""

import importlib
import json
import os

import numpy as np

from benchmarks.decode.case import SAMPLING


class Runner:
    def __init__(self, package, case, settings):
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.og = importlib.import_module(package)
        config = self.og.Config(str(case.path))
        config.clear_providers()
        if settings.device != "cpu":
            config.append_provider(settings.device)
        for option in settings.options.items() if package == "ostinato.genai" else ():
            config.set_provider_option(settings.device, *option)
        threads = {"intra_op_num_threads": settings.threads} if settings.threads else {}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": threads}}}))
        self.model = self.og.Model(config)

    def logits(self, prompt, following):
        generator, rows = self._generator(len(prompt) + len(following) + 1), []
        for tokens in (prompt, *([token] for token in following)):
            generator.append_tokens(tokens)
            rows.append(generator.get_logits().ravel().copy())
        return np.array(rows)

    def generate(self, prompt, count, samples=False):
        """Yields once when it is ready to start, and then each token as a caller would get it."""
        generator = self._generator(len(prompt) + count, samples)
        yield
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def _generator(self, length, samples=False):
        params = self.og.GeneratorParams(self.model)
        sampling = SAMPLING | {"random_seed": 0} if samples else {}
        params.set_search_options(max_length=length, min_length=length, do_sample=samples, **sampling)
        return self.og.Generator(self.model, params)
