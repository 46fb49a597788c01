"""Size buckets: the range of a symbolic size is divided, and each bucket gets launches of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ostinato._codegen.backend import Backend, Bucket, Hardware, SizeName
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._heuristics import TYPICAL_SIZE
from ostinato._ir.kernel import Buffer, Kernel, in_symbols
from ostinato._ir.schedule import Case, Launch, Limits
from ostinato._symbolic.dim import Dim, bounds, known_factor

Sizes = Mapping[SizeName, Dim]

_ANY = Bucket()


class _Range(NamedTuple):
    top: int
    limits: Limits
    is_open: bool


@dataclass(frozen=True)
class Scheduler:
    """The helpers that the schedules of all kernel forms use. `parameters` is the number of the kernel's buffers."""

    backend: Backend
    parameters: int

    @property
    def hardware(self) -> Hardware:
        return self.backend.hardware

    def scratch(self, dtype: DType, size: Dim) -> Buffer:
        """The buffer through which the kernels of a case pass on their work."""
        return Buffer(self.parameters, dtype, size, False)

    def with_scratch(self, dtype: DType, size: Dim) -> tuple[Buffer, Scheduler]:
        """A scratch buffer, and the scheduler for kernels that may take more of them."""
        return self.scratch(dtype, size), replace(self, parameters=self.parameters + 1)

    def tiled(self, kernel: Kernel, bucket: Bucket, stage: str = "") -> tuple[Launch, ...]:
        scratch = max(self.parameters, kernel.buffers[-1].position + 1)
        launches = self.backend.tile(kernel, bucket, scratch)
        return tuple(replace(each, stage="_".join(filter(None, (stage, each.stage)))) for each in launches)

    def unsplit(self, kernel: Kernel, sizes: Sizes, bucket: Bucket = _ANY) -> list[Case]:
        """The kernel as it is, with a tile for each bucket."""
        return self.by_bucket(sizes, lambda each: [Case(self.tiled(kernel, each))], bucket)

    def by_bucket(self, sizes: Sizes, cases_for: Callable[[Bucket], list[Case]], bucket: Bucket = _ANY) -> list[Case]:
        """The cases for each combination of the sizes' buckets. Adjacent buckets with equal cases are merged."""
        if not sizes:
            return cases_for(bucket)
        (name, size), *others = sizes.items()
        cases: list[Case] = []
        following: list[Case] = []
        for top, limits, is_open in reversed(_ranges(size, self.hardware.buckets.get(name, ()))):
            own = self.by_bucket(dict(others), cases_for, replace(bucket, is_open=is_open, **{name: top}))
            if own != following:
                cases[:0], following = within(limits, own), own
        return cases


def least_positive(size: Dim) -> int:
    """A lower bound on a size, given that it is not 0."""
    size = in_symbols(size)
    return max(bounds(size)[0], known_factor(size), 1)


def up_to(size: Dim, most: int) -> Limits:
    """The limit, unless it always holds."""
    return ((in_symbols(size), most),) if bounds(size)[1] > most else ()


def within(limits: Limits, cases: Sequence[Case]) -> list[Case]:
    """Adds limits to cases. Of two limits on one size, only the tighter is kept."""

    def joined(own: Limits) -> Limits:
        return tuple(dict(sorted(limits + own, key=lambda limit: -limit[1])).items())

    return [replace(case, limits=joined(case.limits)) for case in cases]


def columns_bucket(size: Dim) -> Bucket:
    """A single bucket for a reduction over few columns, or an unknown number of them."""
    (only,) = _ranges(size, ())
    return Bucket(columns=only.top, is_open=only.is_open)


def _ranges(size: Dim, tops: Sequence[int]) -> list[_Range]:
    """The buckets that a size can reach. The last has no limit, and its tile is chosen for the last of `tops`."""
    low, high = least_positive(size), bounds(size)[1]
    *limited, last = tops or [TYPICAL_SIZE]
    reached = [_Range(top, up_to(size, top), False) for top in limited if low <= top < high]
    last = max(low, min(high, last))
    return [*reached, _Range(last, (), high > last)]
