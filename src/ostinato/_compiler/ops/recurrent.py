"""RNN, GRU and LSTM. Both directions advance together, as a batch axis of one loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ostinato._compiler.ops import activations as functions
from ostinato._compiler.ops.common import chosen, common_type, counted, one_of, require_shape, shape_of, widened
from ostinato._compiler.ops.loops import Iteration, repeat
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.scope import Scope
from ostinato._compiler.ops.slicing import narrowed
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import clamp, tanh, where
from ostinato._ir.primitives import matmul
from ostinato._ir.scalar import Expr, holds, position, scalar, within
from ostinato._ir.tensor import Tensor, Value, full, tabulate
from ostinato._symbolic.constraints import current, require_same
from ostinato._symbolic.dim import Dim, Symbol

Activation = Callable[[Tensor], Tensor]
# From a way to capture outer tensors, one step's share of the input's projection and the state, to the next state.
Cell = Callable[..., list[Tensor]]


def _affine(x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


def _scaled_tanh(x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * tanh(beta * x)


# Each with the number of parameters that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (functions.relu, 0),
    "tanh": (tanh, 0),
    "sigmoid": (functions.sigmoid, 0),
    "affine": (_affine, 2),
    "leakyrelu": (functions.leaky_relu, 1),
    "thresholdedrelu": (functions.thresholded_relu, 1),
    "scaledtanh": (_scaled_tanh, 2),
    "hardsigmoid": (functions.hard_sigmoid, 2),
    "elu": (functions.elu, 1),
    "softsign": (functions.softsign, 0),
    "softplus": (functions.softplus, 0),
}


@lowers("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    scope: Scope,
    **attributes: Any,
) -> list[Tensor]:
    layer = Layer(x, w, r, bias, lengths, gates=1, **attributes)
    (f,) = layer.functions("Tanh")

    def cell(capture: Activation, projected: Tensor, h: Tensor) -> list[Tensor]:
        return [f(layer.clipped(projected + layer.recurrent(capture, h)))]

    return layer.run(scope, cell, layer.biases.sum(0), initial)


@lowers("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    scope: Scope,
    **attributes: Any,
) -> list[Tensor]:
    layer = Layer(x, w, r, bias, lengths, gates=3, **attributes)
    f, g = layer.functions("Sigmoid", "Tanh")

    def cell(capture: Activation, projected: Tensor, h: Tensor) -> list[Tensor]:
        def heard(state: Tensor, first: int, count: int) -> Tensor:
            weights, offsets = (layer.gates_of(capture(each), first, count) for each in (layer.recurrence, second_bias))
            return matmul(state, weights) + offsets

        recurrent = heard(h, 0, 3 if linear_before_reset else 2)
        update, reset = (f(layer.clipped(layer.gates_of(projected, k) + layer.gates_of(recurrent, k))) for k in (0, 1))
        past = reset * layer.gates_of(recurrent, 2) if linear_before_reset else heard(reset * h, 2, 1)
        return [(1 - update) * g(layer.clipped(layer.gates_of(projected, 2) + past)) + update * h]

    first_bias, second_bias = (narrowed(layer.biases, 0, k, 1) for k in (0, 1))
    return layer.run(scope, cell, first_bias, initial)


@lowers("LSTM")
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    scope: Scope,
    **attributes: Any,
) -> list[Tensor]:
    layer = Layer(x, w, r, bias, lengths, gates=4, **attributes)
    return lstm_over(layer, scope, initial_h, initial_c, peepholes, input_forget)


def lstm_over(
    layer: Layer,
    scope: Scope,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    input_forget: int,
) -> list[Tensor]:
    f, g, squash = layer.functions("Sigmoid", "Tanh", "Tanh")
    if peepholes is not None:
        require_shape(peepholes, (layer.directions, 3 * layer.hidden), "P")
        peepholes = widened(peepholes).reshape((layer.directions, 1, 3 * layer.hidden))

    def cell(capture: Activation, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        sums = projected + layer.recurrent(capture, h)

        def gate(k: int, seen: Tensor) -> Tensor:
            own = layer.gates_of(sums, k)
            return f(layer.clipped(own if peepholes is None else own + layer.gates_of(capture(peepholes), k) * seen))

        kept = 1 - gate(0, c) if input_forget else gate(2, c)
        c = kept * c + gate(0, c) * g(layer.clipped(layer.gates_of(sums, 3)))
        return [gate(1, c) * squash(c), c]

    return layer.run(scope, cell, layer.biases.sum(0), initial_h, initial_c)


@dataclass
class Layer:
    """What the three have in common. A state has parts of [1, directions, batch, hidden], the output first."""

    x: Tensor
    w: Tensor
    r: Tensor
    bias: Tensor | None
    lengths: Tensor | None
    gates: int
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __post_init__(self) -> None:
        self.dtype = common_type(self.x, self.w, self.r, self.bias)
        self.directions = chosen("direction", self.direction, {"forward": 1, "reverse": 1, "bidirectional": 2})
        self.x = self._swapped(self.x, "X")
        self.steps, self.batch, features = self.x.shape
        self.hidden = shape_of(self.r, 3, "R")[2]
        require_same(self.hidden, self.hidden_size or self.hidden, "the last size of R and hidden_size")
        self.width = self.gates * self.hidden
        require_shape(self.w, (self.directions, self.width, features), "W")
        require_shape(self.r, (self.directions, self.width, self.hidden), "R")
        # Half-precision weights stay so, which tells a target that it may round the state to their type.
        self.recurrence = self.r.transpose((0, 2, 1))
        bias = full(self.dtype, (self.directions, 2 * self.width), 0) if self.bias is None else self.bias
        require_shape(bias, (self.directions, 2 * self.width), "B")
        self.biases = widened(bias).reshape((self.directions, 2, 1, self.width)).transpose((1, 0, 2, 3))

    def functions(self, *defaults: str) -> list[Activation]:
        count = len(defaults) * self.directions
        names = counted("activations", (self.activations or defaults * 2)[:count], count)
        supplies = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        found: list[Activation] = []
        for name in names:
            function, takes = chosen("activations", name.lower(), _ACTIVATIONS)
            given = {key: supply.pop(0) for key, supply in list(supplies.items())[:takes] if supply}
            found.append(functools.partial(function, **given))
        return [functools.partial(_by_direction, *pair) for pair in zip(found, found[-len(defaults) :])]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else clamp(x, -self.clip, self.clip)

    def gates_of(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return narrowed(x, x.rank - 1, first * self.hidden, count * self.hidden)

    def projected(self) -> Tensor:
        """The input's share of the gates, as [steps, directions, batch, width]."""
        rows = self.x.reshape((self.steps, 1, *self.x.shape[1:]))
        return matmul(rows, self.w.transpose((0, 2, 1)), self.dtype.compute)

    def recurrent(self, capture: Activation, h: Tensor) -> Tensor:
        """The state's share."""
        return matmul(h, capture(self.recurrence))

    def run(self, scope: Scope, cell: Cell, bias: Tensor, *initial: Tensor | None) -> list[Tensor]:
        """The outputs of all steps, and then each part of the last state."""
        projected = self.projected() + bias
        start, lengths = list(map(self._initial, initial)), self._checked_lengths()

        def step(capture: Activation, counter: Dim, state: Sequence[Tensor]) -> list[Tensor]:
            heard = self._heard(capture, counter, state[0])
            after = cell(capture, self._in_order(capture(projected), 1, lambda _: counter), heard, *state[1:])
            if lengths is not None:
                after = [where(self._is_live(capture(lengths), counter), *pair) for pair in zip(after, state)]
            return [part.broadcast_to(start[0].shape) for part in after]

        def iteration(inner: Scope, counter: Symbol, carried: Sequence[Value]) -> Iteration:
            state = step(inner.capture, counter, _tensors(carried))
            return Iteration(state, [_only(state[0])])

        if self.steps == 1:
            last = step(lambda x: x, 0, start)
            return self._results(last[0], last, lengths)
        *last, outputs = _tensors(repeat(scope, self.steps, start, iteration))
        return self._results(self._in_order(outputs, self.steps, lambda i: i), last, lengths)

    def _heard(self, capture: Activation, step: Dim, h: Tensor) -> Tensor:
        """The output of the step before, as the cell gets it."""
        return h

    def _results(self, y: Tensor, last: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
        if lengths is not None:
            y, last = where(self._times(4) < lengths, y, 0), [where(lengths > 0, part, 0) for part in last]
        parts = (self._swapped(_only(part), "a state") for part in last)
        return [each.stored_as(self.dtype) for each in (y.transpose((2, 0, 1, 3)) if self.layout else y, *parts)]

    def _times(self, rank: int) -> Tensor:
        """The number of each step, to broadcast along the first axis."""
        return tabulate(DType.int32, (self.steps, *[1] * (rank - 1)), lambda time, *_: scalar(time, DType.int32))

    def _either_way(self, direction: Dim, step: Dim, element: Callable[[Dim], Expr]) -> Expr:
        """The element for the time that a direction has reached at a step."""
        is_forward = -1 if self.direction == "reverse" else -direction
        return within([is_forward], element(step), element(self.steps - 1 - step))

    def _in_order(self, x: Tensor, count: Dim, step: Callable[[Dim], Dim]) -> Tensor:
        return tabulate(
            x.dtype, (count, *x.shape[1:]), lambda i, d, n, j: self._either_way(d, step(i), lambda t: x[t, d, n, j])
        )

    def _is_live(self, lengths: Tensor, step: Dim) -> Tensor:
        shape = (self.directions, self.batch, 1)
        return tabulate(DType.bool, shape, lambda d, n, _: self._either_way(d, step, lambda t: lengths[n, 0] > t))

    def _checked_lengths(self) -> Tensor | None:
        if (lengths := self.lengths) is None:
            return None
        require_shape(lengths, [self.batch], "sequence_lens")
        fault = f"{current().subject}: a sequence's length is negative, or exceeds the number of steps"
        return tabulate(
            DType.int32, (self.batch, 1), lambda n, _: scalar(position(lengths[n], self.steps + 1, fault), DType.int32)
        )

    def _initial(self, given: Tensor | None) -> Tensor:
        shape = (self.directions, self.batch, self.hidden)
        state = full(self.dtype, shape, 0) if given is None else self._swapped(given, "an initial state")
        require_shape(state, shape, "an initial state")
        return tabulate(self.dtype.compute, (1, *shape), lambda _, *index: state[index])

    def _swapped(self, x: Tensor, name: str) -> Tensor:
        """Between the node's layout and the one with the batch second."""
        shape_of(x, 3, name)
        return x.transpose((1, 0, 2)) if one_of("layout", self.layout, 0, 1) else x


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _only(part: Tensor) -> Tensor:
    return tabulate(part.dtype, part.shape[1:], lambda *index: part[(0, *index)])


def _by_direction(forward: Activation, backward: Activation, x: Tensor) -> Tensor:
    is_forward = tabulate(DType.bool, (2, 1, 1), lambda direction, *_: holds([-direction]))
    return forward(x) if forward(x) is backward(x) else where(is_forward, forward(x), backward(x))
