"""Turns a loop into a Recurrence, if its body multiplies the state by weights and is otherwise elementwise.

That is every LSTM, RNN and GRU that resets after its product, and any such cell that is spelt as a Scan or a Loop.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial

from ostinato._codegen.backend import Hardware
from ostinato._compiler.context import Context
from ostinato._dtypes import DType
from ostinato._heuristics import MAX_CELL_VALUES, MAX_RECURRENCE_GATES
from ostinato._ir.graph import Graph, Loop, Result
from ostinato._ir.kernel import Reduction, free_axes
from ostinato._ir.operators import Op
from ostinato._ir.primitives import Earlier, MatMul, Recurrence
from ostinato._ir.scalar import Apply, Expr, masked
from ostinato._ir.tensor import Load, Map, Tensor, Value, tabulate
from ostinato._symbolic.dim import Axis, Dim, Shape, bounds
from ostinato._symbolic.index import at, axes_of, loops, symbols, volume
from ostinato._symbolic.term import Term, find, substitute, transform

# For some tensors, what stands for the element at an index.
Leaves = Mapping[Value, Callable[[Shape], Expr]]


class _Mismatch(Exception):
    """The message is the reason."""


def match_recurrences(graph: Graph, context: Context) -> Graph:
    hardware = context.hardware
    if not hardware.untiled_cell_rows:
        return graph

    @cache
    def results(loop: Loop, original: Value) -> list[Value]:
        try:
            if not graph.symbols.isdisjoint(symbols(loop.binds)):
                raise _Mismatch("its number of steps is not known beforehand")
            return _Cell(loop).results(hardware)
        except _Mismatch as reason:
            context.missed("recurrence", graph.provenance[original].origins, str(reason))
            return loop.results

    def matched(value: Value, original: Value) -> Value:
        if isinstance(value, Result) and isinstance(original, Result) and isinstance(value.call, Loop):
            return results(value.call, original.call)[value.position]
        return value

    return graph.rewritten(matched)


class _Cell:
    """A loop's body. `varying` has its values that differ from step to step, in terms of the loop's own arguments."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.counter, body = loop, loop.binds[0], loop.body
        self.steps = loop.condition + self.counter + 1
        if loop.binds[1:] or self.counter.name in symbols(self.steps) or bounds(self.steps)[1] < 2:
            raise _Mismatch("it is not a counted loop")
        if body.conditions or body.sources or not 0 < loop.carried < len(body.results):
            raise _Mismatch("it needs the host, or does not both carry a state and stack results")
        self.state = _tensors(body.parameters[: loop.carried])
        outer = dict(zip(body.parameters[loop.carried :], _tensors(loop.arguments[loop.carried :])))
        self.varying: set[Value] = set(self.state)
        rebuilt: dict[Value, Value] = {}
        for value in body.values:
            new = rebuilt[value] = outer[value] if value in outer else value.with_operands(rebuilt)
            if self.counter.name in new.symbols or not self.varying.isdisjoint(new.operands):
                self.varying.add(new)
        if len(self.varying) > MAX_CELL_VALUES:
            raise _Mismatch("its body is too long for one kernel")
        made = _tensors(tuple(rebuilt[result] for result in body.results))
        self.following, self.rows = made[: loop.carried], made[loop.carried :]

    def results(self, hardware: Hardware) -> list[Value]:
        whole = self._recurrence()
        _require_tileable(whole, hardware)

        def part(step: Dim, number: int, index: Shape) -> Expr:
            return whole[(step, number, *index)]

        def stacked(row: Tensor, step: Dim, *index: Dim) -> Expr:
            leaves: Leaves = {
                tensor: partial(part, time, number)
                for time, tensors in ((step, self.state), (step + 1, self.following))
                for number, tensor in enumerate(tensors)
            }
            if find(element := self._inlined(row[index], leaves, step), Reduction):
                raise _Mismatch("what it stacks is not an elementwise function of its state")
            return element

        last = (Map(whole.dtype, x.shape, part(self.steps, k, x.axes)) for k, x in enumerate(self.state))
        return [*last, *(tabulate(row.dtype, (self.steps, *row.shape), partial(stacked, row)) for row in self.rows)]

    def _recurrence(self) -> Recurrence:
        shape = self.state[0].shape
        if any(each.dtype is not DType.float32 or each.shape != shape for each in self.state):
            raise _Mismatch("its state is not float32, or has parts of several shapes")
        step, whole = Axis(self.steps, "step"), (self.steps + 1, len(self.state), *shape)
        point = axes_of(whole)[2:]
        leaves: Leaves = {x: partial(Earlier, DType.float32, number) for number, x in enumerate(self.state)}
        first = tuple(each[point] for each in _tensors(self.loop.arguments[: len(self.state)]))
        following = tuple(self._inlined(each[point], leaves, step) for each in self.following)
        return Recurrence(DType.float32, whole, step, first, following)

    def _inlined(self, element: Expr, leaves: Leaves, step: Dim) -> Expr:
        @cache
        def resolve(load: Term) -> Term:
            if not isinstance(load, Load):
                return load
            tensor, index = load.tensor, load.index
            if tensor in leaves and not load.mask:
                return leaves[tensor](index)
            if isinstance(tensor, Map) and tensor in self.varying:
                return transform(masked(at(tensor.body, tensor.axes, index), load.mask), resolve)
            if isinstance(tensor, MatMul) and tensor in self.varying and not load.mask:
                depth = Axis(tensor.left.shape[-1], "depth")
                factors = tensor.left[(*index[:-1], depth)], tensor.right[(*index[:-2], depth, index[-1])]
                body = Apply(load.dtype, Op.MULTIPLY, transform(factors, resolve))
                return Reduction(load.dtype, Op.ADD, (depth,), body)
            if tensor in self.varying:
                raise _Mismatch(f"its body has a {type(tensor).__name__} that cannot be inlined")
            return load

        return substitute(transform(element, resolve), {self.counter: step})


def _require_tileable(whole: Recurrence, hardware: Hardware) -> None:
    sums, point = find(whole.following, Reduction), whole.axes[2:]
    factors = [each.body.operands for each in sums if isinstance(each.body, Apply)]
    if not 0 < len(factors) == len(sums) <= MAX_RECURRENCE_GATES or len({left for left, _ in factors}) != 1:
        raise _Mismatch("its products do not share one left operand")
    left, (depth,), column = factors[0][0], sums[0].axes, point[-1]
    is_own = all(each is left or each.index == point for each in find(whole.following, Earlier))
    is_plain = all(isinstance(w, Load) and not w.mask and whole.step not in free_axes(w) for _, w in factors)
    if not (isinstance(left, Earlier) and left.index == (*point[:-1], depth) and is_own and is_plain):
        raise _Mismatch("it mixes the state's elements other than by multiplying them by weights")
    if not (isinstance(column, Axis) and isinstance(column.extent, int)):
        raise _Mismatch("the width of its state is not known")
    weighted = loops([i for _, weight in factors for load in find(weight, Load) for i in load.index])
    rows = volume([axis for axis in loops(point[:-1]) if axis not in weighted])
    if not hardware.tiles_cells and bounds(rows)[1] > hardware.untiled_cell_rows:
        raise _Mismatch("it may have so many rows that a tiled product at each step is faster")
    if len(whole.operands) >= hardware.max_buffers:
        raise _Mismatch("the kernel would take too many buffers")


def _tensors(values: tuple[Value | None, ...]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor) and value.dtype.is_numeric]
    if len(tensors) < len(values):
        raise _Mismatch("it has values that stay on the host")
    return tensors
