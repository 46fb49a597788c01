"""`ostinato view`."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer
from rich.text import Text

from ostinato._cli import options, terminal
from ostinato._cli.peaks import add_peaks
from ostinato._errors import InvalidArgument
from ostinato._profiler.viewer.page import render_page
from ostinato._profiler.viewer.peaks import roof_of
from ostinato._profiler.viewer.profile import Profile, filtered, merged, per_call, read_profile, to_hatchet
from ostinato._profiler.viewer.summary import Frame, Grouping, kernels, tree
from ostinato._storage.atomic import write_atomically

Columns: TypeAlias = dict[str, Callable[[Frame], object]]

Html = Annotated[Path | None, typer.Option(help="Write a page with a flame graph and a roofline plot.")]


def view(
    profiles: Annotated[list[Path], typer.Argument(help=".hatchet files. Several are merged.", show_default=False)],
    baseline: Annotated[list[Path] | None, typer.Option(help="Show the change from this profile.")] = None,
    include: Annotated[str | None, typer.Option(metavar="REGEX", help="Keep the paths that match.")] = None,
    exclude: Annotated[str | None, typer.Option(metavar="REGEX", help="Drop the paths that match.")] = None,
    depth: Annotated[int | None, typer.Option(min=0, help="Levels of the tree to show.")] = None,
    min_share: Annotated[float, typer.Option(min=0, help="Fold the frames under this percentage of the time.")] = 2,
    top: Annotated[int, typer.Option(min=0, help="Rows of the table.")] = 10,
    by: Annotated[Grouping, typer.Option(help="What makes a row of the table.")] = Grouping.path,
    html: Html = None,
    peak_flops: Annotated[float | None, typer.Option(min=1, max=1e30, help="The roof, in FLOP/s.")] = None,
    peak_bandwidth: Annotated[float | None, typer.Option(min=1, max=1e30, help="The roof, in bytes/s.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the merged, filtered profile.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show, filter, merge and compare profiles."""
    shown, before = _load(profiles, include, exclude), _load(baseline, include, exclude) if baseline else None
    if html and not (peak_flops and peak_bandwidth):
        add_peaks(shown)
    if output:
        _write(output, json.dumps(to_hatchet(shown)))
    if before:
        shown, before = per_call(shown), per_call(before)
    root, heaviest = tree(shown, before), kernels(shown, before, by)[:top]
    if roof := roof_of(shown, peak_flops, peak_bandwidth):
        roof.judge([*root.descendants(), *heaviest])
    if html:
        title = " + ".join(path.stem for path in profiles) + (f" against {baseline[0].stem}" if baseline else "")
        _write(html, render_page(title, shown, root, roof))
    if as_json:
        terminal.print_json({"tree": asdict(root), "kernels": list(map(asdict, heaviest))})
    else:
        _print_tree(root, depth, min_share)
        _print_kernels(root, heaviest)


def _load(paths: list[Path], include: str | None, exclude: str | None) -> Profile:
    profile = filtered(merged(map(read_profile, paths)), _pattern("--include", include), _pattern("--exclude", exclude))
    if not kernels(profile):
        cause = "that passes the filters" if include or exclude else "that was timed"
        raise InvalidArgument(f"{', '.join(map(str, paths))} has no kernel {cause}.")
    return profile


