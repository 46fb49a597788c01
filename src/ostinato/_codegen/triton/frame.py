"""The frame of a Triton kernel: its signature, its grid, its dependency wait, and its time stamps.

With programmatic dependent launch a kernel starts early, and waits in its own code for the previous one to finish. A
body knows none of this. It says how many blocks it needs and what one of them does, so a frame can hold several.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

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
    """The current block: its `number` among the `count` of its body, and its index within each of the body's counts."""

    number: str
    count: Dim
    place: Mapping[str, str | int]


@dataclass(frozen=True)
class Body:
    """A kernel's work, as a grid of blocks whose dimensions are `counts`, outermost first.

    `write` is a generator that yields once, at the dependency wait. Until then the previous kernel may still be
    running, so only weights may be read, and nothing may be written.
    """

    kernel: Kernel
    counts: Mapping[str, Dim]
    write: Callable[[Writer, Block], Iterator[None]]
    warps: int
    stages: int = 1
    # The most that a thread may use, which sets how many blocks a multiprocessor holds.
    registers: int = 255
    # Whether the next kernel may start before this one's wait is over, and so load its own weights meanwhile.
    is_eager: bool = False


def framed(name: str, bodies: Sequence[Body], arguments: Sequence[Buffer], chip: Chip, wide: bool) -> Variant:
    """One kernel that gives each body a consecutive range of blocks. The bodies must not depend on one another."""
    code = Writer(chip, wide)
    ends = list(itertools.accumulate(product(body.counts.values()) for body in bodies))
    code.line("stamp_start(stamps)")
    is_eager = chip.has_dependent_launch and all(body.is_eager for body in bodies)
    if is_eager:
        code.line("gdc_launch_dependents()")
    code.line(f"block = {code.widened('tl.program_id(0)')}")
    # The table was written before the first kernel of the segment started, so it can be read ahead of the wait.
    for size in sorted(find(tuple(body.kernel for body in bodies), Size), key=lambda size: size.position):
        code.dim(size)
    # The grid is sized for the top of a size class, so blocks past the true count return here.
    if not isinstance(ends[-1], int):
        with code.scope(f"if block >= {code.dim(ends[-1])}"):
            _wait(code)
            code.line("stamp_end(stamps)")
            code.line("return")
    for body, start, end in zip(bodies, [0, *ends], ends):
        with code.scope(f"if (block >= {code.dim(start)}) & (block < {code.dim(end)})" if bodies[1:] else None):
            _write(code, body, "block" if start == 0 else code.assign("own", f"block - ({code.dim(start)})").text)
    code.line("stamp_end(stamps)")
    parameters = {repr(each): each.dtype for each in arguments} | _PARAMETERS
    signature = ", ".join(f"{name}: {pointer_name(dtype)}" for name, dtype in parameters.items())
    name = name if name[0].isalpha() else f"kernel_{name}"
    source = "\n".join([_HEADER, "", "@triton.jit", f"def {name}({signature}):", *code.lines, ""])
    options = {"warps": max(body.warps for body in bodies), "stages": max(body.stages for body in bodies)}
    options |= {"registers": max(body.registers for body in bodies), "eager": int(is_eager)}
    return Variant(Program(name, source, options), (ends[-1],))


def prefetch(code: Writer, block: Block, weights: Buffer, warps: int) -> None:
    """Each thread of the first blocks prefetches a range of the weights into the L2 cache."""
    nbytes = bounds(weights.size)[0] * weights.dtype.itemsize // 16 * 16
    if not code.chip.has_dependent_launch or not 0 < nbytes <= _MOST_PREFETCHED:
        return
    threads = 32 * warps * min(max(bounds(block.count)[0], 16), code.chip.multiprocessors)
    stretch = max(math.ceil(nbytes / threads / 256) * 256, 1024)
    code.line(f"prefetch({weights}, {block.number} * {32 * warps} + tl.arange(0, {32 * warps}), {stretch}, {nbytes})")


def _write(code: Writer, body: Body, number: str) -> None:
    code.quick = _tolerates_rounding(body.kernel, code.chip)
    place: dict[str, str | int] = dict.fromkeys(body.counts, 0)
    several = [(name, count) for name, count in body.counts.items() if count != 1]
    for depth, (name, count) in enumerate(several):
        inner = product(count for _, count in several[depth + 1 :])
        text = code.digit(number, code.divisor(inner), code.divisor(count) if depth else None)
        place[name] = code.assign(name, text).text if " " in text else text
    for _ in body.write(code, Block(number, product(body.counts.values()), place)):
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
