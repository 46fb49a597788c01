"""Rough costs, in cycles, by which lowering chooses an axis to vectorise and the size of a thread's share."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from ostinato._codegen.vector.nests import vector
from ostinato._codegen.vector.reductions import outside_reductions
from ostinato._codegen.vector.shuffles import is_short
from ostinato._heuristics import typical
from ostinato._ir.kernel import Read, Reduction, Store, in_symbols
from ostinato._ir.scalar import Apply
from ostinato._symbolic.dim import Axis, Dim, Extremum, Quotient, total
from ostinato._symbolic.index import loops, stride, volume
from ostinato._symbolic.term import substitute

# Handing a part to another thread costs about a tenth of this.
_PART_CYCLES = 4000
_MOST_PARTS = 1024


def size_hint(dim: Dim) -> int:
    """A typical value of a size, which is never 0."""
    return max(typical(dim), 1)


def cycles(value: object, access: Callable[[Read | Store], int] = lambda term: 1) -> Dim:
    """The cost of computing a term once. `access` prices a read or a store."""
    parts: list[Dim] = []
    for term in outside_reductions(value):
        if isinstance(term, Reduction):
            parts.append(volume(term.axes) * (cycles(term.body, access) + 1))
        elif isinstance(term, Read | Store):
            parts.append(access(term))
        elif isinstance(term, Apply):
            parts.append(1)
    return total(parts)


def cycles_along(value: object, axis: Axis, lanes: int, transposable: Collection[Dim] = ()) -> float:
    """The cost for each element of computing a term in vectors along an axis. Some offsets may be read transposed."""
    places, lane = (probe := vector(Axis(axis.extent, "vector") * lanes, lanes, lanes)).places, probe.lane
    assert lane is not None

    def access(term: Read | Store) -> int:
        if term.offset in transposable:
            return lanes.bit_length()
        step = stride(substitute(term.offset, {axis: places}), lane)
        if step in (0, 1):
            return 1
        if not (isinstance(step, int) and is_short(step) and isinstance(term, Read)):
            return 2 * lanes
        # A mask has to be shuffled too.
        return (abs(step) + 2) * (3 if axis in loops(term.mask) else 1)

    extent = size_hint(axis.extent)
    return size_hint(cycles(value, access)) * math.ceil(extent / lanes) / extent


def parts(units: Dim, cost: Dim) -> Dim:
    """How many parallel parts are worth making of some units of work, which cost this much in all."""
    # Not simplified: nothing is gained by proving which of two sizes is the greater.
    units, cost = in_symbols(units), in_symbols(cost)
    worth = cost // _PART_CYCLES if isinstance(cost, int) else Quotient(cost, _PART_CYCLES)
    most = Extremum(True, Extremum(False, Extremum(False, units, worth), _MOST_PARTS), 1)
    low, high = most.range
    return low if low == high else most
