"""How many threads the process can keep busy, and how many a session has."""

import math

import pytest

from ostinato import _processors
from ostinato._devices.cpu import cores
from ostinato._errors import InvalidArgument

V1 = {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "root", "kind", "files", "quota"),
    [
        ("0::/", "/", "cgroup2", {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/", "/", "cgroup2", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/app", "/", "cgroup2", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "400000 100000"}, 2),
        ("0::/ours", "/", "cgroup2", {"theirs/cpu.max": "100000 100000"}, math.inf),
        ("3:cpu,cpuacct:/docker/1f", "/docker/1f", "cgroup", V1, 2.5),
        ("3:cpu:/", "/", "cgroup", V1 | {"cpu.cfs_quota_us": "-1\n"}, math.inf),
        ("3:cpuset:/", "/", "cgroup", V1, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_groups_above_the_process(tmp_path, group, root, kind, files, quota):
    mounts = f"22 1 0:5 / /proc rw - proc proc rw\n37 22 0:33 {root} {tmp_path} rw shared:9 - {kind} {kind} rw\n"
    for name, text in {**files, "self/cgroup": f"9:memory:/other\n{group}\n", "self/mountinfo": mounts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _processors.cpu_quota(tmp_path / "self") == quota


@pytest.mark.parametrize(
    ("quota", "variable", "threads"), [(math.inf, "", 8), (3.5, "0", 3), (0.2, "", 1), (2, "5", 5)]
)
def test_the_environment_comes_before_the_quota_and_the_cores(monkeypatch, quota, variable, threads):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(_processors, "_core_of", lambda processor: processor // 2)
    monkeypatch.setattr(_processors, "cpu_quota", lambda: quota)
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", variable)
    assert cores.default_threads() == threads


@pytest.mark.parametrize(("quota", "processors"), [(math.inf, 16), (3.5, 4), (0.2, 1)])
def test_short_work_keeps_to_the_quota_too(monkeypatch, quota, processors):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(_processors, "cpu_quota", lambda: quota)
    assert _processors.usable_processors() == processors


def test_a_variable_that_is_no_count_is_refused(monkeypatch):
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "-2")
    with pytest.raises(InvalidArgument, match="ORT_INTRA_OP_NUM_THREADS is '-2'"):
        cores.default_threads()
