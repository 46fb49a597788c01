"""KernelGraph, the program between fusion and source text: kernels over buffers, and control flow.

A buffer is identified by its position. Two Buffers with one position are the same memory, seen at different sizes.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Literal, TypeAlias

import numpy as np

from ostinato._dataclasses import dataclass
from ostinato._dtypes import Array, DType
from ostinato._ir.instructions import Assign, Branch, Check, HostOperand, Loop, Origin, Raise, instructions
from ostinato._ir.kernel import Buffer, Kernel, Read
from ostinato._ir.schedule import Limits, Schedule
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Dim, Shape
from ostinato._symbolic.term import find

# Why a buffer is visible from outside: the caller owns it, writes it, reads it, or inspects it in a profile.
Role = Literal["shared", "input", "output", "kept"]


@dataclass(frozen=True)
class View:
    """A tensor in a buffer. The element at `axes_of(shape)` is at `offset`."""

    dtype: DType
    shape: Shape
    buffer: Buffer
    offset: Dim


Operand: TypeAlias = View | HostOperand


@dataclass(frozen=True, eq=False)
class KernelNode:
    """A kernel that implements `origins`, the costliest first. `results` are the named values that it completes.

    It is not launched while its sizes are within `skipped_within`, since another kernel then does its work. Scheduling
    adds `schedule`, and the `arguments` for its parameters and its scratch buffers.
    """

    kernel: Kernel
    origins: tuple[Origin, ...]
    results: Mapping[str, View] = field(default_factory=dict)
    skipped_within: Limits = ()
    schedule: Schedule | None = None
    arguments: tuple[Buffer, ...] = ()

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.arguments or self.kernel.buffers

    @cached_property
    def written(self) -> frozenset[Buffer]:
        return self.kernel.written.union(self.arguments[len(self.kernel.buffers) :])


@dataclass(frozen=True, eq=False)
class Segment:
    """Kernels that need nothing from the host in between. Scheduled kernels read their sizes from the table `sizes`."""

    nodes: tuple[KernelNode, ...]
    sizes: Shape = ()


@dataclass(frozen=True)
class Readback:
    """Binds symbols to elements of a tensor, each given by its row-major offset."""

    source: Operand
    symbols: Mapping[str, int]


@dataclass(frozen=True)
class HostCall:
    """Runs a host function. A symbol in a result's shape is bound to the size found."""

    origin: Origin
    function: str
    attributes: Mapping[str, object]
    arguments: tuple[Operand | None, ...]
    results: tuple[Operand, ...]


Instruction: TypeAlias = (
    "Segment | Readback | Assign | Check | Branch[Instruction] | Loop[Instruction] | HostCall | Raise"
)
Block: TypeAlias = tuple[Instruction, ...]


class BufferTable:
    """Numbers a program's buffers, and holds the contents of the constant ones. It only grows, so stages share it.

    Each element of a `pieced` buffer, such as a concatenation, is written once, so its writers need no order.
    """

    def __init__(self) -> None:
        self.contents: dict[Buffer, Array] = {}
        self.pieced: set[int] = set()
        self._positions = itertools.count()

    def new(self, dtype: DType, size: Dim) -> Buffer:
        return Buffer(next(self._positions), dtype.storage, size, False)

    def constant(self, dtype: DType, array: Array, fits_bfloat16: bool = False, fits_float16: bool = False) -> Buffer:
        is_small = dtype is DType.int8 and array.min(initial=0) >= -64 and array.max(initial=0) <= 64
        facts = bool(is_small), fits_bfloat16, fits_float16
        buffer = Buffer(next(self._positions), dtype.storage, array.size, True, *facts)
        self.contents[buffer] = np.ascontiguousarray(array).reshape(-1).view(memory_type(dtype))
        return buffer

    def new_name(self) -> str:
        """A new name for a value that stays on the host."""
        return f"<held {next(self._positions)}>"


