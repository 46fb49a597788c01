import numpy as np

from benchmarks.browser import generation, speed
from benchmarks.browser.page import export_web, served
from tests.support import mlp, rows
from tests.web.hub import write_hub
from tests.web.vite import EXAMPLE, require_installed


def test_a_page_is_timed_its_downloads_are_counted_and_a_wrong_answer_is_noticed(browser, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(mlp())
    export_web(model, "-o", tmp_path / "reduced", "--target", "wasm")
    feed, expected = speed.answered(model, {"rows": rows(3)})["rows"]
    with served(tmp_path) as server:
        trial = speed.Trial(browser, server, speed.WAYS["reduced"], threads=1)
        assert trial.first_result(feed, expected) > trial.latency(feed, expected, 0.01) >= 0
        assert 0 < speed.kilobytes(trial.downloaded) < speed.kilobytes((tmp_path / "reduced").rglob("*"))
        assert trial.error < 1e-5
        trial.latency(feed, [np.roll(expected[0], 1)], 0.01)
        assert trial.error > 0.1


def test_a_decoder_is_timed_under_the_library_and_compared_with_the_peer(browser, tmp_path):
    require_installed(packages := EXAMPLE / "node_modules")
    decoder = next(path for path in write_hub(tmp_path / "hub") if path.name == "model_q4.onnx")
    model = decoder.rename(decoder.parents[1] / "model.onnx").parent
    (site := tmp_path / "site").mkdir()
    options = generation.make_site(site, model, packages, False)
    with served(site) as server:
        trials = {name: generation.Trial(browser, server, name, options, 1) for name in (generation.PEER, "reduced")}
        arguments = generation.parse([str(model), "--prompt", "the cat", "--tokens", "8", "--rounds", "1"])
        result = generation.measure(trials, arguments)["reduced"]
    assert result["same_text"] and len(result["text"].split()) == 8
    assert result["tokens_a_second"] > 0 and result["error"] < 1e-4
