"""Runs separate requests as one batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ostinato._api.session import InferenceSession
from ostinato._errors import OstinatoError

Values: TypeAlias = Mapping[str, Any]


class Batcher:
    """It takes the first axis of every input and output to count rows that do not affect each other."""

    def __init__(self, session: InferenceSession, outputs: Sequence[str] | None) -> None:
        self.session = session
        self.inputs = [each.name for each in session.get_inputs()]
        self.outputs = list(outputs or (each.name for each in session.get_outputs()))
        self.takes_batches = all(each.shape and not isinstance(each.shape[0], int) for each in session.get_inputs())

    def run(self, feed: Values) -> Values:
        return dict(zip(self.outputs, self.session.run(self.outputs, feed)))

    def run_all(self, requests: Sequence[Values]) -> list[Values | Exception]:
        """Requests that differ only in their number of rows share a run. A bad one fails alone."""
        results: dict[int, Values | Exception] = {}
        groups: dict[object, dict[int, Values]] = {}
        for number, request in enumerate(requests):
            try:
                feed = self.session._runtime.inputs.accept(request)
            except (OstinatoError, ValueError, TypeError) as error:
                results[number] = error
            else:
                groups.setdefault(self._kind(feed) or number, {})[number] = feed
        for group in groups.values():
            feeds = list(group.values())
            results.update(zip(group, self._together(feeds) or map(self._alone, feeds)))
        return [results[number] for number in range(len(requests))]

    def _kind(self, feed: Values) -> frozenset[object] | None:
        if not self.takes_batches or _rows(feed) is None:
            return None
        return frozenset((name, array.shape[1:]) for name, array in feed.items())

    def _together(self, feeds: Sequence[Values]) -> Sequence[Values] | None:
        """None if they must be run one by one."""
        if len(feeds) == 1:
            return None
        batch = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        results = self._alone(batch)
        if isinstance(results, Exception) or _rows(results) != _rows(batch):
            return None
        ends = np.cumsum([_rows(feed) for feed in feeds]).tolist()
        return [{name: value[start:end] for name, value in results.items()} for start, end in zip([0, *ends], ends)]

    def _alone(self, feed: Values) -> Values | Exception:
        try:
            return self.run(feed)
        except OstinatoError as error:
            return error


def _rows(values: Values) -> int | None:
    """None unless all are arrays of one length."""
    lengths = {len(value) if isinstance(value, np.ndarray) and value.ndim else None for value in values.values()}
    return lengths.pop() if len(lengths) == 1 else None