@dataclass(frozen=True, eq=False)
class KernelGraph:
    """`roles` and `slots` are by a buffer's position. Until memory is assigned, each buffer has memory to itself."""

    inputs: Mapping[str, Operand]
    outputs: Mapping[str, Operand]
    body: Block
    buffers: BufferTable
    roles: Mapping[int, Role]
    slots: Mapping[int, int] = field(default_factory=dict)

    @property
    def segments(self) -> list[Segment]:
        return [each for each in instructions(self.body) if isinstance(each, Segment)]

    @cached_property
    def escaping(self) -> dict[int, None]:
        """The positions of the buffers whose live range is not confined to one run of one segment."""
        uses = Counter(dict.fromkeys(self.roles, 2))
        for instruction in instructions(self.body):
            if isinstance(instruction, Segment):
                uses.update(_uses(instruction))
            uses.update({each.buffer.position: 2 for each in host_operands(instruction) if not each.buffer.constant})
        return {position: None for position, count in uses.items() if count > 1}

    def map_segments(self, rewrite: Callable[[Segment], Segment]) -> KernelGraph:
        return self.expand_segments(lambda segment: (rewrite(segment),))

    def expand_segments(self, expand: Callable[[Segment], Iterable[Instruction]]) -> KernelGraph:
        """Replaces each segment, in program order. If none changes, it returns the same KernelGraph object."""

        def expanded(block: Block) -> Iterator[Instruction]:
            for instruction in block:
                match instruction:
                    case Segment():
                        yield from expand(instruction)
                    case Branch(condition, then, otherwise):
                        yield Branch(condition, tuple(expanded(then)), tuple(expanded(otherwise)))
                    case Loop(condition, body):
                        yield Loop(condition, tuple(expanded(body)))
                    case _:
                        yield instruction

        body = tuple(expanded(self.body))
        return self if body == self.body else replace(self, body=body)

    def map_nodes(self, rewrite: Callable[[Sequence[KernelNode]], Iterable[KernelNode]]) -> KernelGraph:
        """Rewrites each segment's list of kernels."""

        def rewritten(segment: Segment) -> Segment:
            nodes = tuple(rewrite(segment.nodes))
            return segment if nodes == segment.nodes else replace(segment, nodes=nodes)

        return self.map_segments(rewritten)

    def memory_of(self, buffer: Buffer) -> int:
        """A number that is equal for buffers which share memory."""
        return self.slots[buffer.position] if self.slots else buffer.position

    def dependencies(self, segment: Segment) -> list[tuple[int, ...]]:
        """For each kernel, the numbers of the earlier ones that it must follow. Reusing a slot adds to them."""
        uses: dict[int, _Uses] = defaultdict(_Uses)
        found = []
        for number, node in enumerate(segment.nodes):
            after: set[int] = set()
            for buffer in (each for each in node.buffers if not each.constant):
                own = uses[memory := self.memory_of(buffer)]
                is_written, is_piece = buffer in node.written, buffer.position in self.buffers.pieced
                if is_written and not (is_piece and own.position == buffer.position):
                    own = uses[memory] = _Uses(buffer.position, [*own.writers, *own.readers])
                if not is_written or (is_piece and buffer in (read.buffer for read in find(node.kernel, Read))):
                    after.update(own.writers)
                after.update(own.earlier if is_written else ())
                (own.writers if is_written else own.readers).append(number)
            found.append(tuple(sorted(after - {number})))
        return found


@dataclass
class _Uses:
    """The kernels that have used some memory since it was last overwritten, and those that had to end before that."""

    position: int | None = None
    earlier: list[int] = field(default_factory=list)
    writers: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)


def host_operands(instruction: Instruction) -> list[View]:
    """The tensors that the host reads or writes for an instruction."""
    match instruction:
        case Readback(source=View() as source):
            return [source]
        case HostCall(arguments=arguments, results=results):
            return [operand for operand in (*arguments, *results) if isinstance(operand, View)]
    return []


def joined_origins(*nodes: KernelNode) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def memory_type(dtype: DType) -> np.dtype[np.generic]:
    """NumPy itself has no bfloat16, so the compiler holds its bits."""
    return (DType.uint16 if dtype is DType.bfloat16 else dtype.storage).numpy


def _uses(segment: Segment) -> dict[int, int]:
    """Counts each buffer that a segment uses once, or twice if the segment reads it before writing it."""
    counts: dict[int, int] = {}
    for node in segment.nodes:
        written = node.written
        for buffer in (buffer for buffer in node.buffers if not buffer.constant):
            counts.setdefault(buffer.position, 1 if buffer in written else 2)
    return counts
