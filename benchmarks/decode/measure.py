"""Times a language model as a caller sees it, from tokens in Python to tokens in Python, after checking its logits."""

import importlib.util
import operator
import pkgutil
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import options, timing
from benchmarks.cases import TYPES, relative_error
from benchmarks.decode import genai
from benchmarks.decode.case import ARCHITECTURES, CHECKED, Case, survey
from benchmarks.decode.export import export
from benchmarks.runtimes import OURS
from benchmarks.workers import Failure, Worker

# Bytes a second, from the makers' data sheets, by part of the name that nvidia-smi gives.
BANDWIDTHS = {"H200": 4.8e12, "H100 80GB HBM3": 3.35e12, "H100 PCIe": 2.0e12}
# By the package that each needs. A runner's `generate` yields once when it is ready to start, and then each token.
PEERS = {"onnxruntime-genai": "onnxruntime_genai", "llama.cpp": "llama_cpp", "transformers": "transformers"}
USUAL_PEERS = {"cpu": ["onnxruntime-genai", "llama.cpp"], "cuda": ["transformers"], "webgpu": []}


def open_runner(name, case, settings):
    if name in (OURS, "onnxruntime-genai"):
        return genai.Runner(PEERS.get(name, "ostinato.genai"), case, settings)
    module = "llama" if name == "llama.cpp" else "pytorch"
    return pkgutil.resolve_name(f"{__package__}.{module}:Runner")(case, settings)


def moments(runner, prompt, count, samples=False):
    """When the runner started, and when each token came."""
    return [time.perf_counter() for _ in runner.generate(prompt, count, samples)]


def take_turn(runner, case):
    """Seconds: for a greedy token, for a sampled one, and from the long prompt to its first token."""
    text, found = case.text, {}
    for name, samples in (("greedy", False), ("sampled", True)):
        if times := moments(runner, text[: case.prompt], case.tokens + 1, samples):
            found[name] = (times[-1] - times[1]) / case.tokens
    return found | {"prompt": float(np.ptp(moments(runner, text[: case.long_prompt], 1)))}


def checked_logits(runner, case):
    """The logits along the case's text, and how far below the best any greedy token's logit is, against their spread.

    The second shows that the loop which is timed, where tokens may never leave the device, computes the same.
    """
    text, prompt = case.text, case.text[: case.prompt]
    _, *tokens = runner.generate(prompt, case.tokens + 1)
    own = runner.logits(prompt, tokens[: min(4 * CHECKED, case.tokens)])
    # No runner may choose an end token.
    own[:, case.settings["eos_token_id"]] = own.min()
    shortfall = max(row.max() - row[token] for row, token in zip(own, tokens)) / own.std()
    take_turn(runner, case)
    return runner.logits(text[: case.long_prompt], text[case.long_prompt :]), float(shortfall)


def _open_reference(case, device):
    from benchmarks.decode.pytorch import expected_logits

    return partial(expected_logits, case, "cuda" if device == "cuda" else "cpu")


def expected_logits(case, arguments, may_start):
    """PyTorch's, in float32. It is imported at once, but leaves the device alone until it may start."""
    if not (path := case.path / f"expected_{case.long_prompt}.npy").exists():
        with closing(
            Worker(_open_reference, case, arguments.device, timeout=arguments.timeout, environment={})
        ) as worker:
            may_start.wait()
            np.save(path, worker.call(operator.call))
    return np.load(path)


def start(_, case, settings, length):
    """For a new process: the seconds from the import to the first token, and the longest pause up to a length."""
    prompt, began = case.text[: case.prompt], time.perf_counter()
    times = moments(open_runner(OURS, case, settings), prompt, max(length - case.prompt, 2))
    return times[1] - began, float(np.diff(times[1:]).max())


def measure_starting(case, arguments):
    def in_new_process(length):
        with closing(Worker(int, timeout=arguments.timeout, environment={})) as worker:
            return worker.call(start, case, options.settings(arguments), length)

    (cold, pause), (warm, _) = in_new_process(arguments.starting), in_new_process(0)
    found = {"first token, empty cache, s": cold, "first token, warm cache, s": warm}
    found[f"longest pause up to {arguments.starting} tokens, empty cache, ms"] = 1000 * pause
    for name, value in found.items():
        print(f"{name}: {value:.3g}", flush=True)
    return found


def prepare(name, case, arguments):
    """A worker that is ready, with its logits and their shortfall."""
    began = time.perf_counter()
    try:
        worker = Worker(open_runner, name, case, options.settings(arguments), timeout=arguments.timeout, environment={})
        checked = worker.call(checked_logits, case)
    except Failure as error:
        print(f"{name} failed: {error}", flush=True)
        return None
    print(f"{name} ready after {time.perf_counter() - began:.1f} s", flush=True)
    return worker, *checked


