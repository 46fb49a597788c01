"""Assigns buffers to the arena's slots, and finds what each step must wait for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Literal

from ostinato._ir.dim import Dim, Shape
from ostinato._passes.estimate import typical
from ostinato._plan.plan import Slot

Role = Literal["input", "output", "scratch", "shared"]

# How many readers a kernel counts for, if many of its blocks read the same elements.
_REREADS = 16


class Slots:
    """A buffer that lives within one segment borrows a slot. Any other has one to itself.

    So growing the borrowed slots between two segments loses nothing.
    """

    def __init__(self) -> None:
        self.readers: Counter[int] = Counter()
        self._roles: list[Role] = []
        self._owned: dict[object, int] = {}
        self._capacities: dict[int, int] = {}
        self._free: list[int] = []

    def own(self, owner: object, role: Role = "scratch") -> int:
        if owner not in self._owned:
            self._owned[owner] = len(self._roles)
            self._roles.append(role)
        return self._owned[owner]

    @property
    def owners(self) -> Collection[object]:
        return self._owned.keys()

    def owned(self, owner: object) -> int | None:
        return self._owned.get(owner)

    def is_shared(self, slot: int) -> bool:
        return self._roles[slot] == "shared"

    def borrow(self, nbytes: Dim) -> int:
        """The free slot that is nearest in size or, of several, the one that is likeliest to be still in the cache."""
        need = typical(nbytes)
        if not self._free:
            self._free.append(self.own(object()))
        room = {slot: self._capacities.get(slot, 0) - need for slot in reversed(self._free)}
        slot = min(room, key=lambda slot: (room[slot] < 0, abs(room[slot])))
        self._free.remove(slot)
        self._capacities[slot] = need + max(room[slot], 0)
        return slot

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def table(self) -> tuple[Slot, ...]:
        return tuple(Slot(role, self.readers[slot]) for slot, role in enumerate(self._roles))


class Lease:
    """One segment's use of the slots. Each kernel names its buffers, takes its steps, and releases what has ended."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._borrowed: dict[object, int] = {}
        self._needs: dict[int, dict[Dim, None]] = defaultdict(dict)
        self._reads: list[int] = []
        self._writes: list[int] = []
        self._scratch: list[object] = []
        self._steps = 0
        self._writer: dict[int, int] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)

    def use(self, owner: object, nbytes: Dim, written: bool) -> int:
        slot = self._slots.owned(owner)
        if slot is None:
            if owner not in self._borrowed:
                self._borrowed[owner] = self._slots.borrow(nbytes)
            slot = self._borrowed[owner]
        if written:
            self._needs[slot][nbytes] = None
        (self._writes if written else self._reads).append(slot)
        return slot

    def scratch(self, nbytes: Dim, zeroed: bool) -> int:
        """Every kernel leaves zeroed memory as it found it, so they all share it."""
        owner = "zeroed" if zeroed else "scratch", len(self._scratch)
        if zeroed:
            self._slots.own(owner)
        self._scratch.append(owner)
        return self.use(owner, nbytes, True)

    def step(self, rereads: bool) -> tuple[int, ...]:
        """Takes a step of the current kernel, and gives the earlier steps that it must follow."""
        after = {self._writer[slot] for slot in (*self._reads, *self._writes) if slot in self._writer}
        after.update(reader for slot in self._writes for reader in self._readers.pop(slot, ()))
        self._writer.update(dict.fromkeys(self._writes, self._steps))
        for slot in self._reads:
            self._readers[slot].append(self._steps)
        self._slots.readers.update(dict.fromkeys(self._reads, _REREADS if rereads else 1))
        self._steps += 1
        return tuple(sorted(after))

    def release(self, owners: Iterable[object]) -> None:
        for owner in (*self._scratch, *owners):
            if owner in self._borrowed:
                self._slots.give_back(self._borrowed.pop(owner))
        self._reads, self._writes, self._scratch = [], [], []

    def needs(self) -> dict[int, Shape]:
        return {slot: tuple(amounts) for slot, amounts in self._needs.items() if not self._slots.is_shared(slot)}
