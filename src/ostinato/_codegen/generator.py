"""What the compiler asks of a target.

Each target's package has a function `generator(target) -> Generator`, and a module `build` with a function
`build(programs, target) -> Iterator[bytes]`, which yields each program's binary in turn and may work in parallel.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from ostinato._dtypes import Array
from ostinato._ir.dim import Dim
from ostinato._ir.kernel import BlockProduct, Contraction, Kernel
from ostinato._plan.plan import Program, Target, Variant


@dataclass(frozen=True)
class Scratch:
    """Memory for one kernel's own use. If `zeroed`, it holds zeros when the kernel starts and must when it ends."""

    bytes: Dim
    zeroed: bool = False


@dataclass(frozen=True)
class Implementation:
    """A kernel as launches: usually one stage, with its variants.

    Each stage takes the kernel's buffers and then the scratch buffers. `packings` gives, by a constant buffer's
    position, the function from its flat array to the array that all the variants read instead. The
    stage numbered `main` does most of the work at any size, and those after it may have nothing to do.
    """

    stages: tuple[tuple[Variant, ...], ...]
    packings: Mapping[int, Callable[[Array], Array]] = field(default_factory=dict)
    scratch: tuple[Scratch, ...] = ()
    main: int = -1


class Generator(Protocol):
    @property
    def max_buffers(self) -> int:
        """The most buffers that fusion may give a kernel. It is at least 5."""

    @property
    def merges_contractions(self) -> bool:
        """Whether products that share their left operand should be one kernel, whose stores mask the columns."""

    def implement(self, kernel: Kernel, name: str) -> Implementation:
        """`name` is an identifier of lower-case ASCII letters, digits and underscores, after what the kernel fuses."""


@runtime_checkable
class Feeder(Protocol):
    """A generator that implements the `Fed` form."""

    def fed_rows(self, product: Contraction | BlockProduct) -> int:
        """The most rows for which a product had better compute its own left operand. It may be 0."""


def generator_for(target: Target) -> Generator:
    return importlib.import_module(f"ostinato._codegen.{target.device}").generator(target)


def build(programs: Sequence[Program], target: Target) -> Iterator[bytes]:
    return importlib.import_module(f"ostinato._codegen.{target.device}.build").build(programs, target)
