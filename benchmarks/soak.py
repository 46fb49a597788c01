"""Runs sessions from several threads over many shapes. Every answer must be right, and memory must level off.

One session lasts throughout. Others, of several models, are opened, used for a while and dropped.
"""

import argparse
import gc
import itertools
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

import ostinato
from benchmarks import options, timing
from benchmarks.cases import relative_error
from benchmarks.runtimes import PROVIDERS

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
soak (int64[batch, length] ids) => (float[batch, length, width] y) {
    x = Gather(table, ids)
    projected = MatMul(x, w)
    keys = Transpose<perm = [0, 2, 1]>(projected)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    mixed = MatMul(weights, x)
    y = Add(mixed, x) }"""
BATCHES, WORDS, STAGES = 5, 1000, 10
WIDTHS = 32, 16, 24, 32
TOLERANCE = 1e-4
# Allocators give memory back in their own time, so the second half may stand this much above the first.
SLACK_MEGABYTES = 16


def answer(ids, table, w):
    x = table[ids].astype(np.float64)
    scores = x @ (x @ w).transpose(0, 2, 1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ x + x).astype(np.float32)


class Model:
    """It has two inputs of each shape with their answers, so that a stale answer is a wrong one."""

    def __init__(self, seed, shapes, folder):
        random, width = np.random.default_rng(seed), WIDTHS[seed]
        table, w = (random.normal(0, 0.5, (rows, width)).astype(np.float32) for rows in (WORDS, width))
        model = onnx.parser.parse_model(MODEL)
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (table, w), ("table", "w")))
        self.path = folder / f"soak{seed}.onnx"
        self.path.write_bytes(model.SerializeToString())
        inputs = [random.integers(WORDS, size=(1 + n % BATCHES, 1 + n // BATCHES)) for n in list(range(shapes)) * 2]
        self.cases = [(ids, answer(ids, table, w)) for ids in inputs]

    def open(self, provider, as_bytes):
        """A file's Plan comes from the cache after the first time. Bytes are compiled each time."""
        source = self.path.read_bytes() if as_bytes else self.path
        session = ostinato.InferenceSession(source, providers=[(provider, {"use_tf32": "0"})])
        if session.get_providers()[0] != provider:
            raise SystemExit(f"{provider} is not available")
        return session

    def is_wrong(self, session, random):
        ids, expected = self.cases[random.integers(len(self.cases))]
        return not relative_error(session.run(None, {"ids": ids})[0], expected) <= TOLERANCE


def work(lasting, models, arguments, deadline, seed):
    """One thread's share of a stage. Every other run is of a session that only this thread has."""
    random, share = np.random.default_rng(seed), -(-arguments.runs // (STAGES * arguments.threads))
    counts = np.zeros(3, int)
    for number in itertools.count():
        if time.perf_counter() > deadline if arguments.minutes else number == share:
            return counts
        if is_new := number % arguments.lifetime == 0:
            model = models[random.integers(len(models))]
            passing = model.open(PROVIDERS[arguments.device], as_bytes=random.random() < 0.25)
        counts += 1, is_new, model.is_wrong(passing, random) if number % 2 else models[0].is_wrong(lasting, random)


def megabytes(device):
    """The memory in use, of each kind that this machine can tell."""
    found = {}
    if (status := Path("/proc/self/status")).exists():
        found["host"] = int(status.read_text().partition("VmRSS:")[2].split()[0]) / 1024
    if device != "cpu" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        found["device"] = sum(map(float, subprocess.run(query, capture_output=True, text=True).stdout.split()))
    return found


def soak(arguments, folder):
    """One row for each stage. The last three counts are those of the lasting session."""
    models = [Model(seed, arguments.shapes, folder) for seed in range(len(WIDTHS))]
    lasting, start = models[0].open(PROVIDERS[arguments.device], as_bytes=False), time.perf_counter()
    with ThreadPoolExecutor(arguments.threads) as pool:
        for stage in range(STAGES):
            deadline = start + 60 * arguments.minutes * (stage + 1) / STAGES
            seeds = [(stage, thread) for thread in range(arguments.threads)]
            counts = sum(pool.map(partial(work, lasting, models, arguments, deadline), seeds))
            # A dropped session that waits for the collector is no leak.
            gc.collect()
            row = dict(zip(("runs", "sessions", "wrong"), counts.tolist())) | {"seconds": time.perf_counter() - start}
            stats = lasting.stats()
            yield (
                row | megabytes(arguments.device) | {name: stats[name] for name in ("compiles", "captures", "records")}
            )


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=PROVIDERS, default="cpu", help="where to run")
    for name, default in [("runs", 100_000), ("shapes", 500), ("threads", 8)]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"how many {name}")
    parser.add_argument("--minutes", type=float, default=0, help="goes on for this long, whatever --runs says")
    parser.add_argument("--lifetime", type=int, default=1000, help="a thread opens a session after this many runs")
    parser.add_argument("--json", type=Path, help="writes the results to this file")
    arguments = parser.parse_args(command_line)
    with options.empty_cache() as folder:
        rows = list(soak(arguments, folder))
    timing.print_table(rows[0], [[round(value) for value in row.values()] for row in rows])
    timing.write_json(arguments.json, stages=rows)
    early, late = rows[: STAGES // 2], rows[STAGES // 2 :]
    kinds = [kind for kind in ("host", "device") if kind in rows[0]]
    growth = {kind: max(row[kind] for row in late) - max(row[kind] for row in early) for kind in kinds}
    wrong = sum(row["wrong"] for row in rows)
    print(
        f"\n{wrong} wrong answers.",
        *(f"{kind} memory grew {size:.1f} MB in the second half." for kind, size in growth.items()),
    )
    return int(wrong > 0 or any(size > SLACK_MEGABYTES for size in growth.values()))


if __name__ == "__main__":
    raise SystemExit(main())
