"""Reads that are contiguous across a kernel's vectors, not along them: loaded as a square, transposed in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from ostinato._codegen.vector.emitter import Emitter, as_expr
from ostinato._codegen.vector.nests import Vector, vector
from ostinato._codegen.vector.reductions import outside_reductions
from ostinato._codegen.vector.shuffles import transposed
from ostinato._ir.kernel import Read
from ostinato._ir.scalar import Expr
from ostinato._symbolic.dim import Axis, Dim
from ostinato._symbolic.index import loops, stride
from ostinato._symbolic.term import substitute

T = TypeVar("T")


def transposable_reads(value: object, along: Axis, across: Axis) -> list[Read]:
    reads = (term for term in outside_reductions(value) if isinstance(term, Read) and term.dtype.itemsize == 4)
    return [
        read
        for read in reads
        if stride(read.offset, across) == 1
        and stride(read.offset, along) not in (0, 1, None)
        and across not in loops(read.mask)
    ]


def with_transposed_reads(
    code: Emitter, value: T, along: Axis, places: Vector, across: Axis, rows: Sequence[Dim]
) -> list[T]:
    """A term at each of some consecutive `rows`, with its transposable reads already emitted."""
    width, lane = places.width, places.lane
    made: list[dict[Expr, Expr]] = [{} for _ in rows]
    if lane is not None and isinstance(lane.extent, int) and len(rows) == width:
        row = vector(rows[0], width, width).places
        for read in transposable_reads(value, along, across):
            columns = (places.start + min(i, lane.extent - 1) for i in range(width))
            square = code.evaluate(*(substitute(read, {along: column, across: row}) for column in columns))
            for replacements, each in zip(made, transposed(code, [code.splat(each, width) for each in square])):
                replacements[read] = as_expr(each, lane)
    return [substitute(value, {**each, along: places.places, across: row}) for each, row in zip(made, rows)]
