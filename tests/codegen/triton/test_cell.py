import pytest

from tests.compiler.test_recurrences import layer
from tests.support import agree, assert_close, normal, reference, session


@pytest.mark.parametrize(
    ("operator", "rows", "hidden", "tf32"),
    [("LSTM", 18, 12, 0), ("GRU", 9, 72, 1), ("RNN", 70, 40, 1), ("RNN", 9, 520, 1)],
)
def test_a_tiled_cell_agrees_with_onnxruntime(operator, rows, hidden, tf32, provider):
    model, feed = layer(operator, 2, rows, hidden, directions=1 + (hidden < 32))
    ours = session(model, provider, use_tf32=str(tf32))
    assert_close(ours.run(None, feed), reference(model).run(None, feed), 2e-3 if tf32 else 1e-5)


def test_one_plan_serves_any_length_and_batch(provider):
    model, _ = layer("LSTM", None, None, 5, lengths=False)
    ours = agree(model, *({"x0": normal(*sizes, 4)} for sizes in [(3, 1), (1, 2), (2, 11)]), provider=provider)
    assert [each.shape for each in ours.run(None, {"x0": normal(0, 2, 4)})[:2]] == [(0, 2, 2, 5), (2, 2, 5)]
    assert ours.stats()["compiles"] == 1
