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
from ostinato._cli.feeds import parse_shape
from ostinato._cli.hub import locate
from ostinato._cli.progress import showing_progress
from ostinato._errors import InvalidArgument
from ostinato._storage.signature import signature_of
from ostinato._types import TensorType


class WebTarget(StrEnum):
    webgpu = "webgpu"
    wasm = "wasm"


Models = Annotated[
    list[str] | None,
    typer.Argument(help=".onnx files, or hf://owner/repository/file. --full needs none.", show_default=False),
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER", help="Where the build goes.")]
Targets = Annotated[list[WebTarget] | None, typer.Option("--target", "-t", help="Keep only this provider.")]
TransformersJs = Annotated[
    bool, typer.Option("--transformers-js", help="Add the models that are inside transformers.js, from node_modules.")
]


def export_web(
    models: Models = None,
    output: Output = Path("site"),
    full: Annotated[bool, typer.Option("--full", help="Write the build that loads any .onnx file.")] = False,
    target: Targets = None,
    transformers_js: TransformersJs = False,
    serve: Annotated[bool, typer.Option("--serve", help="Open a page that runs the model and times it.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --serve. 0 is any that is free.")] = 0,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace files that no export wrote.")] = False,
    inputs: Inputs = None,
    shape: Shapes = None,
    json: options.Json = False,
) -> None:
    """Write a build that runs in a browser: reduced to some models, or full."""
    from ostinato._web.site import writing

    _check_choices(len(models or ()), full, bool(target), serve)
    paths = list(map(locate, models or ()))
    feeds = _examples(paths, inputs or (), shape or ())
    with showing_progress(), writing(output, force) as site:
        if not full:
            from ostinato._web.reduced import Source, export_reduced
            from ostinato._web.transformers_js import embedded_models

            providers = [each.value for each in WebTarget if each in (target or WebTarget)]
            sources = [Source(path.name, path, providers, own) for path, own in zip(paths, feeds)]
            # The library calls its own on small tensors, which a GPU would only slow down.
            sources += embedded_models(Path.cwd(), providers[-1]) if transformers_js else []
            manifest = export_reduced(sources, site)
        else:
            from ostinato._web.full import export_full

            manifest = export_full(site)
    if json:
        terminal.print_json(manifest)
    else:
        _describe(manifest, output)
    if serve:
        _serve(output, manifest, paths[0], feeds[0], port)


def _check_choices(models: int, full: bool, has_target: bool, serve: bool) -> None:
    if not models and (serve or not full):
        raise InvalidArgument("name a model to serve." if serve else "name a model, or ask for the --full build.")
    if full and has_target:
        raise InvalidArgument("the full build leaves nothing out. Drop --target, or --full.")
    if full and models > serve:
        raise InvalidArgument("the full build holds no model, and takes just one, for --serve. Drop it, or --full.")


def _examples(paths: Sequence[Path], files: Sequence[str], shapes: Sequence[str]) -> list[list[dict[str, Any]]]:
    """Each model's. A --shape goes to those that have its input, and a file to those whose inputs it fits."""
    from ostinato._onnx.reader import read_model

    if len(paths) == 1 or not (files or shapes):
        return [examples_of(path, files, shapes) for path in paths]
    examples, unclaimed = [], {*files, *shapes}
    for path in paths:
        types = {each.name: each.type for each in signature_of(read_model(path)).inputs}
        own = [shape for shape in shapes if parse_shape(shape)[0] in types]
        examples.append(examples_of(path, (), own))
        unclaimed -= set(own)
        for file in files:
            with contextlib.suppress(InvalidArgument):
                (feed,) = examples_of(path, [file], ())
                if all(_fits(feed.get(name), kind) for name, kind in types.items()):
                    examples[-1].append(feed)
                    unclaimed.discard(file)
    if paths and unclaimed:
        raise InvalidArgument(f"the example {min(unclaimed)} fits none of the models. Export one alone to see why.")
    return examples


def _fits(value: Any, declared: object) -> bool:
    if not (isinstance(declared, TensorType) and declared.shape):
        return True
    pairs = zip(declared.shape, value.shape)
    return len(declared.shape) == value.ndim and all(size == given for size, given in pairs if isinstance(size, int))


def _describe(manifest: dict[str, Any], output: Path) -> None:
    for provider, reason in manifest.get("declined", {}).items():
        terminal.note(f"{provider} is left out, and sessions that ask for it run on wasm: {reason}")
    terminal.say(f"Wrote {manifest['name']} to {output}. Import {manifest['entry']}.")
    if len(models := manifest.get("models", ())) > 1:
        terminal.print_table(["model", "compiled to"], [(each["name"], each["file"]) for each in models])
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
