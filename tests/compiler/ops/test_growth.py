"""Operators whose work must grow no faster than their job. Work is what the profiler counts, never time."""

import numpy as np
import pytest

from ostinato import profiler
from tests.support import agree, assert_close, build, normal, session


def work(opened, feed, metric):
    """A run's total of `flops` or of `bytes`."""

    def total(frame):
        return frame["metrics"].get(metric, 0) + sum(map(total, frame["children"]))

    profile = profiler.start("growth")
    opened.run(None, feed)
    tree = profiler.get(profile)[0]
    profiler.finalize(profile)
    return total(tree)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


STACKING = build(
    """g (float[N] x, float limit) => (float last, float[M, N] y, int64[M] counts, float[M, K] picked) {
        last, y, counts, picked = Loop("", yes, zero) <body = b (int64 i, bool c, float a)
            => (bool more, float n, float[N] row, int64 count, float[K] some) {
            n = Add(a, one)  more = Less(n, limit)  row = Mul(x, n)  count = Identity(i)
            positive = Greater(row, zero)  some = Compress(row, positive) }> }""",
    yes=np.array(True),
    zero=np.float32(0),
    one=np.float32(1),
)


def rounds(count, width=40):
    return {"x": normal(width), "limit": np.array(count, np.float32)}


def test_a_stack_keeps_its_rows_as_its_room_doubles(provider):
    agree(STACKING, rounds(9), rounds(1), rounds(16, 700), rounds(17, 3), rounds(2), provider=provider)


def test_a_loop_that_ends_on_a_value_moves_each_row_a_few_times():
    opened = session(STACKING)
    assert work(opened, rounds(200), "bytes") < 15 * work(opened, rounds(20), "bytes")


def fourier(length, parts, attributes=""):
    return build(f"g (float[B, {length}, {parts}] x) => (float[B, K, 2] y) {{ y = DFT{attributes}(x) }}")


def assert_transforms(opened, x, exact):
    expected = exact(x[..., 0].astype(float) + (1j * x[..., 1] if x.shape[-1] == 2 else 0))
    assert_close(opened.run(None, {"x": x}), [np.stack([expected.real, expected.imag], -1).astype(np.float32)], 5e-6)


@pytest.mark.parametrize(
    ("parts", "attributes", "exact"),
    [(1, "<onesided = 1>", np.fft.rfft), (2, "<inverse = 1>", np.fft.ifft)],
    ids=["real", "inverse"],
)
def test_one_plan_transforms_every_length(provider, parts, attributes, exact):
    opened = session(fourier("N", parts, attributes), provider)
    for batch, length in (1, 7), (3, 1), (2, 2), (0, 5), (1, 3), (1, 4), (2, 64), (2, 65), (1, 1009):
        assert_transforms(opened, normal(batch, length, parts), exact)
    assert len(opened._runtime.compiled_model.plans) == 1


def test_a_transform_of_a_free_length_is_not_quadratic():
    opened = session(fourier("N", 1))
    short, long = (work(opened, {"x": normal(1, length, 1)}, "flops") for length in (250, 4000))
    assert long < 30 * short


@pytest.mark.parametrize("length", [4099, 2 * 2053, 24 * 37])
def test_a_long_transform_with_any_prime_factors_is_not_quadratic(length):
    opened, x = session(fourier(length, 2)), normal(2, length, 2)
    assert_transforms(opened, x, np.fft.fft)
    assert work(opened, {"x": x[:1]}, "flops") < 2 * length**2


POOLS = {
    "average": "RoiAlign<output_height = 3, output_width = 2>(x, boxes, images)",
    "largest": 'RoiAlign<output_height = 3, output_width = 2, mode = "max">(x, boxes, images)',
    "pool": "MaxRoiPool<pooled_shape = [3, 2]>(x, rois)",
}
SMALL = [[i, 2 * i % 50, i + 3 + i % 4, 2 * i % 50 + 4] for i in range(60)]
LARGE = [[0, 0, 89, 59], [5, 7, 80, 9], [30, 2, 31, 55]]


def pooling(name):
    return build(
        f"""g (float[2, 4, 60, 90] x, float[R, 4] boxes, int64[R] images, float[R, 5] rois) => (float[R, 4, 3, 2] y) {{
            y = {POOLS[name]} }}"""
    )


def regions(boxes):
    boxes, images = np.float32(boxes), np.arange(len(boxes)) % 2
    rois = np.column_stack([images, boxes]).astype(np.float32)
    return {"x": normal(2, 4, 60, 90), "boxes": boxes, "images": images, "rois": rois}


@pytest.mark.parametrize("name", POOLS)
def test_regions_of_very_different_sizes(provider, name):
    feeds = map(regions, (SMALL[:30] + LARGE + SMALL[30:], SMALL, LARGE[:1], LARGE[:1] + SMALL + LARGE[:1]))
    agree(pooling(name), *feeds, provider=provider)


@pytest.mark.parametrize("name", ["average", "pool"])
def test_a_large_region_adds_no_work_to_the_small_ones(name):
    opened = session(pooling(name))
    small, large, together = (work(opened, regions(each), "flops") for each in (SMALL, LARGE[:1], SMALL + LARGE[:1]))
    assert together < 4 * (small + large)


def einsum(equation, sizes=None):
    """Its sizes are free unless given."""
    terms, output = equation.split("->")
    shape = lambda term: f"[{', '.join(str(sizes[c]) if sizes else c for c in term)}]" * bool(term)  # noqa: E731
    inputs = {f"x{k}": term for k, term in enumerate(terms.split(","))}
    declared = ", ".join(f"float{shape(term)} {name}" for name, term in inputs.items())
    node = f'y = Einsum<equation = "{equation}">({", ".join(inputs)})'
    return build(f"g ({declared}) => (float{shape(output)} y) {{ {node} }}"), inputs


@pytest.mark.parametrize("is_free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize(
    ("equation", "sizes", "most"),
    [
        ("ij,kl,jk->il", dict.fromkeys("ijkl", 100), 5e6),
        ("ia,ja,jb->ib", {"i": 9000, "j": 9000, "a": 8, "b": 8}, 3e6),
        ("ia,ja,jb->ib", {"i": 8, "j": 8, "a": 9000, "b": 9000}, 3e6),
        ("ab,cd,ef,bc,de,f->a", dict.fromkeys("abcdef", 60), 1e5),
        ("ab,kl,cd,ij,ef,gh,jk,bc,hi,de,fg->al", dict.fromkeys("abcdefghijkl", 9), 2e4),
    ],
)
def test_an_einsum_contracts_in_a_cheap_order(equation, sizes, most, is_free):
    model, inputs = einsum(equation, None if is_free else sizes)
    feed = {name: normal(*map(sizes.get, term), seed=seed) for seed, (name, term) in enumerate(inputs.items())}
    opened = session(model)
    assert_close(opened.run(None, feed), [np.einsum(equation, *feed.values(), optimize=True)])
    assert work(opened, feed, "flops") < most
