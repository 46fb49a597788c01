"""Counts the memory of a session's weights and arenas, and holds it under caps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from weakref import WeakSet

from ostinato._dataclasses import dataclass
from ostinato._errors import EPFail
from ostinato._locks import new_lock

_lock = new_lock()


class OverBudget(EPFail):
    """Nothing was allocated, and the device is sound."""


@dataclass(eq=False)
class Cap:
    """A limit on the sessions that share it. `setting` is its name for the user."""

    setting: str
    limit: int
    budgets: WeakSet[Budget] = field(default_factory=WeakSet, init=False)


class Budget:
    """One session's."""

    def __init__(self, caps: Sequence[Cap]) -> None:
        self.caps = caps
        self._accounts: WeakSet[Account] = WeakSet()
        with _lock:
            for cap in caps:
                cap.budgets.add(self)

    @property
    def nbytes(self) -> int:
        with _lock:
            return sum(account.nbytes for account in self._accounts)

    def open_account(self) -> Account:
        with _lock:
            self._accounts.add(account := Account(self.caps))
        return account


@dataclass(eq=False)
class Account:
    """What one holder of memory has. It stops counting when it is dropped."""

    caps: Sequence[Cap]
    nbytes: int = 0

    @contextmanager
    def allocating(self, nbytes: int) -> Iterator[None]:
        """Charges for memory beforehand, and refunds it if the device has none."""
        with _lock:
            for cap in self.caps:
                if (total := sum(budget.nbytes for budget in cap.budgets) + nbytes) > cap.limit:
                    raise OverBudget(
                        f"this run needs {total:,} bytes or more, but {cap.setting} is {cap.limit:,}. "
                        "Run smaller inputs, or raise the limit."
                    )
            self.nbytes += nbytes
        try:
            yield
        except BaseException:
            self.nbytes -= nbytes
            raise
