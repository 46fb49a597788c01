import numpy as np
import pytest

from ostinato._codegen.vector.outliers import Outliers
from ostinato._dtypes import DType
from ostinato._ir.kernel import Contraction
from ostinato._ir.loops import simplify_loops
from ostinato._ir.scalar import Accumulator, inside_of
from ostinato._plan.plan import steps as plan_steps
from ostinato._symbolic.dim import Axis
from tests.codegen.harness import check, compare, random_arrays, steps
from tests.codegen.kernels import FLOAT, HALF, Buffers, image_convolution, n, read
from tests.support import agree, build, normal

# The maps of squares of 4 cancel terms that are some tens of times the result.
TOLERANCE = 1e-5


def signal_convolution(length, taps, border, dilation=1, channels=64):
    """Of two signals, with a residual."""
    make, b, k, r, c = Buffers(), Axis(2, "b"), Axis(72, "k"), Axis(taps, "r"), Axis(channels, "c")
    x = Axis(length + 2 * border - (taps - 1) * dilation, "x")
    place = x + r * dilation - border
    pixel = read(
        make.new(FLOAT, 2 * length * channels), (b * length + place) * channels + c, inside_of([place], [length])
    )
    weights = make.dense(FLOAT, r, c, k, constant=True)
    store = make.store(Accumulator(FLOAT) + make.dense(FLOAT, b, x, k), b, x, k)
    return simplify_loops(Contraction((store,), (), (b, x), (k,), (r, c), pixel, weights))


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        (image_convolution(9, n, 32, 40), [0, 1, 4, 14]),
        (image_convolution(n + 2, 13, 40, 32, border=0, types=(HALF, HALF)), [1, 6]),
        (image_convolution(3, n, 48, 36, border=2), [1, 7]),
        (image_convolution(5, 5, 32, 32), [0]),
        (simplify_loops(image_convolution(14, 15, 32, 32, border=0)), [0]),
        (image_convolution(15, n + 2, 32, 32, dilation=2), [1, 14]),
        (signal_convolution(n, 5, 2), [0, 1, 22]),
        (signal_convolution(n, 7, 9, dilation=3), [0, 2, 50]),
        (signal_convolution(n + 10, 11, 0), [1, 21]),
        (signal_convolution(71, 6, 0, dilation=2), [0]),
        (signal_convolution(259, 3, 1), [0]),
        (signal_convolution(n + 257, 3, 3, dilation=3), [0, 5]),
        (signal_convolution(n + 257, 7, 6, dilation=2, channels=32), [0, 3]),
    ],
)
def test_a_convolution_in_stages_agrees_with_the_oracle(host, kernel, sizes):
    names = [variants[0].program.name for variants in steps(kernel, host.description.target)]
    assert len([name for name in names if "widen" not in name]) == 4
    for host.is_low in (False, True):
        for size in sizes:
            check(host, kernel, size, TOLERANCE)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e9, -3e37, 2000])
@pytest.mark.parametrize(
    ("kernel", "size"), [(image_convolution(9, n, 32, 40), 14), (image_convolution(7, 7, 32, 32, border=0), 0)]
)
def test_an_outlier_stays_within_its_windows(host, kernel, size, outlier):
    image = random_arrays(kernel, size)[kernel.left.buffer]
    image[[0, -1, *range(7, len(image), 1571)]] = outlier
    for host.is_low in (False, True):
        ((got, expected),) = compare(host, kernel, size, [image])
        np.testing.assert_allclose(got, expected, 1e-4, 2e-3)


@pytest.mark.parametrize("outlier", [np.nan, -np.inf, 1e9])
@pytest.mark.parametrize(("taps", "dilation"), [(3, 2), (5, 1), (7, 3), (9, 1)])
def test_an_outlier_in_a_signal_stays_within_its_windows(host, taps, dilation, outlier):
    """Where all of a run's windows have it, the error is in proportion to it, and so to the pixel's largest output."""
    kernel = signal_convolution(n + 256 * (taps == 3), taps, 3 * dilation, dilation)
    signal = random_arrays(kernel, 200)[kernel.left.buffer]
    signal[[0, -1, *range(7, len(signal), 41 * 64 + 1)]] = outlier
    ((got, expected),) = compare(host, kernel, 200, [signal])
    scale = np.nan_to_num(abs(expected.reshape(-1, 72)).max(1), nan=1, posinf=1).repeat(72)
    np.testing.assert_allclose(got / scale, expected / scale, 0, 2e-5)


def test_ordinary_data_is_never_computed_directly(host, monkeypatch):
    """With the plain weights spoilt, a square that was computed from them would show."""
    monkeypatch.setattr(Outliers, "pack", lambda self, flat, pack=Outliers.pack: pack(self, flat) * np.nan)
    kernel = image_convolution(17, 18, 32, 32)
    image = random_arrays(kernel, 0)[kernel.left.buffer].clip(0) ** 2
    ((got, _),) = compare(host, kernel, 0, [image])
    assert np.isfinite(got).all()


@pytest.mark.parametrize(
    "kernel",
    [
        image_convolution(20, 20, 8, 64),
        image_convolution(20, 20, 32, 32, border=9, dilation=9),
        signal_convolution(n, 7, 3, channels=16),
        image_convolution(20, 20, 32, 32, types=(DType.float64, DType.float64)),
        image_convolution(1, 200, 32, 32, types=(FLOAT, FLOAT)),
    ],
    ids=["few channels", "tiny phases", "narrow signal", "float64", "one row"],
)
def test_other_convolutions_stay_direct(host, kernel):
    assert len(steps(kernel, host.description.target)) == 1


def test_convolutions_that_differ_in_their_epilogues_share_the_first_two_stages():
    model = build(
        """g (float[1, 32, 20, 20] x) => (float[1, 32, 20, 20] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, u)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, v)  d = Tanh(c)
            e = Conv<pads = [1, 1, 1, 1]>(d, w)  f = Sigmoid(e)  y = Conv(f, last) }""",
        **{name: normal(32, 32, 3, 3, seed=seed) / 17 for seed, name in enumerate("uvw")},
        last=normal(32, 32, 1, 1),
    )
    (plan,) = agree(model, {"x": normal(1, 32, 20, 20)})._runtime.compiled_model.plans
    tanh, sigmoid = (
        [step.variants[0].program for step in plan_steps(plan) if name in step.name] for name in ("tanh", "sigmoid")
    )
    assert [a == b for a, b in zip(tanh, sigmoid, strict=True)] == [True, True, False, False]
