"""A bounded cache that threads may share."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """Results that can be computed again. It starts afresh when full, so neither a hit nor a miss needs a lock."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def remember(self, key: Key, value: Value) -> Value:
        """Returns the value that was remembered first."""
        if len(self) >= self._limit:
            self.clear()
        return self.setdefault(key, value)