def _pattern(option: str, text: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(text) if text else None
    except re.error as error:
        raise InvalidArgument(f"{option} {text} is not a regular expression: {error}.") from None


def _write(path: Path, content: str) -> None:
    write_atomically(path, [content.encode()])
    terminal.note(path, "wrote", "green")


def _columns(root: Frame) -> Columns:
    if root.baseline:
        return {
            ">baseline": lambda frame: terminal.duration(frame.baseline) if frame.baseline else "",
            ">time": lambda frame: terminal.duration(frame.time) if frame.time else "",
            ">change": _change,
        }
    return {
        ">share": lambda frame: f"{frame.time / root.time:.1%}",
        ">time": lambda frame: terminal.duration(frame.time),
        ">FLOP/s": lambda frame: terminal.quantity(frame.rate(frame.flops), "") if frame.flops else "",
        ">bytes/s": lambda frame: terminal.quantity(frame.rate(frame.bytes), "") if frame.bytes else "",
    }


def _change(frame: Frame) -> Text:
    relative = f"{frame.change / frame.baseline:+.0%}" if frame.baseline and frame.time else ""
    relative = relative or ("new" if frame.time else "gone" if frame.baseline else "")
    sign, colour = ("+", "red") if frame.change > 0 else ("", "green" if frame.change else "")
    return Text(f"{sign}{terminal.duration(frame.change)} {relative:>5}", colour)


def _print_tree(root: Frame, depth: int | None, min_share: float) -> None:
    least = max(root.time, root.baseline) * min_share / 100
    lines = list(_tree_lines(root, "", "", -1 if depth is None else depth, least))
    columns, added = _columns(root), list(dict.fromkeys(name for frame, _ in lines for name in frame.metrics))
    rows = [
        [*(cell(frame) for cell in columns.values()), *(_metric(frame, name) for name in added), label]
        for frame, label in lines
    ]
    heading = "frame, with each kernel called once" if root.baseline else "frame"
    terminal.print_table([*columns, *(f">{name}" for name in added), heading], rows)


def _metric(frame: Frame, name: str) -> str:
    return f"{frame.metrics[name]:.6g}" if name in frame.metrics else ""


def _tree_lines(frame: Frame, branch: str, indent: str, depth: int, least: float) -> Iterator[tuple[Frame, Text]]:
    """A run of frames that add nothing to their only child takes one line."""
    names = [frame.name]
    while len(frame.children) == 1 and _same_totals(frame, frame.children[0]):
        frame = frame.children[0]
        names.append(frame.name)
    above = terminal.text("".join(f"{name}/" for name in names[:-1]))
    label = Text.assemble((branch, "dim"), above)
    yield frame, label.append(terminal.text(frame.name, "" if frame.children else "cyan"))
    children = _folded(frame.children, least) if depth else []
    for child in children:
        mark, below = ("└ ", "  ") if child is children[-1] else ("├ ", "│ ")
        yield from _tree_lines(child, indent + mark, indent + below, depth - 1, least)


def _same_totals(a: Frame, b: Frame) -> bool:
    return (a.time, a.baseline, a.flops, a.bytes, a.metrics) == (b.time, b.baseline, b.flops, b.bytes, b.metrics)


def _folded(frames: list[Frame], least: float) -> list[Frame]:
    """The small frames as one, or none if all are small. A frame without time is there for its metrics."""

    def is_small(frame: Frame) -> bool:
        return 0 < max(frame.time, frame.baseline) < least

    large, small = [frame for frame in frames if not is_small(frame)], list(filter(is_small, frames))
    if not large:
        return []
    if len(small) < 2:
        return frames
    totals: dict[str, Any] = {
        name: sum(getattr(frame, name) for frame in small) for name in ("time", "baseline", "flops", "bytes")
    }
    return [*large, Frame(f"({len(small)} more)", **totals)]


def _print_kernels(root: Frame, heaviest: list[Frame]) -> None:
    if not heaviest:
        return
    columns = _columns(root)
    if not root.baseline:
        columns[">time"] = lambda frame: f"{frame.count:.0f} × {terminal.duration(frame.time / (frame.count or 1))}"
        if any(frame.bound for frame in heaviest):
            columns["<bound by"] = lambda frame: frame.bound and f"{frame.bound} {frame.attained:.0%}"
    columns["kernel"] = lambda frame: terminal.text(frame.name, "cyan").append(
        terminal.text(f" {frame.place}", "default")
    )
    terminal.say()
    terminal.print_table(list(columns), [[cell(frame) for cell in columns.values()] for frame in heaviest])
