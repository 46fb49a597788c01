"""How a call is timed, and how results are shown."""

import importlib.metadata
import json
import os
import platform
import shutil
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

PACKAGES = ("ostinato", "numpy", "llvmlite", "triton", "wgpu", "torch", "onnxruntime", "onnxruntime-gpu")


def seconds(function, count=1):
    """The time that so many calls take."""
    start = time.perf_counter()
    for _ in range(count):
        function()
    return time.perf_counter() - start


def burst(function, duration):
    """The median microseconds of calls made one after another, for about so many seconds."""
    times, stop = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def take_turns(measurements, rounds):
    """Calls each named function once a round, the first in a round moving on by one. Gives each one's results."""
    names, results = list(measurements), {name: [] for name in measurements}
    for number in range(rounds):
        for place in range(len(names)):
            name = names[(number + place) % len(names)]
            results[name].append(measurements[name]())
    return results


def median_ratio(numerators, denominators):
    """Pairs the results of each round, so that a machine whose speed drifts changes the ratio little."""
    return statistics.median(a / b for a, b in zip(numerators, denominators))


def machine():
    found = {"system": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        found["processor"] = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found["gpu"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def print_table(header, rows):
    """As Markdown."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print()
    for line in (lines[0], ["-" * width for width in widths], *lines[1:]):
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths)), "|", flush=True)


def write_json(path, **results):
    if path:
        path.write_text(json.dumps({"machine": machine(), **results}, indent=1, default=str))
