import importlib.util
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import assert_close, mlp, reference, rows

pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not importlib.util.find_spec("ray"), reason="needs the ray extra, and not Windows"
)

# Namespaces with no network but loopback, and in which no process outlives the first.
ISOLATION = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def can_isolate():
    return shutil.which("unshare") and subprocess.run([*ISOLATION, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def seen(tmp_path_factory, pytestconfig):
    """The processes of a parallel test run share one cluster."""
    import fcntl

    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "ray"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "seen.json").exists():
            run_scenarios(folder, pytestconfig.rootpath)
    return json.loads((folder / "seen.json").read_text())


def run_scenarios(folder, root):
    command = [sys.executable, "-m", "tests.ray.scenarios", folder]
    done = subprocess.run(
        [*ISOLATION, *command, "--isolated"] if can_isolate() else command,
        cwd=root,
        env=os.environ | {"OSTINATO_CACHE_DIR": str(folder / "cache")},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-4000:]


def test_every_row_comes_back_once_and_right_though_a_worker_is_killed(seen):
    numbers, outputs = zip(*sorted(seen["killed"]["rows"]))
    assert seen["killed"]["killed"]
    assert numbers == tuple(range(480))
    np.testing.assert_allclose(outputs, reference(mlp()).run(None, rows(480))[0], rtol=1e-4)


def test_workers_on_both_nodes_replay_without_compiling(seen):
    workers = list(filter(None, seen["killed"]["workers"]))
    assert len({worker["node"] for worker in workers}) == 2
    assert all(worker["compiles"] == worker["eager_runs"] == 0 < worker["replays"] for worker in workers)


def test_rows_may_differ_in_length(seen):
    assert seen["lists"] == [[1, 0], [2, 1], [3, 3]] * 4


@pytest.fixture
def served(seen):
    return seen["served"] or pytest.skip("a Serve replica listens on every interface, so it needs a network namespace")


def test_a_deployment_batches_requests(served):
    theirs = reference(mlp())
    for seed, answer in enumerate(served["answers"]):
        assert_close([np.float32(answer)], theirs.run(None, rows(1 + seed % 3, seed)))
    assert served["stats"]["compiles"] == 0 < served["stats"]["replays"] < len(served["answers"]) == 16


def test_a_deployment_speaks_json(served):
    (status, answer), *refused = served["http"]
    assert [status] + [status for status, _ in refused] == [200, 400, 400, 400]
    assert_close([np.float32(answer["y"])], reference(mlp()).run(None, rows(2)))
    assert "'x'" in refused[0][1]["error"]
