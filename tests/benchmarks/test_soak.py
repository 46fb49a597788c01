import json

import ostinato
from benchmarks import soak
from ostinato._api.providers import DEVICES


def test_a_short_soak_is_right(provider, tmp_path):
    path = tmp_path / "soak.json"
    soak.main(["--device", DEVICES[provider], "--runs", "400", "--shapes", "40", "--threads", "2", "--json", str(path)])
    stages = json.loads(path.read_text())["stages"]
    assert sum(stage["runs"] for stage in stages) == 400 and not any(stage["wrong"] for stage in stages)


def test_a_stale_answer_fails_the_soak(monkeypatch):
    run, first = ostinato.InferenceSession.run, {}

    def stale(session, names, feed):
        return first.setdefault((session, feed["ids"].shape), run(session, names, feed))

    monkeypatch.setattr(ostinato.InferenceSession, "run", stale)
    assert soak.main(["--runs", "80", "--shapes", "2", "--threads", "1"]) == 1
