"""The profilers that are built on CUPTI: what they cost, and whether our kernel times agree with theirs."""

import itertools
import json
import statistics
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import timing
from benchmarks.runtimes.sessions import ostinato_session


@contextmanager
def torch_profile(folder):
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield profile


@contextmanager
def proton_profile(folder):
    from triton import profiler

    profiler.start(f"{folder}/chain")
    yield
    profiler.finalize()


def torch_chain(profiling, length, settings):
    """A function that captures a graph of trivial kernels, and returns one that replays it."""
    import torch

    from benchmarks.runtimes.torch_graph import capture

    counter = torch.zeros(16, device="cuda")

    def record():
        graph, _ = capture(lambda: [counter.add_(1) for _ in range(length)])

        def replay():
            graph.replay()
            torch.cuda.synchronize()

        replay()
        return replay

    return record, profiling


# Each needs a process of its own, since CUPTI takes one subscriber.
PROFILERS = {"Proton": partial(torch_chain, proton_profile), "torch.profiler": partial(torch_chain, torch_profile)}


def peer_overhead(prepared, count=100):
    """The plain time is taken before CUPTI is attached. Proton must be started before the capture."""
    record, profiling = prepared
    plain = timing.burst(record(), 0.3)
    with tempfile.TemporaryDirectory() as folder, profiling(folder):
        profiled = timing.seconds(record(), count) / count * 1e6
    return {"plain": plain, "profiled": profiled, "ratio, without the last drain": profiled / plain}


def agreement(subject, replayed, count=30):
    """Both profilers watch the same launches, with dependent launch off."""
    import torch

    from ostinato import profiler
    from ostinato._devices.cuda.queue import CudaQueue

    def serial_queue(*arguments, overlapping):
        return CudaQueue(*arguments, overlapping=None)

    torch.cuda.init()
    settings = replace(subject.settings, options=subject.settings.options | {"enable_graph_capture": replayed})
    with tempfile.TemporaryDirectory() as folder, mock.patch("ostinato._devices.cuda.device.CudaQueue", serial_queue):
        session, trace = ostinato_session(subject.model, settings), Path(folder, "cupti.json")
        with torch_profile(folder) as theirs:
            ours = profiler.start(f"{folder}/ours", data="trace")
            for _ in range(count + 5):
                session.run(None, subject.feed)
            profiler.finalize(ours)
            # PyTorch drops the kernels that its estimate of the card's clock puts after the end.
            time.sleep(0.1)
        theirs.export_chrome_trace(str(trace))
        return compare(
            events(Path(folder, "ours.chrome_trace"), "Node"), events(trace, "kernel"), subject.kernels, count
        )


def events(path, category):
    found = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("cat") == category]
    return sorted(found, key=lambda event: event["ts"])


def compare(ours, theirs, kernels, count):
    """Each kernel's median over the last runs, since CUPTI may miss the first. It agrees within 10% or 1.5 µs."""
    missed = len(ours) - len(theirs)
    ours, theirs = ours[-kernels * count :], theirs[-kernels * count :]
    names = [event["name"] for event in theirs]
    if len(ours) != len(theirs) or names != names[:kernels] * count:
        raise RuntimeError(f"{count} runs of {kernels} kernels were expected. We saw {len(ours)}, CUPTI {len(theirs)}.")
    stamped, measured = (np.median(np.reshape([e["dur"] for e in each], (count, -1)), 0) for each in (ours, theirs))
    gaps = stamped - measured
    return {
        "kernels": kernels,
        "agreeing": int(np.sum(abs(gaps) <= np.maximum(0.1 * measured, 1.5))),
        "median gap, µs": statistics.median(gaps),
        "largest gap, µs": max(gaps, key=abs),
        "our sum, µs": stamped.sum(),
        "CUPTI's sum, µs": measured.sum(),
        "missed by CUPTI": missed,
        "overlapping launches": sum(b["ts"] < a["ts"] + a["dur"] - 0.1 for a, b in itertools.pairwise(theirs)),
        "each": list(zip(names, stamped.tolist(), measured.tolist())),
    }
