import pytest

from tests.cli.commands import printed, refusal, reported
from tests.profiler.viewer.profiles import frame, hatchet, kernel, network, saved


@pytest.fixture
def profile(tmp_path):
    return saved(tmp_path / "p.hatchet", network())


def rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_the_tree_and_the_table_show_achieved_rates(profile):
    shown = rows(printed("view", profile))
    assert "100.0% 100 µs 1.5 T 151 G 160 all/request" in shown
    assert "60.0% 60 µs 2 T 100 G ├ first/matmul_tanh" in shown
    assert "60.0% 10 × 6 µs 2 T 100 G memory 3% matmul_tanh request/net/first" in shown


def test_small_and_deep_frames_fold(profile):
    assert "40.0% 40 µs 750 G 227 G └ (2 more)" in rows(printed("view", profile, "--min-share", 50))
    assert "matmul" not in printed("view", profile, "--depth", 1, "--top", 0)


def test_several_workers_merge_into_a_file(profile, tmp_path):
    printed("view", profile, profile, "--exclude", "softmax", "--output", tmp_path / "all.hatchet")
    report = reported("view", tmp_path / "all")
    assert [(each["name"], each["count"]) for each in report["kernels"]] == [("matmul_tanh", 20), ("matmul", 20)]


def test_the_difference_of_two_profiles(profile, tmp_path):
    shown = rows(printed("view", saved(tmp_path / "new.hatchet", network(3000, count=7)), "--baseline", profile))
    assert "6 µs 3 µs -3 µs -50% matmul_tanh request/net/first" in shown


def test_names_are_neither_markup_nor_escapes(tmp_path):
    name = "[red]x[/oops] :smile: \x1b[2J\x9b\u202e\n\ud800"
    output = printed("view", saved(tmp_path / "p.hatchet", hatchet(frame(name, kernel(name, 5), **{name: 1}))))
    assert output.count(r"[red]x[/oops] :smile: \x1b[2J\x9b\u202e\n\ud800") == 5
    assert all(line.isprintable() for line in output.split("\n"))


def test_bad_options_get_one_line(profile, tmp_path):
    assert "--include ( is not a regular expression" in refusal("view", profile, "--include", "(")
    assert "no kernel that passes the filters" in refusal("view", profile, "--include", "absent")
    assert "page.html: No such file" in refusal("view", profile, "--html", tmp_path / "absent" / "page.html")
