"""The loops of Winograd's transforms, of the patches and of their products.

A square's columns are transformed into local memory, and then its rows. Unrolled, it would spill as much as that
stores, and take five times as long to compile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from ostinato._codegen.vector import costs
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.minimal_filtering import Transform
from ostinato._codegen.vector.nests import shared, sweep
from ostinato._codegen.vector.reductions import emit_reductions, with_own_axes
from ostinato._codegen.vector.winograd import Winograd
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.kernel import Axes, Store
from ostinato._ir.scalar import Accumulator, Expr
from ostinato._symbolic.dim import Axis, Dim, ceil_divide
from ostinato._symbolic.index import extents, volume
from ostinato._symbolic.term import substitute

T = TypeVar("T")

_FLOAT = DType.float32
# The channels that a transform takes at a time.
_BLOCK = 64


def lower_inputs(code: Emitter, winograd: Winograd) -> Dim:
    axes, scheme, is_square = winograd.input_axes, winograd.scheme, len(winograd.slid) == 2
    *top, left = winograd.corner(axes[:-1])
    with _blocks(code, winograd, axes) as block:
        row_of = block.rows(winograd, scheme.inputs, lambda i, j: winograd.pixel(*(y + i for y in top), left + j))
        with code.loop(scheme.side if is_square else 1) as i:
            places = block.placed(tuple(winograd.offset_in(axes, i * scheme.side + j) for j in range(scheme.side)))
            for each in block.vectors():
                pairs = zip(block.at(places, each), scheme.inputs(*row_of(i, each)))
                code.store(*(Store(winograd.scratch[0], place, value) for place, value in pairs))
    return _parts(code, axes, 6 * winograd.places)


def lower_outputs(code: Emitter, winograd: Winograd) -> Dim:
    """A row of results passes through local memory to the kernel's stores, which are then compiled once."""
    axes, scheme, (*down, x) = winograd.output_axes, winograd.scheme, winograd.slid

    def product(i: int, j: Dim) -> Expr:
        return read(winograd.scratch[1], winograd.offset_in(axes, i * scheme.side + j))

    with _blocks(code, winograd, axes) as block:
        row_of, results = block.rows(winograd, scheme.outputs, product), code.local(scheme.size * _BLOCK, _FLOAT)
        *top, left = map(block.placed, winograd.corner(winograd.patches))
        stores = block.placed(with_own_axes(winograd.kernel.stores))
        with code.loop(code.remaining(down[0].extent, top[0], scheme.size) if down else 1) as i:
            for each in block.vectors():
                values = enumerate(scheme.outputs(*row_of(i, each)))
                code.store(*(Store(results, j * _BLOCK + each, value) for j, value in values))
            with code.loop(code.remaining(x.extent, left, scheme.size)) as j:
                stores = substitute(stores, {y: start + i for y, start in zip(down, top)} | {x: left + j})
                for each in block.vectors():
                    point = {Accumulator(_FLOAT): read(results, j * _BLOCK + each), axes[-1]: block.first + each}
                    code.store(*emit_reductions(code, substitute(stores, point)))
    epilogue = scheme.size ** len(winograd.slid) * costs.cycles(winograd.kernel.stores)
    return _parts(code, axes, 4 * winograd.places + epilogue)


@dataclass(frozen=True)
class _Block:
    """`count` channels of one patch, from `first` on."""

    code: Emitter
    patch: Mapping[Axis, Dim]
    channel: Axis
    first: Dim
    count: Dim

    def placed(self, value: T) -> T:
        return substitute(value, self.patch)

    def at(self, value: T, channels: Dim) -> T:
        return substitute(value, {self.channel: self.first + channels})

    def vectors(self) -> Iterator[Dim]:
        """Yields from inside a loop the channels of a vector, counted from `first`."""
        return (each.places for (each,) in sweep(self.code, self.count, self.code.machine.lanes(), 1))

    def rows(
        self, winograd: Winograd, along: Transform, element: Callable[[int, Dim], Expr]
    ) -> Callable[[Dim, Dim], tuple[Expr, ...]]:
        """The function that reads a row of the patch for a vector of channels, after any columns are transformed."""
        code, side = self.code, winograd.scheme.side
        if len(winograd.slid) == 1:
            run = self.placed(tuple(element(0, j) for j in range(side)))
            return lambda i, each: self.at(run, each)
        mapped = code.local(side * side * _BLOCK, _FLOAT)
        with code.loop(side) as j:
            column = self.placed(tuple(element(i, j) for i in range(side)))
            for each in self.vectors():
                values = enumerate(along(*self.at(column, each)))
                code.store(*(Store(mapped, (i * side + j) * _BLOCK + each, value) for i, value in values))
        return lambda i, each: tuple(read(mapped, (i * side + j) * _BLOCK + each) for j in range(side))


@contextmanager
def _blocks(code: Emitter, winograd: Winograd, axes: Axes) -> Iterator[_Block]:
    patches, channel = winograd.in_order(axes[:-1]), axes[-1]
    with shared(code, (*extents(patches), ceil_divide(channel.extent, _BLOCK))) as (*place, number):
        count = code.remaining(channel.extent, number * _BLOCK, _BLOCK)
        yield _Block(code, dict(zip(patches, place)), channel, number * _BLOCK, count)


def _parts(code: Emitter, axes: Axes, cycles: Dim) -> Dim:
    """`cycles` are those of one patch and one vector of channels."""
    patches, channels = volume(axes[:-1]), axes[-1].extent
    vectors = patches * ceil_divide(channels, code.machine.lanes())
    return costs.parts(patches * ceil_divide(channels, _BLOCK), vectors * cycles)
