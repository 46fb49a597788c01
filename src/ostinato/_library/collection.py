"""The one Library: a fresh compile, the cache and an engine differ only in what it holds at the start."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ostinato._dtypes import Array
from ostinato._errors import InvalidArgument
from ostinato._library.compiling import build_binaries, compile_plan
from ostinato._library.fingerprints import Watched
from ostinato._library.library import Signature
from ostinato._library.shelf import Shelf
from ostinato._library.source import Source
from ostinato._plan.bundle import Bundle
from ostinato._plan.cache import Cache
from ostinato._plan.plan import Example, Plan, Program, Target


@dataclass(eq=False)
class Collection:
    """`engine` is the file that the weights are mapped from, where that is a user's file.

    `examples` has what each Plan that was compiled here was compiled for.
    """

    signature: Signature
    target: Target
    bundle: Bundle
    source: Source | None
    shelf: Shelf
    cache: Cache
    engine: Watched | None = None
    examples: list[Example | None] = field(default_factory=list, init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    def __post_init__(self) -> None:
        _alive.add(self)

    @property
    def plans(self) -> Sequence[Plan]:
        return self.bundle.plans

    @property
    def compiles(self) -> int:
        return len(self.examples)

    def weight(self, key: str) -> Array:
        if self.engine:
            self.engine.require_unchanged()
        return self.bundle.weights[key]

    def require_unchanged(self) -> None:
        # Other devices compute with their own copy.
        if self.engine and self.target.device == "cpu":
            self.engine.require_unchanged()

    def binaries(self, programs: Sequence[Program]) -> list[bytes]:
        stored = self.bundle.binaries
        if any(program.key not in stored for program in programs):
            with self._lock:
                stored |= build_binaries([each for each in programs if each.key not in stored], self.target, self.cache)
        return [stored[program.key] for program in programs]

    def afresh(self) -> Collection:
        """With only the Plan that was compiled without an example. What is added to it stays out of the cache."""
        first = Bundle([self.plans[0]], dict(self.bundle.weights))
        return replace(self, bundle=first, shelf=Shelf.in_memory(first.weights))

    def compile(self, example: Example | None, reason: str) -> Plan:
        if self.source is None:
            raise InvalidArgument(
                f"this engine has no Plan for these inputs: {reason.rstrip('.')}. Compile it again with such inputs "
                "as an example (--shape or --inputs), or with --keep-source."
            )
        with self._lock:
            compiled = compile_plan(self.source.read(), self.target, self.bundle.weights, example)
            self.bundle.add(self.shelf.store(self.signature, compiled, self.source.finish_reading))
            self.examples.append(example)
            return self.plans[-1]


def _unlock_all() -> None:
    """A thread that was compiling does not exist in a forked child."""
    for collection in _alive:
        collection._lock = threading.Lock()


_alive: weakref.WeakSet[Collection] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
