import numpy as np

from benchmarks.browser import speed
from benchmarks.browser.page import export_web, served
from tests.support import mlp, rows


def test_a_page_is_timed_its_downloads_are_counted_and_a_wrong_answer_is_noticed(browser, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(mlp())
    export_web(model, "-o", tmp_path / "reduced", "--target", "wasm")
    feed, expected = speed.answered(model, {"rows": rows(3)})["rows"]
    with served(tmp_path) as server:
        trial = speed.Trial(browser, server, speed.WAYS["reduced"])
        assert trial.first_result(feed, expected) > trial.latency(feed, expected, 0.01) >= 0
        assert 0 < speed.kilobytes(trial.downloaded) < speed.kilobytes((tmp_path / "reduced").rglob("*"))
        assert trial.error < 1e-5
        trial.latency(feed, [np.roll(expected[0], 1)], 0.01)
        assert trial.error > 0.1
