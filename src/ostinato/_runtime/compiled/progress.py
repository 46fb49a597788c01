"""Lets a caller watch a compile."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeAlias

# Takes the stage's name, how many of its parts are done, and how many it has. A stage ends when the two are equal.
Listener: TypeAlias = Callable[[str, int, int], None]

_QUIET_SECONDS = 2.0

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reporting(listener: Listener) -> Iterator[None]:
    """Covers what this thread compiles and builds, in runs too."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def showing_on_terminal() -> Iterator[None]:
    """Unless a caller is watching already, a compile that takes long gets a line, which is wiped at the end."""
    if _listener.get() or not _is_terminal():
        yield
        return
    start, shown = time.monotonic(), ""

    def draw(line: str) -> None:
        nonlocal shown
        if line != shown:
            with suppress(OSError):
                print(f"\r{'':{len(shown)}}\r{line}", end="", file=sys.stderr, flush=True)
            shown = line

    def show(stage: str, done: int, total: int) -> None:
        if time.monotonic() - start >= _QUIET_SECONDS:
            draw(f"ostinato: {stage}, {100 * done // max(total, 1)}%")

    try:
        with reporting(show):
            yield
    finally:
        draw("")


def _is_terminal() -> bool:
    """A program may have closed its standard error, or replaced it with anything that has `write`."""
    with suppress(AttributeError, ValueError):
        return sys.stderr.isatty()
    return False


def report(stage: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(stage, done, total)
