"""A session's LRU cache of records."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from ostinato._locks import new_lock
from ostinato._log import Log
from ostinato._runtime.bound import BoundSegment


class Records:
    """A record that is dropped while a run replays it lives until that run lets it go."""

    def __init__(self, limit: int, log: Log) -> None:
        self.captures = 0
        self._limit, self._log = limit, log
        self._held: OrderedDict[tuple[BoundSegment, int], object] = OrderedDict()
        self._lock = new_lock()

    def __len__(self) -> int:
        """The records of one loop count as one."""
        return len({(bound.body or bound, graph_id) for bound, graph_id in list(self._held)})

    def find(self, bound: BoundSegment, graph_id: int) -> object:
        """Captures the record if it is not cached."""
        key = bound, graph_id
        try:
            # Each of these is atomic, so a hit takes no lock.
            self._held.move_to_end(key)
            return self._held[key]
        except KeyError:
            pass
        record = bound.queue.record(bound.work)
        with self._lock:
            self.captures += 1
            self._held[key] = record
            is_full = len(self._held) > self._limit and len(self) > self._limit
            while is_full and len(self) > self._limit:
                self._held.popitem(last=False)
        self._log.info(f"captured a record of {len(bound.work.launches)} launches")
        if is_full:
            self._log.info(f"evicted the least recently used record, as ostinato.max_records is {self._limit}")
        return record

    def drop(self, unwanted: Callable[[BoundSegment, int], bool]) -> None:
        """A finaliser may call this at any point, even inside itself."""
        with self._lock:
            dropped = [self._held.pop(key, None) for key in list(self._held) if unwanted(*key)]
        # Freeing a record calls the device, which is best done without the lock.
        dropped.clear()
