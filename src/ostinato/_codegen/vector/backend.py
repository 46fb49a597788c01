"""Describes a CPU to the compiler, and lowers each kernel to the vector-loop form, for either printer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from ostinato._codegen.backend import Bucket, FlashDecoding, Hardware
from ostinato._codegen.vector import (
    attention,
    attention_tiles,
    contraction,
    fixpoint,
    flash_decoding,
    gemv,
    int4_tiles,
    pointwise,
    rowwise,
    scan,
)
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.fast_math import with_fast_math
from ostinato._codegen.vector.int4_floats import FloatArithmetic
from ostinato._codegen.vector.int4_integers import IntegerArithmetic, dot_for
from ostinato._codegen.vector.loops import Function, Machine
from ostinato._codegen.vector.matrices import MatrixProduct
from ostinato._codegen.vector.outliers import Outliers
from ostinato._codegen.vector.panels import Panels, is_packed_ahead
from ostinato._codegen.vector.points import Points
from ostinato._codegen.vector.widening import slow_operand, with_wide
from ostinato._codegen.vector.winograd import Winograd
from ostinato._codegen.vector.winograd_transforms import lower_inputs, lower_outputs
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._heuristics import TYPICAL_SIZE
from ostinato._ir import elementary
from ostinato._ir.kernel import (
    Attention,
    Buffer,
    Contraction,
    Fixpoint,
    Kernel,
    Pointwise,
    Product,
    QuantizedMatMul,
    Reduction,
    Rowwise,
    Scan,
    Serial,
)
from ostinato._ir.operators import Op
from ostinato._ir.schedule import Launch, Packings, ReadablePacking
from ostinato._plan.plan import Program, Variant
from ostinato._symbolic.dim import MAX_SIZE, Dim
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import find


@dataclass(frozen=True, repr=False)
class Tile:
    """`lower` emits a launch's loops, and returns the most parts that their work is worth splitting into.

    Tiles with the same `key` emit the same loops, and share one program.
    """

    label: str
    lower: Callable[[Emitter], Dim] = field(compare=False)
    written: Collection[Buffer] = field(compare=False)
    key: Hashable = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.label


@dataclass(frozen=True)
class _Stages:
    """A kernel's tiles, each with the name of its stage."""

    tiles: list[tuple[str, Tile]]
    scratch: tuple[Buffer, ...] = ()
    packings: Packings = field(default_factory=dict)

    def after(self, stage: str, tile: Tile, buffer: Buffer) -> _Stages:
        return _Stages([(stage, tile), *self.tiles], (buffer, *self.scratch), self.packings)


