import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import ostinato
from ostinato._onnx.files import Stamp
from ostinato._runtime.compiled import opening
from ostinato._runtime.compiled.progress import reporting
from ostinato._storage import source
from tests.storage.models import (
    BROADCAST,
    COMPILER,
    EQUAL,
    LOOKUP,
    changes_open_files,
    guarded,
    lookup,
    modules_after_running,
    table,
)
from tests.support import assert_close, build, mlp, normal, reference, rows, session


def compiles(model, *feeds, options=None):
    """Checks the answers too."""
    ours = session(model, sess_options=options)
    theirs = reference(model)
    for feed in feeds:
        assert_close(ours.run(None, feed), theirs.run(None, feed))
    return ours.stats()["compiles"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def settled(monkeypatch):
    """Files count as written long ago."""
    monkeypatch.setattr(Stamp, "is_settled", lambda stamp: True)


def test_the_key_is_the_content(path):
    path.with_name("other.onnx").write_bytes(mlp())
    assert compiles(path.with_name("other.onnx"), rows(4)) == 1
    for seed, expected in [(0, 0), (1, 1), (0, 0)]:
        path.write_bytes(mlp(seed))
        assert compiles(path, rows(4)) == expected


def test_external_data_is_part_of_the_key(path):
    onnx.save(onnx.load_from_string(lookup()), path, save_as_external_data=True, location="w")
    for seed, expected in [(0, 1), (0, 0), (1, 1), (0, 0)]:
        path.with_name("w").write_bytes(table(seed).tobytes())
        assert compiles(path, LOOKUP) == expected
    path.with_name("w").unlink()
    with pytest.raises(ostinato.NoSuchFile, match="external data"):
        session(path)


def test_fixed_dimensions_and_the_toolchain_are_part_of_the_key(path, monkeypatch):
    path.write_bytes(mlp())
    options = ostinato.SessionOptions()
    options.add_free_dimension_override_by_name("N", 4)
    assert [compiles(path), compiles(path, rows(4), options=options), compiles(path)] == [1, 1, 0]
    assert session(path, sess_options=options).get_inputs()[0].shape == [4, 64]
    monkeypatch.setattr(opening, "toolchain", lambda device: "edited")
    assert compiles(path) == 1


def test_later_plans_are_cached_too(path):
    path.write_bytes(guarded())
    assert [compiles(path, EQUAL), compiles(path, BROADCAST), compiles(path, BROADCAST)] == [1, 1, 0]


def test_a_warm_start_imports_neither_the_reader_nor_the_compiler(path):
    path.write_bytes(mlp())
    with ThreadPoolExecutor() as pool:
        cold = list(pool.map(modules_after_running, [path] * 2))
    assert re.search(COMPILER, " ".join(cold))
    assert not re.search(COMPILER, modules_after_running(path))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:70] + bytes([b[70] ^ 1]) + b[71:]])
def test_any_damaged_entry_is_made_again(damage, path, tmp_path):
    path.write_bytes(guarded())
    compiles(path, EQUAL, BROADCAST)
    for entry in list((tmp_path / "cache").glob("*.ostinato")):
        entry.write_bytes(damage(entry.read_bytes()))
        compiles(path, EQUAL, BROADCAST)
        assert compiles(path, EQUAL, BROADCAST) == 0


def test_a_folder_that_cannot_be_written_only_costs_time(path, tmp_path):
    path.write_bytes(guarded())
    (tmp_path / "cache").touch()
    assert [compiles(path, EQUAL, BROADCAST) for _ in range(2)] == [2, 2]


