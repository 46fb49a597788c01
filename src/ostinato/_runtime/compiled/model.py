"""A model's Plans. A fresh compile, the cache and an engine differ only in what it holds at the start."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import field, replace

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._errors import InvalidArgument
from ostinato._locks import new_lock
from ostinato._onnx.subgraphs import producers
from ostinato._plan.plan import Example, Plan, Program, Target, steps
from ostinato._plan.signature import Signature
from ostinato._plan.webgpu import BOUNDS_CHECKED
from ostinato._runtime.compiled.ahead import BuildAhead
from ostinato._runtime.compiled.compiling import Draft, build_binaries, compile_plan, draft_of
from ostinato._runtime.compiled.metric import metric_model
from ostinato._runtime.compiled.progress import showing_on_terminal
from ostinato._storage.binaries import BinaryCache
from ostinato._storage.bundle import Bundle
from ostinato._storage.cache import Cache, key_of
from ostinato._storage.fingerprints import WatchedFile
from ostinato._storage.plan_cache import PlanCache
from ostinato._storage.source import Source
from ostinato._storage.tuning_cache import TuningCache
from ostinato._symbolic.activity import compiling


@dataclass(eq=False)
class CompiledModel:
    """One model's Plans for one target, with the weights that they share. Any thread may use it at any time.

    `engine` is the file that the weights are mapped from, where that is a user's file. An engine that is not
    `trusted` is for WebGPU, and its shaders get bounds checks.

    `examples` has what each Plan that was compiled here was compiled for.
    """

    signature: Signature
    target: Target
    bundle: Bundle
    source: Source | None
    plan_cache: PlanCache
    cache: Cache
    engine: WatchedFile | None = None
    trusted: bool = True
    optimizes: bool = True
    examples: list[Example | None] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.tuning_cache = TuningCache(self.target, self.cache)
        self.log = self.cache.log
        self.compile_seconds = 0.0
        self._binary_cache = BinaryCache(self.target, self.cache)
        self._ahead = BuildAhead(self.target, self._binary_cache)
        self._draft: Draft | None = None
        self._lock = new_lock()

    @property
    def plans(self) -> Sequence[Plan]:
        """The sequence only grows. It is empty only in a decoder's session, until the first run."""
        return self.bundle.plans

    @property
    def compiles(self) -> int:
        """How many of the Plans were compiled since this model was opened."""
        return len(self.examples)

    @property
    def kernels(self) -> int:
        """How many the latest Plan has, in all its branches."""
        return sum(not step.is_helper for plan in self.plans[-1:] for step in steps(plan))

    def weight(self, key: str) -> Array:
        """A weight's bytes, as uint8, aligned to 64."""
        if self.engine:
            self.engine.require_unchanged()
        return self.bundle.weights[key]

    def require_unchanged(self) -> None:
        """For the start of each run: raises Fail if kernels read weights from a file that has been overwritten."""
        # Other devices compute with their own copy.
        if self.engine and self.target.device == "cpu":
            self.engine.require_unchanged()

    def binaries(self, programs: Sequence[Program]) -> list[bytes]:
        """Builds those that are not stored yet."""
        stored = self.bundle.binaries
        if any(program.key not in stored for program in programs):
            with self._lock:
                self._fetch_binaries(programs)
        prefix = b"" if self.trusted else BOUNDS_CHECKED.encode()
        return [prefix + stored[program.key] for program in programs]

    def fresh_copy(self) -> CompiledModel:
        """A copy with only the Plan that was compiled without an example.

        What is added to it stays out of the cache.
        """
        first = Bundle([self.plans[0]], dict(self.bundle.weights))
        return replace(self, bundle=first, plan_cache=PlanCache.in_memory(first.weights))

    def compile_first(self, reason: str, deferred: PlanCache | None = None) -> None:
        """Compiles without an example, and completes the signature.

        Given a cache for `deferred` Plans, a decoder is only lowered. Its Plan depends on whether the caller has its
        key-value caches updated in place, which the first run will show.
        """
        assert self.source is not None
        with self._lock, self._timed(f"the model for {self.target}, because {reason}"):
            self._ahead.prepare()
            self._draft = draft_of(self.source.read(), self.target)
            self.signature = replace(self.signature, outputs=self._draft.outputs)
            if deferred and self._draft.has_caches:
                self.plan_cache = deferred
                self.log.info("leaving the rest of the compile to the first run")
            else:
                self._add_plan(self.source, None)

    def compile(self, example: Example, reason: str) -> Plan:
        """Adds a Plan for a run that no other serves. With no source, it raises InvalidArgument with `reason`."""
        if self.source is None:
            raise InvalidArgument(
                f"this engine has no Plan for these inputs: {reason.rstrip('.')}. Compile it again with such inputs "
                "as an example (--shape or --inputs), or with --keep-source."
            )
        with self._lock, self._timed(f"the model for {self.target}" + (reason and f", because {reason.rstrip('.')}")):
            self._ahead.prepare()
            self._add_plan(self.source, example)
            return self.plans[-1]

    def load_newer_plans(self) -> bool:
        """Adds the Plans that other sessions have cached since this one last looked. Returns whether there were any."""
        with self._lock:
            if stored := self.plan_cache.load():
                self.bundle.add(stored[1])
                if self._draft and self.source:
                    self._draft = None
                    self.source.finish_reading()
                self.log.info(f"cache hit: {len(stored[1].plans)} more Plans for {self.target}")
        return stored is not None

    def metric(self, dtype: DType, reduction: str) -> Plan:
        """A Plan of `metric_model`, for a profile. It is not among `plans`, and does not count as a compile."""
        with self._lock:
            if (name := f"{dtype}/{reduction}") not in self.bundle.metrics:
                compiled = compile_plan(metric_model(dtype, reduction), self.target, {}, None)
                self.bundle.add(Bundle(weights=compiled.weights, metrics={name: compiled.plans[0]}))
            return self.bundle.metrics[name]

    def can_keep(self, name: str) -> bool:
        """Whether `compile` could be asked to keep a value of this name."""
        if self.source is None:
            return False
        with self._lock:
            names = producers(self.source.read().graph)
            self.source.finish_reading()
        return name in names

    def _add_plan(self, source: Source, example: Example | None) -> None:
        model, draft, self._draft = source.read(), self._draft, None
        with self._ahead.accepting() as offer:
            compiled = compile_plan(model, self.target, self.bundle.weights, example, self.optimizes, offer, draft)
        # Keeping values makes a Plan slower, so later sessions must not find it.
        plan_cache = PlanCache.in_memory(self.bundle.weights) if example and example.kept else self.plan_cache
        self.bundle.add(plan_cache.store(self.signature, compiled, source.finish_reading))
        self.examples.append(example)

    def _fetch_binaries(self, programs: Sequence[Program]) -> None:
        if missing := self._take_cached(programs):
            with self.cache.lock(key_of("binaries", self.target, sorted(each.key for each in missing))):
                # Whoever held the lock may have built them.
                if missing := self._take_cached(missing):
                    with self._timed(f"{len(missing)} kernels, because no earlier size needed them"):
                        for key, binary in build_binaries(missing, self.target, self._ahead.take(missing)):
                            self.bundle.binaries[key] = binary
                            self._binary_cache.put(key, binary)

    def _take_cached(self, programs: Sequence[Program]) -> list[Program]:
        """Stores the binaries that the cache has, and returns the programs that still have none."""
        stored = self.bundle.binaries
        found = {each.key: self._binary_cache.get(each.key) for each in programs if each.key not in stored}
        if cached := {key: binary for key, binary in found.items() if binary is not None}:
            stored |= cached
            self.log.info(f"cache hit: {len(cached)} kernels")
        return list({each.key: each for each in programs if each.key not in stored}.values())

    @contextmanager
    def _timed(self, subject: str) -> Iterator[None]:
        self.log.info(f"compiling {subject}")
        start = time.perf_counter()
        try:
            with compiling(), showing_on_terminal() if self.log.allows(logging.WARNING) else nullcontext():
                yield
        finally:
            self.compile_seconds += (seconds := time.perf_counter() - start)
        self.log.info(f"compiled in {seconds:.2f} s")
