"""Builds kernels on spare cores, while the compiler is still writing others and until a run needs the cores."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from ostinato._errors import EPFail
from ostinato._plan.plan import Program, Target
from ostinato._runtime.compiled.compiling import Offer, build_threads, new_pool
from ostinato._storage.binaries import BinaryCache

# In characters. For the CPU, a model with less source is compiled before a thread could help.
_LEAST_SOURCE = {"cpu": 30_000, "cuda": 0}


class BuildAhead:
    """For one model, whose lock the caller holds. A run builds what is left, and reports a kernel that is rejected."""

    def __init__(self, target: Target, cache: BinaryCache) -> None:
        self._target, self._cache = target, cache
        self._jobs: dict[str, Future[bytes]] = {}
        self._process = os.getpid()

    def prepare(self) -> None:
        """Has Triton imported while the model is read and lowered."""
        if self._target.device == "cuda":
            with suppress(OSError, EPFail):
                new_pool(self._target, 1).prepare()

    @contextmanager
    def accepting(self) -> Iterator[Offer | None]:
        """What is built by the end goes into the cache, for the workers that are waiting for the Plan."""
        if self._target.device not in _LEAST_SOURCE or (threads := build_threads()) == 1:
            yield None
            return
        pool, jobs = new_pool(self._target, threads), self._own_jobs()
        missing: dict[str, Program] = {}

        def offer(program: Program) -> None:
            if program.key not in jobs and not self._cache.has(program.key):
                missing[program.key] = program
                if jobs or sum(len(each.source) for each in missing.values()) >= _LEAST_SOURCE[self._target.device]:
                    jobs.update({key: pool.submit(each) for key, each in missing.items()})
                    missing.clear()

        try:
            yield offer
        except BaseException:
            self._cancel()
            raise
        finally:
            pool.close()
        for key, job in jobs.items():
            if job.done() and not job.exception():
                self._cache.put(key, job.result())

    def take(self, programs: Sequence[Program]) -> dict[str, Future[bytes]]:
        """Those of the programs that have been started, by key. No others will be."""
        self._cancel()
        return {each.key: self._jobs.pop(each.key) for each in programs if each.key in self._jobs}

    def _cancel(self) -> None:
        self._jobs = {key: job for key, job in self._own_jobs().items() if not job.cancel()}

    def _own_jobs(self) -> dict[str, Future[bytes]]:
        """In a forked child, those of the parent would never finish."""
        if self._process != os.getpid():
            self._jobs, self._process = {}, os.getpid()
        return self._jobs
