"""Times any ONNX file on the CPU beside onnxruntime or OpenVINO, at several numbers of threads."""

import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import options, timing
from benchmarks.cases import relative_error
from benchmarks.runtimes import openvino
from benchmarks.runtimes.sessions import import_onnxruntime, open_session, ostinato_session

# Long enough for the other runtime's workers to stop spinning.
PAUSE = 0.25


def compare(model, feed, peer, settings, rounds, seconds):
    runs = {"ostinato": partial(ostinato_session(model, settings).run, None, feed)}
    if peer == "openvino":
        runs[peer] = partial(openvino.compiled(model, feed, settings.threads), feed)
    else:
        runs[peer] = partial(open_session(import_onnxruntime(), model, settings, {}).run, None, feed)
    error = max(map(relative_error, runs["ostinato"](), runs[peer]()))

    def turn(run):
        time.sleep(PAUSE if settings.threads != 1 else 0)
        return timing.burst(run, seconds) / 1000

    times = timing.take_turns({name: partial(turn, run) for name, run in runs.items()}, rounds)
    medians = {f"{name}, ms": statistics.median(values) for name, values in times.items()}
    return medians | {"speed-up": timing.median_ratio(times[peer], times["ostinato"]), "error": error}


def main(command_line=None):
    parser = options.parser(__doc__)
    parser.set_defaults(device="cpu")
    add = parser.add_argument
    add("file", type=Path, help="the model")
    add("feed", type=Path, help="its inputs, as .npz")
    add("--peer", choices=["onnxruntime", "openvino"], default="onnxruntime", help="the other runtime")
    add("--counts", nargs="+", type=int, default=[1, 2], help="the numbers of threads")
    add("--seconds", type=float, default=0.25, help="the length of a turn")
    add("--tolerance", type=float, default=1e-4, help="the greatest relative error")
    arguments = parser.parse_args(command_line)
    measure, settings = (
        partial(compare, str(arguments.file), dict(np.load(arguments.feed)), arguments.peer),
        options.settings(arguments),
    )
    with options.empty_cache():
        results = {
            count: measure(replace(settings, threads=count), arguments.rounds, arguments.seconds)
            for count in arguments.counts
        }
    rows = [[count, *(f"{figure:.4g}" for figure in result.values())] for count, result in results.items()]
    timing.print_table(["threads", *results[arguments.counts[0]]], rows)
    timing.write_json(arguments.json, results=results)
    return int(any(result["error"] > arguments.tolerance for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
