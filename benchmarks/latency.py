"""Times Ostinato and its peers from NumPy input to NumPy output, after checking their answers."""

import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np

from benchmarks import options, timing
from benchmarks.architectures import ARCHITECTURES
from benchmarks.cases import MODELS, SEEDS, TYPES, Case, relative_error
from benchmarks.runtimes import OURS, RUNTIMES, Missing, installed_peers
from benchmarks.workers import Failure, Worker

# Each process would otherwise start a thread, and a compiler process, for every core.
SHARING_THE_CORES = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "3"}


@dataclass
class Result:
    """`microseconds` has the median of each turn. `ready_seconds` is spent beside the other compiles."""

    case: Case
    runtime: str
    status: str = "ok"
    detail: str = ""
    error: float | None = None
    ready_seconds: float | None = None
    microseconds: list[float] = field(default_factory=list)

    def fail(self, error):
        self.status, self.detail = "missing" if isinstance(error, Missing) else "failed", str(error).strip()
        self.microseconds = []
        print(f"{self.case} {self.runtime} {self.status}: {self.detail}", flush=True)


def answers(run, case):
    """Each input is given twice, since a runtime may capture on one run and replay on a later one."""
    return [run(case.feed(seed)) for seed in SEEDS * 2]


def worst_error(got, case):
    return max(map(relative_error, got, itertools.cycle(np.load(case.expected_path))))


def time_burst(run, case, seconds):
    return timing.burst(partial(run, case.feed()), seconds)


def prepare(result, exported, arguments):
    """A worker that has compiled a case and given the right answers, or None."""
    case, runtime, worker = result.case, RUNTIMES[result.runtime], None
    try:
        if runtime.reads_onnx:
            exported.result()
        start = time.perf_counter()
        settings = options.settings(arguments)
        worker = Worker(runtime.open, case, settings, timeout=arguments.timeout, environment=SHARING_THE_CORES)
        got = worker.call(answers, case)
        result.ready_seconds = time.perf_counter() - start
        exported.result()
        result.error, limit = worst_error(got, case), case.tolerance(arguments.device)
        if result.error > limit:
            raise Failure(f"its answer is wrong: the relative error is {result.error:.2g}, and may be {limit:g}")
    except (Failure, Missing) as error:
        result.fail(error)
        if worker:
            worker.close()
        return None
    print(f"{case} {result.runtime} ready after {result.ready_seconds:.1f} s, error {result.error:.1e}", flush=True)
    return worker


def take_turn(result, worker, arguments):
    if result.status == "ok":
        # The last runtime's threads spin for a while after its turn.
        time.sleep(0.25 if arguments.device == "cpu" else 0)
        try:
            result.microseconds.append(worker.call(time_burst, result.case, arguments.seconds))
        except Failure as error:
            result.fail(error)


def measure(cases, runtimes, arguments):
    results = [Result(case, name) for name in runtimes for case in cases]
    # What needs no export starts first, while the others would only wait.
    results.sort(key=lambda result: RUNTIMES[result.runtime].reads_onnx)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        exports = {case: pool.submit(options.export, case, arguments.timeout) for case in cases}
        workers = list(pool.map(lambda result: prepare(result, exports[result.case], arguments), results))
    try:
        for case in cases:
            pairs = [(result, worker) for result, worker in zip(results, workers) if result.case == case]
            turns = {result.runtime: partial(take_turn, result, worker, arguments) for result, worker in pairs}
            timing.take_turns(turns, arguments.rounds)
    finally:
        for worker in filter(None, workers):
            worker.close()
    return results


def speedups(results):
    """Each peer's latency over Ostinato's, by case and peer."""
    ours = {result.case: result.microseconds for result in results if result.runtime == OURS}
    return {
        (result.case, result.runtime): timing.median_ratio(result.microseconds, ours[result.case])
        for result in results
        if result.runtime != OURS and result.microseconds and ours[result.case]
    }


def summarise(ratios):
    groups = {}
    for (case, peer), ratio in ratios.items():
        groups.setdefault((peer, case.type, case.batch), []).append(ratio)
    return [
        {"peer": peer, "type": type, "batch": batch, "models": len(group)}
        | {"geometric_mean": statistics.geometric_mean(group), "lowest": min(group)}
        for (peer, type, batch), group in groups.items()
    ]


def report(cases, runtimes, results, arguments):
    ratios, cells = speedups(results), {}
    for result in results:
        key = result.case, result.runtime
        cells[key] = f"{statistics.median(result.microseconds):.0f}" if result.microseconds else result.status
        cells[key] += f" ({ratios[key]:.2f}x)" if key in ratios else ""
    rows = [[case, *(cells[case, name] for name in runtimes)] for case in cases]
    timing.print_table([f"µs on {arguments.device}", *runtimes], rows)
    summary = summarise(ratios)
    for line in summary:
        text = "over {peer}, {type}, batch {batch}, {models} models: mean {geometric_mean:.2f}x, lowest {lowest:.2f}x"
        print(text.format(**line))
    listed = [asdict(result) | {"speedup": ratios.get((result.case, result.runtime))} for result in results]
    timing.write_json(arguments.json, settings=asdict(options.settings(arguments)), results=listed, summary=summary)


def main(command_line=None):
    parser = options.parser(__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=[*MODELS, *ARCHITECTURES, "all"], default=MODELS, help="the models")
    add("--types", nargs="+", choices=TYPES, help="the types; both on CUDA and fp32 elsewhere, unless given")
    add("--batch", nargs="+", type=int, default=[1], help="the batch sizes")
    add("--peers", nargs="*", choices=sorted(set(RUNTIMES) - {OURS}), help="all that are installed, unless given")
    add("--seconds", type=float, default=0.1, help="the length of a turn")
    add("--jobs", type=int, default=os.cpu_count(), help="exports and compiles at once")
    add("--export-only", action="store_true", help="fills the folder, and times nothing")
    arguments = parser.parse_args(command_line)
    types = arguments.types or (list(TYPES) if arguments.device == "cuda" else ["fp32"])
    models = [*MODELS, *ARCHITECTURES] if "all" in arguments.models else arguments.models
    chosen = itertools.product(arguments.batch, types, models)
    cases = list(dict.fromkeys(Case(model, type, batch, arguments.folder) for batch, type, model in chosen))
    if arguments.export_only:
        with ThreadPoolExecutor(arguments.jobs) as pool:
            list(pool.map(partial(options.export, timeout=arguments.timeout), cases))
        return 0
    peers = installed_peers(arguments.device) if arguments.peers is None else arguments.peers
    runtimes = list(dict.fromkeys([OURS, *peers]))
    with options.empty_cache():
        results = measure(cases, runtimes, arguments)
    report(cases, runtimes, results, arguments)
    return int(any(result.status == "failed" for result in results))
