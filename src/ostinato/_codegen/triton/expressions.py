"""Writes scalar expressions and stores, for a whole tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ostinato._codegen.triton.indices import Indices
from ostinato._codegen.triton.operators import TAKES_LITERALS, in_memory, literal, operation, type_name, typed
from ostinato._codegen.triton.source import TileAxis, Value, derived, shape_of
from ostinato._dtypes import DType
from ostinato._heuristics import STEPS_IN_FLIGHT
from ostinato._ir.kernel import Axes, Read, Reduction, Store, free_axes, in_symbols
from ostinato._ir.operators import Op, identity
from ostinato._ir.scalar import Accumulator, Apply, Checked, Const, Expr, Holds, Index, scalar
from ostinato._symbolic.dim import Dim, known_factor
from ostinato._symbolic.index import volume
from ostinato._symbolic.term import Term, find, postorder, terms_in, walk


class Loaded(Term):
    """The raw value of a Read, before it is widened. Widening is deferred because it stalls until the load is done."""

    read: Read


class Expressions(Indices):
    """With `quick`, float32 functions may be off by a few units of the last place."""

    def __init__(self, wide: bool) -> None:
        super().__init__(wide)
        self.quick = False
        self._reports: list[str] = []

    @contextmanager
    def scope(self, header: str | None = None) -> Iterator[None]:
        """Faults are reported at its end, since no load can move ahead of a store."""
        outer, self._reports = self._reports, []
        with super().scope(header):
            yield
            for line in self._reports:
                self.line(line)
        self._reports = outer

    def value(self, expr: Expr) -> Value:
        # Children first, so that a long chain of operators does not recurse.
        for term in postorder([expr], self._operands):
            if term not in self.known:
                value = self._evaluate(term)
                self.known[term] = value if value.text.isidentifier() else self.assign(_name(term), value)
        return self.known[expr]

    def load(
        self,
        read: Read,
        name: str = "loaded",
        padded: bool = False,
        across: Iterable[TileAxis] = (),
        streams: bool = False,
    ) -> Value:
        """Lanes past an edge hold 0 if `padded`, and anything otherwise.

        Each lane of the tile axes in `across` loads it separately, which saves broadcasting it through shared memory.
        If it `streams`, the caches evict it before anything else.
        """
        if Loaded(read) not in self.known:
            repeated = Value("", frozenset(across))
            arguments, mask = self._address(read.buffer.position, read.offset, self.conditions(read.mask), repeated)
            if mask:
                mask += ", other=0" * (padded or bool(read.mask))
            mask += ', eviction_policy="evict_first"' * streams
            self.known[Loaded(read)] = self.assign(name, derived(f"tl.load({arguments}{mask})", arguments))
        return self.known[Loaded(read)]

    def load_early(self, roots: object, weights_only: bool, across: Sequence[TileAxis] = ()) -> None:
        """Starts every load that needs nothing but the axes bound so far."""
        for read in find(roots, Read):
            inner = walk(read)
            blocked = any(isinstance(term, Reduction | Accumulator | Checked) for term in inner)
            variable = any(isinstance(term, Read) and not term.buffer.constant for term in inner)
            if free_axes(read) <= self.tile_axes.keys() and not blocked and not (weights_only and variable):
                self.load(read, across=across)

    def prefetch(self, read: Read) -> None:
        """Brings a read's lines into the L2 cache. Writes go there too, so this may precede the dependency wait."""
        pointers, mask = self._address(read.buffer.position, read.offset, self.conditions(read.mask))
        self.line(f"prefetch_lines({pointers}{mask})")

    def store(self, stores: Sequence[Store], barrier: bool = False) -> None:
        """Computes all the values before it stores any."""
        prepared = []
        for store in stores:
            value = self.value(store.value)
            pointer, mask = self._address(store.buffer.position, store.offset, self.conditions(store.mask), value)
            narrowed = f".to({type_name(in_memory(store.buffer.dtype))})" * (
                store.buffer.dtype is not store.value.dtype
            )
            function, order = ("atomic_max", ', sem="relaxed"') if store.is_atomic_max else ("store", "")
            prepared.append(f"tl.{function}({pointer}, {value}{narrowed}{mask}{order})")
        for line in ["tl.debug_barrier()"] * barrier + prepared + ["tl.debug_barrier()"] * barrier:
            self.line(line)

    def hoist(self, roots: object, axes: Axes) -> None:
        """Hoists the expressions that are invariant along the axes, ahead of a loop over them."""

        def varies(term: Term) -> bool:
            return not isinstance(term, Expr) or not free_axes(term) <= self.tile_axes.keys() - set(axes)

        for term in postorder(terms_in(roots), lambda term: term.children if varies(term) else ()):
            if isinstance(term, Expr) and not varies(term) and not isinstance(term, Const):
                self.value(term)

    def start_reduction(self, reduction: Reduction, tile_axes: Iterable[TileAxis]) -> Value:
        """A variable that holds the reduction's identity in every lane."""
        tile_axes = frozenset(tile_axes)
        text = (
            f"tl.broadcast_to({self.identity(reduction)}, {shape_of(tile_axes)})"
            if tile_axes
            else self.identity(reduction).text
        )
        return self.assign("total", Value(text, tile_axes))

    def identity(self, reduction: Reduction) -> Value:
        return self.value(scalar(identity(reduction.op, reduction.dtype), reduction.dtype))

    def reduce(self, reductions: Sequence[Reduction]) -> None:
        """Every lane loops over the reduced axes on its own. The reductions have the same axes, and share the loop."""
        first = reductions[0]
        self.hoist(tuple(each.body for each in reductions), first.axes)
        spans = ([self.tile_axes[axis] for axis in free_axes(each)] for each in reductions)
        totals = [
            self.start_reduction(each, [tiled for tiled in span if tiled.dimension is not None])
            for each, span in zip(reductions, spans)
        ]
        for step in self._steps(first):
            self.bind("window", first.axes, step)
            for each, total in zip(reductions, totals):
                self.line(f"{total} = {operation(each.op, each.dtype, [total.text, self.value(each.body).text])}")
        self.known.update(zip(reductions, totals))

    def _steps(self, reduction: Reduction) -> Iterator[str]:
        """Yields from inside a loop. A length that is looked up ends it when the last lane is done.

        Such a loop takes a few steps at once, so that their loads wait for memory together.
        """
        if reduction.length is None:
            with self.loop("step", volume(reduction.axes)) as step:
                yield step
            return
        length = self.dim(reduction.length)
        longest = f"tl.reduce(tl.reduce({length}, 1, greater), 0, greater)" if length.tile_axes else length
        stop, step = (
            self.assign("length", f"tl.minimum({longest}, {self.dim(volume(reduction.axes))})"),
            self.fresh("step"),
        )
        together = math.gcd(known_factor(in_symbols(volume(reduction.axes))), STEPS_IN_FLIGHT)
        with self.scope(f"for {step} in range(0, {stop}, {together})"):
            yield from (self.widened(f"{step} + {k}" if k else step) for k in range(together))

    def _operands(self, expr: Expr) -> list[Expr]:
        if not isinstance(expr, Apply) or expr in self.known:
            return []
        return [operand for operand in expr.operands if not isinstance(operand, Const)]

    def _evaluate(self, expr: Expr) -> Value:
        match expr:
            case Const():
                return Value(typed(expr))
            case Index(dim=dim):
                return derived(f"tl.cast({(index := self.dim(dim))}, tl.int64)", index)
            case Holds():
                return _conjunction(self.conditions(expr.mask))
            case Read(buffer=buffer):
                return _converted(self.load(expr), in_memory(buffer.dtype), expr.dtype)
            case Reduction():
                self.reduce([expr])
                return self.known[expr]
            case Checked(value=value, valid=valid):
                failed = derived(f"~{self.value(valid)}", self.value(valid))
                pointer, mask = self._address(None, 0, [failed])
                self._reports.append(f"tl.store({pointer}, {expr.code}{mask})")
                return self.value(value)
            case Apply(op=Op.CAST, operands=(operand,)):
                return _converted(self.value(operand), operand.dtype, expr.dtype)
            case Apply(op=Op.BITCAST, operands=(operand,)):
                return derived(f"{self.value(operand)}.to({type_name(expr.dtype)}, bitcast=True)", self.value(operand))
            case Apply(op=op, operands=operands):
                values = [self._operand(operand, op) for operand in operands]
                return derived(operation(op, operands[-1].dtype, list(map(str, values)), self.quick), *values)
        raise TypeError(f"{expr} has no value here")

    def _operand(self, operand: Expr, op: Op) -> Value:
        text = literal(operand) if isinstance(operand, Const) and op in TAKES_LITERALS else None
        return Value(text) if text else self.value(operand)

    def _address(self, buffer: int | None, offset: Dim, conditions: list[Value], *others: Value) -> tuple[Value, str]:
        """Pointers into a buffer or to the fault word, broadcast to the shape of the access, and a `mask` argument."""
        place = self.dim(offset)
        tile_axes = derived("", place, *conditions, *others).tile_axes
        edges = [Value(tiled.inside) for tiled in sorted(tile_axes, key=lambda each: each.name) if tiled.inside]
        pointer = "fault" if buffer is None else f"buffer{buffer}"
        pointer += f" + {place.bracketed}" * (offset != 0)
        pointer += f" + tl.full({shape_of(tile_axes)}, 0, tl.int32)" * (place.tile_axes != tile_axes)
        return Value(pointer, tile_axes), f", mask={_conjunction(edges + conditions)}" if edges or conditions else ""


def _conjunction(conditions: Sequence[Value]) -> Value:
    if len(conditions) == 1:
        return conditions[0]
    return derived(" & ".join(condition.bracketed for condition in conditions), *conditions)


def _converted(value: Value, source: DType, target: DType) -> Value:
    if source is target:
        return value
    return derived(f"{value} != 0" if target is DType.bool else f"{value}.to({type_name(target)})", value)


def _name(expr: Expr) -> str:
    """A variable name that is neither a keyword nor a name in the prelude."""
    return "test" if expr.dtype is DType.bool else "constant" if isinstance(expr, Const) else "x"
