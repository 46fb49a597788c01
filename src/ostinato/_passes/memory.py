"""Assigns buffers to the arena's slots, and finds what each step must wait for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from ostinato._ir.dim import Dim
from ostinato._passes.estimate import typical
from ostinato._plan.plan import Slot

Role = Literal["input", "output", "scratch"]


class Slots:
    """A buffer that lives within one segment shares a slot with others. Any other has one to itself.

    So growing the shared slots between two segments loses nothing.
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

    def owned(self, owner: object) -> int | None:
        return self._owned.get(owner)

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


def dependencies(accesses: Iterable[tuple[Collection[int], Collection[int]]]) -> Sequence[tuple[int, ...]]:
    """For steps that each read some slots and write others, the earlier steps that each must follow."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    found = []
    for step, (reads, writes) in enumerate(accesses):
        after = {writer[slot] for slot in (*reads, *writes) if slot in writer}
        after.update(reader for slot in writes for reader in readers.pop(slot, ()))
        found.append(tuple(sorted(after)))
        writer.update(dict.fromkeys(writes, step))
        for slot in reads:
            readers[slot].append(step)
    return found
