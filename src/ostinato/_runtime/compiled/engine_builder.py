"""Compiles all that an engine needs, for each of its targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace

from ostinato._dataclasses import dataclass
from ostinato._errors import InvalidArgument, Unsupported
from ostinato._plan.plan import DeviceOperand, Example, Plan, Target, steps
from ostinato._plan.schema import encode_targets
from ostinato._runtime.compiled.metric import REDUCTIONS
from ostinato._runtime.compiled.model import CompiledModel
from ostinato._runtime.compiled.opening import open_for_target
from ostinato._storage.bundle import Bundle, programs, under, weight_keys
from ostinato._storage.cache import Cache
from ostinato._storage.container import pack, to_json
from ostinato._storage.engine_writer import Engine
from ostinato._storage.signature import signature_to_blob
from ostinato._storage.source import ModelFiles
from ostinato._storage.tuning_cache import TuningCache


@dataclass(frozen=True)
class EngineOptions:
    """`kept` names values that the Plans must store, so that a profile can read them.

    A target that was tuned for this engine has its own in `tuning_caches`. Any other takes the cached results.
    """

    examples: Sequence[Example] = ()
    kept: tuple[str, ...] = ()
    keeps_source: bool = False
    tuning_caches: Mapping[Target, TuningCache] = field(default_factory=dict)


def build_engine(files: ModelFiles, providers: Mapping[Target, str], options: EngineOptions, cache: Cache) -> Engine:
    compiled_models = [_compiled(files, target, options, cache) for target in providers]
    signature = compiled_models[0].signature
    blobs = {"signature": signature_to_blob(signature), "targets": to_json(encode_targets(tuple(providers)))}
    for compiled_model in compiled_models:
        tuning_cache = options.tuning_caches.get(compiled_model.target, compiled_model.tuning_cache)
        blobs |= under(str(compiled_model.target), _built(compiled_model, tuning_cache).blobs())
    container = pack({**blobs, **under("source", files.blobs() if options.keeps_source else {})})
    files.finish_reading()
    return Engine(signature, providers, container, files.file.path.name if files.file else "")


def _compiled(files: ModelFiles, target: Target, options: EngineOptions, cache: Cache) -> CompiledModel:
    compiled_model = open_for_target(files, target, cache).fresh_copy()
    examples = list(options.examples)
    if options.kept:
        if unknown := [name for name in options.kept if not compiled_model.can_keep(name)]:
            raise InvalidArgument(f"ostinato.kept_tensors names {unknown}, which no node of {files.name} gives.")
        compiled_model.bundle.plans.clear()
        examples.insert(0, Example({}))
    sources = [(Example({}), plan) for plan in compiled_model.plans]
    sources += [(example, compiled_model.compile(replace(example, kept=options.kept), "")) for example in examples]
    # Updating a key-value cache in place takes a Plan of its own, which an engine could not compile later.
    for example, plan in sources:
        if plan.updatable and not plan.shared:
            compiled_model.compile(replace(example, kept=options.kept, shared=plan.updatable), "")
    if not options.keeps_source and not any(plan.complete for plan in compiled_model.plans):
        raise InvalidArgument(
            f"{files.name} does not declare enough of its inputs to be compiled without an example. "
            "Give one (--shape or --inputs), or keep the source (--keep-source)."
        )
    return compiled_model


def _built(compiled_model: CompiledModel, tuning_cache: TuningCache) -> Bundle:
    """With every variant's binary, the metrics that a profile could ask for, and only the weights that are used."""
    for dtype in dict.fromkeys(each.dtype for plan in compiled_model.plans for each in _named_tensors(plan)):
        with suppress(Unsupported):
            for reduction in REDUCTIONS:
                compiled_model.metric(dtype, reduction)
    metrics = {name: tuning_cache.applied(plan) for name, plan in compiled_model.bundle.metrics.items()}
    bundle = replace(
        compiled_model.bundle, plans=list(map(tuning_cache.applied, compiled_model.plans)), metrics=metrics
    )
    compiled_model.binaries(programs(bundle.every_plan))
    return replace(bundle, weights={key: bundle.weights[key] for key in weight_keys(bundle.every_plan)})


def _named_tensors(plan: Plan) -> list[DeviceOperand]:
    results = (result for step in steps(plan) for result in step.results.values())
    return [
        each for each in (*plan.inputs.values(), *plan.outputs.values(), *results) if isinstance(each, DeviceOperand)
    ]
