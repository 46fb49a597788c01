"""Loops whose length is a free size: what Loop, Scan and the recurrent operators are built from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from ostinato._errors import Unsupported
from ostinato._ir.constraints import Condition, Halt, current, noting, require
from ostinato._ir.dim import MAX_SIZE, Dim, Symbol, less_than, maximum, minimum, same
from ostinato._ir.graph import Kind, Loop, kind_of
from ostinato._ir.index import symbols
from ostinato._ir.scalar import within
from ostinato._ir.tensor import Parameter, Tensor, Value, full, tabulate
from ostinato._ops.scope import Scope, parameter


@dataclass(frozen=True)
class Round:
    """The next carried values, a row for each stacked result, and 1 if the loop may go on or 0 if not."""

    carried: Sequence[Value]
    rows: Sequence[Tensor] = ()
    again: Dim = 1


Body = Callable[[Scope, Symbol, Sequence[Value]], Round]


def repeat(scope: Scope, count: Dim | None, carried: Sequence[Value], body: Body, proceed: Dim = 1) -> list[Value]:
    """The last carried values, then the stacked rows, of at most `count` rounds, or of none unless `proceed` is 1.

    `body(inner, counter, carried)` lowers one round. It takes any other outer value through `inner.capture`.
    """
    counter = current().new_symbol()
    limit = (MAX_SIZE if count is None else maximum(count, 0)) * proceed
    free: dict[tuple[int, int], Symbol] = {}
    while True:
        inner = scope.nested()
        inner.counters += (counter,)
        kinds = [_freed(kind_of(value), position, free) for position, value in enumerate(carried)]
        parameters = [parameter(kind, f"{counter} carries {position}") for position, kind in enumerate(kinds)]
        try:
            with noting(inner.constraints):
                round_ = body(inner, counter, parameters)
        except Halt:
            if free:
                raise Unsupported("its body cannot be compiled for carried values that change size") from None
            _first_round_only(inner, parameters, carried, counter, limit)
        if not (changing := _changing_axes(parameters, round_.carried) - free.keys()):
            break
        free |= {place: current().new_symbol() for place in sorted(changing)}

    # A sequence that begins empty says more about its members after a round.
    kinds = [kind if isinstance(kind, tuple) else kind_of(value) for kind, value in zip(kinds, round_.carried)]
    loop = _Builder(list(carried), parameters, list(round_.carried), kinds, {counter: (0, counter + 1)})
    for (position, axis), size in free.items():
        loop.variables[size] = _shape(carried[position])[axis], _shape(round_.carried[position])[axis]
    condition = less_than(counter, limit)
    if round_.again != 1:
        again = current().new_symbol(0, 1)
        loop.variables[again] = 1, round_.again
        condition = minimum(condition, again - 1)
    own = {*inner.constraints.sources, *symbols(tuple(loop.variables))}
    if count is not None and round_.again == 1 and not any(symbols(row.shape) & own for row in round_.rows):
        carries = len(carried)
        loop.results += round_.rows
        loop.kinds += [(row.dtype, (limit, *row.shape)) for row in round_.rows]
    else:
        for row in round_.rows:
            loop.carry_stack(row, counter, own, inner)
        carries = len(loop.results)
    start, exports = zip(*loop.variables.values())
    graph = inner.graph(loop.parameters, loop.results, exports=exports)
    arguments = (*loop.arguments, *inner.captures)
    return Loop(arguments, tuple(loop.variables), tuple(loop.kinds), condition, start, graph, carries).made()


@dataclass
class _Builder:
    """`variables` gives each of the loop's symbols its first value and its next."""

    arguments: list[Value]
    parameters: list[Value]
    results: list[Value]
    kinds: list[Kind]
    variables: dict[Symbol, tuple[Dim, Dim]] = field(default_factory=dict)

    def carry_stack(self, row: Tensor, counter: Symbol, own: set[str], inner: Scope) -> None:
        """Where a stack's size is not known beforehand, it is carried, and each round copies it to append a row."""
        shape = list(row.shape)
        for axis, size in enumerate(row.shape):
            if symbols(size) & own:
                kept = shape[axis] = current().new_symbol()
                self.variables[kept] = 0, size
                with noting(inner.constraints):
                    require(maximum(-counter, same(kept, size)), "stacked rows have sizes ", kept, " and ", size)
        stack = Parameter(row.dtype, (counter, *shape), f"{counter} carries {len(self.parameters)}")
        self.arguments.append(full(row.dtype, (0, *(0 if symbols(size) & own else size for size in row.shape)), 0))
        self.parameters.append(stack)
        self.kinds.append(kind_of(stack))
        self.results.append(
            tabulate(
                row.dtype,
                (counter + 1, *row.shape),
                lambda i, *j: within([less_than(i, counter)], stack[(i, *j)], row[j]),
            )
        )


def _first_round_only(
    inner: Scope, parameters: list[Value], carried: Sequence[Value], counter: Symbol, limit: Dim
) -> NoReturn:
    """Ends the Plan with as much of a body as was lowered, so that a run says why that halts, or brings an example."""
    graph = inner.graph(parameters, [])
    call = Loop((*carried, *inner.captures), (counter,), (), less_than(counter, limit), (0,), graph, 0)
    call.made()
    current().note(Condition("requirement", -1 - counter, ("its body cannot be compiled for these inputs",)))
    raise Halt


def _freed(kind: Kind, position: int, free: dict[tuple[int, int], Symbol]) -> Kind:
    if not isinstance(kind, tuple):
        return kind
    return kind[0], tuple(free.get((position, axis), size) for axis, size in enumerate(kind[1]))


def _shape(value: Value) -> Sequence[Dim]:
    return value.shape if isinstance(value, Tensor) else ()


def _changing_axes(before: Sequence[Value], after: Sequence[Value]) -> set[tuple[int, int]]:
    changing = set()
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(old, Tensor) != isinstance(new, Tensor) or len(_shape(old)) != len(_shape(new)):
            raise Unsupported(f"a carried value changes from {old} to {new}")
        changing |= {(position, axis) for axis, (a, b) in enumerate(zip(_shape(old), _shape(new))) if a != b}
    return changing
