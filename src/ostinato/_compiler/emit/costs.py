"""What a kernel does, for profiles and rooflines: its floating-point operations, and the bytes that it moves."""

from __future__ import annotations

from ostinato._ir.kernel import (
    Attention,
    Contraction,
    Kernel,
    QuantizedMatMul,
    Read,
    Reduction,
    WithPrologue,
    free_axes,
)
from ostinato._ir.scalar import Apply
from ostinato._symbolic.dim import Dim, Extremum, minimum, total
from ostinato._symbolic.index import loops, volume
from ostinato._symbolic.term import find


def flops(kernel: Kernel) -> Dim:
    match kernel:
        case WithPrologue(product=product):
            return flops(product)
        case Contraction(_, batch, rows, columns, depth):
            return 2 * volume(batch + rows + columns + depth)
        case QuantizedMatMul(_, rows, column, depth):
            return 2 * volume((*kernel.batch, *rows, column, depth))
        case Attention(_, batch, queries, keys, depth, width):
            return 2 * volume((*batch, queries, keys)) * (depth.extent + width.extent)
    operations = (term for term in find(kernel, Apply) + find(kernel, Reduction) if term.dtype.is_float)
    loops_of = (free_axes(each).union(each.axes if isinstance(each, Reduction) else ()) for each in operations)
    return total(volume(tuple(axes)) for axes in loops_of)


def bytes_moved(kernel: Kernel) -> Dim:
    """Each element that is touched, counted once."""
    accesses = {read.buffer: read.offset for read in find(kernel, Read)} | {s.buffer: s.offset for s in kernel.stores}
    counts = {buffer: _lesser(buffer.size, volume(loops([offset]))) for buffer, offset in accesses.items()}
    if isinstance(kernel, QuantizedMatMul):
        matrices = _lesser(kernel.matrices, volume(kernel.batch))
        tables = filter(None, (kernel.codes, kernel.scales, kernel.zeros))
        counts |= {table: table.size // kernel.matrices * matrices for table in tables}
    return total(counts.get(buffer, buffer.size) * buffer.dtype.itemsize for buffer in kernel.buffers)


def _lesser(a: Dim, b: Dim) -> Dim:
    """A minimum that is not simplified. Counts are only evaluated, and a proof can take longer than code generation."""
    return minimum(a, b) if a == b or (isinstance(a, int) and isinstance(b, int)) else Extremum(False, a, b)
