import numpy as np
import pytest

from tests.compiler.test_recurrences import layer, scanned_cell
from tests.support import agree, assert_close, instructions_of, normal, reference, session


@pytest.mark.parametrize(
    ("operator", "rows", "hidden", "tf32"),
    [
        ("LSTM", 1, 20, 0),
        ("GRU", 3, 9, 1),
        ("LSTM", 18, 12, 0),
        ("GRU", 5, 72, 1),
        ("RNN", 17, 40, 1),
        ("RNN", 5, 520, 1),
    ],
)
def test_a_wavefront_agrees_with_onnxruntime(operator, rows, hidden, tf32, provider):
    model, feed = layer(operator, 3, rows, hidden, directions=1 + (hidden < 32))
    ours = session(model, provider, use_tf32=str(tf32))
    assert_close(ours.run(None, feed), reference(model).run(None, feed), 2e-3 if tf32 else 1e-5)
    assert "Loop" not in instructions_of(ours)


def test_a_wavefront_serves_any_length_again_and_again(provider):
    model, _ = layer("LSTM", None, None, 5, lengths=False)
    ours = agree(model, *({"x0": normal(steps, 2, 4)} for steps in (6, 1, 5, 6)), provider=provider)
    assert [each.shape for each in ours.run(None, {"x0": normal(0, 2, 4)})[:2]] == [(0, 2, 2, 5), (2, 2, 5)]


def test_the_nan_that_marks_a_pending_state_is_not_waited_for(provider):
    model, feed = scanned_cell()
    feed["h0"].view(np.uint32)[0, 0] = 2**32 - 1
    last, _ = agree(model, feed, provider=provider).run(None, feed)
    assert np.isnan(last[0]).all()
    assert np.isfinite(last[1]).all()
