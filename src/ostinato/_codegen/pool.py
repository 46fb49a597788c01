"""Builds programs on several threads. Each has a builder of its own, which lets go of the GIL while it works."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import TypeAlias
from weakref import WeakSet

from ostinato._locks import after_fork
from ostinato._plan.plan import Program

Builder: TypeAlias = Callable[[Program], bytes]


class BuildPool:
    """Its threads start as programs come, and end once it is closed and has none left.

    Unlike a ThreadPoolExecutor, it works where no thread can start, and an exiting process drops what is waiting.
    """

    def __init__(self, new_builder: Callable[[], Builder], threads: int) -> None:
        self._new_builder, self._most_threads = new_builder, threads
        self._waiting: deque[tuple[Program, Future[bytes]]] = deque()
        self._wakeups = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        _pools.add(self)

    def prepare(self) -> None:
        """Starts what the builders share, such as a server, before there is a program for them."""
        self._new_builder()

    def submit(self, program: Program) -> Future[bytes]:
        self._waiting.append((program, binary := Future[bytes]()))
        self._wakeups.release()
        if len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._serve, args=[self._made_here()], name="ostinato-build", daemon=True)
            with suppress(RuntimeError):
                thread.start()
                self._threads.append(thread)
        return binary

    def build(self, programs: Sequence[Program]) -> Iterator[bytes]:
        """The caller's thread takes its share, in the place of one of the pool's."""
        self._most_threads = min(self._most_threads, len(programs)) - 1
        try:
            binaries, builder = list(map(self.submit, programs)), _lazily(self._new_builder)
            for binary in binaries:
                while not binary.done() and self._build_next(builder):
                    pass
                yield binary.result()
        finally:
            self.stop()

    def close(self) -> None:
        """No more programs will come."""
        self._wakeups.release(len(self._threads) + 1)

    def stop(self) -> None:
        """Cancels the programs that are waiting, and waits for those that are being built."""
        with suppress(IndexError):
            while True:
                self._waiting.pop()[1].cancel()
        self.close()
        for thread in self._threads:
            thread.join()

    def _made_here(self) -> Builder:
        """Another thread would wait 5 ms for the GIL after each of the native calls that make a builder."""
        try:
            return self._new_builder()
        except Exception:
            return _lazily(self._new_builder)

    def _serve(self, builder: Builder) -> None:
        while self._wakeups.acquire() and self._build_next(builder):
            pass

    def _build_next(self, builder: Builder) -> bool:
        try:
            program, binary = self._waiting.popleft()
        except IndexError:
            return False
        if binary.set_running_or_notify_cancel():
            try:
                binary.set_result(builder(program))
            except Exception as error:
                binary.set_exception(error)
        return True


def _lazily(new_builder: Callable[[], Builder]) -> Builder:
    """So that a failure to make a builder is reported as that of a program."""
    builder = cache(new_builder)
    return lambda program: builder()(program)


_pools: WeakSet[BuildPool] = WeakSet()
after_fork(_pools.clear)


@atexit.register
def stop_pools() -> None:
    """A thread that is still in LLVM when the library is unloaded would crash."""
    for pool in list(_pools):
        pool.stop()
