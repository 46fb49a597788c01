"""The frame of a Triton kernel: its signature, its grid, its dependency wait, and its time stamps.

With programmatic dependent launch a kernel starts early, and waits in its own code for the previous one to finish. A
body knows none of this. It says how many blocks it needs and what one of them does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.expressions import Expressions
from ostinato._codegen.triton.operators import pointer_name
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer, Cell, Contraction, Kernel, Size, WithPrologue
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply
from ostinato._plan.plan import Program, Variant
from ostinato._symbolic.dim import Dim, bounds, product
from ostinato._symbolic.term import find, walk


class Writer(Expressions):
    def __init__(self, chip: Chip, wide: bool) -> None:
        super().__init__(wide)
        self.chip = chip


@dataclass(frozen=True)
class Block:
    """The current block: one of `count`, with an index within each of its body's counts."""

    count: Dim
    place: Mapping[str, str | int]


Write: TypeAlias = Callable[[Writer, Block], Iterator[None]]


@dataclass(frozen=True)
class Body:
    """A kernel's work, as a grid of blocks whose dimensions are `counts`, outermost first.

    `write` is a generator that yields at the dependency wait. Until then the previous kernel may still be
    running, so only weights may be read, and nothing may be written.
    """

    kernel: Kernel
    counts: Mapping[str, Dim]
    write: Write
    warps: int
    stages: int = 1
    # The most that a thread may use, which sets how many blocks a multiprocessor holds.
    registers: int = 255
    # Whether the next kernel may start before this one's wait is over, and so load its own weights meanwhile.
    is_eager: bool = False


def framed(name: str, body: Body, arguments: Sequence[Buffer], chip: Chip, wide: bool) -> Variant:
    code, blocks = Writer(chip, wide), product(body.counts.values())
    code.line("stamp_start(stamps)")
    is_eager = chip.has_dependent_launch and body.is_eager
    if is_eager:
        code.line("gdc_launch_dependents()")
    code.line(f"block = {code.widened('tl.program_id(0)')}")
    # The table was written before the first kernel of the segment started, so it can be read ahead of the wait.
    for size in sorted(find(body.kernel, Size), key=lambda size: size.position):
        code.dim(size)
    # The grid is sized for the top of a size class, so blocks past the true count return here.
    if not isinstance(blocks, int):
        with code.scope(f"if block >= {code.dim(blocks)}"):
            _wait(code)
            code.line("stamp_end(stamps)")
            code.line("return")
    with code.scope():
        _write(code, body, blocks)
    code.line("stamp_end(stamps)")
    parameters = {repr(each): each.dtype for each in arguments} | _PARAMETERS
    signature = ", ".join(f"{name}: {pointer_name(dtype)}" for name, dtype in parameters.items())
    name = name if name[0].isalpha() else f"kernel_{name}"
    source = "\n".join([_HEADER, "", "@triton.jit", f"def {name}({signature}):", *code.lines, ""])
    options = {"warps": body.warps, "stages": body.stages, "registers": body.registers, "eager": int(is_eager)}
    return Variant(Program(name, source, options), (blocks,))


def versioned(multiples: Mapping[Size, int], write: Write, code: Writer, block: Block) -> Iterator[None]:
    """Loop versioning: writes a body once more, for sizes that are multiples. Triton vectorises only that version."""
    if not multiples:
        yield from write(code, block)
        return
    with code.scope("if " + " & ".join(f"({code.dim(size)} % {each} == 0)" for size, each in multiples.items())):
        for size, each in multiples.items():
            code.known[size] = code.assign(repr(size), f"{code.dim(size)} // {each} * {each}")
        yield from write(code, block)
    with code.scope("else"):
        yield from write(code, block)


def prefetch(code: Writer, block: Block, weights: Buffer, warps: int) -> None:
    """Each thread of the first blocks prefetches a range of the weights into the L2 cache."""
    nbytes = bounds(weights.size)[0] * weights.dtype.itemsize // 16 * 16
    if not code.chip.has_dependent_launch or not 0 < nbytes <= _MOST_PREFETCHED:
        return
    threads = 32 * warps * min(max(bounds(block.count)[0], 16), code.chip.multiprocessors)
    stretch = max(math.ceil(nbytes / threads / 256) * 256, 1024)
    code.line(f"prefetch({weights}, block * {32 * warps} + tl.arange(0, {32 * warps}), {stretch}, {nbytes})")


def _write(code: Writer, body: Body, blocks: Dim) -> None:
    code.quick = _tolerates_rounding(body.kernel, code.chip)
    place: dict[str, str | int] = dict.fromkeys(body.counts, 0)
    several = [(name, count) for name, count in body.counts.items() if count != 1]
    for depth, (name, count) in enumerate(several):
        inner = product(count for _, count in several[depth + 1 :])
        text = code.digit("block", code.divisor(inner), code.divisor(count) if depth else None)
        place[name] = code.assign(name, text).text if " " in text else text
    for _ in body.write(code, Block(blocks, place)):
        _wait(code)


def _wait(code: Writer) -> None:
    if code.chip.has_dependent_launch:
        code.line("gdc_wait()")
        # Any sooner, and a long chain of waiting kernels would take resources from the one that runs.
        code.line("gdc_launch_dependents()")


_PARAMETERS = {"sizes": DType.int32, "fault": DType.int32, "stamps": DType.int64}
_HEADER = "import triton\nimport triton.language as tl\n\nfrom ostinato._codegen.triton.prelude import *\n"
_MOST_PREFETCHED = 16 << 20
_STEPS = frozenset({Op.FLOOR, Op.CEIL, Op.ROUND, Op.REMAINDER})


def _tolerates_rounding(kernel: Kernel, chip: Chip) -> bool:
    """Whether results have far fewer bits than float32, and no step function could magnify a last-bit error."""
    coarse = {DType.float16, DType.bfloat16} | (
        {DType.float32} if chip.tf32 and isinstance(kernel, Contraction | WithPrologue | Cell) else set()
    )
    steps = (
        term.op in _STEPS or (term.op is Op.CAST and term.dtype.is_integer and term.operands[0].dtype.is_float)
        for term in walk(kernel)
        if isinstance(term, Apply)
    )
    return all(buffer.dtype in coarse for buffer in kernel.written) and not any(steps)
