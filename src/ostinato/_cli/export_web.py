"""`ostinato export-web`."""

from __future__ import annotations

import contextlib
import threading
import webbrowser
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ostinato._cli import options, terminal
from ostinato._cli.compile import Inputs, Shapes, examples_of
from ostinato._cli.hub import locate
from ostinato._cli.progress import showing_progress
from ostinato._errors import InvalidArgument


class WebTarget(StrEnum):
    webgpu = "webgpu"
    wasm = "wasm"


Model = Annotated[
    str | None,
    typer.Argument(help="An .onnx file, or hf://owner/repository/file. --full needs none.", show_default=False),
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the build goes.")]
Targets = Annotated[list[WebTarget] | None, typer.Option("--target", "-t", help="Keep only this provider.")]


def export_web(
    model: Model = None,
    output: Output = Path("site"),
    full: Annotated[bool, typer.Option("--full", help="Write the build that loads any .onnx file.")] = False,
    target: Targets = None,
    serve: Annotated[bool, typer.Option("--serve", help="Open a page that runs the model and times it.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --serve. 0 is any that is free.")] = 0,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace files that no export wrote.")] = False,
    inputs: Inputs = None,
    shape: Shapes = None,
    json: options.Json = False,
) -> None:
    """Write a build that runs in a browser: reduced to one model, or full."""
    from ostinato._web.site import writing

    _check_choices(model is not None, full, bool(target), serve)
    path = locate(model) if model is not None else None
    feeds = examples_of(path, inputs or (), shape or ()) if path else []
    with showing_progress(), writing(output, force) as site:
        if path and not full:
            from ostinato._web.reduced import export_reduced

            providers = [each.value for each in WebTarget if each in (target or WebTarget)]
            manifest = export_reduced(path, site, providers, feeds)
        else:
            from ostinato._web.full import export_full

            manifest = export_full(site)
    if json:
        terminal.print_json(manifest)
    else:
        _describe(manifest, output)
    if path and serve:
        _serve(output, manifest, path, feeds, port)


def _check_choices(has_model: bool, full: bool, has_target: bool, serve: bool) -> None:
    if not has_model and (serve or not full):
        raise InvalidArgument("name a model to serve." if serve else "name a model, or ask for the --full build.")
    if full and has_target:
        raise InvalidArgument("the full build leaves nothing out. Drop --target, or --full.")
    if full and has_model and not serve:
        raise InvalidArgument("the full build holds no model, and takes one only for --serve. Drop it, or --full.")


def _describe(manifest: dict[str, Any], output: Path) -> None:
    for provider, reason in manifest.get("declined", {}).items():
        terminal.note(f"{provider} is left out, and sessions that ask for it run on wasm: {reason}")
    terminal.say(f"Wrote {manifest['name']} to {output}. Import {manifest['entry']}.")
    sizes: Counter[str] = Counter()
    for name, size in manifest["files"].items():
        sizes["".join(name.partition("/")[:2])] += size
    terminal.print_table(["file", ">size"], [(name, terminal.quantity(size, "B")) for name, size in sizes.items()])


def _serve(folder: Path, manifest: dict[str, Any], model: Path, feeds: Sequence[dict[str, Any]], port: int) -> None:
    from ostinato._web.serving import Preview

    with Preview(folder, manifest, model, feeds, port) as server, contextlib.suppress(KeyboardInterrupt):
        terminal.note(f"{server.url} (Ctrl+C stops it)", "serving", "green")
        # A browser in the terminal returns only when it is closed.
        threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
        server.serve_forever()
