"""Reductions and normalisations: a team of threads for each row."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ostinato._codegen.webgpu.operators import TYPES, operation
from ostinato._codegen.webgpu.pointwise import width_for
from ostinato._codegen.webgpu.printer import Printer, Variable, innermost
from ostinato._codegen.webgpu.quads import point
from ostinato._codegen.webgpu.shader import Draft, Limits, entry_point
from ostinato._codegen.webgpu.teams import Team
from ostinato._ir.arithmetic import where
from ostinato._ir.dim import Dim, bounds, ceil_divide, less_than, minimum
from ostinato._ir.index import loops, stride, volume
from ostinato._ir.kernel import Fold, Read, Rowwise
from ostinato._ir.operators import identity
from ostinato._ir.scalar import Expr, Mask, holds
from ostinato._ir.term import Term, find, substitute

_MOST_THREADS = 256
_LEAST_THREADS = 64
# Rows whose length varies get a small team up to this many elements.
_SHORT_ROW = 256


def rowwise(kernel: Rowwise, has_subgroups: bool) -> list[Draft]:
    columns = volume(kernel.columns)
    shortest, longest = bounds(columns)
    lengths: list[tuple[int, Limits]] = [(longest, ())]
    if shortest <= _SHORT_ROW < longest:
        lengths.insert(0, (32, ((columns, _SHORT_ROW),)))
    return [_Rows(kernel, length, has_subgroups).draft(limits) for length, limits in lengths]


def _rows_are_adjacent(kernel: Rowwise) -> bool:
    """Whether memory runs across the rows, as when channels-last images are pooled."""
    if not kernel.rows or not kernel.columns:
        return False
    offsets = [read.offset for read in find(kernel, Read) if kernel.columns[-1] in loops([read.offset])]
    across, along = ([stride(offset, axes[-1]) for offset in offsets] for axes in (kernel.rows, kernel.columns))
    return 1 in across and 1 not in along


class _Rows:
    def __init__(self, kernel: Rowwise, length: int, has_subgroups: bool) -> None:
        self.kernel, self.code = kernel, Printer()
        spacing = 8 if _rows_are_adjacent(kernel) else 1
        self.width = width_for(kernel.stores, volume(kernel.columns)) if spacing == 1 else 1
        self.items = volume(kernel.columns) // self.width
        size = min(1 << max(length // self.width - 1, 0).bit_length(), _MOST_THREADS // spacing)
        self.team = Team(size, max(size * spacing, _LEAST_THREADS), spacing, has_subgroups)
        self.functions: dict[str, str] = {}

    def draft(self, limits: Limits) -> Draft:
        kernel, code, team = self.kernel, self.code, self.team
        rows, teams = volume(kernel.rows), team.threads // team.size
        groups = ceil_divide(rows, teams)
        with entry_point(code, team.threads, groups, team.shuffles) as (group, thread):
            self.member = code.declare("member", thread // team.spacing % team.size, team.size)
            wanted = teams * group + thread // (team.spacing * team.size) * team.spacing + thread % team.spacing
            # A team past the last row repeats it, since it must still reach the barriers.
            known = point(kernel.rows, code.declare("row", minimum(wanted, rows - 1), rows))
            waiting = find(kernel, Fold)
            while ready := innermost(waiting):
                known |= self._fold(ready, known)
                waiting = [fold for fold in waiting if fold not in known]
            if kernel.per_element:
                with self._share(known) as (lanes, inside), code.only_if((less_than(wanted, rows), *inside)):
                    code.store(*(substitute(kernel.stores, lane) for lane in lanes))
            else:
                with code.only_if((less_than(wanted, rows), -self.member)):
                    code.store(substitute(kernel.stores, known))
        return Draft.of(code, groups, self.functions.values(), limits)

    @contextmanager
    def _share(self, known: dict[Term, object]) -> Iterator[tuple[list[dict[Term, object]], Mask]]:
        """Runs over a thread's share of the columns. Yields the lanes, and the condition under which they count."""

        def lanes(item: Dim) -> list[dict[Term, object]]:
            return [known | point(self.kernel.columns, self.width * item + lane) for lane in range(self.width)]

        if isinstance(self.items, int) and 0 < self.items <= self.team.size:
            # Without a loop, what one pass has read is still in registers for the next.
            yield lanes(minimum(self.member, self.items - 1)), (less_than(self.member, self.items),)
        else:
            with self.code.loop("item", self.items, self.member, self.team.size) as item:
                yield lanes(item), ()

    def _fold(self, folds: list[Fold], known: dict[Term, object]) -> dict[Term, object]:
        """One pass over the row, for Folds that do not need each other."""
        code = self.code
        partials = [code.accumulator(fold) for fold in folds]
        with self._share(known) as (lanes, inside):
            for fold, partial in zip(folds, partials):
                for lane in lanes:
                    body = substitute(fold.body, lane)
                    code.accumulate(partial, fold.op, code.value(_or_identity(fold, body, inside)))
        return {fold: self._combine(fold, partial) for fold, partial in zip(folds, partials)}

    def _combine(self, fold: Fold, partial: Variable) -> Variable:
        name = f"team_{fold.op.name.lower()}_{fold.dtype}"
        self.functions[name] = self.team.function(name, TYPES[fold.dtype], operation(fold.op, fold.dtype, "ab"))
        return Variable(fold.dtype, self.code.let(self.team.call(name, partial.name)))


def _or_identity(fold: Fold, body: Expr, inside: Mask) -> Expr:
    return where(holds(inside), body, identity(fold.op, fold.dtype))
