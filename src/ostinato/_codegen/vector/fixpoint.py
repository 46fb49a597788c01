"""Fixpoint kernels: several points in lockstep.

A step that looks something up waits for memory, and the next step waits for it. Gathers are no faster than scalar
loads, so such points stay in scalar registers, and the processor overlaps their independent chains. Other points
take a lane each.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import TypeVar

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.emitter import Emitter
from ostinato._codegen.vector.indices import Lane
from ostinato._codegen.vector.loops import Instruction
from ostinato._codegen.vector.nests import shared, sweep
from ostinato._dtypes import DType
from ostinato._ir.kernel import Fixpoint, Read
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Computed, Expr
from ostinato._symbolic.dim import Axis, Dim, ceil_divide, minimum, product
from ostinato._symbolic.index import extents, loops, volume
from ostinato._symbolic.term import find, substitute

T = TypeVar("T")

# As many chains as hide the latency of two dependent loads, and as x86 has registers for.
_CHAINS = 8
# So many points of the outer axis, such as rows, use what the chains look up, such as trees, while it is in cache.
_BLOCK = 128
_UNROLL = 2
_TYPICAL_STEPS = 16


def lower(code: Emitter, kernel: Fixpoint) -> Dim:
    units = (_scalars if find(kernel.step, Computed) else _lanes)(code, kernel)
    steps = min(kernel.limit, _TYPICAL_STEPS)
    return costs.parts(units, volume(kernel.axes) * costs.cycles(kernel.step) * steps // 2)


def _lanes(code: Emitter, kernel: Fixpoint) -> Dim:
    *others, along = kernel.axes or [Axis(1, "point")]
    shape = *extents(others), ceil_divide(along.extent, _BLOCK)
    with shared(code, shape) as (*index, block):
        for (each,) in sweep(code, code.remaining(along.extent, block * _BLOCK, _BLOCK), code.machine.lanes(), 1):
            _settle(code, kernel, [{**dict(zip(others, index)), along: block * _BLOCK + each.places}], each.lane, 1)
    return product(shape)


def _scalars(code: Emitter, kernel: Fixpoint) -> Dim:
    """The chains are neighbours on the last axis that has enough of them. Past its end they repeat its last point."""
    axes = [*kernel.axes, Axis(1, "point"), Axis(1, "row")]
    along = max(reversed(axes), key=lambda axis: min(costs.size_hint(axis.extent), _CHAINS))
    own_tables = loops([read.offset for read in find(kernel.step, Read) if read.buffer.constant])
    blocked = next(axis for axis in axes if axis is not along and axis not in own_tables)
    others = [axis for axis in axes if axis not in (along, blocked)]
    chains = min(_CHAINS, costs.size_hint(along.extent))
    shape = *extents(others), ceil_divide(blocked.extent, _BLOCK), ceil_divide(along.extent, chains)
    with shared(code, shape) as (*index, block, group):
        places = [code.named(minimum(group * chains + k, along.extent - 1), along.extent) for k in range(chains)]
        with code.loop(code.remaining(blocked.extent, block * _BLOCK, _BLOCK)) as row:
            point = {**dict(zip(others, index)), blocked: code.named(block * _BLOCK + row, blocked.extent)}
            _settle(code, kernel, [{**point, along: place} for place in places], None, math.gcd(kernel.limit, _UNROLL))
    return product(shape)


def _settle(
    code: Emitter, kernel: Fixpoint, points: Sequence[Mapping[Axis, Dim]], lane: Lane | None, unroll: int
) -> None:
    """Asks whether any point is unsettled after every `unroll` steps, which divides the limit."""
    variables = [[code.variable(each, lane) for each in substitute(kernel.start, point)] for point in points]
    indices = find(kernel.step, Computed)

    def at(terms: T, point: Mapping[Axis, Dim], values: Sequence[Expr]) -> T:
        state = dict(zip(kernel.carried, values))
        places = {each: _as_index(code, state[each.value], each.extent) for each in indices if each.value in state}
        return substitute(terms, {**point, **state, **places})

    def iteration() -> Instruction:
        tests: list[Instruction] = []
        for point, own in zip(points, variables):
            values = [variable.get() for variable in own]
            for number in range(unroll):
                unsettled, *step = at((kernel.unsettled, *kernel.step), point, values)
                if number == unroll - 1:
                    tests += code.evaluate(unsettled)
                values = [as_expr(each, lane) for each in code.evaluate(*step)]
            for variable, value in zip(own, values):
                variable.set(value)
        proceeds = code.all_of([reduce(partial(code.apply, Op.OR), tests), code.live(lane)])
        assert proceeds
        return code.reduce(Op.OR, proceeds)

    if kernel.limit:
        code.repeat_while(kernel.limit // unroll, iteration)
    for point, own in zip(points, variables):
        code.store(*at(kernel.stores, point, [variable.get() for variable in own]))


def _as_index(code: Emitter, value: Expr, extent: Dim) -> Dim:
    """It is not negative, and extending it with zeros takes no instruction."""
    return code.counter(extent, code.convert(code.evaluate(value.bitcast(DType.uint32))[0], code.machine.index))
