"""From a model or an engine to its CompiledModel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ostinato._devices.cpu import pool
from ostinato._devices.cpu.routines import keep_routines_in
from ostinato._devices.device import Device
from ostinato._errors import InvalidGraph
from ostinato._log import Log
from ostinato._plan.plan import Example, Target
from ostinato._plan.signature import Signature
from ostinato._runtime.compiled.compiling import require_builder
from ostinato._runtime.compiled.model import CompiledModel
from ostinato._storage.binaries import BinaryCache
from ostinato._storage.bundle import Bundle
from ostinato._storage.cache import Cache, key_of
from ostinato._storage.engine import read_engine
from ostinato._storage.fingerprints import toolchain
from ostinato._storage.initializers import Initializers
from ostinato._storage.plan_cache import PlanCache
from ostinato._storage.signature import signature_of
from ostinato._storage.source import CachedSource, ModelFiles


class WrongHardware(InvalidGraph):
    """An engine is sound, but has no code for a device. It may have some for another."""


def open_compiled_model(
    source: Path | bytes,
    device: Device[Any, Any, Any],
    dimensions: Mapping[str, int],
    folder: Path | None = None,
    trusts_engines: bool = False,
    optimizes: bool = True,
    log: Log | None = None,
    initializers: Initializers | None = None,
    may_defer: bool = False,
) -> CompiledModel:
    """`dimensions` gives sizes to free dimensions. `folder` has the files that a model given as bytes refers to.

    An engine is optimised whatever `optimizes` says.
    """
    cache = Cache.of_user(log)
    files = ModelFiles(source, dimensions, cache, folder, initializers)
    context, target = files.context(), device.description.target
    keep_routines_in(BinaryCache(target, Cache(None) if context else cache))
    if target.device == "cpu":
        pool.routines().prepare()
    if context:
        files.initializers.refuse("an engine's weights are packed already. Give them to ModelCompiler instead.")
        engine = read_engine(context, files, partial(_choose, device=device), trusts_engines)
        cache.log.info(f"loaded an engine for {engine.target}")
        plans = PlanCache.in_memory(engine.bundle.weights)
        return CompiledModel(
            engine.signature, engine.target, engine.bundle, engine.source, plans, cache, engine.file, trusts_engines
        )
    require_builder(target)
    return open_for_target(files, target, cache, optimizes, may_defer=may_defer)


def open_for_target(
    files: CachedSource,
    target: Target,
    cache: Cache,
    optimizes: bool = True,
    example: Callable[[Signature], Example] | None = None,
    may_defer: bool = False,
) -> CompiledModel:
    """With the Plans that the cache has, or else with one that is compiled now, for the example if there is one.

    If it `may_defer`, a decoder gets none before its first run. Those Plans are cached apart, since an engine needs a
    first Plan that was compiled without an example.
    """

    def chain(kind: str) -> PlanCache:
        if not files.identity:
            return PlanCache.in_memory(())
        return PlanCache(cache, key_of(kind, files.identity, target, optimizes, toolchain(target.device)))

    def cached() -> CompiledModel | None:
        for each in filter(None, (deferred, plan_cache)):
            if stored := each.load():
                signature, bundle = stored
                files.finish_reading()
                cache.log.info(f"cache hit: {len(bundle.plans)} Plans for {target}")
                return CompiledModel(signature, target, bundle, files, each, cache, optimizes=optimizes)
        return None

    plan_cache, deferred = chain("plans"), chain("deferred plans") if may_defer else None
    if found := cached():
        return found
    with plan_cache.lock():
        # Whoever held the lock may have compiled it.
        if found := cached():
            return found
        signature = signature_of(files.read())
        fresh = CompiledModel(signature, target, Bundle(), files, plan_cache, cache, optimizes=optimizes)
        reason = "the cache does not have it" if files.identity else "it is not one that is cached"
        if example:
            fresh.compile(example(signature), reason)
        else:
            fresh.compile_first(reason, deferred)
        return fresh


def _choose(targets: tuple[Target, ...], device: Device[Any, Any, Any]) -> Target:
    own = device.description.target
    usable = [target for target in targets if target.device == own.device and device.can_run(target)]
    if not usable:
        raise WrongHardware(
            f"it is an engine for {', '.join(map(str, targets))}, which cannot run on this session's {own}. "
            f"Compile the model again with --target {replace(own, features=())} and this session's provider options."
        )
    return max(usable, key=lambda target: (target.architecture == own.architecture, len(target.features)))
