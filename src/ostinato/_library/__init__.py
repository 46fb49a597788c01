"""Where a session gets its Plans: the compiler, the disk cache or an engine."""

from ostinato._library.engine import WrongHardware
from ostinato._library.opening import open_library

__all__ = ["WrongHardware", "open_library"]
