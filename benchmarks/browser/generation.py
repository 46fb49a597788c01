"""Times a decoder under transformers.js on WebAssembly, with onnxruntime-web and with the web builds in its place.

The peer is the library's own version of onnxruntime-web, in its plain WebAssembly build. The build that the library
loads by default cannot gather from 4-bit embeddings on this provider.
"""

import argparse
import json
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import timing
from benchmarks.browser.page import chromium, export_web, installed, served
from benchmarks.cases import relative_error

LIBRARY, LIBRARY_VERSION = "@huggingface/transformers", "4.3.2"
PEER = "onnxruntime-web"
ENTRIES = {PEER: "/peer/ort.wasm.min.mjs", "reduced": "/reduced/ostinato.mjs", "full": "/full/ostinato-full.mjs"}
_CALL = "async ([name, ...given]) => (await import('/generation.mjs'))[name](...given)"


class Trial:
    """A page in which the library has loaded the model, on one runtime."""

    def __init__(self, browser, server, name, options, threads):
        self.page = browser.new_page()
        self.page.goto(f"{server.url}{name}.html")
        self.load_milliseconds = self.call("load", options, threads)

    def call(self, *arguments):
        return self.page.evaluate(_CALL, list(arguments))


def make_site(site, model, packages, full):
    """Returns the session's options. The library's own settings follow from the model's inputs."""
    (site / "library").symlink_to(packages / LIBRARY / "dist")
    (site / "peer").symlink_to(packages / PEER / "dist")
    shutil.copy(Path(__file__).with_name("generation.mjs"), site)
    for name, entry in ENTRIES.items():
        imports = json.dumps({"imports": dict.fromkeys(["onnxruntime-web/webgpu", "onnxruntime-common"], entry)})
        (site / f"{name}.html").write_text(f'<!doctype html><script type="importmap">{imports}</script>')
    (site / "model").mkdir()
    for file in model.iterdir():
        (site / "model" / file.name).symlink_to(file.resolve())
    export_web(model / "model.onnx", "-o", site / "reduced", "--target", "wasm")
    if full:
        export_web("--full", "-o", site / "full")
    graph = onnx.load(model / "model.onnx", load_external_data=False).graph
    external = {entry.value for each in graph.initializer for entry in each.external_data if entry.key == "location"}
    options = {"externalData": [{"path": path, "data": path} for path in sorted(external)]}
    if not (model / "config.json").exists():
        options["freeDimensionOverrides"] = _configure(model, site / "model")
    return options


def _configure(model, folder):
    """Writes the config.json that onnxruntime-genai's builder does not, and gives the size that it leaves free."""
    decoder = json.loads((model / "genai_config.json").read_text())["model"]["decoder"]
    (folder / "config.json").write_text(json.dumps({**decoder, "model_type": "llama"}))
    return {"kv_cache_dim": decoder["head_size"]}


def measure(trials, arguments):
    turns = {
        name: partial(trial.call, "generate", arguments.prompt, arguments.tokens) for name, trial in trials.items()
    }
    rounds = {name: results[1:] for name, results in timing.take_turns(turns, arguments.rounds + 1).items()}
    rates = {name: [each["rate"] for each in results] for name, results in rounds.items()}
    tokens = rounds[PEER][0]["tokens"]
    logits = {name: np.array(trial.call("logitsAfter", tokens)) for name, trial in trials.items()}
    return {
        name: {
            "tokens_a_second": statistics.median(rates[name]),
            "speedup": timing.median_ratio(rates[name], rates[PEER]),
            "first_token_milliseconds": statistics.median(each["first"] for each in rounds[name]),
            "load_milliseconds": trial.load_milliseconds,
            "text": rounds[name][0]["text"],
            "same_text": (same := all(each["tokens"] == tokens for each in rounds[name])),
            "error": (error := relative_error(logits[name], logits[PEER])),
            "status": "ok" if same or error <= arguments.tolerance else "wrong",
        }
        for name, trial in trials.items()
    }


def print_results(results):
    header = ["", "tokens a second", "first token, ms", "loading, ms", "same text", "logits' error", "answer"]
    rows = [
        [
            name,
            f"{result['tokens_a_second']:.1f} ({result['speedup']:.2f}×)",
            *(f"{result[key]:.0f}" for key in ("first_token_milliseconds", "load_milliseconds")),
            "yes" if result["same_text"] else "no",
            f"{result['error']:.0e}",
            result["status"],
        ]
        for name, result in results.items()
    ]
    timing.print_table(header, rows)


def parse(command_line):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("model", type=Path, help="a folder with model.onnx, its tokenizer, and config.json or genai_config.json")
    add("--prompt", default="The history of the printing press begins in the fifteenth century, when")
    add("--tokens", type=int, default=32, help="to generate")
    add("--threads", type=int, default=2, help="for each runtime")
    add("--full", action="store_true", help="times the full build too")
    add("--rounds", type=int, default=5, help="turns that each runtime takes, after one to warm up")
    add("--tolerance", type=float, default=5e-2, help="the largest relative error in the logits, if the text differs")
    add("--folder", type=Path, default=Path("build/benchmarks"), help=f"keeps {LIBRARY}")
    add("--json", type=Path, help="writes the results to this file")
    return parser.parse_args(command_line)


def main(command_line=None):
    arguments = parse(command_line)
    packages = installed(LIBRARY, LIBRARY_VERSION, arguments.folder)
    with tempfile.TemporaryDirectory() as folder, served(site := Path(folder)) as server, chromium() as browser:
        options = make_site(site, arguments.model, packages, arguments.full)
        names = [name for name in ENTRIES if name != "full" or arguments.full]
        results = measure({name: Trial(browser, server, name, options, arguments.threads) for name in names}, arguments)
        timing.write_json(arguments.json, chromium=browser.version, library=LIBRARY_VERSION, results=results)
    print_results(results)
    return int(any(result["status"] != "ok" for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
