"""The LSTM that onnxruntime's dynamic quantiser writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ostinato._compiler.ops.common import moved_axis, shape_of
from ostinato._compiler.ops.microsoft import lowers
from ostinato._compiler.ops.quantization import quantize_dynamically, saturated, scale_and_zero
from ostinato._compiler.ops.recurrent import Activation, Layer, lstm_over
from ostinato._compiler.ops.scope import Scope
from ostinato._dataclasses import dataclass
from ostinato._dtypes import DType
from ostinato._ir.arithmetic import round_even, where
from ostinato._ir.scalar import Expr, holds, position, scalar
from ostinato._ir.tensor import Tensor, tabulate
from ostinato._symbolic.dim import Dim


@lowers("DynamicQuantizeLSTM")
def quantized_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: int = 0,
    scope: Scope,
    **attributes: Any,
) -> list[Tensor]:
    def weights(codes: Tensor, zero: Tensor, name: str) -> Tensor:
        shape_of(codes, 3, name)
        return moved_axis(_centred(codes, _by_column(zero), x.dtype), 1, 2)

    w, r = weights(w, w_zero, "W"), weights(r, r_zero, "R")
    w_scale, r_scale = _by_column(w_scale), _by_column(r_scale)
    layer = _QuantizedLayer(x, w, r, bias, lengths, gates=4, w_scale=w_scale, r_scale=r_scale, **attributes)
    return lstm_over(layer, scope, initial_h, initial_c, peepholes, input_forget)


@dataclass(kw_only=True)
class _QuantizedLayer(Layer):
    """The input is rounded to 8 bits over its whole range, and each direction's state over its range at each step.

    Operands are floats with their zero points subtracted. Such small integers are exact even in TF32, and a target
    that is faster with bytes finds them again.

    The rows of a batch share a range, so it matters which of their steps coincide. Going backward, each row starts at
    once from its own end. So the sequences are reversed beforehand, and every direction then runs forward.
    """

    w_scale: Tensor
    r_scale: Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ends = self._checked_lengths()
        if self._ends is not None:
            self.x = where(self._times(3) < self._ends.max(0), self.x, 0)
        codes, self._x_scale, zero = quantize_dynamically(self.x)
        self.x = _centred(codes, zero, self.dtype)

    def projected(self) -> Tensor:
        return self._turned(super().projected() * (self._x_scale * self.w_scale))

    def recurrent(self, capture: Activation, h: Tensor) -> Tensor:
        scale, zero = scale_and_zero(h.max((2, 3)), (-h).max((2, 3)))
        codes = saturated(round_even(h / scale) + zero.astype(h.dtype), DType.uint8).astype(DType.uint8)
        return super().recurrent(capture, _centred(codes, zero, h.dtype)) * (scale * capture(self.r_scale))

    def _heard(self, capture: Activation, step: Dim, h: Tensor) -> Tensor:
        """A row that has ended gives zeros, which widen no range."""
        return h if self._ends is None else where(self._is_live(capture(self._ends), step - 1), h, 0)

    def _either_way(self, direction: Dim, step: Dim, element: Callable[[Dim], Expr]) -> Expr:
        return element(step)

    def _results(self, y: Tensor, last: list[Tensor], lengths: Tensor | None) -> list[Tensor]:
        return super()._results(self._turned(y), last, lengths)

    def _turned(self, x: Tensor) -> Tensor:
        """With each row of the backward direction reversed, as far as its length."""

        def element(time: Dim, direction: Dim, row: Dim, column: Dim) -> Expr:
            def at(time: Dim) -> Expr:
                return x[time, direction, row, column]

            if self._ends is None:
                return Layer._either_way(self, direction, time, at)
            end, is_backward = self._ends[row, 0], holds([0 if self.direction == "reverse" else direction - 1])
            now = scalar(time, DType.int32)
            return at(position(where(is_backward & (now < end), end - 1 - now, now), self.steps))

        return x if self.direction == "forward" else tabulate(x.dtype, x.shape, element)


def _centred(codes: Tensor, zero: Tensor, dtype: DType) -> Tensor:
    return (codes.astype(DType.int32) - zero.astype(DType.int32)).astype(dtype)


def _by_column(values: Tensor) -> Tensor:
    """A scale or a zero point for each direction, and perhaps for each column, as [directions, 1, columns]."""
    return values.reshape((values.shape[0], 1, values.shape[1] if values.rank == 2 else 1))
