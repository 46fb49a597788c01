"""Times a language model token by token, from a token in Python to its logits in NumPy, after checking them."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import options, timing
from benchmarks.cases import TYPES, relative_error
from benchmarks.decode.case import Case, survey
from benchmarks.decode.runtimes import OPENERS
from benchmarks.runtimes import OURS
from benchmarks.workers import Failure, Worker

# Bytes a second, from the makers' data sheets, by part of the name that nvidia-smi gives.
BANDWIDTHS = {"H200": 4.8e12, "H100 80GB HBM3": 3.35e12, "H100 PCIe": 2.0e12}


def logits(begin, case):
    """Follows a given text, so that every runtime sees the same tokens."""
    feed, text, checked = begin(), case.text, case.checked
    pieces = {case.prompt - 1: text[: case.prompt]} | {place: [text[place]] for place in range(case.prompt, len(text))}
    rows = ((place, feed(tokens)) for place, tokens in pieces.items())
    return np.array([row.astype(np.float32) for place, row in rows if place in checked])


def generate(begin, case):
    """The seconds that the prompt takes, and those of the greedy tokens after it."""
    feed, prompt = begin(), case.text[: case.prompt]
    start = time.perf_counter()
    token = int(feed(prompt).argmax())
    middle = time.perf_counter()
    for _ in range(case.tokens):
        token = int(feed([token]).argmax())
    return middle - start, time.perf_counter() - middle


def _export(case):
    from benchmarks.decode import seeded

    seeded.export(case)


def export(case, timeout):
    if not case.given and not (case.path.exists() and case.expected_path.exists()):
        case.folder.mkdir(parents=True, exist_ok=True)
        Worker(_export, case, timeout=timeout, environment={}).close()


def prepare(name, case, exported, arguments):
    """A worker that is ready, and its logits. transformers needs no export, and so compiles meanwhile."""
    if name != "transformers":
        exported.result()
    start = time.perf_counter()
    try:
        worker = Worker(OPENERS[name], case, options.settings(arguments), timeout=arguments.timeout, environment={})
        got = worker.call(logits, case)
    except Failure as error:
        print(f"{name} failed: {error}", flush=True)
        return None
    print(f"{name} ready after {time.perf_counter() - start:.1f} s", flush=True)
    return worker, got


def take_turn(worker, case, device):
    # The last runtime's threads spin for a while after its turn.
    time.sleep(0.25 if device == "cpu" else 0)
    return worker.call(generate, case)


def summarise(case, times, errors, nbytes):
    card, results = timing.machine().get("gpu", ""), {}
    peak = next((rate for name, rate in BANDWIDTHS.items() if name in card), None)
    for name, turns in times.items():
        prompts, steps = zip(*turns)
        speed = case.tokens / statistics.median(steps)
        results[name] = {"tokens a second": speed, "prompt, ms": 1000 * statistics.median(prompts)}
        results[name] |= {"error": errors[name], "GB/s": speed * nbytes / 1e9}
        results[name] |= {"share of bandwidth": speed * nbytes / peak} if peak else {}
        if OURS in times:
            ratios = map(timing.median_ratio, (prompts, steps), zip(*times[OURS]))
            results[name] |= dict(zip(("prompt's time over ours", "token's time over ours"), ratios))
    return results


def main(command_line=None):
    parser = options.parser(__doc__)
    add = parser.add_argument
    add("--model", type=Path, help="an export of SmolLM2-135M to time in place of the seeded one, beside onnxruntime")
    add("--type", choices=TYPES, help="of the seeded model; fp16 on CUDA and fp32 elsewhere, unless given")
    add("--layers", type=int, default=30, help="of the seeded model")
    add("--prompt", type=int, default=128, help="the prompt's length")
    add("--tokens", type=int, default=256, help="how many tokens follow it")
    add("--peers", nargs="*", choices=sorted(OPENERS.keys() - {OURS}), help="the device's own, unless given")
    add("--export-only", action="store_true", help="fills the folder, and times nothing")
    arguments = parser.parse_args(command_line)
    device, given = arguments.device, arguments.model
    type = arguments.type or ("fp16" if device == "cuda" else "fp32")
    case = Case(type, arguments.layers, arguments.prompt, arguments.tokens, arguments.folder, given)
    peers = arguments.peers
    peers = {"cuda": ["transformers"], "cpu": ["onnxruntime"]}.get(device, []) if peers is None else peers
    if given and peers != ["onnxruntime"]:
        parser.error("--model is checked against onnxruntime, so that must be the one peer")
    if arguments.export_only:
        return export(case, arguments.timeout) or 0

    names = [OURS, *peers]
    with options.empty_cache(), ThreadPoolExecutor() as pool:
        exported = pool.submit(export, case, arguments.timeout)
        prepared = pool.map(partial(prepare, case=case, exported=exported, arguments=arguments), names)
        ready = {name: pair for name, pair in zip(names, prepared) if pair}
        try:
            if not ready or (given and len(ready) < len(names)):
                return 1
            exported.result()
            expected = ready["onnxruntime"][1] if given else np.load(case.expected_path)
            errors = {name: relative_error(got, expected) for name, (_, got) in ready.items()}
            turns = {name: partial(take_turn, worker, case, device) for name, (worker, _) in ready.items()}
            times = timing.take_turns(turns, arguments.rounds)
        finally:
            for worker, _ in ready.values():
                worker.close()
    nbytes, tolerance = survey(case)
    results = summarise(case, times, errors, nbytes)
    rows = [[name, *(f"{value:.4g}" for value in each.values())] for name, each in results.items()]
    timing.print_table([case.path.stem, *next(iter(results.values()))], rows)
    timing.write_json(arguments.json, case=vars(case), bytes_a_token=nbytes, results=results)
    # On CUDA, float32 products are TF32's, whose operands have float16's precision.
    tolerance = max(tolerance, 1e-2) if device == "cuda" else tolerance
    if wrong := [name for name, error in errors.items() if error > tolerance]:
        print(f"Wrong answers, with an error over {tolerance:g}: {', '.join(wrong)}")
    return int(bool(wrong) or len(ready) < len(names))
