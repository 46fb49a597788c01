"""`ostinato profile`."""

from pathlib import Path
from typing import Annotated

import typer

from ostinato._cli import options, sessions, terminal
from ostinato._cli.bench import time_calls
from ostinato._cli.peaks import store_peaks
from ostinato._cli.view import Html, view
from ostinato._errors import InvalidArgument

_WARM_UP_SECONDS = 0.1


def profile(
    model: options.Model,
    inputs: options.Inputs = None,
    shapes: options.Shapes = None,
    sizes: options.Sizes = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to profile.")] = 100,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The profile's name. The model's, unless given.")
    ] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Write a Chrome trace, for Perfetto, and no tree.")] = False,
    html: Html = None,
    device: options.Device = None,
    provider_options: options.ProviderOptions = None,
    threads: options.Threads = 0,
    trust_engines: options.TrustEngines = False,
    as_json: options.Json = False,
) -> None:
    """Time each kernel inside a model's replays, and show where the time goes."""
    from ostinato import profiler

    if trace and html:
        raise InvalidArgument("--html draws a tree, and --trace writes none. Give one of them.")
    suffix = ".chrome_trace" if trace else ".hatchet"
    name = str(output or Path(model).stem).removesuffix(suffix)
    session = sessions.open_session(model, device, provider_options, threads, trust_engines)
    feed = sessions.feed_for(session, inputs, shapes, sizes)
    sessions.first_run(session, feed)
    time_calls(lambda: session.run(None, feed), _WARM_UP_SECONDS, None)
    started = profiler.start(name, data="trace" if trace else "tree")
    time_calls(lambda: session.run(None, feed), 0, runs)
    profiler.finalize(started)
    terminal.note(name + suffix, "wrote", "green")
    if not trace:
        store_peaks(Path(name + suffix))
        view([Path(name + suffix)], html=html, as_json=as_json)
    elif as_json:
        terminal.print_json({"trace": name + suffix})
