"""Drivers and cards that are not here, as mocks of their libraries. The last tests need a real card."""

import ctypes
import gc
import importlib.util
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import ostinato
from ostinato._api import providers
from ostinato._devices.cuda import installation, open_device
from ostinato._devices.device import Description, Launch, Work
from ostinato._plan.plan import Target
from tests.support import CPU, CUDA, agree, build, mlp, normal, rows, session

bindings = pytest.importorskip("cuda.bindings.driver")


def forget():
    providers.describe.cache_clear()
    providers._has_hardware.cache_clear()


@pytest.fixture
def machine(monkeypatch):
    """Its libraries have only the calls that leave a process able to fork."""
    state = SimpleNamespace(driver=13000, bindings="13.0.3", cards=[90], nvml_status=0)

    def answer(**values):
        for reference, value in values.values():
            reference._obj.value = value
        return 0

    def capability(card, major, minor):
        return answer(major=(major, state.cards[card.value - 1] // 10), minor=(minor, state.cards[card.value - 1] % 10))

    def cards():
        return [Description("card", Target("cuda", f"sm_{each}", ("tf32",))) for each in state.cards]

    library = SimpleNamespace(
        cuDriverGetVersion=lambda version: answer(version=(version, state.driver)),
        nvmlInit_v2=lambda: state.nvml_status,
        nvmlShutdown=lambda: 0,
        nvmlDeviceGetCount_v2=lambda count: answer(count=(count, len(state.cards))),
        nvmlDeviceGetHandleByIndex_v2=lambda index, card: answer(card=(card, index + 1)),
        nvmlDeviceGetCudaComputeCapability=capability,
    )
    state.started = mock.Mock(side_effect=cards)
    monkeypatch.setattr(installation, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: library}))
    monkeypatch.setattr(installation, "_bindings_version", lambda: state.bindings)
    monkeypatch.setattr("ostinato._devices.cuda.driver.cards", state.started)
    monkeypatch.setattr("ostinato._devices.cuda.device.context_of", mock.MagicMock())
    monkeypatch.setattr("ostinato._devices.cuda.device.attribute", lambda *_: 128)
    monkeypatch.setattr("ostinato._devices.webgpu.may_have_hardware", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    forget()
    yield state
    forget()


@pytest.mark.parametrize(
    ("visible", "cards", "status", "is_listed"),
    [
        *[(None, [90], 0, True), (None, [75, 86], 0, True), ("1,0", [90, 90], 0, True), ("MIG-1", [90], 0, True)],
        *[(None, [], 0, False), ("", [90], 0, False), ("-1", [90], 0, False), ("1", [90], 0, False)],
        *[(None, [90], 9, False), (None, [], 3, True)],
    ],
)
def test_listing_providers_does_not_start_cuda(machine, monkeypatch, visible, cards, status, is_listed):
    machine.cards, machine.nvml_status = cards, status
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ostinato.get_available_providers() == [CUDA] * is_listed + [CPU]
    assert ostinato.get_device() == ("GPU" if is_listed else "CPU") and not machine.started.called


@pytest.mark.parametrize("asked", [None, [CUDA], ostinato.get_available_providers])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cards": [75]}, "sm_75, and the kernels need sm_80"),
        ({"driver": 12000, "bindings": "12.9.0"}, "CUDA 12.0. Install driver 535"),
        ({"driver": 12040}, "pip install 'cuda-bindings<13'"),
        ({"driver": 12080, "bindings": "12.9.0", "cards": [120]}, "sm_120 need driver 580"),
    ],
)
def test_a_card_that_cannot_be_used_is_explained(machine, asked, change, message):
    vars(machine).update(change)
    with pytest.warns(UserWarning, match=message):
        opened = ostinato.InferenceSession(mlp(), providers=asked() if callable(asked) else asked)
    assert opened.get_providers() == [CPU]


