import re

import pytest

from ostinato import InvalidArgument, NoSuchFile
from ostinato._profiler.viewer.peaks import Peak, Roof, roof_of
from ostinato._profiler.viewer.profile import filtered, merged, parse_profile, per_call, read_profile, to_hatchet
from ostinato._profiler.viewer.summary import Grouping, kernels, tree
from tests.profiler.viewer.profiles import H100, frame, hatchet, kernel, network, saved


def parsed(data):
    return parse_profile(data, "test")


def test_only_the_metrics_that_the_root_lists_roll_up():
    leaf = kernel("k", 500, flops=40, unlisted=7, **{"own (exc)": 3})
    root = tree(parsed(hatchet(frame("scope", leaf, tokens=5))))
    assert (root.time, root.count, root.flops, root.metrics) == (5000, 10, 40, {"tokens": 5})
    assert root.children[0].children[0].metrics == {"unlisted": 7, "own (exc)": 3}


def test_a_metric_that_is_not_finite_is_kept_as_text():
    assert kernels(parsed(hatchet(kernel("k", 5, tokens=float("nan")))))[0].details["tokens"] == "nan"


def test_operations_of_every_width_count():
    assert kernels(parsed(hatchet(kernel("k", 5, flops16=30, flops32=12))))[0].flops == 42


def test_kernels_stand_by_time_with_their_rates():
    first, *rest = kernels(parsed(network()))
    assert (first.name, first.place) == ("matmul_tanh", "request/net/first")
    assert (first.rate(first.flops), first.rate(first.bytes)) == (2e12, 1e11)
    assert [each.name for each in rest] == ["matmul", "softmax"]


def test_kernels_group_by_operator():
    groups = kernels(parsed(network()), by=Grouping.operator)
    assert [(each.name, each.time, each.place) for each in groups] == [
        ("MatMul", 90_000, "2 places"),
        ("Softmax", 10_000, "request/net"),
    ]


def test_merging_sums_totals_and_keeps_extremes():
    total = merged([parsed(network()), parsed(network(first=8000, count=5))])
    first = kernels(total)[0]
    assert (first.time, first.count, tree(total).metrics) == (100_000, 15, {"tokens": 240})
    assert (first.details["min_time (ns)"], first.details["max_time (ns)"]) == (5999, 8001)
    assert parsed(to_hatchet(total)) == total


def test_merging_does_not_sum_what_does_not_roll_up():
    total = merged(parsed(hatchet(frame("scope", longest=value, batch=8))) for value in (3, 5, 4))
    assert total.frames["scope",] == {"longest": [3, 5, 4], "batch": 8}


def test_merging_keeps_each_different_device():
    other = parsed(hatchet(kernel("k", 5), device={"arch": "80"}))
    assert merged([parsed(network()), other, other]).devices == {"CUDA": {"0": H100, "1": {"arch": "80"}}}


def test_filters_look_at_the_whole_path():
    kept = filtered(parsed(network()), re.compile("net/(first|second)"), re.compile("tanh$"))
    assert [each.name for each in kernels(kept)] == ["matmul"]


def test_a_difference_does_not_depend_on_the_number_of_runs_or_on_replay():
    eager = hatchet(frame("request", frame("net", frame("first", kernel("matmul_tanh", 9000, 3)), kernel("old", 7))))
    after, before = per_call(parsed(network())), per_call(parsed(eager))
    changes = {each.name: each.change for each in kernels(after, before)}
    assert changes == {"matmul_tanh": -3000, "matmul": 3000, "softmax": 1000, "old": -7}
    assert tree(after, before).change == 993


def test_the_roof_is_given_or_measured_or_rated():
    rated = roof_of(parsed(network()))
    assert (rated.arithmetic.rate, rated.memory.rate) == pytest.approx((1070e12, 3.35e12), 1e-3)
    workers = [hatchet(device=H100 | {"peak_flops": flops, "peak_bandwidth": 3e12}) for flops in (6e14, 7e14)]
    measured = merged(map(parsed, workers))
    assert roof_of(measured) == Roof(Peak(7e14, "measured"), Peak(3e12, "measured"))
    assert roof_of(measured, 5e12).arithmetic == Peak(5e12, "given")


@pytest.mark.parametrize("device", [{}, {"peak_flops": "fast", "peak_bandwidth": -1}])
def test_a_profiles_own_kernels_make_no_roof(device):
    assert roof_of(parsed([network()[0], {"CPU": {"0": device}}])) is None


def test_a_kernel_is_bound_by_the_peak_that_it_comes_nearer_to():
    found = kernels(parsed(network()))
    Roof(Peak(4e12, ""), Peak(4e11, "")).judge(found)
    assert [(each.bound, each.attained) for each in found] == [("arithmetic", 0.5), ("memory", 0.75), ("memory", 0.02)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"traceEvents": []}, "Chrome trace"),
        ([{"ph": "X"}], "Chrome trace"),
        ([], "not a .hatchet"),
        ([frame("ROOT"), {"CUDA": []}], "devices"),
        (hatchet(frame("scope", {"frame": {}})), "under scope"),
        (hatchet(frame("k", count="ten")), "'count' of 'k' is 'ten'"),
        (hatchet(frame("k", flops=float("nan"))), "'flops' of 'k' is nan"),
        (hatchet(frame("k", bytes=10**400)), "'bytes' of 'k'"),
    ],
)
def test_a_file_that_is_no_profile_is_refused_with_the_cause(data, message, tmp_path):
    with pytest.raises(InvalidArgument, match=f"bad.hatchet.*{message}"):
        read_profile(saved(tmp_path / "bad.hatchet", data))


def test_a_missing_or_truncated_file_is_named(tmp_path):
    with pytest.raises(NoSuchFile, match="absent"):
        read_profile(tmp_path / "absent")
    (tmp_path / "half.hatchet").write_text('[{"frame": ')
    with pytest.raises(InvalidArgument, match=r"half\.hatchet.*cut short"):
        read_profile(tmp_path / "half")
