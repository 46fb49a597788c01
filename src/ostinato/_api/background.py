"""The threads of `run_async`."""

from __future__ import annotations

import contextvars
import os
import traceback
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Each concurrent run takes an arena of its own.
_THREADS = 4


def submit(run: Callable[[], list[Any]], callback: Callable[[list[Any], Any, str], object], user_data: Any) -> None:
    def work() -> None:
        try:
            outputs, message = run(), ""
        except Exception as error:
            outputs, message = [], str(error) or type(error).__name__
        try:
            callback(outputs, user_data, message)
        except Exception:
            traceback.print_exc()

    # The caller's profiler scopes go with the run.
    _executor(os.getpid()).submit(contextvars.copy_context().run, work)


@cache
def _executor(process: int) -> Executor:
    """One for each process, since a forked child has none of its parent's threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS, "ostinato")
