import json

import ostinato
from benchmarks import soak
from ostinato._api.providers import DEVICES


def test_a_short_soak_is_right(provider, tmp_path):
    path = tmp_path / "soak.json"
    soak.main(["--device", DEVICES[provider], "--runs", "400", "--shapes", "40", "--json", str(path)])
    stages = json.loads(path.read_text())["stages"]
    assert stages[-1]["replays"] == 400 and not any(stage["wrong"] for stage in stages)


def test_a_stale_answer_fails_the_soak(monkeypatch):
    run, first = ostinato.InferenceSession.run, {}

    def stale(session, names, feed):
        return first.setdefault(feed["ids"].shape, run(session, names, feed))

    monkeypatch.setattr(ostinato.InferenceSession, "run", stale)
    assert soak.main(["--runs", "40", "--shapes", "2"]) == 1
