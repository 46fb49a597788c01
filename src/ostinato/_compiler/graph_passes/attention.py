"""Recognises attention: a product, a function of its elements, a softmax, and another product.

It matches on expressions, after the maps between the two products have been inlined. So it does not matter how an
exporter spread the scale, the mask, the casts and the reshapes over nodes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from ostinato._codegen.backend import Hardware
from ostinato._compiler.analysis.key_range import key_range
from ostinato._compiler.context import Context
from ostinato._dtypes import DType
from ostinato._heuristics import MAX_ATTENTION_MAPS, MAX_STORED_SCORES
from ostinato._ir.arithmetic import equal
from ostinato._ir.graph import Graph, Provenance
from ostinato._ir.operators import Op, ZeroedRows
from ostinato._ir.primitives import Attention, MatMul
from ostinato._ir.scalar import FALSE, TRUE, Accumulator, Apply, Const, Expr, Holds, masked
from ostinato._ir.tensor import Load, Map, Reduce, Tensor, Value, tabulate
from ostinato._symbolic.dim import Axis, Dim, Shape, bounds
from ostinato._symbolic.index import at, axes_of, loops
from ostinato._symbolic.term import Term, find, postorder, substitute, transform

_TYPES = (DType.float32, DType.float16, DType.bfloat16)


def match_attention(graph: Graph, context: Context) -> Graph:
    reasons: dict[Value, tuple[Value, str]] = {}

    def matched(value: Value, original: Value) -> Value:
        if not isinstance(value, MatMul) or value.right.is_constant:
            return value
        found = _attention(value, context.hardware)
        if isinstance(found, Attention):
            return found
        # A weight that is broadcast over a batch is no constant, but nobody expects attention of it.
        if not (isinstance(value.right, Map) and all(operand.is_constant for operand in value.right.operands)):
            reasons[value] = original, found
        return value

    rewritten = graph.rewritten(matched)
    # The first product of an attention does not match either, but the rewrite has removed it.
    for original, reason in (reasons[value] for value in rewritten.values if value in reasons):
        context.missed("attention", graph.provenance.get(original, Provenance()).origins, reason)
    return rewritten


def _attention(value: MatMul, hardware: Hardware) -> Attention | str:
    """The attention that ends in this product, or why there is none."""
    if value.dtype not in _TYPES:
        return f"it computes in {value.dtype}"
    weights, reasons = value.left, []
    *_, row, key = index = weights.axes
    for between in _paths_to_products(weights) if isinstance(key, Axis) else ():
        assert isinstance(key, Axis)
        softmax, zeroed = _without_nan_guard(between.spell_out(weights[index]), key, between)
        softmax, sink = _without_sink(softmax, weights.axes[:-2])
        if (logits := _softmax_argument(softmax, key, between)) is None:
            continue
        for load in find(logits, Load):
            if load.tensor is between.product and _is_product_for(load, row, key):
                return _joined(value, load, between.product, logits, zeroed, sink, hardware)
        reasons.append("the logits do not come from a product of the same queries and keys")
    return next(iter(reasons), "its left operand is not a softmax of a product, along the axis that it sums over")


def _joined(
    value: MatMul, load: Load, product: MatMul, logits: Expr, zeroed: ZeroedRows, sink: Expr | None, hardware: Hardware
) -> Attention | str:
    """`logits` has the element of the first product as `load`."""
    weights, outer, depth = value.left, load.index[:-2], product.left.shape[-1]
    if not all(isinstance(width, int) and width > 0 for width in (depth, value.shape[-1])):
        return "queries, keys and values need fixed widths"
    if bounds(value.shape[-1])[1] > hardware.attention_width and bounds(weights.size)[1] <= MAX_STORED_SCORES:
        return "its values are so wide, and its scores so few, that storing those is cheaper"
    query, first = _unscaled(_rebatched(product.left, outer, (*weights.shape[:-1], depth)))
    keys, second = _unscaled(_rebatched(product.right, outer, (*weights.shape[:-2], depth, weights.shape[-1])))
    score = substitute(logits, {load: Accumulator(DType.float32) * (first * second)})
    values, length = _untruncated(value.right)
    operands = query, keys, values
    for query, keys, values in map(_unwidened, operands), operands:
        if query.dtype is keys.dtype is values.dtype in _TYPES:
            return _skipping(
                Attention(value.dtype, value.shape, query, keys, values, score, zeroed, length, None, sink),
                weights.axes,
                hardware,
            )
    return "queries, keys and values need one type"


def _skipping(plain: Attention, axes: Shape, hardware: Hardware) -> Attention | str:
    """With its range of keys, if there are bindings for what that reads. The result and the fault word take two."""
    ranged = replace(plain, key_range=key_range(plain.score, axes))
    fitting = (each for each in (ranged, plain) if len(each.operands) + 2 <= hardware.max_bindings)
    return next(fitting, "its scores read more tensors than a kernel can take")


class _Between:
    """Spells out the maps that stand on one product. Others stay values of their own, whatever they stand on."""

    def __init__(self, product: MatMul, values: set[Value]) -> None:
        self.product, self._values = product, values
        self._spelled: dict[Load, Expr] = {}

    def spell_out(self, value: Expr) -> Expr:
        def resolve(load: Term) -> Term:
            if not (isinstance(load, Load) and isinstance(load.tensor, Map) and load.tensor in self._values):
                return load
            if load not in self._spelled:
                body = at(load.tensor.body, load.tensor.axes, load.index)
                self._spelled[load] = masked(self.spell_out(body), load.mask)
            return self._spelled[load]

        return transform(value, resolve, Load)

    def row_of(self, load: Load, key: Axis) -> tuple[Op, Expr] | None:
        """If this is a reduction over the keys, its operator and its term for `key`."""
        reduction = load.tensor
        if not isinstance(reduction, Reduce) or load.mask or key in loops(load.index):
            return None
        window = loops(reduction.window)
        if [axis.extent for axis in window] != [key.extent]:
            return None
        return reduction.op, self.spell_out(at(reduction.body, (*reduction.axes, *window), (*load.index, key)))


def _paths_to_products(weights: Tensor) -> Iterator[_Between]:
    """For each product that could give the logits, nearest first. A bias may stand on others."""
    near: dict[Value, None] = {}
    level: list[Value] = [weights]
    for _ in range(MAX_ATTENTION_MAPS):
        near |= dict.fromkeys(level)
        operands = (operand for value in level if isinstance(value, Map | Reduce) for operand in value.operands)
        level = [operand for operand in dict.fromkeys(operands) if operand not in near]

    def inputs(value: Value) -> list[Value]:
        return [operand for operand in value.operands if operand in near] if isinstance(value, Map | Reduce) else []

    # A softmax subtracts a maximum. Without this test, a whole residual stream would be spelled out for each product.
    peaks = [value for value in near if isinstance(value, Reduce) and value.op is Op.MAX]
    if not peaks:
        return
    order: list[Value] = postorder([weights], inputs)
    for product in near:
        if isinstance(product, MatMul) and product.dtype in _TYPES:
            above: set[Value] = {product}
            for value in order:
                if not above.isdisjoint(inputs(value)):
                    above.add(value)
            if not above.isdisjoint(peaks):
                yield _Between(product, above)


def _unrounded(value: Expr) -> Expr:
    while isinstance(value, Apply) and value.op in (Op.ROUND_FLOAT16, Op.ROUND_BFLOAT16):
        value = value.operands[0]
    return value


def _without_nan_guard(weights: Expr, key: Axis, between: _Between) -> tuple[Expr, ZeroedRows]:
    match _unrounded(weights):
        case Apply(_, Op.SELECT, (Apply(_, Op.NOT_EQUAL, (a, b)), Const(value=0), kept)) if a is b is kept:
            return _unrounded(kept), ZeroedRows.NAN
        case Apply(_, Op.SELECT, (Apply(_, Op.EQUAL, (peak, Const() as least)), Const(value=0), kept)):
            match kept:
                case Apply(_, Op.DIVIDE, (Apply(_, Op.EXP, (Apply(_, Op.SUBTRACT, (_, shift)),)), _)):
                    if shift is peak and least.value == -math.inf:
                        return kept, ZeroedRows.MASKED
        case Apply(_, Op.SELECT, (condition, Const(value=0), kept)):
            logits = _softmax_argument(_unrounded(kept), key, between)
            if logits is not None and _tells_all_hidden(condition, logits, key, between):
                return _unrounded(kept), ZeroedRows.MASKED
    return _unrounded(weights), ZeroedRows.NONE


def _tells_all_hidden(condition: Expr, logits: Expr, key: Axis, between: _Between) -> bool:
    """Whether a condition is `all(logits == -inf)`, through whatever casts and negations an exporter needs for that."""
    loads = find(condition, Load)
    if len(loads) != 1 or (row := between.row_of(loads[0], key)) is None or row[0] not in (Op.MIN, Op.MAX):
        return False
    hidden, seen = (substitute(row[1], {equal(logits, -math.inf): each}) for each in (TRUE, FALSE))
    outcomes = [substitute(condition, {loads[0]: each}) for each in (hidden, seen, Expr.apply(row[0], hidden, seen))]
    return outcomes == [TRUE, FALSE, FALSE]


def _without_sink(weights: Expr, batch: Shape) -> tuple[Expr, Expr | None]:
    """Takes from a softmax's divisor the power of one more logit, which is the same for all of a head's queries."""
    match weights:
        case Apply(
            _,
            Op.DIVIDE,
            (
                Apply(_, Op.EXP, (Apply(_, Op.SUBTRACT, (_, peak)),)) as power,
                Apply(_, Op.ADD, (total, Apply(_, Op.EXP, (Apply(_, Op.SUBTRACT, (sink, shift)),)))),
            ),
        ) if shift is peak and set(find(sink, Axis)) <= set(batch):
            return power / total, sink
    return weights, None


def _softmax_argument(weights: Expr, key: Axis, between: _Between) -> Expr | None:
    match weights:
        case Apply(
            _,
            Op.DIVIDE,
            (Apply(_, Op.EXP, (Apply(_, Op.SUBTRACT, (logits, Load() as peak)),)) as power, Load() as total),
        ):
            if between.row_of(peak, key) == (Op.MAX, logits) and between.row_of(total, key) == (Op.ADD, power):
                return logits
    return None


def _is_product_for(load: Load, row: Dim, key: Dim) -> bool:
    return not load.mask and load.index[-2:] == (row, key) and not {row, key} & set(loops(load.index[:-2]))


def _unscaled(operand: Tensor) -> tuple[Tensor, float]:
    """Hoists a constant factor out of an operand. Otherwise each run would store a scaled copy of the key cache."""
    match _element(operand):
        case Apply(_, Op.MULTIPLY, (Load() as plain, Const() as factor) | (Const() as factor, Load() as plain)):
            if plain.tensor.dtype is operand.dtype:
                return tabulate(operand.dtype, operand.shape, lambda *_: plain), factor.value
    return operand, 1.0


def _untruncated(values: Tensor) -> tuple[Tensor, Dim | None]:
    """Removes the select that zeroes a cache's unused rows, which saves a copy, and returns the number in use."""
    match _element(values):
        case Apply(_, Op.SELECT, (Holds(mask=(condition,)), Load() as plain, Const(value=0))):
            length = condition + values.axes[-2] + 1
            if plain.tensor.dtype is values.dtype and not set(loops([length])) & set(values.axes[-2:]):
                return tabulate(values.dtype, values.shape, lambda *_: plain), length
    return values, None


def _unwidened(operand: Tensor) -> Tensor:
    """Removes a cast to float32 from an operand, which saves a copy. The kernel widens what it reads."""
    plain = _element(operand)
    if operand.dtype is DType.float32 and isinstance(plain, Load) and plain.tensor.dtype is not DType.float32:
        return tabulate(plain.tensor.dtype, operand.shape, lambda *_: plain)
    return operand


def _element(operand: Tensor) -> Expr:
    """An operand's element, with the first map that is not a view inlined."""
    element = operand[operand.axes]
    if isinstance(element, Load) and isinstance(element.tensor, Map):
        return at(element.tensor.body, element.tensor.axes, element.index)
    return element


def _rebatched(operand: Tensor, outer: Shape, shape: Shape) -> Tensor:
    """An operand of the first product, with the second's batch axes. `outer` is its batch index in those."""
    batch = axes_of(shape)[:-2]
    return tabulate(operand.dtype, shape, lambda *index: operand[(*at(outer, batch, index[:-2]), *index[-2:])])
