"""Times the web builds beside onnxruntime-web in one Chromium, on WebAssembly.

A first result counts from the import of the runtime, in a fresh profile, with the files served from loopback.
"""

import argparse
import gzip
import statistics
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import timing
from benchmarks.browser.page import PageSession, chromium, export_web, installed, served
from benchmarks.cases import SEEDS, relative_error, sentences

PEER, PEER_VERSION = "onnxruntime-web", "1.31.1"
MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
_WEIGHTS = (".bin", ".onnx")


@dataclass(frozen=True)
class Way:
    """A way to run the model, whose files are in `folder`. It is timed on its last of so many `visits`."""

    folder: str
    bundle: str
    model: str = "/model.onnx"
    visits: int = 1


WAYS = {
    PEER: Way("peer", "ort.wasm.min.mjs"),
    "reduced": Way("reduced", "ostinato.mjs", "/reduced/model.json"),
    "full": Way("full", "ostinato-full.mjs"),
    "full, second visit": Way("full", "ostinato-full.mjs", visits=2),
}


class Trial:
    """Keeps a way's latest session, and the largest error of any answer that it has given."""

    def __init__(self, browser, server, way, threads):
        self.browser, self.server, self.way, self.threads = browser, server, way, threads
        self.session, self.error, self.downloaded = None, 0.0, set()

    def first_result(self, feed, expected):
        if self.session:
            self.session.page.context.close()
        page = self.browser.new_page()
        for _ in range(self.way.visits):
            page.goto(self.server.url)
            self.server.requested.clear()
            bundle = f"/{self.way.folder}/{self.way.bundle}"
            self.session = PageSession(page, bundle, self.way.model, threads=self.threads)
            self.check(feed, expected)
            self.downloaded = set(self.server.requested)
            # The browser goes on optimising and caching, which must not be charged to whoever is next.
            page.wait_for_timeout(1000)
        return self.session.milliseconds

    def latency(self, feed, expected, seconds):
        milliseconds = self.session.burst(feed, seconds)
        self.check(feed, expected)
        return milliseconds

    def check(self, feed, expected):
        pairs = zip(self.session.run(None, feed), expected, strict=True)
        self.error = max(self.error, *(relative_error(*pair) for pair in pairs))


def kilobytes(files):
    """Gzipped, without weights."""
    wanted = (file for file in files if file.is_file() and file.suffix not in _WEIGHTS and file.name != "page.mjs")
    return sum(len(gzip.compress(file.read_bytes())) for file in wanted) / 1000


def make_site(site, model, arguments):
    (site / "peer").symlink_to(installed(PEER, PEER_VERSION, arguments.folder) / PEER / "dist")
    # With any external data inside it.
    onnx.save(onnx.load(model), site / "model.onnx")
    export_web(model, "-o", site / "reduced")
    if arguments.full:
        export_web("--full", "-o", site / "full")


def answered(model, feeds):
    """Each feed with the answer of onnxruntime on the CPU."""
    import onnxruntime

    reference = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return {name: (feed, reference.run(None, feed)) for name, feed in feeds.items()}


def measure(trials, cases, arguments):
    """By column and then by way, the milliseconds of each round."""

    def rounds(method, *given):
        turns = {name: partial(method, trial, *given) for name, trial in trials.items()}
        return timing.take_turns(turns, arguments.rounds)

    first = rounds(Trial.first_result, *next(iter(cases.values())))
    steady = {name: rounds(Trial.latency, *case, arguments.seconds) for name, case in cases.items()}
    return {"first result": first, **steady}


def summarise(name, trial, columns, site, tolerance):
    return {
        "milliseconds": {column: statistics.median(times[name]) for column, times in columns.items()},
        "speedup": {column: timing.median_ratio(times[PEER], times[name]) for column, times in columns.items()},
        "downloaded_kilobytes": kilobytes(trial.downloaded),
        "folder_kilobytes": None if name == PEER else kilobytes((site / trial.way.folder).rglob("*")),
        "error": trial.error,
        "status": "ok" if trial.error <= tolerance else "wrong",
    }


def print_results(results, columns):
    header = ["", *(f"{column}, ms" for column in columns), "KB downloaded", "KB in the folder", "error", "answer"]
    rows = [
        [
            name,
            *(f"{result['milliseconds'][column]:.1f} ({result['speedup'][column]:.2f}×)" for column in columns),
            *(f"{result[key]:,.0f}" if result[key] else "" for key in ("downloaded_kilobytes", "folder_kilobytes")),
            f"{result['error']:.0e}",
            result["status"],
        ]
        for name, result in results.items()
    ]
    timing.print_table(header, rows)
    print("\nSizes are gzipped, and leave out the weights.")


def parse(command_line):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--file", type=Path, help=f"an ONNX file, in place of the hub's {MINILM[0]}")
    add("--feed", type=Path, help="the inputs of that file as .npz, unless it takes MiniLM's")
    add("--tokens", type=int, nargs="+", default=[16, 128], help="lengths of sentence; the first result has the first")
    add("--threads", type=int, default=2, help="for each runtime")
    add("--full", action="store_true", help="times the full build too")
    add("--rounds", type=int, default=5, help="turns that each runtime takes")
    add("--seconds", type=float, default=0.5, help="the length of a turn")
    add("--tolerance", type=float, default=1e-4, help="the largest relative error")
    add("--folder", type=Path, default=Path("build/benchmarks"), help=f"keeps {PEER}")
    add("--json", type=Path, help="writes the results to this file")
    return parser.parse_args(command_line)


def main(command_line=None):
    arguments = parse(command_line)
    if not (model := arguments.file):
        from huggingface_hub import hf_hub_download

        model = Path(hf_hub_download(*MINILM))
    texts = {f"{length} tokens": sentences(1, length, SEEDS[0]) for length in arguments.tokens}
    cases = answered(model, {"steady": dict(np.load(arguments.feed))} if arguments.feed else texts)
    with tempfile.TemporaryDirectory() as folder, served(site := Path(folder)) as server, chromium() as browser:
        make_site(site, model, arguments)
        ways = {name: way for name, way in WAYS.items() if (site / way.folder).exists()}
        trials = {name: Trial(browser, server, way, arguments.threads) for name, way in ways.items()}
        columns = measure(trials, cases, arguments)
        results = {name: summarise(name, trial, columns, site, arguments.tolerance) for name, trial in trials.items()}
        timing.write_json(arguments.json, chromium=browser.version, peer=PEER_VERSION, results=results)
    print_results(results, columns)
    return int(any(result["status"] != "ok" for result in results.values()))