class VectorBackend:
    """Work is split for this fixed number of `cores`, so that results do not depend on how many threads run it."""

    def __init__(
        self, machine: Machine, cores: int, print: Callable[[Function], Program], shares_host: bool = False
    ) -> None:
        self.machine, self._print, self._simplified = machine, print, cache(self._with_plain_operators)
        self._shared: dict[Hashable, Variant] = {}
        lanes, pair_speedup = machine.lanes(), 1.3 if machine.has_pair_dot else 1
        self.hardware = Hardware(
            units=cores,
            unit_elements=1 << 14,
            adjacent_rows=1,
            max_buffers=32,
            flash_decoding=FlashDecoding(flash_decoding.QUERIES, MAX_SIZE, keys=0, part_keys=flash_decoding.PART_KEYS),
            launch_operations=1 << 14,
            shares_host=shares_host,
            streams=16,
            byte_speedup=4 if machine.byte_dot == "all" or machine.has_signed_dot else pair_speedup,
            winograd_speedup=2.5,
            buckets={"rows": (1, 2, 4, TYPICAL_SIZE), "queries": (lanes, TYPICAL_SIZE)},
            attention_width=attention.WIDEST,
        )

    def can_tile(self, product: Product) -> bool:
        return True

    def tile(self, kernel: Kernel, bucket: Bucket, scratch: int) -> Sequence[Launch]:
        stages = self._stages(self._simplified(kernel), bucket, scratch)
        return [Launch(kernel, (tile,), stage, stages.scratch, stages.packings) for stage, tile in stages.tiles]

    def emit(self, launch: Launch, tile: Any, name: str, arguments: Sequence[Buffer], large: bool) -> Variant:
        if tile.key in self._shared:
            return self._shared[tile.key]
        code = Emitter(self.machine, tile.written)
        parts = tile.lower(code)
        variant = Variant(self._print(Function(name, code.body)), (parts,))
        return variant if tile.key is None else self._shared.setdefault(tile.key, variant)

    def _with_plain_operators(self, kernel: Kernel) -> Kernel:
        native = {Op.ROUND_FLOAT16} if self.machine.has_float16 else set()
        return elementary.expand(with_fast_math(kernel), elementary.EXPANSIONS.keys() - native)

    def _stages(self, kernel: Kernel, bucket: Bucket, scratch: int) -> _Stages:
        if operand := slow_operand(kernel, self.machine, bucket):
            copy, wide = with_wide(kernel, operand, DType.float32, scratch)
            return self._stages(wide, bucket, scratch + 1).after(f"widen_{operand}", _loops(copy), *copy.written)
        match kernel:
            case Contraction():
                return self._contraction(contraction.with_fewest_batches(kernel), bucket, scratch)
            case QuantizedMatMul():
                return self._quantized_matmul(kernel, bucket, scratch)
            case Attention(part=None):
                across = 1 if bucket.queries <= self.machine.lanes() else 2
                lower = partial(attention_tiles.lower, kernel=kernel, across=across)
                return _Stages([("", Tile(f"{across * self.machine.lanes()} queries", lower, kernel.written))])
            case Attention():
                return _Stages([("", Tile("one query", partial(flash_decoding.lower, kernel=kernel), kernel.written))])
        return _Stages([("", _loops(kernel))])

    def _contraction(self, kernel: Contraction, bucket: Bucket, scratch: int) -> _Stages:
        if product := MatrixProduct.of(kernel, self.machine):
            return self._matrix_product(product, bucket, scratch)
        if winograd := Winograd.of(kernel, scratch, self.machine.downloads_weights):
            return self._winograd(winograd)
        panels = Panels.of(kernel, self.machine)
        if panels.bundle == 2:
            copy, wide = with_wide(kernel, "left", DType.int16, scratch)
            return self._panels(wide, panels, bucket, scratch + 1).after("widen", _loops(copy), *copy.written)
        return self._panels(kernel, panels, bucket, scratch)

    def _panels(self, kernel: Contraction, panels: Panels, bucket: Bucket, scratch: int) -> _Stages:
        source = kernel.right.buffer
        if is_packed_ahead(kernel) and (volume(kernel.columns) != 1 or panels.bundle == 2):
            element = source.dtype if panels.bundle > 1 else panels.dtype
            packings = {source.position: ReadablePacking(panels.pack, element, panels.read)}
            if bucket.rows == 1 and gemv.suits(kernel, panels):
                tile = Tile("gemv", partial(gemv.lower, kernel=kernel, panels=panels), kernel.written)
                return _Stages([("", tile)], (), packings)
            return _Stages([("", _tiled(kernel, panels, source))], (), packings)
        if volume(kernel.rows) == 1 or volume(kernel.columns) == 1:
            return _Stages([("", _loops(_untiled(kernel)))])
        if panels.bundle == 1 and panels.holds_as_is(kernel):
            return _Stages([("", _tiled(kernel, panels, source))])
        if panels.bundle == 1 and contraction.packs_locally(kernel, panels, self.machine):
            return _Stages([("", _tiled(kernel, panels, None))])
        packed = Buffer(scratch, source.dtype, panels.size * panels.bundle, False)
        copy = _loops(panels.packing(kernel, packed))
        return _Stages([("", _tiled(kernel, panels, packed))]).after("pack", copy, packed)

    def _matrix_product(self, product: MatrixProduct, bucket: Bucket, scratch: int) -> _Stages:
        rows, kernel = product.rows, product.rows.kernel
        packings = {kernel.right.buffer.position: product.pack}
        if panels := product.for_vectors(self.machine, bucket.rows):
            return _Stages([("", _tiled(kernel, panels, kernel.right.buffer))], (), packings)
        if kernel.left.buffer.dtype is not rows.dtype and len(kernel.depth) > 1:
            # A pixel is in many windows, but is rounded only once.
            copy, rounded = with_wide(kernel, "left", rows.dtype, scratch)
            return self._contraction(rounded, bucket, scratch + 1).after("round", _loops(copy), *copy.written)
        copied = None if product.copies_locally else rows.buffer(scratch)
        stages = _Stages(
            [("", Tile("matrices", partial(product.multiply, copied=copied), kernel.written))], (), packings
        )
        if copied:
            return stages.after("pack", Tile("rows", partial(rows.copy_all, buffer=copied), [copied]), copied)
        return stages

    def _winograd(self, winograd: Winograd) -> _Stages:
        products = winograd.products()
        panels, weights = Panels.of(products, self.machine), products.right.buffer
        outliers, kernel, scheme = Outliers(winograd, panels, weights), winograd.kernel, winograd.scheme
        label = f"Winograd F({scheme.size}, {scheme.taps})"

        def inputs(code: Emitter) -> Dim:
            outliers.measure(code)
            return lower_inputs(code, winograd)

        # The first two stages do not depend on the epilogue.
        image = label, kernel.left, kernel.rows, kernel.depth, winograd.first_scratch
        tiles = [
            ("inputs", Tile(label, inputs, winograd.scratch[:1], key=image)),
            ("", replace(_tiled(products, panels, weights), key=products)),
            ("outputs", Tile(label, partial(lower_outputs, winograd=winograd), kernel.written)),
            ("outliers", Tile(label, outliers.repair, kernel.written)),
        ]
        packings = {weights.position: lambda flat: np.append(panels.pack(winograd.weights(flat)), outliers.pack(flat))}
        return _Stages(tiles, (*winograd.scratch, outliers.magnitudes), packings)

    def _quantized_matmul(self, kernel: QuantizedMatMul, bucket: Bucket, scratch: int) -> _Stages:
        arithmetic: int4_tiles.Arithmetic
        if dot := dot_for(kernel, self.machine):
            arithmetic = IntegerArithmetic(self.machine, kernel, dot, scratch)
        else:
            arithmetic = FloatArithmetic(self.machine, kernel)
        height = min(bucket.rows, arithmetic.height)
        lower = int4_tiles.few_rows if bucket.rows <= int4_tiles.FEW_ROWS else int4_tiles.many_rows
        label = "gemv" if height == 1 else f"{height} rows"
        tile = Tile(label, partial(lower, arithmetic=arithmetic, height=height), kernel.written)
        stages = _Stages([("", tile)], (), arithmetic.weights.packings)
        if isinstance(arithmetic, IntegerArithmetic):
            return stages.after("round", Tile("integers", arithmetic.round_left, ()), arithmetic.rounded)
        return stages


def _loops(kernel: Kernel) -> Tile:
    if isinstance(kernel, Rowwise):
        return Tile("rows", partial(rowwise.lower, kernel=kernel), kernel.written)
    if isinstance(kernel, Fixpoint):
        return Tile("lockstep", partial(fixpoint.lower, kernel=kernel), kernel.written)
    if isinstance(kernel, Scan):
        return Tile("scan", partial(scan.lower, kernel=kernel), kernel.written)
    assert isinstance(kernel, Pointwise | Serial)
    points = Points(kernel.stores, kernel.axes, kernel.steps if isinstance(kernel, Serial) else ())
    return Tile("points", partial(pointwise.lower, points=points), kernel.written)


def _tiled(kernel: Contraction, panels: Panels, packed: Buffer | None) -> Tile:
    lower = partial(contraction.lower, kernel=kernel, panels=panels, packed=packed)
    return Tile(f"panels of {panels.width}", lower, kernel.written)


def _untiled(kernel: Contraction) -> Kernel:
    """A product with a vector reads its matrix once, and so gains nothing from packing it."""
    plain = kernel.decomposed()
    if not kernel.depth or find(kernel.stores, Reduction):
        return plain
    return Rowwise(plain.stores, plain.axes, kernel.depth, False)
