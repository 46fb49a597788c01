"""The blocking of a contraction: tiles that fit the registers, and blocks of rows and depth that fit the caches."""

from __future__ import annotations

import math

from ostinato._codegen.vector.costs import size_hint
from ostinato._codegen.vector.loops import Machine
from ostinato._codegen.vector.panels import Panels
from ostinato._codegen.vector.tile import tallest
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._heuristics import TYPICAL_SIZE
from ostinato._ir.kernel import Axes
from ostinato._lazy import cached_property
from ostinato._symbolic.dim import Axis, Dim, bounds, ceil_divide, known_factor, terms
from ostinato._symbolic.index import volume

# Weights up to this size stay in the second-level cache while all the rows pass by.
_RESIDENT_BYTES = 192 << 10
# Larger ones are read once for each block of rows of this size.
_BLOCK_BYTES = 256 << 10
# A panel of more than two depth blocks would evict the rows and the next panel from that cache.
_DEPTH_BLOCK_BYTES = 64 << 10
_DEPTH_BLOCK_ROWS = 128
# Blocking the depth makes the units of parallel work coarser, and must leave this many.
_FEWEST_SHARES = 8
# A shorter tile takes as long to compile as a small kernel, and must save a run at least this much.
_LEAST_SAVED_CYCLES = 400


@dataclass(frozen=True)
class Blocking:
    machine: Machine
    panels: Panels
    rows: Axes
    dtype: DType

    @property
    def lanes(self) -> int:
        return min(self.machine.lanes(self.dtype), self.panels.width)

    @property
    def step_bytes(self) -> int:
        """What a tile reads of its panel at each step of depth."""
        return self.panels.width * self.panels.dtype.itemsize

    @cached_property
    def streams(self) -> bool:
        """Whether the weights are too large to stay in the cache."""
        return size_hint(self.panels.size) * self.panels.dtype.itemsize > _RESIDENT_BYTES

    @cached_property
    def heights(self) -> list[int]:
        """The tile heights to compile, tallest first. The shorter ones are for the remainder rows."""
        # An integer product needs temporary registers, and fewer rows are enough to hide its latency.
        spare, rows = self.panels.spare_registers, volume(self.rows)
        most = tallest(self.machine.registers - spare, self.panels.width // self.lanes)
        most -= most % 2 if spare else 0
        if isinstance(rows, int):
            height = math.ceil(rows / math.ceil(rows / most)) if rows else 1
            return [height, rows % height] if rows % height and rows < 16 * height else [height]
        # An image has too many rows for the last tile to matter.
        if any(len(factors) > 2 for factors, _ in terms(rows)) or known_factor(rows) % most == 0:
            return [most]
        shortest = [most // 3, 1] if self.streams or size_hint(rows) <= TYPICAL_SIZE else []
        heights, row_cycles = [most], size_hint(self.panels.size) / (2 * self.lanes)
        for height in sorted({2 * most // 3, *shortest}, reverse=True):
            if (heights[-1] - height) * row_cycles >= _LEAST_SAVED_CYCLES:
                heights.append(height)
        return heights

    @cached_property
    def depth_blocks(self) -> int:
        """How many depth blocks a panel has. They divide its first axis of depth equally."""
        depth, rows = volume(self.panels.depth), volume(self.rows)
        if not isinstance(depth, int) or (fewest := math.ceil(depth * self.step_bytes / _DEPTH_BLOCK_BYTES)) <= 2:
            return 1
        shares = size_hint(self.panels.count * ceil_divide(rows, _DEPTH_BLOCK_ROWS))
        if bounds(rows)[1] <= self.heights[0] or shares < _FEWEST_SHARES:
            return 1
        counts = [count for count in range(1, 2 * fewest) if self.panels.depth[0].extent % count == 0]
        return next((count for count in counts if count >= fewest), counts[-1])

    @cached_property
    def steps(self) -> Axes:
        """The axes of depth within a depth block."""
        depth = self.panels.depth
        return depth if self.depth_blocks == 1 else (Axis(depth[0].extent // self.depth_blocks, "step"), *depth[1:])

    def position(self, depth_block: Dim) -> dict[Axis, Dim]:
        """The first axis of depth, in terms of a depth block and the steps within it."""
        return (
            {} if self.depth_blocks == 1 else {self.panels.depth[0]: depth_block * self.steps[0].extent + self.steps[0]}
        )

    @property
    def most_tiles(self) -> int:
        """How many tiles a block may have."""
        # The windows of neighbouring rows overlap, so only the last axis of depth counts.
        row_bytes = size_hint(volume(self.steps[-1:])) * self.dtype.itemsize
        return max((_BLOCK_BYTES // row_bytes if self.depth_blocks == 1 else _DEPTH_BLOCK_ROWS) // self.heights[0], 8)