@pytest.mark.usefixtures("settled")
def test_a_digest_is_remembered_until_the_file_is_written(path, monkeypatch):
    hashed = []
    monkeypatch.setattr(source, "digest", lambda data, real=source.digest: hashed.append(1) or real(data))
    path.write_bytes(lookup())
    before = path.stat()
    assert (compiles(path), compiles(path), len(hashed)) == (1, 0, 1)
    path.write_bytes(lookup(1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiles(path, LOOKUP) == 1


def test_a_rewrite_within_one_tick_of_the_clock_is_seen(path, monkeypatch):
    path.write_bytes(lookup())
    stamp = Stamp.of(path.stat())
    monkeypatch.setattr(Stamp, "of", lambda status: stamp._replace(size=status.st_size))
    monkeypatch.setattr("time.time_ns", lambda: stamp.changed + 1_000_000)
    assert compiles(path, LOOKUP) == 1
    path.write_bytes(lookup(1))
    assert compiles(path, LOOKUP) == 1


@pytest.fixture
def frozen_times(settled, monkeypatch):
    """As for stores through a mapping, after the first to each page."""
    real = Stamp.of
    monkeypatch.setattr(Stamp, "of", lambda status: real(status)._replace(modified=1, changed=1))


@pytest.mark.usefixtures("frozen_times")
@pytest.mark.parametrize("external", [False, True], ids=["inside", "external"])
@changes_open_files
def test_an_edit_that_moves_no_time_is_seen(external, path):
    onnx.save(onnx.load_from_string(lookup()), path, save_as_external_data=external, location="w")
    edited = path.with_name("w") if external else path
    weights = np.memmap(edited, np.float32, "r+", edited.read_bytes().index(table()[0].tobytes()), (8, 128))
    for expected in (1, 0):
        assert compiles(path, LOOKUP) == expected
    weights[[0, 7]] = weights[[7, 0]]
    assert compiles(path, LOOKUP) == 1


@pytest.mark.usefixtures("frozen_times")
@changes_open_files
def test_a_later_plan_is_not_cached_with_weights_that_were_edited_meanwhile(path):
    path.write_bytes(model := guarded(1 << 17))
    opened = session(path)
    path.write_bytes(model[:5000] + bytes(4) + model[5004:])
    with pytest.raises(ostinato.Fail, match="overwritten"):
        opened.run(None, BROADCAST)
    path.write_bytes(model)
    assert compiles(path, BROADCAST) == 1


def test_a_model_given_as_bytes_leaves_only_its_kernels(provider, tmp_path):
    secret = normal(17)
    model = build("g (float[N, 17] a, float[M, 17] b) => (float[?, ?] y) { s = Add(a, b) y = Mul(s, w) }", w=secret)
    opened = session(model, provider)
    for count in (3, 1):
        opened.run(None, {"a": normal(3, 17), "b": normal(count, 17)})
    entries = [entry.read_bytes() for entry in (tmp_path / "cache").glob("*.ostinato")]
    assert entries and all(b'{"binary":' in entry for entry in entries)
    assert not any(number.tobytes() in entry for number in secret for entry in entries)


def test_the_cache_can_be_turned_off(path, tmp_path, monkeypatch):
    monkeypatch.setenv("OSTINATO_NO_CACHE", "1")
    path.write_bytes(guarded(1 << 17))
    assert [compiles(path, EQUAL, BROADCAST) for _ in range(2)] == [2, 2]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("columns", [4, 1 << 17], ids=["read", "mapped"])
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@changes_open_files
def test_a_session_outlives_its_file_and_the_cache(columns, warm, path, tmp_path):
    path.write_bytes(model := guarded(columns))
    opened = [session(path) for _ in range(1 + warm)][-1]
    path.unlink()
    path.write_bytes(mlp())
    shutil.rmtree(tmp_path / "cache")
    for feed in (EQUAL, BROADCAST):
        assert_close(opened.run(None, feed), reference(model).run(None, feed))


@pytest.mark.parametrize("overwrite", [lambda old: old[:100], lambda old: old[:5000] + bytes(4) + old[5004:]])
@changes_open_files
def test_a_session_never_computes_with_an_overwritten_file(overwrite, path):
    path.write_bytes(model := guarded(1 << 17))
    opened = session(path)
    path.write_bytes(overwrite(model))
    assert_close(opened.run(None, EQUAL), reference(model).run(None, EQUAL))
    with pytest.raises(ostinato.Fail, match=r"model\.onnx was overwritten"):
        opened.run(None, BROADCAST)
    path.write_bytes(model)
    assert_close(opened.run(None, BROADCAST), reference(model).run(None, BROADCAST))


def test_progress_is_reported_only_when_there_is_work(path):
    path.write_bytes(mlp())
    for expected in ({"Compiling", "Building"}, set()):
        reports = []
        with reporting(lambda *report, reports=reports: reports.append(report)):
            session(path).run(None, rows(4))
        assert {stage.split()[0] for stage, done, total in reports if done == total} == expected


def test_a_file_from_a_clock_that_runs_ahead_is_not_hashed_at_every_run():
    ahead = time.time_ns() + 600 * 10**9
    assert Stamp(0, 0, 0, ahead, ahead).is_settled()
