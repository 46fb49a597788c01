"""What every pass receives beside the program: the target, the options, and a list of optimisation remarks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import field

from ostinato._codegen.backend import Backend, Hardware, backend_for
from ostinato._dataclasses import dataclass
from ostinato._ir.instructions import Origin
from ostinato._plan.plan import Program, Target


@dataclass(frozen=True)
class Remark:
    """Why an optimisation was missed for some nodes."""

    optimization: str
    origins: tuple[Origin, ...]
    reason: str


@dataclass(frozen=True)
class Observer:
    """`offer` gets each kernel that a first run is likely to need, as soon as it is written.

    `progress` gets the fraction of the compile that is done.
    """

    offer: Callable[[Program], None] | None = None
    progress: Callable[[float], None] = lambda fraction: None


@dataclass(eq=False)
class Context:
    """Unless it `optimizes`, each node's result is stored, and only the required passes run.

    `shared` names the inputs that are updated in place.
    """

    target: Target
    optimizes: bool = True
    shared: Collection[str] = ()
    remarks: list[Remark] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.backend: Backend = backend_for(self.target)
        self.hardware: Hardware = self.backend.hardware

    def missed(self, optimization: str, origins: Sequence[Origin], reason: str) -> None:
        self.remarks.append(Remark(optimization, tuple(origins), reason))
