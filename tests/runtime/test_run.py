"""Following a Plan: guards, requirements, values that the host needs, and failures of the device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ostinato
from tests.support import CPU, agree, assert_close, build, graph_id, mlp, normal, reference, rows, session

ADD = "g (float[A] a, float[B] b) => (float[C] y) { y = Add(a, b) }"
COUNT = """g (int64 turns, float[N] x) => (float[N] y) {
    y = Loop(turns, "", x) <body = turn (int64 i, bool go, float[N] before) => (bool on, float[N] after) {
        on = Identity(go)
        step = Cast<to = 1>(i)
        after = Add(before, step) }> }"""


def pair(a, b):
    return {"a": normal(a), "b": normal(b, seed=1)}


def test_a_failed_guard_compiles_once_and_counts_one_run():
    ours = agree(build(ADD), pair(3, 3), pair(3, 1), pair(5, 1), pair(4, 4))
    assert (ours.stats()["compiles"], ours.stats()["replays"]) == (2, 4)


def test_threads_that_fail_one_guard_compile_once():
    ours, together = session(build(ADD)), threading.Barrier(4)

    def run(_):
        together.wait()
        return ours.run(None, pair(3, 1))

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, range(4))), [[normal(3) + normal(1, seed=1)]] * 4)
    assert ours.stats()["compiles"] == 2


def test_a_failed_requirement_raises_and_compiles_nothing():
    model = build("g (float[N] x) => (float[2, 3] y) { y = Reshape(x, shape) }", shape=np.array([2, 3]))
    ours = session(model)
    with pytest.raises(ostinato.InvalidArgument, match="Reshape"):
        ours.run(None, {"x": normal(7)})
    assert_close(ours.run(None, {"x": normal(6)}), [normal(6).reshape(2, 3)])
    assert ours.stats()["compiles"] == 1


def test_values_that_decide_axes_choose_the_plan(provider):
    model = build("g (float[A, B] x, int64[1] axes) => (float[C] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    feeds = [{"x": normal(2, 3), "axes": np.array([axis])} for axis in (0, 1, 0, 1)]
    assert agree(model, *feeds, provider=provider).stats()["replays"] == 4


def test_a_size_that_the_device_computes_is_read_on_every_run(provider):
    model = build("""g (float[N] x) => (float[M] y) {
        top = ReduceMax(x)
        count = Cast<to = 7>(top)
        y = Expand(top, count) }""")
    agree(model, *({"x": np.array([0, top], np.float32)} for top in (3, 4, 0, 90, 3)), provider=provider)


def test_a_branch_follows_each_runs_data(provider):
    model = build(
        """g (float[N] x) => (float[N] y) {
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <then_branch = yes () => (float[N] a) { a = Exp(x) },
                              else_branch = no () => (float[N] b) { b = Neg(x) }> }""",
        zero=np.float32(0),
    )
    feeds = [{"x": np.full(3, value, np.float32)} for value in (1, -1, 2, -2)]
    assert agree(model, *feeds, provider=provider).stats()["compiles"] == 1


def test_a_loop_replays_its_body(provider):
    feeds = [{"turns": np.array(turns), "x": normal(5)} for turns in (0, 1, 600, 3)]
    stats = agree(build(COUNT), *feeds, provider=provider).stats()
    # A GPU has a record for each power of two of iterations.
    assert stats["records"] <= 4 and stats["captures"] <= (4 if provider == CPU else 4 + 9)


def test_terminate_stops_a_loop_and_the_session_goes_on(provider):
    ours, options = session(build(COUNT), provider), ostinato.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ostinato.Fail, match="terminate"):
        ours.run(None, {"turns": np.array(2**30), "x": normal(5)}, options)
    assert_close(ours.run(None, {"turns": np.array(3), "x": normal(5)}), [normal(5) + 3])


def test_host_nodes_run_between_segments_and_are_listed(provider):
    model = build("""g (float[N] x) => (float[N] y, string[N] text) {
        whole = Cast<to = 7>(x)
        ["print"] text = Cast<to = 8>(whole)
        ["append"] longer = StringConcat(text, text)
        ["parse"] parsed = Cast<to = 1>(longer)
        y = Neg(parsed) }""")
    feeds = [{"x": np.arange(count, dtype=np.float32)} for count in (3, 40, 0)]
    assert agree(model, *feeds, provider=provider).stats()["host_nodes"] == ["print", "append", "parse"]


def test_sequences_and_optionals_go_in_and_out():
    model = build("""g (seq(float[N]) items, optional(float[N]) extra) => (seq(float[N]) same, bool given) {
        same = Identity(items)
        given = OptionalHasElement(extra) }""")
    items = [normal(2), normal(3)]
    ours = agree(model, {"items": items}, {"items": items, "extra": normal(1)}, {"items": items, "extra": None})
    assert not np.shares_memory(ours.run(["same"], {"items": items})[0][0], items[0])


def test_growing_an_arena_drops_the_records_on_its_old_memory(provider):
    ours, held = session(mlp(), provider), []
    for count in (8, 4, 3, 100, 4):
        ours.run(None, rows(count))
        held.append(ours.stats()["records"])
    assert held == [1, 2, 2, 1, 2]


def test_the_table_of_sizes_is_written_only_when_it_changes(monkeypatch):
    ours, written = session(mlp()), []
    ours.run(None, rows(7))
    (arena,) = (arena for idle in ours._runtime._idle.values() for arena in idle)
    write = arena.write
    monkeypatch.setattr(arena, "write", lambda memory, array: (written.append(array.dtype.name), write(memory, array)))
    for count, key in [(7, 0), (7, -1), (6, 0), (6, 0)]:
        ours.run(None, rows(count), graph_id(key))
    assert written == ["float32", "float32", "float32", "int32", "float32"]


@pytest.mark.parametrize("failing", ["allocate", "upload", "load"])
def test_a_session_outlives_a_failure_of_its_device(provider, failing, monkeypatch):
    def fail(*_):
        raise ostinato.EPFail("out of memory")

    ours = session(mlp(), provider)
    with monkeypatch.context() as patch:
        patch.setattr(type(ours._runtime.place.device), failing, fail)
        with pytest.raises(ostinato.EPFail, match="out of memory"):
            ours.run(None, rows(3))
    assert_close(ours.run(None, rows(3)), reference(mlp()).run(None, rows(3)))


def test_inputs_that_are_taken_to_be_alike_are_checked_to_be():
    inputs = ", ".join(f"float[A, B] x{n}" for n in range(4))
    model = build(f"g ({inputs}) => (float[A, B] y, int64[2] s) {{ y = Sum(x0, x1, x2, x3) s = Shape(x3) }}")
    alike = {f"x{n}": normal(2, 3, seed=n) for n in range(4)}
    ours = agree(model, alike, alike | {"x3": normal(2, 1)}, dict.fromkeys(alike, normal(5, 4)))
    assert ours.stats()["compiles"] == 2
    with pytest.raises(ostinato.InvalidArgument, match="Sum"):
        ours.run(None, alike | {"x2": normal(2, 4)})
