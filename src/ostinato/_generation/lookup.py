"""Drafts for speculation, found in the text itself: edits, summaries and code repeat much of what they were given."""

from __future__ import annotations

import numpy as np

from ostinato._dtypes import Array


def draft_from(text: Array, context: int, count: int) -> Array:
    """What followed the last earlier occurrence of the text's final `context` tokens. A short period is repeated."""
    if len(text) <= context:
        return text[:0]
    ends = np.flatnonzero(text[context - 1 : -1] == text[-1]) + context
    for back in range(2, context + 1):
        ends = ends[text[ends - back] == text[-back]]
    return np.resize(text[ends[-1] : ends[-1] + count], count) if len(ends) else text[:0]
