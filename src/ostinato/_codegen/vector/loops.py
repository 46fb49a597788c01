"""The vector-loop form: what every CPU kernel is lowered to, and all that a printer sees.

A function is a tree of instructions, loops and conditionals. As in SSA, an instruction stands for its own result, which
may be used by whatever follows it in its block, at any depth. Values leave a block through variables or memory.
"""

from __future__ import annotations

from dataclasses import field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeAlias

from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.operators import Op


@dataclass(frozen=True)
class Machine:
    """What lowering knows of a processor. Indices are of type `index`.

    `byte_dot` says for which weights it has BYTE_DOT. Small ones are within 64 of zero. A tile of PAIR_DOT needs
    `pair_dot_registers` besides its operands and sums. If it `downloads_weights`, packing must keep them small.
    """

    vector_bytes: int
    registers: int
    has_float16: bool = False
    has_masked_loads: bool = False
    has_gather: bool = False
    has_pair_dot: bool = False
    pair_dot_registers: int = 1
    byte_dot: Literal["none", "small", "all"] = "none"
    has_nibble_dot: bool = False
    has_signed_dot: bool = False
    has_square_dot: bool = False
    has_matrices: bool = False
    rounds_to_bfloat16: bool = False
    downloads_weights: bool = False
    index: DType = DType.int64

    def lanes(self, dtype: DType = DType.float32) -> int:
        return self.vector_bytes // dtype.itemsize


class Type(NamedTuple):
    """A scalar has one lane. A vector has a power of two, and may be narrower or wider than a register."""

    dtype: DType
    lanes: int = 1


ADDRESS = Type(DType.uint8, 0)
NOTHING = Type(DType.bool, 0)


class Code(Enum):
    """The instructions besides `Op`, each with its operands and then, in brackets, its `detail`.

    An `Op` works lane by lane on operands of as many lanes as its result. SELECT also chooses between addresses, and
    CAST also converts from and to the narrow types of memory, where a bool is a uint8. Of the operators that
    `elementary` expands, only the float64 uses are left.
    """

    CONSTANT = auto()  # [the bytes of each lane]
    ARGUMENT = auto()  # [place in the function's table of addresses]
    PART = auto()  # which of the parts of the work to do
    PARTS = auto()  # how many parts there are: at least 1
    COUNTER = auto()  # a loop's counter, which is in no block
    LOCAL = auto()  # [bytes, a serial number]: memory for this call alone, aligned to 64
    ZEROS = auto()  # [bytes]: memory that holds zeros
    ADVANCE = auto()  # address, index [bytes for each step of the index]

    GET = auto()  # [variable]
    SET = auto()  # value [variable]

    # A mask is optional, and has the value's lanes. Lanes that it leaves out touch no memory, and are read as 0.
    LOAD = auto()  # address, mask: a scalar load has no mask
    LOAD_PAIRS = auto()  # address: two int8 for each int32 lane, which has them as two int16
    GATHER = auto()  # address, offsets in elements, mask
    STORE = auto()  # address, value, mask: which may be one bool for a whole vector
    SCATTER = auto()  # address, offsets in elements, value, mask: lanes are stored in order
    PREFETCH = auto()  # address [level of the cache]: a hint, whose address need not be valid

    SPLAT = auto()  # scalar
    PACK = auto()  # a scalar for each lane
    LANE = auto()  # vector [which]
    SHUFFLE = auto()  # a, b [for each lane of the result, which of the lanes of a and then of b it is]
    REDUCE = auto()  # vector [ADD, MULTIPLY, MIN, MAX or, of bools, OR]
    MULTIPLY_ADD = auto()  # a, b, c: the float a * b + c, fused where the processor can

    # These take a, b and c, all int32, and give c plus the products of the narrow integers in a and in b.
    PAIR_DOT = auto()  # two int16 in each
    BYTE_DOT = auto()  # four uint8 in a, four int8 in b
    SIGNED_DOT = auto()  # four int8 in each
    SQUARE_DOT = auto()  # [the type of a's bytes]: two rows of eight in a, two columns of eight int8 in b, 2 by 2 in c
    # As BYTE_DOT, where a's bytes are below 16. c is two int16, each of which adds two of the products.
    NIBBLE_DOT = auto()

    # A matrix unit has eight registers of 16 lines by 64 bytes, which hold their values from BEGIN to END.
    MATRIX_BEGIN = auto()
    MATRIX_END = auto()
    MATRIX_ZERO = auto()  # [register]
    MATRIX_LOAD = auto()  # address, bytes from one line to the next [register, whether the cache need not keep them]
    MATRIX_STORE = auto()  # address, bytes from one line to the next [register]
    MATRIX_DOT = auto()  # [the registers c, a and b, and a's type]: adds a @ b to c. Each word of b is of one column.

    __hash__ = object.__hash__  # as DType's


@dataclass(eq=False, repr=False, slots=True)
class Instruction:
    """`depth` is how many loops and conditionals enclose it."""

    code: Op | Code
    type: Type
    operands: tuple[Instruction, ...] = ()
    detail: Any = None
    depth: int = 0


@dataclass(eq=False)
class Variable:
    """A mutable variable. It is first set in a block that encloses all its uses."""

    type: Type


@dataclass(eq=False)
class Loop:
    """Counts up by one from `start`, and ends before `stop`, which is greater.

    With `proceeds`, a scalar that its body computes, it also ends after an iteration in which that is false.
    """

    counter: Instruction
    start: Instruction
    stop: Instruction
    body: Block = field(default_factory=list)
    proceeds: Instruction | None = None


@dataclass(eq=False)
class If:
    condition: Instruction
    body: Block = field(default_factory=list)


Block: TypeAlias = list[Instruction | Loop | If]

# A function's table of addresses starts with these two, and goes on with the kernel's buffers.
SIZES, FAULT, FIRST_BUFFER = range(3)


@dataclass(frozen=True)
class Function:
    """Does its kernel's work when called once for each part, in any order or all at once.

    The caller chooses the number of parts, which does not change the result.
    """

    name: str
    body: Block
