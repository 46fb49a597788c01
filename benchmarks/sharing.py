"""Measures the memory of separately started processes that serve one model on the CPU. It needs Linux."""

import subprocess
import sys
from pathlib import Path

from benchmarks import options, timing
from benchmarks.cases import MODELS, Case

# It stops twice to be measured: when the runtime is imported, and when it has served.
WORKER = """
import importlib, sys
import numpy as np
runtime, feed = importlib.import_module(sys.argv[1]), dict(np.load(sys.argv[3]))
input("\\n")
session = runtime.InferenceSession(sys.argv[2], providers=["CPUExecutionProvider"])
for _ in range(3):
    session.run(None, feed)
input("\\n")
"""


def megabytes(workers):
    """Their proportional set sizes, once all have stopped. A page that several have mapped counts once."""
    if not all(worker.stdout.readline() for worker in workers):
        raise SystemExit("a worker failed")
    texts = [Path(f"/proc/{worker.pid}/smaps_rollup").read_text() for worker in workers]
    for worker in workers:
        print(file=worker.stdin, flush=True)
    return sum(int(text.partition("\nPss:")[2].split()[0]) for text in texts) / 1024


def measure(package, model, feed, count):
    command, pipe = [sys.executable, "-c", WORKER, package, model, feed], subprocess.PIPE
    workers = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) for _ in range(count)]
    idle, serving = megabytes(workers), megabytes(workers)
    for worker in workers:
        worker.communicate()
    weights = sum(path.stat().st_size for path in model.parent.iterdir() if path.name.startswith(model.name)) / 2**20
    return {"interpreters": idle, "added": serving - idle, "ratio": (serving - idle) / weights}


def main(command_line=None):
    parser = options.parser(__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="bert", help="a seeded model")
    add("--file", type=Path, help="an ONNX file to serve instead, whose external data, if any, is named after it")
    add("--feed", type=Path, help="the inputs of that file, as .npz")
    add("--processes", type=int, default=4, help="how many processes")
    arguments = parser.parse_args(command_line)
    if arguments.file and not arguments.feed:
        parser.error("--file needs --feed")
    case = Case(arguments.model, "fp32", 1, arguments.folder)
    if not arguments.file:
        options.export(case, arguments.timeout)
    files = (arguments.file, arguments.feed) if arguments.file else (case.path, case.feed_path)
    ways = {"ostinato, empty cache": "ostinato", "ostinato, warm cache": "ostinato", "onnxruntime": "onnxruntime"}
    with options.empty_cache():
        results = {name: measure(package, *files, arguments.processes) for name, package in ways.items()}
    rows = [
        [name, f"{each['interpreters']:.0f}", f"{each['added']:.0f}", f"{each['ratio']:.2f}"]
        for name, each in results.items()
    ]
    timing.print_table([files[0].name, "interpreters, MB", "added, MB", "over the weights"], rows)
    timing.write_json(arguments.json, results=results)


if __name__ == "__main__":
    main()
