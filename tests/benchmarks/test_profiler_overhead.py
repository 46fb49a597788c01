import pytest

from benchmarks import cupti, profiler_overhead
from benchmarks.runtimes import Settings
from ostinato import profiler


def test_a_chain_has_a_kernel_for_each_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subject = profiler_overhead.Subject(10, Settings("cpu", threads=1))
    try:
        assert profiler_overhead.overhead(subject, rounds=1, seconds=0.01)["kernels"] == 10
        assert profiler_overhead.thread_cost(subject, rounds=1)["plain"] > 0
    finally:
        profiler.finalize(subject.profile)


def runs(*durations, count=4):
    return [{"name": f"k{n % 3}", "ts": 200 * n, "dur": duration} for n, duration in enumerate(durations * count)]


def test_kernels_are_matched_with_cuptis_from_the_end():
    found = cupti.compare(runs(1, 100, 100), runs(2.4, 109, 120)[1:], kernels=3, count=3)
    assert (found["agreeing"], found["largest gap, µs"], found["missed by CUPTI"]) == (2, -20, 1)
    with pytest.raises(RuntimeError, match="CUPTI 0"):
        cupti.compare(runs(1, 2, 3), [], kernels=3, count=3)
