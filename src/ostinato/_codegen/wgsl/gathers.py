"""Reads of a table that has more pieces than a kernel can bind. Earlier stages gather them, a few pieces each."""

from __future__ import annotations

from ostinato._dataclasses import dataclass
from ostinato._ir.kernel import Buffer, Kernel, Pointwise, Read, Store
from ostinato._plan.webgpu import PIECE_BYTES
from ostinato._symbolic.dim import bounds, less_than
from ostinato._symbolic.index import extents, loops, ravel, volume
from ostinato._symbolic.term import find, substitute

_PIECES_PER_STAGE = 2


@dataclass(frozen=True)
class Gathered:
    """`stages` fill `scratch`, each from some pieces of the table, and `kernel` reads that in the table's place."""

    stages: list[tuple[Pointwise, range]]
    scratch: list[Buffer]
    kernel: Kernel


def gathered(kernel: Kernel, table: Buffer, first_position: int) -> Gathered:
    per_piece = PIECE_BYTES // table.dtype.itemsize
    pieces = range(-(-bounds(table.size)[1] // per_piece))
    stages, replacements = [], dict[Read, Read]()
    for read in (read for read in find(kernel, Read) if read.buffer is table):
        axes = loops([read.offset, *read.mask])
        scratch = Buffer(first_position + len(replacements), table.dtype, volume(axes), False)
        place = ravel(axes, extents(axes))
        replacements[read] = Read(read.dtype, read.mask, scratch, place)
        for first in pieces[::_PIECES_PER_STAGE]:
            window = pieces[first:][:_PIECES_PER_STAGE]
            mask = (*read.mask, read.offset - first * per_piece, less_than(read.offset, window.stop * per_piece))
            store = Store(scratch, place, Read(read.dtype, mask, table, read.offset), mask)
            stages.append((Pointwise((store,), axes), window))
    return Gathered(stages, [read.buffer for read in replacements.values()], substitute(kernel, replacements))