def _turn(worker, case, device):
    # The last runtime's threads spin for a while after its turn.
    time.sleep(0.25 if device == "cpu" else 0)
    return worker.call(take_turn, case)


def summarise(case, times, errors, nbytes):
    card, results = timing.machine().get("gpu", ""), {}
    peak = next((rate for name, rate in BANDWIDTHS.items() if name in card), None)
    for name, turns in times.items():
        own = {kind: [turn[kind] for turn in turns] for kind in turns[0]}
        greedy, sampled, prompt = (
            statistics.median(own.get(kind, [np.nan])) for kind in ("greedy", "sampled", "prompt")
        )
        results[name] = {"greedy, tokens a second": 1 / greedy, "sampled": 1 / sampled}
        results[name] |= {f"prompt of {case.long_prompt}, ms": 1000 * prompt, "error": errors[name]}
        results[name] |= {"GB/s": nbytes / greedy / 1e9} | ({"share": nbytes / greedy / peak} if peak else {})
        for kind in times[OURS][0] if OURS in times else ():
            ours = [turn[kind] for turn in times[OURS]]
            results[name][f"{kind} over ours"] = timing.median_ratio(own.get(kind, [np.nan]), ours)
    return results


def parsed(command_line):
    parser = options.parser(__doc__)
    add = parser.add_argument
    add("--architecture", choices=ARCHITECTURES, default="smollm2-135m", help="of the seeded model")
    add("--type", choices=[*TYPES, "int4"], help="of its weights; fp16 on CUDA and int4 elsewhere, unless given")
    add("--model", type=Path, help="a folder from onnxruntime-genai's builder, in place of the seeded model")
    add("--prompt", type=int, default=128, help="the length of the prompt that tokens follow")
    add("--tokens", type=int, default=256, help="how many are timed")
    add("--long-prompt", type=int, help="the length of the prompt that is timed; 4,096 on CUDA and 512 elsewhere")
    add("--peers", nargs="*", choices=PEERS, help="the device's own that are installed, unless given")
    add("--starting", type=int, metavar="LENGTH", help="also times the first token, and the pauses up to this length")
    arguments = parser.parse_args(command_line)
    on_card = arguments.device == "cuda"
    type = arguments.type or ("fp16" if on_card else "int4")
    lengths = arguments.prompt, arguments.long_prompt or (4096 if on_card else 512), arguments.tokens
    activations = type if type != "int4" else "fp16" if on_card else "fp32"
    if arguments.model:
        # A given model is checked against onnxruntime-genai, which alone can read it too.
        arguments.peers = ["onnxruntime-genai"]
    elif arguments.peers is None:
        arguments.peers = [name for name in USUAL_PEERS[arguments.device] if importlib.util.find_spec(PEERS[name])]
    if not 0 < lengths[0] <= lengths[1] or arguments.tokens < 1:
        parser.error("--prompt must be from 1 to --long-prompt, and --tokens at least 1")
    return Case(
        arguments.architecture, type == "int4", activations, *lengths, arguments.folder, arguments.model
    ), arguments


def main(command_line=None):
    case, arguments = parsed(command_line)
    export(case)
    names, has_started = [OURS, *arguments.peers], threading.Event()
    with options.empty_cache(), ThreadPoolExecutor() as pool:
        expected = None if case.given else pool.submit(expected_logits, case, arguments, has_started)
        try:
            starting = measure_starting(case, arguments) if arguments.starting else {}
        finally:
            has_started.set()
        prepared = pool.map(partial(prepare, case=case, arguments=arguments), names)
        ready = {name: each for name, each in zip(names, prepared) if each}
        try:
            if not ready or (case.given and len(ready) < len(names)):
                return 1
            expected = expected.result() if expected else ready[names[1]][1]
            errors = {name: max(relative_error(got, expected), short) for name, (_, got, short) in ready.items()}
            turns = {name: partial(_turn, worker, case, arguments.device) for name, (worker, *_) in ready.items()}
            times = timing.take_turns(turns, arguments.rounds)
        finally:
            for worker, *_ in ready.values():
                worker.close()
    nbytes, tolerance = survey(case)
    results = summarise(case, times, errors, nbytes)
    rows = [[name, *(f"{value:.4g}" for value in each.values())] for name, each in results.items()]
    timing.print_table([case.path.name, *next(iter(results.values()))], rows)
    timing.write_json(arguments.json, case=vars(case), bytes_a_token=nbytes, results=results, starting=starting)
    # On CUDA, float32 products are TF32's, whose operands have float16's precision. llama.cpp's cache is float16.
    allowed = {name: max(tolerance, 1e-2 * (arguments.device == "cuda" or name == "llama.cpp")) for name in errors}
    if wrong := [f"{name}, over {allowed[name]:g}" for name, error in errors.items() if not error <= allowed[name]]:
        print(f"Wrong answers: {'; '.join(wrong)}")
    return int(bool(wrong) or len(ready) < len(names))
