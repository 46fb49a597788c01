"""Hashes large data a piece at a time, on several threads."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

PIECE = 8 << 20
_MOST_THREADS = 8


def hash_pieces(data: memoryview, function: Callable[[memoryview], bytes]) -> bytes:
    """The hashes of the pieces, joined. zlib and hashlib release the GIL."""
    starts = range(0, len(data), PIECE)
    hashes = [b""] * len(starts)
    waiting = iter(starts)

    def work() -> None:
        for start in waiting:
            hashes[start // PIECE] = function(data[start : start + PIECE])

    threads = []
    # Where no thread can be started, this one does it all.
    with suppress(RuntimeError):
        for _ in range(min(len(starts), os.cpu_count() or 1, _MOST_THREADS) - 1):
            (thread := threading.Thread(target=work)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    return b"".join(hashes)
