import numpy as np
import pytest

from ostinato._dtypes import DType
from ostinato._ir import elementary
from ostinato._ir.operators import Op, compute
from ostinato._ir.scalar import Apply, Const, Expr
from ostinato._symbolic.term import walk

SPECIAL = [0, 1e-45, 1e-39, 1e-20, 0.5, 1, 2, 3, 2.5, 88.7, 88.8, 103, 65504, 65519, 65520, 1e30, 3e38, np.inf, np.nan]


class Given(Expr):
    position: int


def evaluate(function, *arrays):
    values = {Given(DType.of(array), position): array for position, array in enumerate(arrays)}
    result = function(*values)
    for term in walk(result):
        if isinstance(term, Const):
            values[term] = term.array
        elif isinstance(term, Apply):
            values[term] = compute(term.op, term.dtype, *(values[operand] for operand in term.operands))
    return values[result]


def signed(values):
    return np.concatenate([np.float32(values), -np.float32(values)])


def samples():
    return signed([*SPECIAL, *np.linspace(0, 110, 5000), *np.geomspace(1e-44, 3e38, 5000)])


def exactly(op, *arrays):
    with np.errstate(over="ignore"):
        return compute(op, DType.float64, *(array.astype(np.float64) for array in arrays)).astype(np.float32)


@pytest.mark.parametrize("op", [Op.EXP, Op.LOG, Op.TANH, Op.ERF, Op.SIN, Op.COS])
def test_a_function_is_right_to_a_few_units_in_the_last_place(op):
    x = samples()
    found = evaluate(lambda x: elementary.expand(Expr.apply(op, x), [op]), x)
    np.testing.assert_allclose(found, exactly(op, x), rtol=5e-7, atol=4e-9 if op in (Op.SIN, Op.COS) else 2e-45)


def test_the_weights_of_a_softmax_end_at_zero():
    x = -abs(samples())
    found = evaluate(elementary.softmax_weight, x)
    np.testing.assert_allclose(found, exactly(Op.EXP, x), rtol=5e-7, atol=2e-38)
    assert not found[x < -88].any()


def test_the_quickest_exp_is_right_where_its_result_is_normal():
    x = np.clip(samples(), -88, 89)
    found, is_finite = evaluate(elementary.normal_exp, x), ~(x > 88.3)
    np.testing.assert_allclose(found[is_finite], exactly(Op.EXP, x[is_finite]), rtol=5e-7, atol=2e-38)
    assert not found[x == -88].any()
    assert np.isposinf(found[x == 89]).all()


def test_power_follows_c():
    x, y = (grid.ravel() for grid in np.meshgrid(signed([*SPECIAL, 0.3, 0.99, 1.5, 7]), signed([*SPECIAL, 0.75, 9])))
    np.testing.assert_allclose(evaluate(elementary.power, x, y), exactly(Op.POWER, x, y), rtol=4e-6, atol=2e-45)


@pytest.mark.parametrize("op", [Op.ROUND_FLOAT16, Op.ROUND_BFLOAT16])
def test_rounding_to_half_precision_is_exact(op):
    x = np.concatenate([samples(), np.arange(2040, 2060, dtype=np.float32), np.arange(250, 270, dtype=np.float32)])
    np.testing.assert_array_equal(evaluate(elementary.EXPANSIONS[op], x), compute(op, DType.float32, x))


def test_every_float16_is_decoded_and_encoded():
    bits = np.arange(1 << 16, dtype=np.uint32)
    values = bits.astype(np.uint16).view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(evaluate(elementary.from_float16_bits, bits), values)
    encoded = evaluate(elementary.float16_bits, values)
    np.testing.assert_array_equal(encoded[~np.isnan(values)], bits[~np.isnan(values)])
    assert np.isnan(encoded.astype(np.uint16).view(np.float16)[np.isnan(values)]).all()
