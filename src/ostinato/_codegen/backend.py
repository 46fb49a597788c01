"""What the compiler knows of a target: a description of its hardware, and a back end that tiles and emits kernels.

Each language's package has a function `backend_of(target) -> Backend`, and a module `build`. There,
`new_builder(target)` gives one thread a function from a program to its binary, and `IS_PARALLEL` says whether several
threads would gain anything.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, Literal, Protocol

from ostinato._dataclasses import dataclass
from ostinato._ir.kernel import Buffer, Kernel, Product
from ostinato._ir.schedule import Launch
from ostinato._plan.plan import Program, Target, Variant
from ostinato._symbolic.dim import MAX_SIZE, bounds

if TYPE_CHECKING:
    from ostinato._codegen.pool import BuildPool

_LANGUAGES = {"cpu": "llvm", "wasm": "wasm", "cuda": "triton", "webgpu": "wgsl"}

SizeName = Literal["points", "columns", "batch", "rows", "width", "depth", "queries", "query_rows", "keys"]


@dataclass(frozen=True)
class Bucket:
    """The sizes that a tile is chosen for. Each kernel form uses its own fields: see `Hardware.buckets`.

    A run's sizes are at most these, unless the bucket `is_open`: the last one also serves all greater sizes.
    """

    points: int = 1
    columns: int = 1
    batch: int = 1
    rows: int = 1
    width: int = 1
    depth: int = 1
    queries: int = 1
    query_rows: int = 1
    keys: int = 1
    is_open: bool = False


@dataclass(frozen=True)
class FlashDecoding:
    """Attention splits its keys if it has at most `queries` queries and more than `keys` keys.

    It must also have at most `query_rows` queries over all heads. There is then a part for each `part_keys` keys, up to
    `parts` of them.
    """

    queries: int
    query_rows: int
    keys: int
    part_keys: int
    parts: int = MAX_SIZE


@dataclass(frozen=True)
class Timing:
    """Costs in microseconds: of a product with its best tile, of a launch, and of summing a megabyte of partials.

    `product` is infinite if no tile suits.
    """

    product: Callable[[Kernel, Bucket], float]
    launch: float
    partial_sums: float


@dataclass(frozen=True)
class Hardware:
    """The description of a target. Passes and schedules read this, and never ask which device it is."""

    # How many multiprocessors or cores run side by side. It only steers choices, so it need not be exact.
    units: int
    # How many elements of a row one unit reduces in about the time of a launch.
    unit_elements: int
    # How many rows a unit takes at once when the rows, not the elements of a row, are contiguous in memory.
    adjacent_rows: int
    # The most buffers that fusion may give a kernel, at least 5.
    max_buffers: int
    flash_decoding: FlashDecoding
    # How many simple operations the device makes in the time of a launch.
    launch_operations: int
    # How many of them a comparison of 64-bit integers takes.
    wide_comparison: int = 1
    # Whether it has an atomic maximum, and too many lanes to make a scatter's updates one after another.
    parallel_scatters: bool = False
    # Whether kernels that do not depend on one another run side by side.
    overlaps_branches: bool = False
    # Whether it is the host's own processor, so that a host call waits for nothing and moves nothing.
    shares_host: bool = False
    # How many sequences of addresses a unit's prefetcher follows at once, if it depends on one.
    streams: int | None = None
    # Matrices whose product takes at most this many multiplications would leave most of any tile empty.
    tiny_product: int = 0
    # Whether its tiles have several columns, so that a product with one is better taken as a reduction.
    reduces_one_column: bool = False
    # How many times as fast as a plain product of float32 are one of bytes, and a 3 by 3 convolution of stride 1.
    byte_speedup: float = 1
    winograd_speedup: float = 1
    # Whether a product of float16 is faster than one of float32, and sums as exactly.
    multiplies_halves: bool = False
    # Whether a product of bytes is that fast only if both operands are signed.
    needs_signed_bytes: bool = False
    # The most bindings that a kernel may have, and the bytes that each holds.
    max_bindings: int = MAX_SIZE
    binding_bytes: int = 1 << 62
    # A copy that no kernel makes starts and ends at multiples of this many bytes.
    copy_alignment: int = 1
    # The upper bounds of the size buckets, each of which gets a tile: for a pointwise kernel's points, a reduction's
    # columns, a product's rows (or its batch, if they are fixed), width and depth, and attention's queries, queries of
    # all heads, and keys.
    buckets: Mapping[SizeName, Sequence[int]] = field(default_factory=dict)
    # Without it, no product's depth is split and no prologue is fused.
    timing: Timing | None = None
    # The most rows for which a product may compute its own left operand.
    prologue_rows: int = 0
    # Whether a product's stores can be masked by column at no cost, and read NextSum. Horizontal fusion needs both.
    masks_columns: bool = False
    # The most rows for which a recurrent cell is best taken as plain reductions, and whether more have a tiled kernel.
    untiled_cell_rows: int = 0
    tiles_cells: bool = False
    # The most rows for which a product reads quantised weights as they are.
    packed_rows: int = MAX_SIZE
    # The widest values that a tile of attention can sum. Wider ones are taken in slices.
    attention_width: int = 256
    # With more keys than this, attention takes the tiles that its mask leaves alone without evaluating it.
    unmasked_keys: int = MAX_SIZE

    def bindings(self, buffer: Buffer) -> int:
        """How many bindings a buffer takes at its least size."""
        return bindings_for(buffer, bounds(buffer.size)[0], self.binding_bytes)

    def spare_bindings(self, kernel: Kernel) -> int:
        return self.max_bindings - sum(map(self.bindings, kernel.buffers)) - kernel.can_fault


class Backend(Protocol):
    @property
    def hardware(self) -> Hardware: ...

    def can_tile(self, product: Product) -> bool:
        """Whether the back end has a tiled kernel for a product's types. If not, it is scheduled as plain loops."""

    def tile(self, kernel: Kernel, bucket: Bucket, scratch: int) -> Sequence[Launch]:
        """The launches for a kernel, with their tiles. Any scratch buffers of theirs are numbered from `scratch`."""

    def emit(self, launch: Launch, tile: Hashable, name: str, arguments: Sequence[Buffer], large: bool) -> Variant:
        """A launch's source and grid for one of its tiles, with any limits that the source has on sizes.

        The kernel is called with a buffer for each of `arguments`, which include its own. If `large`, the source must
        serve the largest sizes that it can, even if more slowly. `name` has lower-case ASCII letters, digits and
        underscores.
        """


def bindings_for(buffer: Buffer, size: int, binding_bytes: int) -> int:
    """How many bindings a buffer takes when it has `size` elements. An empty one takes one."""
    return -(-min(max(size, 1), MAX_SIZE) * buffer.dtype.itemsize // binding_bytes)


def backend_for(target: Target) -> Backend:
    return importlib.import_module(f"ostinato._codegen.{_LANGUAGES[target.device]}").backend_of(target)


def build(programs: Sequence[Program], target: Target, threads: int = 1) -> Iterator[bytes]:
    return build_pool(target, threads).build(programs)


def build_pool(target: Target, threads: int) -> BuildPool:
    from ostinato._codegen.pool import BuildPool

    module = importlib.import_module(f"ostinato._codegen.{_LANGUAGES[target.device]}.build")
    return BuildPool(partial(module.new_builder, target), threads if module.IS_PARALLEL else 1)
