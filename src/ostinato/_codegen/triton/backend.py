"""Describes an NVIDIA GPU to the compiler, and dispatches each kernel to the emitter for its form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ostinato._codegen.backend import Bucket, FlashDecoding, Hardware, Timing
from ostinato._codegen.triton import (
    attention,
    cell,
    contraction,
    fixpoint,
    flash_decoding,
    gemv,
    pointwise,
    rowwise,
    tiles,
)
from ostinato._codegen.triton.chip import Chip
from ostinato._codegen.triton.factors import factors_of, operand_type
from ostinato._codegen.triton.frame import Body, framed
from ostinato._codegen.triton.index_width import MAX_32_BIT_INDEX, largest_index
from ostinato._ir.kernel import (
    Attention,
    Buffer,
    Cell,
    Fixpoint,
    Kernel,
    Pointwise,
    Product,
    Rowwise,
    Scan,
    Serial,
    WithPrologue,
)
from ostinato._ir.schedule import Launch
from ostinato._plan.plan import Variant
from ostinato._symbolic.dim import bounds


class TritonBackend:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.hardware = Hardware(
            units=chip.multiprocessors,
            unit_elements=rowwise.MAX_ELEMENTS,
            adjacent_rows=rowwise.ADJACENT_ROWS,
            max_buffers=64,
            flash_decoding=FlashDecoding(queries=16, query_rows=1024, keys=128, part_keys=32, parts=32),
            launch_operations=1 << 23,
            wide_comparison=3,
            parallel_scatters=True,
            overlaps_branches=True,
            tiny_product=512,
            reduces_one_column=True,
            byte_speedup=4,
            multiplies_halves=True,
            needs_signed_bytes=True,
            buckets={
                "points": (1 << 16, 1 << 20),
                "columns": (64, 256, 1024, 2 * rowwise.MAX_ELEMENTS),
                "batch": (16, 256),
                "rows": (1, 16, 64, 128, 256, 1024, 4096, 32768),
                "width": (256, 4096),
                "depth": (256, 4096, 65536),
                "query_rows": (4096, attention.FEW_ROWS, 4 * attention.FEW_ROWS),
                "keys": (32, 128, attention.MANY_KEYS, 1024),
            },
            timing=Timing(partial(tiles.best_time, chip=chip), launch=1.1, partial_sums=1.0),
            prologue_rows=16,
            masks_columns=True,
            packed_rows=256,
            untiled_cell_rows=4,
            tiles_cells=True,
            unmasked_keys=attention.MANY_KEYS,
        )

    def can_tile(self, product: Product) -> bool:
        return operand_type(product) is not None

    def tile(self, kernel: Kernel, bucket: Bucket, scratch: int) -> Sequence[Launch]:
        candidates = tuple(dict.fromkeys(self._tiles(kernel, bucket)))[: self.chip.candidates]
        packings = factors_of(kernel, self.chip).packings if isinstance(kernel, Product | WithPrologue) else {}
        return [
            Launch(
                kernel, candidates, packings=cell.packings(kernel, self.chip) if isinstance(kernel, Cell) else packings
            )
        ]

    def emit(self, launch: Launch, tile: Any, name: str, arguments: Sequence[Buffer], large: bool) -> Variant:
        low, high = bounds(largest := largest_index(launch.kernel))
        is_wide = low > MAX_32_BIT_INDEX or (large and high > MAX_32_BIT_INDEX)
        variant = framed(name, self._body(launch.kernel, tile), arguments, self.chip, is_wide)
        return (
            variant if is_wide or high <= MAX_32_BIT_INDEX else replace(variant, limits=((largest, MAX_32_BIT_INDEX),))
        )

    def _body(self, kernel: Kernel, tile: Any) -> Body:
        match kernel:
            case Pointwise() | Serial():
                return pointwise.body(kernel, tile)
            case Fixpoint():
                return fixpoint.body(kernel, tile)
            case Cell():
                return cell.body(kernel, tile)
            case Rowwise() | Scan():
                return rowwise.body(kernel, tile)
            case Attention():
                return (attention if isinstance(tile, attention.Tile) else flash_decoding).body(kernel, tile)
        assert isinstance(kernel, Product | WithPrologue)
        return (gemv if tile.rows == 1 else contraction).body(factors_of(kernel, self.chip), tile)

    def _tiles(self, kernel: Kernel, bucket: Bucket) -> Sequence[object]:
        """The candidate tiles, the likeliest to be fastest first."""
        match kernel:
            case Pointwise() | Serial():
                return pointwise.tiles(kernel, bucket, self.chip)
            case Fixpoint():
                return [fixpoint.TILE]
            case Cell():
                return cell.tiles(kernel, bucket, self.chip)
            case Rowwise() | Scan():
                return rowwise.tiles(kernel, bucket)
            case Attention():
                return (attention if kernel.part is None else flash_decoding).tiles(kernel, bucket, self.chip)
        assert isinstance(kernel, Product | WithPrologue)
        return tiles.ranked(tiles.problem_of(kernel, bucket, self.chip), self.chip)
