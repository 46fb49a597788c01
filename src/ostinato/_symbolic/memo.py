"""Memoisation for the length of one compile. A table that outlived it would keep all its terms alive."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_ENTRIES = 1 << 14
_clearers: list[Callable[[], None]] = []


def memoized(function: Function) -> Function:
    table = lru_cache(_MOST_ENTRIES, typed=True)(function)
    _clearers.append(table.cache_clear)
    return cast(Function, table)


def clear_memos() -> None:
    for clear in _clearers:
        clear()
