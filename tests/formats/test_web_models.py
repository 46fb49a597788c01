"""Today's player opens the models that earlier releases exported. tests/web/test_player.py runs them in a browser."""

import numpy as np
import pytest

from tests.formats import models
from tests.support import assert_close, normal, reference
from tests.web.harness import RUN_EACH, export, in_node
from tests.web.models import CONTROL, CONTROL_FEEDS, DOUBLES, control_feed

CASES = {
    "control": (CONTROL, CONTROL_FEEDS),
    "decoder": (models.DECODER, [models.decoder_feed(0), models.decoder_feed(70)]),
    "pairs": (models.PAIRS, [models.pairs_feed(6)]),
    "sum": (models.SUM, [models.sum_feed(0), models.sum_feed(0, 3)]),
}


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSTINATO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return export(tmp_path_factory.mktemp("player"), DOUBLES, "--target", "wasm")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_it_gives_the_right_answers(kept, player, name, threads):
    model, feeds = CASES[name]
    script = f"env.wasm.numThreads = {threads}; {RUN_EACH}"
    got = in_node(player, script, provider="wasm", feeds=feeds, model=str(kept / "web" / name / "model.json"))
    assert_close(got, [reference(model).run(None, feed) for feed in feeds])


@pytest.mark.parametrize(
    ("name", "feed", "words"),
    [
        ("control", control_feed([5]), ["InvalidArgument", "Gather"]),
        ("pairs", models.pairs_feed(5), ["InvalidArgument", "Reshape"]),
        ("refusal", {"flag": np.array(False), "x": normal(2)}, ["InvalidGraph", "Unheard"]),
        ("sum", models.sum_feed(1), ["InvalidArgument", "no Plan"]),
    ],
)
def test_faults_refusals_and_checks_are_reported(kept, player, name, feed, words):
    script = "return failure((await open('wasm', {}, model)).run(feed));"
    error = in_node(player, script, feed=feed, model=str(kept / "web" / name / "model.json"))
    assert all(word in error for word in words)


def test_a_profile_names_the_nodes(kept, player):
    script = """const session = await open("wasm", { enableProfiling: true }, model);
        await session.run(feed);
        return JSON.stringify(session.endProfiling());"""
    text = in_node(player, script, feed=models.decoder_feed(2), model=str(kept / "web/decoder/model.json"))
    assert '"operator":"MatMul"' in text and '"name":"head"' in text and "/net/head/Tanh" in text
