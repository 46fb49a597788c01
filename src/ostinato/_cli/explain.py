"""`ostinato inspect --ir` and `--why`: the compiler's stages, and its remarks."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from ostinato._api.providers import PROVIDERS
from ostinato._api.targets import targets_for
from ostinato._cli import sessions, sources, terminal
from ostinato._cli.feeds import make_feed
from ostinato._compiler import pipeline
from ostinato._compiler.context import Context, Observer, Remark
from ostinato._compiler.emit import emit
from ostinato._compiler.ops.lowering import lower_model
from ostinato._debug.subject import Subject, specialize
from ostinato._errors import InvalidArgument
from ostinato._ir.graph import Graph
from ostinato._ir.instructions import Origin
from ostinato._ir.printer import graph_text, kernel_graph_text
from ostinato._onnx.model import Model
from ostinato._plan.plan import Target
from ostinato._plan.printer import plan_text
from ostinato._storage.signature import signature_of

_NUMBER = re.compile(r"([0-9]+)")
_NO_NODE = Origin("", "")


def target_of(name: str | None, device: str | None, options: Sequence[str] | None) -> Target:
    if name is None:
        return sessions.open_device(device, options, 0).description.target
    if device is not None:
        raise InvalidArgument("--target and --device both say what to compile for. Give one of them.")
    return targets_for([name], [(provider, sessions.parse_options(options)) for provider in PROVIDERS.values()])[0]


def subject_of(
    model: Model, target: Target, inputs: Sequence[str], shapes: Sequence[str], sizes: Sequence[str]
) -> Subject:
    """Without inputs, it is what a session compiles when it opens."""
    if inputs or shapes or sizes:
        feed = make_feed(signature_of(model), inputs, shapes, sizes)
        return specialize(model, target, *sources.accepted(model, feed))
    lowered = lower_model(model, None)
    if not lowered.graph.results:
        terminal.note("the rest of the model depends on its inputs. Give --input or --shape to see it.")
    return Subject(model, target, {}, lowered)


def print_stage(subject: Subject, name: str, as_json: bool) -> None:
    passes = pipeline.stage_names()
    shorthands = {"graph": passes[passes.index("fuse") - 1], "kernels": passes[passes.index("schedule") - 1]}
    shorthands["plan"] = passes[-1]
    if (last := shorthands.get(name, name)) not in passes:
        raise InvalidArgument(f"there is no stage {name!r}. They are {', '.join([*shorthands, *passes])}.")
    context = Context(subject.target)
    program = next(stage.program for stage in pipeline.stages(subject.lowered, context) if stage.name == last)
    if isinstance(program, Graph):
        text = graph_text(program)
    else:
        text = plan_text(emit(program, context, {}, Observer(), ())) if name == "plan" else kernel_graph_text(program)
    terminal.print_program(name, text, as_json)


def print_remarks(subject: Subject, as_json: bool) -> None:
    context = Context(subject.target)
    deque(pipeline.stages(subject.lowered, context), maxlen=0)
    groups = _grouped(context.remarks)
    if as_json:
        terminal.print_json({"target": str(subject.target), "missed": groups})
        return
    shown: tuple[str, ...] = ("", "")
    for group in groups:
        if group["optimization"] != shown[0]:
            terminal.say(f"missed {group['optimization']}", "bold")
        if (group["optimization"], group["reason"]) != shown:
            terminal.say(f"  {group['reason']}", "cyan")
        shown = group["optimization"], group["reason"]
        terminal.say(f"  {len(group['nodes']):>5}× {group['operator']} {group['pattern']}")
    terminal.say(f"{sum(len(group['nodes']) for group in groups)} remarks, on {subject.target}", "bold")


def _grouped(remarks: Sequence[Remark]) -> list[dict[str, Any]]:
    """By optimisation and reason. Nodes whose names differ only in numbers, as in repeated layers, stand together."""
    names: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for remark in remarks:
        node = next(iter(remark.origins), _NO_NODE)
        names[remark.optimization, remark.reason, node.operator, *_NUMBER.split(node.name)[::2]][node.name] = None
    first_seen: dict[tuple[str, ...], int] = {}
    for key in names:
        first_seen.setdefault(key[:1], len(first_seen))
        first_seen.setdefault(key[:2], len(first_seen))
    return [
        dict(zip(("optimization", "reason", "operator"), key), pattern=_pattern([*names[key]]), nodes=[*names[key]])
        for key in sorted(names, key=lambda key: (first_seen[key[:1]], first_seen[key[:2]]))
    ]


def _pattern(names: Sequence[str]) -> str:
    """Has `*` for each number that the names differ in."""
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*map(_NUMBER.split, names)))
