"""The Plan: a compiled model, as plain data.

Sizes are Dims over named symbols. A run binds the symbols in its inputs' shapes, then follows `Plan.body`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import field
from typing import Literal, TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.instructions import Assign, Branch, Check, HostOperand, Loop, Origin, Raise, instructions
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Dim, Shape, Symbol

# A slot of the arena by its number, or an array of the weight store by its key.
Location: TypeAlias = int | str

# Features of a target: its steps have candidate variants to tune, and its products round float32 operands to float16.
TUNED, FLOAT16 = "tuned", "fp16"
# Its Plans append to their inputs in place wherever they can, without being asked to by an example.
APPENDS = "appends"
# Its packed weights are downloaded, so their size counts as well as their speed.
COMPACT = "compact"
# A feature of a CPU target: its products round float32 operands to bfloat16.
BFLOAT16 = "bf16"


@dataclass(frozen=True)
class Target:
    """Everything about a device that changes the code made for it. As text: `cuda:sm_90+tf32`."""

    device: str
    architecture: str = ""
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "+".join((f"{self.device}:{self.architecture}".rstrip(":"), *self.features))


@dataclass(frozen=True)
class Program:
    """A generated kernel. `options` are for its target's builder and device, such as a number of warps."""

    name: str
    source: str
    options: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def key(self) -> str:
        """Names the program's binary among those of one target."""
        text = repr((self.name, sorted(self.options.items()))) + self.source
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


@dataclass(frozen=True)
class Variant:
    """One way to run a step.

    Binding takes the upper bound of each Dim over a size class. It picks the first variant whose `limits`, pairs of a
    Dim and its maximum, all hold, and launches it on the upper bound of `grid`. The kernel finds its true extent from
    the sizes, and blocks past it do nothing. A grid with a 0 in it is not launched.

    On a TUNED target, variants with equal limits are candidates: any is right, and the autotuner times them.
    """

    program: Program
    grid: Shape
    limits: tuple[tuple[Dim, int], ...] = ()


@dataclass(frozen=True)
class Step:
    """A launch. It must follow the steps of its segment that are numbered in `after`, and need follow no others.

    Its kernel takes `buffers`, the segment's table of sizes, the fault word and, where kernels read the clock
    themselves, a stamp pointer that is null unless the run is profiled. The costliest of `origins` comes first.
    `results` are the model's named values that it finishes storing, densely but with their axes in any order. Where
    several steps name a value, the last that is launched finishes it.
    """

    name: str
    variants: tuple[Variant, ...]
    buffers: tuple[Location, ...]
    after: tuple[int, ...]
    origins: tuple[Origin, ...]
    flops: Dim
    bytes: Dim
    results: Mapping[str, DeviceOperand] = field(default_factory=dict)

    @property
    def is_helper(self) -> bool:
        """Whether it only serves a neighbouring step, as one that packs or combines does. That step has the costs."""
        return self.flops == 0 and self.bytes == 0


@dataclass(frozen=True)
class Segment:
    """Steps that need nothing from the host in between: what one record holds.

    `sizes` is the int32 table that its kernels read. `needs` gives, for each slot that it writes, the sizes in bytes of
    the values put there. Growing a slot for them loses no live value. `faults` explains each code that a kernel may
    leave in the fault word, an int32 that is otherwise 0.
    """

    steps: tuple[Step, ...]
    sizes: Shape
    needs: Mapping[int, Shape]
    faults: Mapping[int, str]


@dataclass(frozen=True)
class DeviceOperand:
    """A dense, row-major tensor at the start of a slot or a weight."""

    location: Location
    dtype: DType
    shape: Shape


Operand: TypeAlias = DeviceOperand | HostOperand


@dataclass(frozen=True)
class Readback:
    """Binds symbols to elements of an integer or bool tensor, each given by its row-major offset."""

    source: Operand
    symbols: Mapping[str, int]


@dataclass(frozen=True)
class HostCall:
    """Runs a host function on NumPy values. A symbol in a result's shape is bound to the size found.

    `attributes` is JSON's kind of data, with tuples for lists.
    """

    origin: Origin
    function: str
    attributes: Mapping[str, object]
    arguments: tuple[Operand | None, ...]
    results: tuple[Operand, ...]


Instruction: TypeAlias = (
    "Segment | Readback | Assign | Check | Branch[Instruction] | Loop[Instruction] | HostCall | Raise"
)
Block: TypeAlias = tuple[Instruction, ...]


@dataclass(frozen=True)
class Slot:
    """A buffer of the arena. It starts as zeros, and again when it grows.

    The host writes an "input" and reads an "output", and each holds one value. `readers` counts the steps that read it,
    with a product counting as many. A device uses it to decide whether the slot can stay in host memory. A "shared"
    slot is not the arena's: it is a tensor that the caller owns, and never grows.
    """

    role: Literal["input", "output", "scratch", "shared"]
    readers: int = 0


@dataclass(frozen=True)
class SharedBuffer:
    """An input's tensor on the device, which is bound to `output` too, so that the run updates it in place.

    With an `axis`, it is laid out as if that axis had the size `capacity(group)`, which the runtime binds. Tensors of
    equal capacity are in one group, so that their kernels are the same.
    """

    output: str
    axis: int | None = None
    group: int = 0


@dataclass(frozen=True)
class Plan:
    """Serves the runs that feed exactly `inputs`, at those ranks, sharing exactly `shared`, and that pass its guards.

    Each size in an input's shape is a constant or a Symbol of its own. A Plan that is not `complete` is a probe: the
    compiler needed a rank or a value that it had no example of, so the Plan runs just far enough to learn it, and then
    fails a guard. `updatable` has the inputs that an output appends to or scatters into: those worth sharing.
    """

    target: Target
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, Operand]
    slots: tuple[Slot, ...]
    body: Block
    complete: bool = True
    shared: Mapping[str, SharedBuffer] = field(default_factory=dict)
    updatable: Mapping[str, SharedBuffer] = field(default_factory=dict)


@dataclass(frozen=True)
class Example:
    """What is known of a run that no Plan has served.

    `shapes` has every input that it feeds, with None for one that is not a tensor. `values` has the symbols that the
    Plans tried so far had bound when their guards failed. `kept` names values that must not be fused away.
    `refusals` counts those Plans.
    """

    shapes: Mapping[str, tuple[int, ...] | None]
    values: Mapping[str, int] = field(default_factory=dict)
    kept: tuple[str, ...] = ()
    shared: Mapping[str, SharedBuffer] = field(default_factory=dict)
    refusals: int = field(default=0, compare=False)


def steps(plan: Plan) -> list[Step]:
    return [step for segment in instructions(plan.body) if isinstance(segment, Segment) for step in segment.steps]


def counted(loop: Loop[Instruction]) -> tuple[Segment, Symbol] | None:
    """The segment and the counter of a loop that only runs one segment and adds one to a counter."""
    match loop.body:
        case Segment() as segment, Assign(assigned) if len(assigned) == 1:
            ((name, following),) = assigned.items()
            counter = following - 1
            if isinstance(counter, Symbol) and counter.name == name:
                return segment, counter
    return None
