"""To and from linear quantisation."""

from __future__ import annotations

from ostinato._compiler.ops.common import along, element_type, positive, replaced, require_shape, widened
from ostinato._compiler.ops.encodings import converted, decoded, integer_range, is_narrow_float
from ostinato._compiler.ops.registry import lowers
from ostinato._compiler.ops.slicing import narrowed
from ostinato._dtypes import DType
from ostinato._errors import InvalidGraph
from ostinato._ir.arithmetic import equal, greater, lesser, round_even, where
from ostinato._ir.operators import Op
from ostinato._ir.scalar import Expr, holds
from ostinato._ir.tensor import Tensor, contents_of, elementwise, reduce_over
from ostinato._symbolic.constraints import decide_same
from ostinato._symbolic.dim import Shape, ceil_divide


@lowers("QuantizeLinear")
@lowers("QuantizeLinear", domain="com.microsoft")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype or DType.uint8.value) if zero is None else zero.dtype
    if output_dtype not in (0, dtype.value):
        raise InvalidGraph(f"output_dtype is {element_type(output_dtype)}, but the zero point is {dtype}")
    exact = x.dtype if x.dtype is scale.dtype and x.dtype.is_float else DType.float32
    exact = element_type(precision) if precision else exact
    steps = widened((x.astype(exact) / spread(scale, x, axis, block_size, "the scale").astype(exact)).astype(exact))
    steps = round_even(steps) if dtype.is_integer else steps
    if zero is not None:
        steps += spread(zero, x, axis, block_size, "the zero point").astype(steps.dtype)
    return converted(saturated(steps, dtype) if dtype.is_integer else steps, dtype, bool(saturate))


@lowers("DequantizeLinear")
@lowers("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else decoded(scale).dtype
    # float16 holds every narrower float, and a product may then take its operand as that.
    steps = widened(decoded(x).stored_as(DType.float16) if is_narrow_float(x.dtype) else decoded(x))
    if zero is not None and not (x.dtype.is_float and _is_zero(zero)):
        steps -= spread(zero, x, axis, block_size, "the zero point").astype(steps.dtype)
    factor = spread(scale, x, axis, block_size, "the scale")
    return (steps.astype(dtype.compute) * factor.astype(dtype.compute)).stored_as(dtype)


@lowers("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    extremes = _extremes(x)
    scale, zero = scale_and_zero(*(narrowed(extremes, 0, side, 1).reshape(()) for side in range(2)))
    return quantize(x, scale, zero), scale, zero


def scale_and_zero(above: Tensor, below: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point that map the range from `-below` to `above`, extended to 0, onto uint8."""
    above, below = greater(above, 0), greater(below, 0)
    scale = where(equal(above + below, 0), 1, (above + below) / 255)
    return scale, saturated(round_even(below / scale), DType.uint8).astype(DType.uint8)


def spread(values: Tensor, x: Tensor, axis: int, block_size: int, name: str) -> Tensor:
    """A scale or a zero point for the whole tensor, for each slice or for each block, to broadcast against `x`."""
    values = decoded(values)
    if values.size == 1 or (values.rank == 1 and not block_size and decide_same(values.size, 1, usually=False)):
        return values.reshape(())
    axis = x.axis(axis)
    if not block_size:
        require_shape(values, [x.shape[axis]], name)
        return values.reshape(replaced([1] * x.rank, axis, x.shape[axis]))
    require_shape(values, replaced(x.shape, axis, ceil_divide(x.shape[axis], positive("block_size", block_size))), name)
    return along(values, axis, x.shape[axis], lambda i: i // block_size)


def saturated(steps: Tensor, dtype: DType) -> Tensor:
    """NaN becomes the least value."""
    low, high = integer_range(dtype)
    return elementwise(steps.dtype, lambda x: lesser(where(x > low, x, low), high), steps)


def _is_zero(x: Tensor) -> bool:
    contents = contents_of(x)
    return contents is not None and not any(contents.tobytes())


def _extremes(x: Tensor) -> Tensor:
    """The maximum of `x` and that of `-x`. It reduces each row first, so that many threads can share the work."""
    x = x if x.rank else x.broadcast_to([1])

    def signed(index: Shape, column: Shape) -> Expr:
        element = x[(*index[1:], *column)]
        return where(holds([-index[0]]), element, -element)

    rows = reduce_over(Op.MAX, x.dtype.compute, (2, *x.shape[:-1]), x.shape[-1:], signed)
    return rows.max(range(1, rows.rank)).reshape([2])
