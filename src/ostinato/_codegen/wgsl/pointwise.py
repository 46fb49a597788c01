"""Pointwise, Serial and Fixpoint kernels: a thread for each point, or for each four consecutive points."""

from __future__ import annotations

import math

from ostinato._codegen.wgsl.printer import Printer, Variable
from ostinato._codegen.wgsl.shader import ShaderBody, entry_point
from ostinato._codegen.wgsl.vectorization import LANES, is_multiple_of_4, local
from ostinato._dtypes import DType
from ostinato._ir.kernel import NEXT_SUM, Axes, Fixpoint, NextSum, Pointwise, Serial, Store
from ostinato._ir.scalar import Accumulator
from ostinato._symbolic.dim import Axis, Dim, ceil_divide, known_factor, less_than
from ostinato._symbolic.index import point_at, volume
from ostinato._symbolic.term import find, substitute, walk

_THREADS = 128
# A longer kernel is compute-bound, and four copies of it would only be slower to compile.
_LONGEST_VECTORIZED = 300


def width_for(stores: tuple[Store, ...], count: Dim) -> int:
    """How many of `count` neighbouring elements a thread takes at once."""
    return 4 if is_multiple_of_4(count) and len(walk(stores)) <= _LONGEST_VECTORIZED else 1


def pointwise(kernel: Pointwise | Serial) -> ShaderBody:
    if isinstance(kernel, Pointwise) and (across := _square_axis(kernel)) is not None:
        return _squares(kernel, across)
    is_serial = isinstance(kernel, Serial)
    width = 1 if is_serial else width_for(kernel.stores, volume(kernel.axes))
    count = volume(kernel.axes) // width
    code, groups = Printer(), ceil_divide(count, _THREADS)
    with entry_point(code, _THREADS, groups):
        code.line(f"let item = {_THREADS} * group + thread;")
        code.line(f"if (item >= {code.index(count)}) {{ return; }}")
        points = [point_at(width * local(count, "item") + lane, kernel.axes) for lane in range(width)]
        with code.loops(kernel.steps if isinstance(kernel, Serial) else ()) as step:
            code.store(*(substitute(kernel.stores, each | step) for each in points))
    return ShaderBody.of(code, groups)


def _square_axis(kernel: Pointwise) -> Axis | None:
    across = kernel.transposed_axis
    if across is None or len(walk(kernel.stores)) > _LONGEST_VECTORIZED // 4:
        return None
    return across if is_multiple_of_4(across.extent) and is_multiple_of_4(kernel.axes[-1].extent) else None


def _squares(kernel: Pointwise, across: Axis) -> ShaderBody:
    """A thread transposes 4 by 4 points, so that it both reads and writes vec4s.

    Its neighbours take the next few squares along `across` first, and so use the rest of the lines that it reads.
    """
    last, depth = kernel.axes[-1], math.gcd(known_factor(across.extent) // 4, 4)
    outer, inner = Axis(across.extent // (4 * depth), "outer"), Axis(depth, "inner")
    column = Axis(last.extent // 4, "column")
    axes = (*(outer if axis is across else axis for axis in kernel.axes[:-1]), column, inner)
    code, count = Printer(), volume(axes)
    with entry_point(code, _THREADS, groups := ceil_divide(count, _THREADS)):
        code.line(f"let item = {_THREADS} * group + thread;")
        code.line(f"if (item >= {code.index(count)}) {{ return; }}")
        place = point_at(local(count, "item"), axes)
        for row in range(4):
            lanes = ({across: 4 * (outer * depth + inner) + row, last: 4 * column + lane} for lane in range(4))
            code.store(*(substitute(substitute(kernel.stores, lane), place) for lane in lanes))
    return ShaderBody.of(code, groups)


def fixpoint(kernel: Fixpoint) -> ShaderBody:
    count = volume(kernel.axes)
    code, groups = Printer(), ceil_divide(count, _THREADS)
    with entry_point(code, _THREADS, groups):
        code.line(f"let item = {_THREADS} * group + thread;")
        code.line(f"if (item >= {code.index(count)}) {{ return; }}")
        place = point_at(local(count, "item"), kernel.axes)
        variables = [Variable(each.dtype, code.fresh("carried")) for each in kernel.start]
        for variable, value in zip(variables, code.values(substitute(kernel.start, place))):
            code.line(f"var {variable.name} = {value};")
        with code.loop("iteration", kernel.limit):
            # A step may give one of the variables as it is, which an earlier assignment must not change.
            copies = [Variable(each.dtype, code.let(f"({each.name})")) for each in variables]
            unsettled, *step = substitute((kernel.unsettled, *kernel.step), place | dict(zip(kernel.carried, copies)))
            code.line(f"if (!{code.value(unsettled)}) {{ break; }}")
            for variable, value in zip(variables, code.values(step)):
                code.line(f"{variable.name} = {value};")
        code.store(substitute(kernel.stores, place | dict(zip(kernel.carried, variables))))
    return ShaderBody.of(code, groups)


def store_sums(code: Printer, stores: tuple[Store, ...], columns: Axes, dtype: DType) -> None:
    """Makes the stores for the columns of vec4 number `vec4_index`, whose Accumulators are in the vector `sums`."""
    count = volume(columns)
    vec4 = local(ceil_divide(count, 4), "vec4_index")

    def at(column: Dim, *names: str) -> tuple[Store, ...]:
        sums = {each: Variable(dtype, name) for each, name in zip((Accumulator(dtype), NEXT_SUM), names)}
        return substitute(stores, point_at(column, columns) | sums)

    if find(stores, NextSum):
        code.store(at(4 * vec4, "sums.x", "sums.y"))
        with code.only_if((less_than(4 * vec4 + 2, count),)):
            code.store(at(4 * vec4 + 2, "sums.z", "sums.w"))
        return
    if width_for(stores, count) == 4:
        code.store(*(at(4 * vec4 + lane, f"sums.{name}") for lane, name in enumerate(LANES)))
        return
    with code.loop("lane", 4) as lane, code.only_if((less_than(4 * vec4 + lane, count),)):
        code.store(at(code.declare("column", 4 * vec4 + lane, count), "sums[lane]"))
