"""Runs one session from several threads over many shapes. Every answer must be right, and memory must level off."""

import argparse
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
soak (int64[batch, length] ids) => (float[batch, length, 32] y) {
    x = Gather(table, ids)
    projected = MatMul(x, w)
    keys = Transpose<perm = [0, 2, 1]>(projected)
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    mixed = MatMul(weights, x)
    y = Add(mixed, x) }"""
BATCHES, WORDS, STAGES = 5, 1000, 10
TOLERANCE = 1e-4
# Allocators give memory back in their own time, so the second half may stand this much above the first.
SLACK_MEGABYTES = 16


def answer(ids, table, w):
    x = table[ids].astype(np.float64)
    scores = x @ (x @ w).transpose(0, 2, 1)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ x + x).astype(np.float32)


def prepare(shapes, provider):
    """A session, and two inputs of each shape with their answers, so that a stale answer is a wrong one."""
    random = np.random.default_rng(0)
    table, w = (random.normal(0, 0.5, (rows, 32)).astype(np.float32) for rows in (WORDS, 32))
    model = onnx.parser.parse_model(MODEL)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (table, w), ("table", "w")))
    session = ostinato.InferenceSession(model.SerializeToString(), providers=[(provider, {"use_tf32": "0"})])
    if session.get_providers()[0] != provider:
        raise SystemExit(f"{provider} is not available")
    inputs = [random.integers(WORDS, size=(1 + n % BATCHES, 1 + n // BATCHES)) for n in list(range(shapes)) * 2]
    return session, [(ids, answer(ids, table, w)) for ids in inputs]


def count_wrong(session, cases, runs, seed):
    chosen = (cases[number] for number in np.random.default_rng(seed).integers(len(cases), size=runs))
    errors = (relative_error(session.run(None, {"ids": ids})[0], expected) for ids, expected in chosen)
    return sum(not error <= TOLERANCE for error in errors)


def megabytes(device):
    """The memory in use, of each kind that this machine can tell."""
    found = {}
    if (status := Path("/proc/self/status")).exists():
        found["host"] = int(status.read_text().partition("VmRSS:")[2].split()[0]) / 1024
    if device != "cpu" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        found["device"] = sum(map(float, subprocess.run(query, capture_output=True, text=True).stdout.split()))
    return found


def soak(arguments):
    """One row for each stage."""
    session, cases = prepare(arguments.shapes, PROVIDERS[arguments.device])
    share, rows, start = -(-arguments.runs // (STAGES * arguments.threads)), [], time.perf_counter()
    with ThreadPoolExecutor(arguments.threads) as pool:
        for stage in range(STAGES):
            seeds = [(stage, thread) for thread in range(arguments.threads)]
            wrong = sum(pool.map(partial(count_wrong, session, cases, share), seeds))
            stats = session.stats()
            counts = {name: stats[name] for name in ("replays", "compiles", "captures", "records")}
            rows.append(counts | {"wrong": wrong, "seconds": time.perf_counter() - start} | megabytes(arguments.device))
    return rows


def main(command_line=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=PROVIDERS, default="cpu", help="where to run")
    for name, default in [("runs", 100_000), ("shapes", 500), ("threads", 4)]:
        parser.add_argument(f"--{name}", type=int, default=default, help=f"how many {name}")
    parser.add_argument("--json", type=Path, help="writes the results to this file")
    arguments = parser.parse_args(command_line)
    with options.empty_cache():
        rows = soak(arguments)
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
