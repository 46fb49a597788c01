"""Schedules: how a kernel's work is spread over a device, for each range of sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import field
from functools import partial, reduce

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.kernel import Buffer, Kernel, in_symbols
from ostinato._ir.scalar import Expr
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Dim, Extremum, product

# Pairs of a size and its upper bound.
Limits = tuple[tuple[Dim, int], ...]
# For each constant buffer, by position, the function that repacks its flat array into the layout that the tiles read.
Packings = Mapping[int, Callable[[Array], Array]]


@dataclass(frozen=True)
class ReadablePacking:
    """A lossless packing. In its result, as a buffer of `dtype`, `read` finds an element by its former offset."""

    pack: Callable[[Array], Array]
    dtype: DType
    read: Callable[[Buffer, Dim], Expr]

    def __call__(self, flat: Array) -> Array:
        return self.pack(flat)


@dataclass(frozen=True)
class Launch:
    """A kernel with its tile configuration, which is opaque outside its back end. Further tiles are tuning candidates.

    A back end may take several launches for one kernel, which pass their work on through `scratch`. `stage` says what a
    launch is for, such as "pack" or "combine", and is empty for the one that does most of its case's work.
    """

    kernel: Kernel
    tiles: tuple[Hashable, ...] = (None,)
    stage: str = ""
    scratch: tuple[Buffer, ...] = ()
    packings: Packings = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Case:
    """The launches that do a kernel's work while its sizes are within `limits`.

    A back end may add limits of its own, such as for 32-bit indices, and a run past those takes a later case. If this
    one `is_final`, no later case can stand in for it, and the back end must serve any size.
    """

    launches: tuple[Launch, ...]
    limits: Limits = ()
    is_final: bool = False

    @property
    def main(self) -> int:
        return [launch.stage for launch in self.launches].index("")

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.launches))

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(each for launch in self.launches for each in launch.kernel.buffers + launch.scratch))


@dataclass(frozen=True, eq=False)
class Schedule:
    """A run takes the first of `cases` whose limits hold. The last has none.

    Its kernels number their buffers as `parameters` do, and scratch buffers from there on. Identical kernels, as in a
    model's repeated layers, share one Schedule.
    """

    parameters: tuple[Buffer, ...]
    cases: tuple[Case, ...]

    @property
    def packings(self) -> Packings:
        return {k: pack for case in self.cases for launch in case.launches for k, pack in launch.packings.items()}

    @cached_property
    def scratch_bytes(self) -> list[Dim]:
        """The size of each scratch buffer. A case needs none of them while its limits do not hold."""
        needs: dict[int, list[Dim]] = defaultdict(list)
        for case in self.cases:
            for buffer in case.buffers:
                if buffer.position >= len(self.parameters):
                    needs[buffer.position].append(in_symbols(buffer.size) * buffer.dtype.itemsize * _holds(case.limits))
        return [reduce(partial(Extremum, True), dict.fromkeys(needs[position])) for position in sorted(needs)]


def _holds(limits: Limits) -> Dim:
    """1 where sizes are within their limits, and 0 elsewhere. It is only ever evaluated, so it is not simplified."""
    return product(Extremum(False, Extremum(True, most + 1 - size, 0), 1) for size, most in limits)
