"""The frame of every kernel: its signature, how a block finds its work, the wait for the kernel before, and stamps."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ostinato._codegen.cuda.chip import Chip
from ostinato._codegen.cuda.expressions import Expressions
from ostinato._codegen.cuda.operators import pointer_name
from ostinato._dtypes import DType
from ostinato._ir.dim import Dim, bounds, product
from ostinato._ir.kernel import Buffer, Contraction, Fed, Kernel, Size
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Apply
from ostinato._ir.term import find, walk
from ostinato._plan.plan import Program, Variant


class Body(Expressions):
    def __init__(self, kernel: Kernel, name: str, chip: Chip, wide: bool) -> None:
        super().__init__(wide, _tolerates_rounding(kernel, chip))
        self.kernel, self.name, self.chip = kernel, name, chip
        self.parameters = {repr(buffer): buffer.dtype for buffer in kernel.buffers}
        self._blocks: Dim = 1

    def grid(self, counts: Mapping[str, Dim]) -> dict[str, str | int]:
        """Gives each block a number within each count, outermost first.

        The grid is sized for the top of a class, so blocks past the true count leave here.
        """
        self._blocks = product(counts.values())
        self.line("stamp_start(stamps)")
        self.line(f"block = {self.widened('tl.program_id(0)')}")
        # The table was written before the first kernel of the segment started, so it can be read ahead of the wait.
        for size in sorted(find(self.kernel, Size), key=lambda size: size.position):
            self.dim(size)
        if not isinstance(self._blocks, int):
            with self.scope(f"if block >= {self.dim(self._blocks)}"):
                self.wait()
                self.line("stamp_end(stamps)")
                self.line("return")
        numbers: dict[str, str | int] = dict.fromkeys(counts, 0)
        several = [(name, count) for name, count in counts.items() if count != 1]
        for place, (name, count) in enumerate(several):
            inner = product(count for _, count in several[place + 1 :])
            text = self.digit("block", self.divisor(inner), self.divisor(count) if place else None)
            numbers[name] = self.assign(name, text).text if " " in text else text
        return numbers

    def prefetch(self, weights: Buffer, warps: int) -> None:
        """The threads of the first blocks each ask for a stretch of the weights to be brought into the L2 cache."""
        nbytes = bounds(weights.size)[0] * weights.dtype.itemsize // 16 * 16
        if not self.chip.has_dependent_launch or not 0 < nbytes <= _MOST_PREFETCHED:
            return
        threads = 32 * warps * min(max(bounds(self._blocks)[0], 16), self.chip.multiprocessors)
        stretch = max(math.ceil(nbytes / threads / 256) * 256, 1024)
        self.line(f"prefetch({weights}, block * {32 * warps} + tl.arange(0, {32 * warps}), {stretch}, {nbytes})")

    def wait(self) -> None:
        """Until here the kernel before may still be running: only weights may be read, and only stamps written."""
        if self.chip.has_dependent_launch:
            self.line("gdc_wait()")
            # Any sooner, and a whole train of waiting kernels would crowd out the one that runs.
            self.line("gdc_launch_dependents()")

    def finish(self, warps: int, stages: int = 1) -> Variant:
        self.line("stamp_end(stamps)")
        parameters = self.parameters | {"sizes": DType.int32, "fault": DType.int32, "stamps": DType.int64}
        signature = ", ".join(f"{name}: {pointer_name(dtype)}" for name, dtype in parameters.items())
        text = "\n".join(self.lines)
        name = self.name if self.name[0].isalpha() else f"kernel_{self.name}"
        source = f"{_HEADER}\n\n@triton.jit\ndef {name}({signature}):\n{text}\n"
        return Variant(Program(name, source, {"warps": warps, "stages": stages}), (self._blocks,))


_HEADER = "import triton\nimport triton.language as tl\n\nfrom ostinato._codegen.cuda.prelude import *\n"
_MOST_PREFETCHED = 16 << 20
_STEPS = frozenset({Op.FLOOR, Op.CEIL, Op.ROUND, Op.REMAINDER})


def _tolerates_rounding(kernel: Kernel, chip: Chip) -> bool:
    """Whether results have far fewer bits than float32, and no step function could magnify an error in the last."""
    coarse = {DType.float16, DType.bfloat16} | (
        {DType.float32} if chip.tf32 and isinstance(kernel, Contraction | Fed) else set()
    )
    steps = (
        term.op in _STEPS or (term.op is Op.CAST and term.dtype.is_integer and term.operands[0].dtype.is_float)
        for term in walk(kernel)
        if isinstance(term, Apply)
    )
    return all(buffer.dtype in coarse for buffer in kernel.written) and not any(steps)
