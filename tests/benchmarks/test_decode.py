"""The decoding benchmark on its tiny model, and the example."""

import json
import sys

import numpy as np
import pytest

from benchmarks.decode.case import CHECKED, Case
from benchmarks.decode.export import export
from benchmarks.decode.measure import main
from examples import generate
from tests.generation.models import write
from tests.support import reference

OPTIONS = "--architecture tiny --type fp32 --device cpu --threads 1 --prompt 3 --long-prompt 4 --tokens 2 --rounds 1"


@pytest.mark.parametrize(("noise", "status"), [(0, 0), (1e-2, 1)])
def test_logits_are_checked_and_tokens_timed(noise, status, tmp_path):
    """onnxruntime's logits stand in for PyTorch's, which the benchmark would otherwise compute."""
    export(case := Case("tiny", False, "fp32", 3, 4, 2, tmp_path))
    session, text = reference(str(case.path / "model.onnx")), np.array([case.text])
    caches = {each.name: np.zeros((1, 1, 0, 64), np.float32) for each in session.get_inputs()[2:]}
    (logits,) = session.run(["logits"], {"input_ids": text, "attention_mask": np.ones_like(text), **caches})
    np.save(case.path / "expected_4.npy", logits[0, -CHECKED - 1 :] * (1 + noise))
    assert main([*OPTIONS.split(), "--folder", str(tmp_path), "--json", str(tmp_path / "out"), "--peers"]) == status
    assert json.loads((tmp_path / "out").read_text())["results"]["ostinato"]["sampled"] > 0


def test_the_example_answers(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", str(write(tmp_path)), "why", "--tokens", "5"])
    generate.main()
    answer, speed = capsys.readouterr().out.split("\n\n")
    assert answer and "tokens a second" in speed
