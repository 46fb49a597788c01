"""The example that runs transformers.js on each build, with tiny models from the tests' own server."""

import os
import shutil
import subprocess

import numpy as np
import pytest

from ostinato._cli.application import run_application
from ostinato._web.transformers_js import embedded_models
from tests.support import assert_close, normal, reference
from tests.web import hub
from tests.web.harness import RUN_EACH, in_node
from tests.web.vite import EXAMPLE, require_installed

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
DRAW = """(pixels) => {
  const canvas = Object.assign(document.createElement("canvas"), { width: 7, height: 6 });
  canvas.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), 7), 0, 0);
  return new Promise((resolve) => canvas.toBlob(async (blob) => resolve([...await blob.bytes()])));
}"""


@pytest.fixture(scope="module")
def models(root):
    require_installed(EXAMPLE / "node_modules")
    return hub.write_hub(root / "hub")


@pytest.fixture(scope="module")
def reduced(root, models):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(EXAMPLE)
        options = ["--transformers-js", "--target", "wasm", "-o", str(root / "reduced")]
        assert run_application(["export-web", *map(str, models), *options]) == 0
    return root / "reduced"


@pytest.fixture(scope="module", params=["reduced", "full"])
def page(request, browser, origin, root, models):
    project = root / f"example-{request.param}"
    shutil.copytree(EXAMPLE, project, ignore=shutil.ignore_patterns("node_modules", "site", "dist"))
    shutil.copytree(request.getfixturevalue(request.param), project / "site")
    (project / "node_modules").symlink_to(EXAMPLE / "node_modules")
    command = ["node", "node_modules/vite/bin/vite.js", "build", "--base=./"]
    subprocess.run(command, cwd=project, env={**os.environ, "VITE_HUB": f"{origin}hub/"}, check=True)
    assert not list(project.glob("dist/assets/ort*"))
    page, elsewhere = browser.new_page(), []
    page.context.route(
        lambda url: not url.startswith(origin), lambda route: (elsewhere.append(route.request.url), route.abort())
    )
    page.goto(f"{origin}{project.name}/dist/")
    yield page
    page.close()
    assert not elsewhere


def submitted(page, form):
    page.click(f"#{form} button")
    page.wait_for_selector(f"#{form} button:enabled", timeout=120_000)
    return page.inner_text(f"#{form} output")


def tokens(text):
    return np.array([[hub.WORDS.index(word) for word in text.split()]])


def test_embeddings(page):
    sentences, means = {"first": "the cat sat", "second": "a kitten rests on a rug"}, []
    for name, text in sentences.items():
        page.fill(f"[name={name}]", text)
        (states,) = reference(hub.ENCODER).run(None, dict.fromkeys(["input_ids", "attention_mask"], tokens(text)))
        means.append(states[0].mean(0) / np.linalg.norm(states[0].mean(0)))
    assert float(submitted(page, "compare").split()[-1]) == pytest.approx(means[0] @ means[1], abs=1e-4)


def test_image_classification(page):
    picture = page.evaluate(DRAW, np.pad(PIXELS, [(0, 0), (0, 0), (0, 1)], constant_values=255).ravel().tolist())
    page.set_input_files("[name=image]", {"name": "a.png", "mimeType": "image/png", "buffer": bytes(picture)})
    shown = dict(line.split(": ", 1) for line in submitted(page, "classify").splitlines())
    (logits,) = reference(hub.CLASSIFIER).run(None, {"pixel_values": np.float32(PIXELS.transpose(2, 0, 1)[None] / 255)})
    scores = np.exp(logits[0]) / np.exp(logits).sum()
    expected = {"abcde"[place]: scores[place] for place in np.argsort(-scores)[:3]}
    assert {label: float(score) for label, score in shown.items()} == pytest.approx(expected, abs=1e-4)


def test_text_generation(page):
    page.fill("[name=question]", question := "why is the sky blue")
    peer, sequence = reference(hub.DECODER), tokens(question)
    empty = {f"past_key_values.0.{name}": normal(1, 1, 0, 16) for name in ("key", "value")}
    for _ in range(64):
        (logits,) = peer.run(["logits"], {"input_ids": sequence, "attention_mask": np.ones_like(sequence), **empty})
        sequence = np.append(sequence, [[logits[0, -1].argmax()]], 1)
    expected = [hub.WORDS[token] for token in sequence[0, -64:]]
    assert len(set(expected)) > 2 and submitted(page, "generate").split() == expected


RESIZES = [{"x": normal(2, 3, 5, 4), "s": np.array([2, 3, *size])} for size in [(9, 11), (2, 3)]]
EMBEDDED = {
    **{f"{mode}_interpolate_4d": RESIZES for mode in ("nearest", "bilinear", "bicubic")},
    "matmul": [{"a": normal(9, 20), "b": normal(20, 1)}],
    "rfft": [{"x": normal(3, size, 1), "a": np.array(1)} for size in (8, 5)],
    "stft": [{"s": normal(1, 40, 1), "j": np.array(3), "w": normal(10), "l": np.array(10)}],
    "top_k": [{"x": normal(*shape), "k": np.array([k])} for shape, k in [((999,), 50), ((1, 7), 7), ((2, 1, 9), 1)]],
    "slice": [{"x": normal(1, 3, 9, 9)} | dict(zip("seat", np.array([[1, 2], [7, 5], [2, 3], [1, 1]])))],
}


@pytest.mark.parametrize("name", EMBEDDED)
def test_a_reduced_build_runs_the_models_inside_the_library(reduced, tmp_path, name):
    found = {source.name.split()[1]: source.model for source in embedded_models(EXAMPLE, "wasm")}
    assert found.keys() == EMBEDDED.keys()
    (tmp_path / "model.onnx").write_bytes(found[name])
    got = in_node(reduced, RUN_EACH, provider="wasm", feeds=EMBEDDED[name], model=str(tmp_path / "model.onnx"))
    assert_close(got, [reference(found[name]).run(None, feed) for feed in EMBEDDED[name]])
