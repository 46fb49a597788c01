"""A model goes to the next provider when one cannot compile it, and never in silence."""

import pickle

import numpy as np
import pytest

import ostinato
from ostinato._errors import BuildFailure
from ostinato._runtime.compiled import model as compiled
from tests.support import CPU, build, mlp, rows

DOUBLES = build("g (double[2] x) => (double[2] y) { y = Neg(x) }")
# With no rank to go by, it is compiled at the first run.
ANY_DOUBLES = build("g (double[] x) => (double[] y) { y = Neg(x) }")
FEED = {"x": np.ones(2)}


def without_cpu():
    options = ostinato.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return options


@pytest.mark.parametrize("model", [DOUBLES, ANY_DOUBLES], ids=["at once", "at the first run"])
def test_the_next_provider_takes_the_model(webgpu, model):
    with pytest.warns(UserWarning, match=f"Running on {CPU}, and not {webgpu}.*float64") as caught:
        opened = ostinato.InferenceSession(model, providers=[webgpu, CPU])
        answers = [opened.run(None, FEED)[0].tolist() for _ in range(2)]
    assert (answers, opened.get_providers(), len(caught)) == ([[-1, -1]] * 2, [CPU], 1)


@pytest.mark.parametrize("model", [DOUBLES, ANY_DOUBLES], ids=["at once", "at the first run"])
def test_the_last_provider_raises(webgpu, model):
    with pytest.raises(ostinato.NotImplemented, match="float64"):
        ostinato.InferenceSession(model, providers=[webgpu]).run(None, FEED)


def test_falling_back_in_a_run_can_be_turned_off(webgpu):
    opened = ostinato.InferenceSession(ANY_DOUBLES, providers=[webgpu, CPU])
    opened.disable_fallback()
    with pytest.raises(ostinato.NotImplemented, match="float64"):
        pickle.loads(pickle.dumps(opened)).run(None, FEED)


@pytest.mark.parametrize(("failing", "ends_on_cpu"), [({"webgpu"}, True), ({"webgpu", "cpu"}, False)])
def test_a_session_moves_only_to_where_its_kernels_can_be_built(webgpu, monkeypatch, recwarn, failing, ends_on_cpu):
    def build_binaries(programs, target, started, build=compiled.build_binaries):
        if target.device in failing:
            raise BuildFailure(f"{target.device} has no compiler")
        return build(programs, target, started)

    monkeypatch.setattr(compiled, "build_binaries", build_binaries)
    opened = ostinato.InferenceSession(mlp(), providers=[webgpu, CPU])
    if ends_on_cpu:
        opened.run(None, rows(1))
    else:
        with pytest.raises(ostinato.EPFail, match="webgpu has no compiler"):
            opened.run(None, rows(1))
    assert (opened.get_providers() == [CPU]) == ends_on_cpu
    assert any("Running on" in str(each.message) for each in recwarn) == ends_on_cpu


def test_the_cpu_can_be_forbidden():
    with pytest.raises(ostinato.InvalidArgument, match="disable_cpu_ep_fallback"):
        ostinato.InferenceSession(mlp(), without_cpu(), [CPU])
    with pytest.warns(UserWarning, match="not available"), pytest.raises(ostinato.Fail, match="fallback to the CPU"):
        ostinato.InferenceSession(mlp(), without_cpu(), ["CoreMLExecutionProvider"])


def test_forbidding_the_cpu_forbids_host_nodes(webgpu):
    assert ostinato.InferenceSession(mlp(), without_cpu(), [webgpu]).get_providers()[0] == webgpu
    unique = build('g (float[4] x) => (float[N] y) { ["distinct"] y = Unique(x) }')
    with pytest.raises(ostinato.Fail, match="Unique node 'distinct'"):
        ostinato.InferenceSession(unique, without_cpu(), [webgpu])