def test_without_triton_the_next_provider_takes_the_model(machine, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "triton" else find_spec(name))
    with pytest.warns(UserWarning, match="needs Triton"):
        assert ostinato.InferenceSession(mlp()).get_providers() == [CPU]
    with pytest.raises(ostinato.EPFail, match="needs Triton"):
        ostinato.InferenceSession(mlp(), providers=[CUDA])


@pytest.mark.parametrize(("card", "runs"), [(80, [80]), (86, [80, 86]), (87, [87]), (89, [80, 86, 89]), (90, [90])])
def test_which_binaries_a_card_runs(machine, card, runs):
    machine.cards = [card]
    device = open_device({}, 0)
    assert [each for each in (80, 86, 87, 89, 90) if device.can_run(Target("cuda", f"sm_{each}"))] == runs


@pytest.mark.parametrize(
    ("card", "driver", "has_edge_data"), [(90, 12020, False), (90, 12030, True), (80, 13000, False)]
)
def test_a_graph_keeps_the_order_of_its_launches_on_any_driver(machine, monkeypatch, card, driver, has_edge_data):
    machine.cards, machine.driver, machine.bindings = [card], driver, "12.9.0"
    calls, nodes = mock.MagicMock(), iter("abc")
    for name in ("cuGraphCreate", "cuGraphInstantiate", "cuGraphAddDependencies_v2"):
        getattr(calls, name).return_value = (0, "graph")
    calls.cuGraphAddKernelNode.side_effect = lambda *_: (0, next(nodes))
    monkeypatch.setattr("ostinato._devices.cuda.graph.cuda", calls)
    memory, kernel = SimpleNamespace(address=0), SimpleNamespace(name="k", function=0, threads=32, shared_bytes=0)
    launches = [Launch(kernel, (1,), (), after) for after in [(), (0,), (0, 1)]]
    open_device({}, 0).queue().record(Work(launches, memory, memory))
    plain = [(call.args[1], [node]) for call, node in zip(calls.cuGraphAddKernelNode.mock_calls, "abc") if call.args[2]]
    with_data = [call.args[1:3] for call in calls.cuGraphAddDependencies_v2.mock_calls]
    chain = [(["a"], ["b"]), (["b"], ["c"])]
    assert (plain, with_data) == (([], chain) if has_edge_data else (chain, []))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_server_may_fork_after_listing_providers(cuda, pytestconfig):
    code = """
import os, ostinato
from tests.support import CUDA, mlp, rows, session
assert ostinato.get_available_providers()[0] == CUDA and ostinato.get_device() == "GPU"
if not os.fork():
    session(mlp(), CUDA).run(None, rows(2))
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True, timeout=300)


def test_graphs_without_edge_data_give_the_same_answers(cuda, monkeypatch):
    monkeypatch.setattr(installation, "EDGE_DATA_CUDA", 10**6)
    opened = agree(mlp(), rows(1), rows(300), rows(300, seed=1), provider=cuda)
    assert opened._runtime.place.device._overlapping is None and opened.stats()["replays"] == 3


def test_dropped_sessions_and_records_give_their_memory_back(cuda):
    from ostinato._devices.cuda.driver import checked, context_of

    model = build("g (float[N, 4096] x) => (float[N, 4096] y) { y = MatMul(x, w) }", w=normal(4096, 4096))
    options = ostinato.SessionOptions()
    options.add_session_config_entry("ostinato.max_records", "1")

    def free_after(opened, turns):
        for _ in range(turns):
            for count in (100, 1000):
                opened().run(None, {"x": normal(count, 4096)})
        with context_of(0):
            result = bindings.cuMemGetInfo()
        checked(result, "measure its memory")
        return result[1]

    kept = session(model, cuda, options)
    gc.collect()
    gc.disable()
    try:
        for opened, turns in ((lambda: kept, 20), (lambda: session(model, cuda, options), 2)):
            # A session's weights take 64 MiB.
            assert free_after(opened, 1) - free_after(opened, turns) < 32 << 20
    finally:
        gc.enable()
