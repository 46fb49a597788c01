import json

from ostinato import profiler
from tests.cli.commands import printed, reported
from tests.support import mlp, rows, session


def test_a_page_for_this_machines_device_measures_its_peaks_and_a_saved_profile_keeps_them(provider, tmp_path):
    opened, started = session(mlp(), provider), profiler.start(tmp_path / "p")
    opened.run(None, rows(3))
    profiler.finalize(started)
    printed("view", tmp_path / "p", "--html", tmp_path / "p.html", "--output", tmp_path / "saved.hatchet")
    ((device,),) = (each.values() for each in json.loads((tmp_path / "saved.hatchet").read_text())[1].values())
    assert 0 < device["peak_flops"] < 1e16 and 0 < device["peak_bandwidth"] < 1e14
    assert {each["bound"] for each in reported("view", tmp_path / "saved")["kernels"]} <= {"memory", "arithmetic"}
    assert "bound by" in printed("view", tmp_path / "saved")
