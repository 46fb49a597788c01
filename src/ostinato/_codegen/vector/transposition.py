"""Data that is contiguous across a kernel's vectors, not along them: loaded as a square, transposed in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.nests import Vector, vector
from ostinato._codegen.vector.reductions import outside_reductions
from ostinato._codegen.vector.shuffles import transposed
from ostinato._ir.kernel import Buffer, Read, Store
from ostinato._ir.scalar import Expr
from ostinato._symbolic.dim import Axis, Dim, bounds, ceil_divide, minimum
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


def copy_transposed(
    code: Emitter, element: Callable[[Dim, Dim], Expr], rows: int, columns: Dim, target: Buffer, side: int
) -> None:
    """Stores a matrix by columns, in squares of this side or, if it is smaller, by elements. Squares may overlap."""
    side = side if min(rows, bounds(columns)[0]) >= side else 1
    lanes = vector(0, side, side)
    with code.loop(ceil_divide(rows, side)) as down, code.loop(ceil_divide(columns, side)) as across:
        row, column = minimum(down * side, rows - side), minimum(across * side, columns - side)
        square = code.evaluate(*(element(row + i, column + lanes.places) for i in range(side)))
        vectors = transposed(code, [code.splat(each, side) for each in square])
        places = ((column + i) * rows + row + lanes.places for i in range(side))
        code.store(*(Store(target, place, as_expr(each, lanes.lane)) for place, each in zip(places, vectors)))
