"""Times MiniLM over a stream of changing lengths, against the same session at each length held fixed."""

import statistics
from functools import partial

import numpy as np

from benchmarks import options, timing
from benchmarks.cases import TYPES, Case, relative_error, sentences
from benchmarks.runtimes.sessions import ostinato_session


def measure(session, lengths, rounds):
    """Both ways make the same runs. Only the order differs: shuffled, or with each length repeated in a row."""
    runs = {length: partial(session.run, None, sentences(1, length, seed=length)) for length in lengths}
    first_pass = sum(map(timing.seconds, runs.values()))
    random = np.random.default_rng(0)

    def stream():
        return statistics.mean(timing.seconds(runs[length]) for length in random.permutation(lengths)) * 1e6

    def fixed():
        return statistics.mean(timing.burst(run, 0) for run in runs.values())

    times = timing.take_turns({"stream": stream, "fixed": fixed}, rounds)
    return {
        "first pass, s": first_pass,
        **{f"{name}, µs": statistics.median(values) for name, values in times.items()},
        "ratio": timing.median_ratio(times["stream"], times["fixed"]),
        **{name: session.stats()[name] for name in ("compiles", "captures")},
    }


def main(command_line=None):
    parser = options.parser(__doc__)
    parser.add_argument("--type", choices=TYPES, help="fp16 on CUDA and fp32 elsewhere, unless given")
    parser.add_argument("--longest", type=int, default=256, help="the lengths run from 4 to this")
    arguments = parser.parse_args(command_line)
    type = arguments.type or ("fp16" if arguments.device == "cuda" else "fp32")
    case = Case("minilm", type, 1, arguments.folder, dynamic=True)
    options.export(case, arguments.timeout)
    with options.empty_cache():
        session = ostinato_session(str(case.path), options.settings(arguments))
        results = measure(session, range(4, arguments.longest + 1), arguments.rounds)
        results["error"] = relative_error(session.run(None, case.feed())[0], np.load(case.expected_path)[0])
    timing.print_table([case, *results], [["", *(f"{value:.5g}" for value in results.values())]])
    timing.write_json(arguments.json, results=results)
    return int(results["error"] > case.tolerance(arguments.device))


if __name__ == "__main__":
    raise SystemExit(main())
