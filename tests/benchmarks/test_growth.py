import sys

import pytest

from benchmarks import growth
from ostinato._compiler.pipeline import compile_model
from ostinato._onnx.reader import read_model
from ostinato._plan.plan import Target


def work(kind, layers, target):
    """The calls that a compile makes, to Python's functions and to built-in ones."""
    model, calls = growth.model_of(kind, layers), 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        compile_model(read_model(model), target, {})
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("kind", "target"), [("transformer", Target("cuda", "sm_90")), ("convolutions", Target("cpu", "avx2", ("linux",)))]
)
def test_ten_times_the_layers_add_ten_times_the_work(kind, target, monkeypatch):
    monkeypatch.delenv("OSTINATO_VERIFY")
    _, base, few, many = (work(kind, layers, target) for layers in (1, 2, 2 + 2, 2 + 20))
    assert many - base < 11 * (few - base)


def test_the_benchmark_reports_each_depth(capsys):
    growth.main(["--target", "webgpu", "--layers", "2"])
    assert capsys.readouterr().out.count("| 2 ") == len(growth.KINDS)
