"""What a KernelGraph and a Plan have in common: the instructions that name no buffer, and the runtime's symbols."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Generic, Literal, TypeVar

from ostinato._dataclasses import dataclass
from ostinato._symbolic.dim import Dim, Shape, Symbol, evaluate

T = TypeVar("T")

# Bound by the runtime, for random operators: counts of runs, modulo 2**31. The second is for operators that have no
# seed, and starts at random unless the program has called `set_seed`.
RUN_NUMBER, UNSEEDED_RUN_NUMBER = RUN_NUMBERS = "<run>", "<unseeded run>"


@dataclass(frozen=True)
class Origin:
    """An ONNX node that a kernel implements. `module` is its path in the model's modules, outermost first."""

    name: str
    operator: str
    module: tuple[str, ...] = ()


@dataclass(frozen=True)
class HostOperand:
    """A value that stays on the host, under a name: strings, a sequence, a map, an optional, or an unused input.

    `shape` is None unless it is a tensor.
    """

    name: str
    shape: Shape | None = None


@dataclass(frozen=True)
class Assign:
    """Binds symbols to Dims, all at once."""

    symbols: Mapping[str, Dim]


@dataclass(frozen=True)
class Check:
    """Tests a condition, which holds where it is not negative. It may assume that all earlier Checks have passed.

    A requirement that fails raises InvalidArgument. A guard that fails passes the run to another Plan. `message` is
    text with Dims in between, whose values are shown.
    """

    kind: Literal["requirement", "guard"]
    condition: Dim
    message: tuple[str | Dim, ...]

    def explain(self, symbols: Mapping[str, int]) -> str:
        return "".join(part if isinstance(part, str) else str(evaluate(part, symbols)) for part in self.message)


@dataclass(frozen=True)
class Raise:
    """Stands for a branch that could not be compiled: raises the exception of this name."""

    exception: str
    message: str


@dataclass(frozen=True)
class Branch(Generic[T]):
    """`T` is the type of the instructions of its stage."""

    condition: Dim
    then: tuple[T, ...]
    otherwise: tuple[T, ...]


@dataclass(frozen=True)
class Loop(Generic[T]):
    """Repeats its body while the condition holds."""

    condition: Dim
    body: tuple[T, ...]


def instructions(block: tuple[T, ...]) -> Iterator[T]:
    """All the instructions of a block, those in its branches and loops too."""
    for instruction in block:
        yield instruction
        if isinstance(instruction, Branch):
            yield from instructions(instruction.then + instruction.otherwise)
        elif isinstance(instruction, Loop):
            yield from instructions(instruction.body)


# The runtime binds it to 1 where the inputs that a Plan appends to must keep their contents.
KEEPS_PREFIXES = Symbol("<keeps prefixes>", 0, 1)


def capacity(group: int) -> Symbol:
    """The symbol for the capacity of a group of growable tensors, which the runtime binds."""
    return Symbol(f"<capacity {group}>")


def replacement_of(output: str) -> str:
    """Names the output that stands in for one which appends to an input, and the symbol that is 1 where it does."""
    return f"<replacement of {output}>"


def is_capacity(size: Dim) -> bool:
    return isinstance(size, Symbol) and size.name.startswith("<capacity ")


def is_runtime_symbol(name: str) -> bool:
    return name in (*RUN_NUMBERS, KEEPS_PREFIXES.name) or is_capacity(Symbol(name))
