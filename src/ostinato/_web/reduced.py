"""The reduced build: the player, and models that are compiled here."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ostinato._api.model_compiler import examples_needed
from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidArgument, Unsupported
from ostinato._onnx.model import Model
from ostinato._onnx.subgraphs import subgraphs
from ostinato._plan.plan import Example, Plan, Target, steps
from ostinato._plan.schema import FORMAT_VERSION
from ostinato._runtime.compiled.model import CompiledModel
from ostinato._runtime.compiled.opening import open_for_target
from ostinato._storage.bundle import weight_keys
from ostinato._storage.cache import Cache
from ostinato._storage.source import ModelFiles
from ostinato._symbolic.term import postorder
from ostinato._types import TensorType
from ostinato._web.format import Json, exported_target, host_nodes, signature_json, to_bytes
from ostinato._web.parts import digest, part_json, write_kernels, write_weights
from ostinato._web.site import Site, operator_name

# Each provider's kernels, by the features that they need, best first.
_KERNELS: dict[str, list[list[str]]] = {"webgpu": [[]], "wasm": [["relaxed"], []]}
_NODES_NAMED = 8


@dataclass(frozen=True)
class Source:
    """A model to export. `feeds` are examples, for one that a single Plan does not cover."""

    name: str
    model: Path | bytes
    providers: Sequence[str]
    feeds: Sequence[Mapping[str, Any]] = ()


def export_reduced(sources: Sequence[Source], site: Site) -> Json:
    """It returns the manifest. The build is named after the first model."""
    cache = Cache.of_user()
    known: list[Json] = []
    models: list[Json] = []
    for source in sources:
        files = ModelFiles(source.model, {}, cache, None)
        identity = _identity(files)
        if all(identity != {key: other[key] for key in identity} for other in known):
            file = f"model-{len(known) + 1}.json" if known else "model.json"
            known.append({"file": file, **identity})
            models.append({"name": source.name, "file": file, **_export_model(source, files, file, site, cache)})
    holds: Json = {
        "models": [{key: each[key] for key in ("name", "file", "providers")} for each in models],
        "providers": [name for name in _KERNELS if any(name in each["providers"] for each in models)],
        "declined": {name: reason for each in models for name, reason in each["declined"].items()},
        **{key: sorted(set().union(*(each[key] for each in models))) for key in ("operators", "types")},
    }
    name = "-".join(["ostinato", *re.findall("[a-z0-9]+", Path(sources[0].name).stem.lower()), *holds["providers"]])
    return site.publish(name, "reduced", holds, list(site.sizes), {"models": known})


def _identity(files: ModelFiles) -> Json:
    """What the player recognises the .onnx file by."""
    files.read()
    external = [[path.removeprefix("./"), digest(file.data)] for path, file in files.folder.files.items()]
    return {"bytes": len(files.data), "digest": digest(files.data), "external": external}


def _export_model(source: Source, files: ModelFiles, file: str, site: Site, cache: Cache) -> Json:
    """Writes a model's files, and returns what they hold."""
    model = files.read()
    examples = examples_needed(files, source.feeds, cache) if source.feeds else []
    compiled_models, declined = {}, {}
    for provider in source.providers:
        try:
            compiled_models[provider] = _compiled(files, exported_target(provider), examples, cache)
        except Unsupported as error:
            if provider == "wasm" or "wasm" not in source.providers:
                raise
            declined[provider] = str(error)
    plans = [plan for compiled_model in compiled_models.values() for plan in compiled_model.plans]
    _require_runnable(plans, files.name if files.file else source.name)
    document = {
        "format": FORMAT_VERSION,
        "signature": signature_json(next(iter(compiled_models.values())).signature),
        "providers": _parts(compiled_models, site),
        "declined": declined,
    }
    site.write(file, to_bytes(document))
    files.finish_reading()
    types = {dtype.name for dtype in _types(model, plans)}
    return {"providers": list(compiled_models), "declined": declined, "operators": _operators(model), "types": types}


def _compiled(files: ModelFiles, target: Target, examples: Sequence[Example], cache: Cache) -> CompiledModel:
    compiled_model = open_for_target(files, target, cache).fresh_copy()
    for example in examples:
        compiled_model.compile(example, "")
    # A probe only serves a compile that is to come.
    compiled_model.bundle.plans[:] = [plan for plan in compiled_model.plans if plan.complete]
    return compiled_model


def _require_runnable(plans: Sequence[Plan], name: str) -> None:
    if nodes := list(
        dict.fromkeys(f"{each.operator} node {each.name!r}" for plan in plans for each in host_nodes(plan))
    ):
        more = f" and {len(nodes) - _NODES_NAMED} more" * (len(nodes) > _NODES_NAMED)
        raise Unsupported(
            f"{name} has nodes that run in Python, which a reduced build lacks: {', '.join(nodes[:_NODES_NAMED])}"
            f"{more}. Use the full build (--full), which loads the .onnx file."
        )
    if not plans:
        raise InvalidArgument(
            f"{name} does not declare enough of its inputs to be compiled without an example. "
            "Give one (--shape or --inputs), or use the full build (--full)."
        )


def _parts(compiled_models: Mapping[str, CompiledModel], site: Site) -> dict[str, Json]:
    """A weight that providers pack alike is stored once, and none downloads what only another needs."""
    used = {provider: dict.fromkeys(weight_keys(tuple(each.plans))) for provider, each in compiled_models.items()}
    groups: defaultdict[tuple[str, ...], dict[str, Array]] = defaultdict(dict)
    for key in dict.fromkeys(chain(*used.values())):
        users = tuple(provider for provider, keys in used.items() if key in keys)
        groups[users][key] = compiled_models[users[0]].weight(key)
    written = {users: write_weights(weights, site.write) for users, weights in groups.items()}
    return {
        provider: part_json(
            compiled_model.plans,
            [write_kernels(compiled_model.plans, features, site.write) for features in _KERNELS[provider]],
            [file for users, group in written.items() if provider in users for file in group],
        )
        for provider, compiled_model in compiled_models.items()
    }


def _operators(model: Model) -> list[str]:
    graphs = postorder([model.graph], lambda graph: chain(*map(subgraphs, graph.nodes)))
    return sorted({operator_name(node.domain, node.operator) for graph in graphs for node in graph.nodes})


def _types(model: Model, plans: Sequence[Plan]) -> Iterator[DType]:
    """Those of the inputs, the outputs, the weights and what kernels store."""
    graph = model.graph
    yield from (each.type.dtype for each in graph.inputs + graph.outputs if isinstance(each.type, TensorType))
    yield from map(DType.of, graph.weights.values())
    yield from (result.dtype for plan in plans for step in steps(plan) for result in step.results.values())
