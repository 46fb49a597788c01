"""Describes a WebGPU adapter to the compiler, and dispatches each kernel to the emitter for its form."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ostinato._codegen.backend import Bucket, FlashDecoding, Hardware, Timing
from ostinato._codegen.wgsl import attention, blocked_attention, rowwise
from ostinato._codegen.wgsl.attention import FusedAttention
from ostinato._codegen.wgsl.contraction import TiledProduct
from ostinato._codegen.wgsl.gathers import gathered
from ostinato._codegen.wgsl.pointwise import fixpoint, pointwise
from ostinato._codegen.wgsl.shader import ShaderBody, bindings_allowed, fitted, least_pieces
from ostinato._codegen.wgsl.tiling import cores_of
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._errors import Unsupported
from ostinato._ir.kernel import Attention, Buffer, Fixpoint, Kernel, Pointwise, Product, Rowwise, Scan, Serial
from ostinato._ir.scalar import Expr
from ostinato._ir.schedule import Launch
from ostinato._plan.plan import Target, Variant
from ostinato._plan.webgpu import PIECE_BYTES, SOFTWARE
from ostinato._symbolic.dim import MAX_SIZE
from ostinato._symbolic.term import walk


@dataclass(frozen=True)
class Gathering:
    """A stage of a kernel whose table is too large to bind: its own kernel and tile, and the pieces that it reads."""

    kernel: Kernel
    tile: Hashable
    windows: tuple[tuple[Buffer, range], ...] = ()

    def __repr__(self) -> str:
        return ", ".join(f"pieces {each.start} to {each.stop - 1}" for _, each in self.windows) or repr(self.tile)


class WgslBackend:
    def __init__(self, target: Target) -> None:
        self.target, self._has_subgroups = target, "subgroups" in target.features
        self._product, self._shader = cache(TiledProduct), cache(self._shader_of)
        self._attention = cache(partial(FusedAttention, has_subgroups=self._has_subgroups))
        keys, queries = attention.THREADS, attention.FEW_QUERIES
        # Blocked attention needs a workgroup for each core. On a CPU, its barriers cost more than it saves.
        is_software = target.architecture == SOFTWARE
        self._few_rows = MAX_SIZE if is_software else blocked_attention.QUERIES * cores_of(target.architecture)
        self.hardware = Hardware(
            units=cores_of(target.architecture),
            unit_elements=4096,
            adjacent_rows=rowwise.ADJACENT_ROWS,
            # That leaves bindings for the fault word, scratch memory and the further pieces of large buffers.
            max_buffers=10 if "many_bindings" in target.features else 6,
            max_bindings=bindings_allowed(target),
            binding_bytes=PIECE_BYTES,
            copy_alignment=4,
            flash_decoding=FlashDecoding(queries, query_rows=256, keys=2 * keys, part_keys=keys, parts=32),
            attention_width=attention.WIDEST,
            launch_operations=1 << (16 if target.architecture == SOFTWARE else 20),
            wide_comparison=3,
            parallel_scatters=True,
            tiny_product=512,
            reduces_one_column=True,
            buckets={
                "columns": (rowwise.SHORT_ROW, 4096),
                "batch": (16, 256),
                "rows": (1, 4, 32, 256, 4096),
                "width": (256, 4096),
                "depth": (256, 4096, 65536),
                "queries": (1, queries, 4096),
                "query_rows": () if is_software else (self._few_rows, 2 * self._few_rows),
            },
            timing=None if target.architecture == SOFTWARE else Timing(self._time, launch=2.12, partial_sums=0.39),
            masks_columns=True,
            untiled_cell_rows=16,
        )

    def can_tile(self, product: Product) -> bool:
        return product.left.dtype.itemsize == 4

    def tile(self, kernel: Kernel, bucket: Bucket, scratch: int) -> Sequence[Launch]:
        if isinstance(kernel, Attention):
            is_split = kernel.part is not None and bool(kernel.statistics)
            is_blocked = (
                bucket.query_rows > self._few_rows
                and bucket.queries > attention.FEW_QUERIES
                and blocked_attention.suits(kernel)
            )
            queries = blocked_attention.QUERIES if is_blocked else attention.queries_per_group(kernel, bucket)
            return [Launch(kernel if is_split else replace(kernel, part=None), (queries,))]
        if isinstance(kernel, Product):
            product = self._product(kernel)
            packings = {each.position: panels.packing(each) for each, panels in product.operands.packings.items()}
            return [Launch(kernel, product.best_tiling(bucket, self.target.architecture)[:1], packings=packings)]
        rest, launches = kernel, []
        buffers: tuple[Buffer, ...] = ()
        while table := self._table_too_large(rest):
            parts = gathered(rest, table, scratch + len(buffers))
            rest, buffers = parts.kernel, (*buffers, *parts.scratch)
            tiles = (Gathering(stage, None, ((table, window),)) for stage, window in parts.stages)
            launches += [Launch(kernel, (tile,), "gather", buffers) for tile in tiles]
        cores = self.hardware.units
        cluster = (
            rowwise.cluster_for(rest, bucket, cores, self._has_subgroups) if isinstance(rest, Rowwise | Scan) else None
        )
        return [*launches, Launch(kernel, (Gathering(rest, cluster) if launches else cluster,), scratch=buffers)]

    def emit(self, launch: Launch, tile: Any, name: str, arguments: Sequence[Buffer], large: bool) -> Variant:
        if any(isinstance(term, Expr | Buffer) and term.dtype is DType.float64 for term in walk(launch.kernel)):
            raise Unsupported(
                f"kernel '{name}' computes in float64, which WebGPU does not have. "
                "Convert the model to float32, or use CPUExecutionProvider."
            )
        stage = tile if isinstance(tile, Gathering) else Gathering(launch.kernel, tile)
        kernel = stage.kernel
        pieces = least_pieces(self._product(kernel).buffers if isinstance(kernel, Product) else kernel.buffers)
        shader = self._shader(kernel, stage.tile)
        return fitted(
            name, shader, pieces | dict(stage.windows), kernel.can_fault, self.target, large and not stage.windows
        )

    def _shader_of(self, kernel: Kernel, tile: Any) -> ShaderBody:
        match kernel:
            case Pointwise() | Serial():
                return pointwise(kernel)
            case Fixpoint():
                return fixpoint(kernel)
            case Rowwise() | Scan():
                return rowwise.rowwise(kernel, tile)
            case Attention() if tile == blocked_attention.QUERIES:
                return blocked_attention.shader(self._attention(kernel))
            case Attention():
                return self._attention(kernel).shader(tile)
        return self._product(kernel).shader(tile)

    def _time(self, kernel: Kernel, bucket: Bucket) -> float:
        return self._product(kernel).best_tiling(bucket, self.target.architecture)[1]

    def _table_too_large(self, kernel: Kernel) -> Buffer | None:
        if self.hardware.spare_bindings(kernel) >= 0 or not isinstance(kernel, Pointwise | Rowwise):
            return None
        return next((each for each in kernel.buffers if each.constant and self.hardware.bindings(each) > 1), None)
