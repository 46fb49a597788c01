"""The properties of an NVIDIA GPU that the choice of kernels depends on."""

from __future__ import annotations

from ostinato._dataclasses import dataclass
from ostinato._plan.plan import TUNED, Target

# By compute capability, for its most common card. The number only steers the choice of tiles.
_MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132, 100: 148}


@dataclass(frozen=True)
class Chip:
    capability: int
    tf32: bool
    tuned: bool = False

    @staticmethod
    def of(target: Target) -> Chip:
        return Chip(int(target.architecture.removeprefix("sm_")), "tf32" in target.features, TUNED in target.features)

    @property
    def candidates(self) -> int:
        """How many tiles a size bucket gets, for the autotuner to choose from."""
        return 16 if self.tuned else 1

    @property
    def multiprocessors(self) -> int:
        return _MULTIPROCESSORS.get(self.capability, 128)

    @property
    def shared_bytes(self) -> int:
        """The most that a block may use. An sm_80 card has more, but its code must also run on sm_86 and sm_89."""
        return (227 if self.capability // 10 in (9, 10) else 99) * 1024

    @property
    def tensor_memory_columns(self) -> int:
        """The most that a block may use. Products accumulate there on the cards that have any."""
        return 512 if self.capability // 10 in (10, 11) else 0

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90
