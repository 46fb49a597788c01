"""The decoding benchmark, and the example's loop that it times, on a decoder of one small layer."""

import json

import numpy as np

from benchmarks.decode.case import ARCHITECTURE
from benchmarks.decode.measure import main
from examples.generate import Decoder, generate
from tests.support import build, normal, reference, session

WORDS = ARCHITECTURE["vocab_size"]


def decoder():
    return build(
        """g (int64[B, L] input_ids, int64[B, S] attention_mask, float[B, 1, P, 64] "past_key_values.0.key")
            => (float[B, L, V] logits, float[B, 1, S, 64] "present.0.key") {
            e = Gather(table, input_ids)  x = MatMul(e, w)  h = Unsqueeze(x, one)
            "present.0.key" = Concat<axis = 2>("past_key_values.0.key", h)
            keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")  s = MatMul(h, keys)  p = Softmax(s)
            o = MatMul(p, "present.0.key")  y = Squeeze(o, one)  z = MatMul(y, back)  logits = MatMul(z, out) }""",
        table=normal(WORDS, 4),
        w=normal(4, 64) / 8,
        back=normal(64, 4),
        out=normal(4, WORDS),
        one=np.int64([1]),
    )


def test_greedy_tokens_are_onnxruntimes_and_come_again_after_rewinding():
    theirs, past, tokens, expected = reference(decoder()), np.zeros((1, 1, 0, 64), np.float32), [5, 9, 300], []
    for _ in range(6):
        mask = np.ones((1, past.shape[2] + len(tokens)), np.int64)
        logits, past = theirs.run(None, {"input_ids": [tokens], "attention_mask": mask, "past_key_values.0.key": past})
        expected += (tokens := [int(logits[0, -1].argmax())])
    ours = Decoder(session(decoder()), 8, 64)
    assert list(generate(ours, [5, 9, 300], 6)) == expected
    ours.rewind()
    assert list(generate(ours, [5, 9, 300], 6, end=expected[2])) == expected[: expected.index(expected[2])]


def test_both_runtimes_are_checked_and_timed(tmp_path, monkeypatch):
    monkeypatch.setenv("OSTINATO_CACHE_DIR", str(tmp_path))
    (model := tmp_path / "model.onnx").write_bytes(decoder())
    options = f"--device cpu --threads 1 --prompt 5 --tokens 4 --rounds 1 --model {model} --json {tmp_path / 'out'}"
    assert main(options.split()) == 0
    results = json.loads((tmp_path / "out").read_text())["results"]
    assert results.keys() == {"ostinato", "onnxruntime"} and 0 < results["ostinato"]["error"] < 1e-4
    assert all(each["tokens a second"] > 0 for each in results.values())
