"""Where entries wait to be drained."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Sequence

from ostinato._locks import new_lock
from ostinato._profiler.entries import Entry, RunEntry
from ostinato._profiler.phase import Phase

# An entry takes about as much memory as this many stamps.
_ENTRY_WEIGHT = 128


class Ring:
    """Holds `capacity` stamps. At half, another thread drains it. When it is full, the thread that adds does."""

    def __init__(self, capacity: int = 1 << 19) -> None:
        self.draining = new_lock()
        self._capacity = capacity
        self._waiting: deque[tuple[Entry, Sequence[Phase]]] = deque()
        self._weight = 0

    def add(self, entry: Entry, audience: Sequence[Phase], stamps: int) -> None:
        self._waiting.append((entry, audience))
        before = self._weight
        self._weight = after = before + stamps + _ENTRY_WEIGHT
        if after >= self._capacity:
            self.drain()
        elif before < self._capacity // 2 <= after:
            threading.Thread(target=self.drain, name="ostinato-profiler", daemon=True).start()

    def drain(self) -> None:
        """A reader holds `draining` from before this call until it has read."""
        with self.draining:
            self._weight = 0
            batches: defaultdict[Phase, list[Entry]] = defaultdict(list)
            for _ in range(len(self._waiting)):
                entry, audience = self._waiting.popleft()
                if isinstance(entry, RunEntry):
                    entry.collect()
                for phase in audience:
                    batches[phase].append(entry)
            for phase, entries in batches.items():
                phase.absorb(entries)
