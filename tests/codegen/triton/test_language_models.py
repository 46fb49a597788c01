"""The fusions and schedules that a language model relies on give the reference's answers."""

import numpy as np
import pytest

from tests.codegen.triton.test_models import launched
from tests.compiler.test_epilogues import followed_by, rows_at_places
from tests.compiler.test_horizontal import FAMILIES, TYPES, after_normalisation
from tests.support import agree, assert_close, build, normal, session


@pytest.mark.parametrize(
    ("family", "bits", "dtype"),
    [("gated", 0, np.float16), ("gated", 8, np.float16), ("gate kept", 4, np.float32), ("side by side", 4, np.float16)],
)
def test_products_of_one_normalised_row_are_one_kernel(provider, family, bits, dtype):
    model = after_normalisation(*FAMILIES[family], bits, dtype)
    feeds = [{"x": normal(rows, 160, dtype=dtype)} for rows in (1, 0, 19)]
    agree(model, *feeds, provider=provider, tolerance=TYPES[dtype][1])
    assert len(launched(session(model, provider), feeds[0])) == 1


@pytest.mark.parametrize(("name", "bits"), [("rotation by halves", 4), ("rotation of neighbours", 0), ("gate", 0)])
def test_a_paired_epilogue(provider, name, bits):
    agree(followed_by(name, bits), *map(rows_at_places, (1, 19)), provider=provider, tolerance=1e-5)


def test_a_gated_product_whose_depth_is_split(provider):
    model = after_normalisation("gu", "y", "y = Mul(g, u)", 0, np.float16, depth=4096)
    feed = {"x": normal(20, 4096, dtype=np.float16)}
    agree(model, feed, provider=provider, tolerance=3e-3)
    assert len(launched(session(model, provider), feed)) == 3


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_a_stored_mask_is_surveyed_for_the_keys_that_it_leaves_alone(provider, hidden, monkeypatch):
    monkeypatch.setattr("ostinato._compiler.schedule.attention.MIN_SURVEYED_ROWS", 0)
    model = build(
        """g (float[1, 2, 40, 16] q, float[1, 2, 600, 16] k, float[40, 600] mask) => (float[1, 2, 40, 16] y) {
            y = Attention(q, k, k, mask) }""",
        opset=23,
    )
    mask = np.where(np.tri(40, 600, 500, bool), 0, hidden).astype(np.float32)
    mask[17, 130], mask[39, 0] = 3, hidden
    feed = {"q": normal(1, 2, 40, 16), "k": normal(1, 2, 600, 16), "mask": mask}
    agree(model, feed, provider=provider, tolerance=1e-5)
    assert len(launched(session(model, provider), feed)) == 2


@pytest.mark.parametrize("window", [-1, 100])
def test_tiles_before_the_diagonal_take_no_mask(provider, window):
    model = build(
        f"""g (float[1, 70, 80] q, float[1, 70, 80] k, float[1, 1, 530, 80] past, int32[1] last, int32 total)
            => (float[1, 70, 80] y, float[1, 1, 600, 80] keys, float[1, 1, 600, 80] values) {{
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1, local_window_size = {window}>(q, k, k, past, past, last, total) }}"""
    )
    feed = {"q": normal(1, 70, 80), "k": normal(1, 70, 80, seed=1), "past": normal(1, 1, 530, 80)}
    agree(model, feed | {"last": np.int32([599]), "total": np.array(600, np.int32)}, provider=provider, tolerance=1e-5)


def test_heads_that_share_their_keys_decode_together(provider):
    model = build(
        """g (float16[2, S, 96] q, float16[2, S, 32] k, float16[2, 2, P, 16] past, int32[2] lasts, int32 total)
            => (float16[2, S, 96] y, float16[2, 2, T, 16] keys, float16[2, 2, T, 16] values) {
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 6, kv_num_heads = 2>(q, k, k, past, past, lasts, total) }"""
    )

    def after(past, count):
        shapes = {"q": (2, count, 96), "k": (2, count, 32), "past": (2, 2, past, 16)}
        feed = {name: normal(*shape, dtype=np.float16) for name, shape in shapes.items()}
        return feed | {"lasts": np.int32([past + count - 1] * 2), "total": np.array(past + count, np.int32)}

    ours, expected = session(model, provider), session(model)
    for feed in after(40, 1), after(140, 1), after(140, 7):
        assert_close(ours.run(None, feed), expected.run(None, feed), 2e-3)
