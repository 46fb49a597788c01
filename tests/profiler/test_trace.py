import gc
import itertools
import json
from pathlib import Path

import numpy as np

import ostinato
from ostinato import profiler
from tests.support import build, mlp, reference, rows, session


def inside(inner, outer):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 1e-3


def profiling(package=ostinato):
    options = package.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, package.__name__
    return options


def test_a_trace_nests_kernels_in_runs_and_runs_in_scopes(provider):
    ours = session(mlp(), provider)
    profiler.start("t", data="trace", tensor_metrics={"rows": ("y", "sum")})
    with profiler.scope("request", {"id": 4}):
        for _ in range(2):
            ours.run(None, rows(40))
    profiler.finalize()
    events = [each for each in json.loads(Path("t.chrome_trace").read_text())["traceEvents"] if each["ph"] == "X"]
    (scope,), runs, nodes = ([each for each in events if each["cat"] == kind] for kind in ("Scope", "Session", "Node"))
    assert scope["args"] == {"id": 4} and [round(run["args"]["rows"]) for run in runs] == [40, 40]
    assert all(inside(run, scope) and sum(inside(node, run) for node in nodes) == len(nodes) / 2 for run in runs)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(nodes))
    assert nodes[0]["args"]["call_stack"][:4] == ["request", "<captured_at>", "net", "first"]
    assert nodes[0]["args"]["provider"] == provider


def test_enable_profiling_writes_onnxruntimes_events_for_its_own_session():
    reference(mlp())
    import onnxruntime

    found = []
    for package in (ostinato, onnxruntime):
        opened = package.InferenceSession(mlp(), profiling(package), providers=["CPUExecutionProvider"])
        for each in (opened, session(mlp()), opened):
            each.run(None, rows(4))
        events = json.loads(Path(opened.end_profiling()).read_text())
        first = next(event for event in events if event["cat"] == "Node")
        runs = [(event["cat"], event["ph"], event.keys()) for event in events if event["name"] == "model_run"]
        found.append((runs, first["name"], first["args"]["op_name"], first["args"]["provider"], first.keys()))
        assert opened.get_profiling_start_time_ns() > 0
    assert found[0] == found[1] and len(found[0][0]) == 2


def test_host_nodes_are_timed():
    ours = session(build('g (int64[N] x) => (string[N] y) { ["print"] y = Cast<to = 8>(x) }'), sess_options=profiling())
    ours.run(None, {"x": np.arange(3)})
    assert "print_kernel_time" in [event["name"] for event in json.loads(Path(ours.end_profiling()).read_text())]


def test_a_session_that_goes_writes_its_profile():
    session(mlp(), sess_options=profiling()).run(None, rows(1))
    gc.collect()
    (path,) = Path().glob("ostinato_*.json")
    assert "model_run" in path.read_text()
