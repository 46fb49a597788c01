"""The panel that a contraction's tiles are working on, made ready in local memory, where it stays in the cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ostinato._codegen.vector.accesses import as_expr
from ostinato._codegen.vector.emitter import Emitter, read
from ostinato._codegen.vector.indices import Lane
from ostinato._codegen.vector.loops import Code
from ostinato._codegen.vector.nests import sweep, vectors
from ostinato._codegen.vector.transposition import copy_transposed
from ostinato._dtypes import DType
from ostinato._ir.kernel import Buffer, Read, Store
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, masked, scalar
from ostinato._symbolic.dim import Axis, Dim, Extremum, less_than
from ostinato._symbolic.index import stride
from ostinato._symbolic.term import find, substitute

MOST_BYTES = 256 << 10
_LINE = 64


class LocalPanel:
    """Holds the latest panel, of `depth` steps by `width` columns."""

    def __init__(self, code: Emitter, depth: int, width: int, dtype: DType) -> None:
        self.code, self.depth, self.width = code, depth, width
        self.buffer = code.local(depth * width, dtype)
        self._held = code.variable(scalar(-1, code.machine.index), None)

    def widen(self, number: Dim, panel: Buffer) -> None:
        """From packed weights of a narrower type."""
        with self._unless_held(number):
            for (each,) in sweep(self.code, self.depth * self.width, self.code.machine.lanes(), 1):
                self.code.store(Store(self.buffer, each.places, read(panel, each.places)))

    def pack(self, number: Dim, operand: Read, step: Axis, column: Axis, first: Dim) -> None:
        """From an operand that is contiguous along one of the two axes, starting at a column."""
        code, lanes = self.code, min(self.code.machine.lanes(operand.dtype), self.width)

        def prefetch(i: Dim, k: Dim) -> None:
            """The processor does not follow so many short rows by itself."""
            ahead = substitute(operand.offset, {column: first + self.width + i, step: k})
            code.ordered(Code.PREFETCH, code.element(operand.buffer, ahead), detail=2)

        def element(i: Dim, k: Dim) -> Expr:
            prefetch(i, substitute(k, dict.fromkeys(find(k, Lane), 0)))
            return substitute(operand, {column: Extremum(False, first + i, column.extent - 1), step: k})

        with self._unless_held(number):
            if stride(operand.offset, column) != 1:
                copy_transposed(code, element, self.width, self.depth, self.buffer, lanes)
                return
            with code.loop(self.depth) as k:
                for place in range(0, self.width, _LINE // operand.buffer.dtype.itemsize):
                    prefetch(place, k)
                for each in vectors(0, self.width, lanes):
                    value = substitute(operand, {column: first + each.places, step: k})
                    value = masked(value, (less_than(first + each.places, column.extent),))
                    code.store(Store(self.buffer, k * self.width + each.places, value))

    @contextmanager
    def _unless_held(self, number: Dim) -> Iterator[None]:
        code = self.code
        wanted = as_expr(code.index(number))
        with code.branch(*code.evaluate(Expr.apply(Op.NOT_EQUAL, self._held.get(), wanted))):
            self._held.set(wanted)
            yield
