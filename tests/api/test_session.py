"""InferenceSession. A test that takes `ort` runs on onnxruntime too, and so says what both do."""

import multiprocessing
import pickle
import queue
import subprocess
import sys
import threading

import numpy as np
import onnx
import pytest
from packaging.version import Version

import ostinato
from tests.support import CPU, CUDA, WEBGPU, assert_close, build, graph_id, mlp, normal, reference, rows, session

PAIR = build("g (float[N, 2] x, int64[?] k) => (float[N, 2] y, int64[?] m) { y = Neg(x) m = Abs(k) }")
FEED = {"x": normal(3, 2), "k": np.array([-1, 2])}
ANSWER = [-FEED["x"], np.array([1, 2])]


def raises(ort, name, match=None):
    errors = ort if ort is ostinato else ort.capi.onnxruntime_pybind11_state
    return pytest.raises(getattr(errors, name), match=match)


@pytest.mark.parametrize("names", [None, [], ["m", "y"], ["m"], ("y", "m")])
def test_outputs_come_as_named(ort, names):
    expected = [dict(zip("ym", ANSWER))[name] for name in names or "ym"]
    assert_close(ort.InferenceSession(PAIR, providers=[CPU]).run(names, FEED), expected)


@pytest.mark.parametrize(
    "change",
    [{"x": normal(3, 2, dtype=np.float64)}, {"x": normal(2)}, {"x": normal(3, 3)}, {"z": normal(1)}],
    ids=["type", "rank", "size", "name"],
)
def test_a_wrong_input_is_refused_and_the_session_goes_on(ort, change):
    opened = ort.InferenceSession(PAIR, providers=[CPU])
    for _ in range(2):
        with raises(ort, "InvalidArgument", None if ort is not ostinato else f"'{next(iter(change))}'"):
            opened.run(None, FEED | change)
        assert_close(opened.run(None, FEED), ANSWER)


def test_a_missing_input_or_an_unknown_output_is_named(ort):
    opened = ort.InferenceSession(PAIR, providers=[CPU])
    with pytest.raises(ValueError, match=r"\['k'\]"):
        opened.run(None, {"x": FEED["x"]})
    with raises(ort, "InvalidArgument", "nothing"):
        opened.run(["nothing"], FEED)


def test_lists_and_ort_values_are_inputs(ort):
    opened = ort.InferenceSession(PAIR, providers=[CPU])
    assert_close(opened.run(None, {"x": [[1, 2]], "k": [-3]}), [np.float32([[-1, -2]]), np.array([3])])
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    assert_close(opened.run(None, values), ANSWER)
    assert_close([value.numpy() for value in opened.run_with_ort_values(["y", "m"], values)], ANSWER)


def test_a_declared_scalar_takes_any_rank(ort):
    opened = ort.InferenceSession(build("g (float x) => (float y) { y = Neg(x) }"), providers=[CPU])
    for x in (normal(), normal(1), normal()):
        assert_close(opened.run(None, {"x": x}), [np.asarray(-x)])


def test_a_weight_that_is_an_input_may_be_fed(ort):
    model = build("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.float32([1, 2]))
    opened, x = ort.InferenceSession(model, providers=[CPU]), normal(2)
    assert [[each.name for each in opened.get_inputs()], opened.get_overridable_initializers()[0].name] == [["x"], "w"]
    for feed, w in [({}, np.float32([1, 2])), ({"w": x}, x)] * 2:
        assert_close(opened.run(None, {"x": x} | feed), [x + w])


def test_other_forms_of_an_array_are_converted():
    opened = session(PAIR)
    swapped, matrix = FEED["x"].astype(">f4"), np.ma.masked_array(FEED["x"])
    assert_close([opened.run(None, FEED | {"x": x}) for x in (swapped, matrix, swapped)], [ANSWER] * 3)
    strings = session(build("g (string[N] s) => (string[N] t) { t = Identity(s) }"))
    for words in (["né"], np.array(["né"]), np.array(["né".encode()]), np.array(["né"], object)):
        assert_close(strings.run(None, {"s": words}), [np.array(["né"], object)])


@pytest.mark.parametrize("k", [[[1], [2, 3]], "text", [2**70], {"a": 1}, [1.5]])
def test_what_does_not_convert_is_named(k):
    with pytest.raises(ostinato.InvalidArgument, match="input 'k'"):
        session(PAIR).run(None, FEED | {"k": k})


def test_the_model_describes_itself_as_in_onnxruntime():
    model = onnx.load_from_string(
        build("""named (float[N, 2, ?] a, seq(int64[N]) b, optional(double[2]) c, bool d, bfloat16[1] e)
            => (float[N, 2, ?] v, seq(int64[N]) w, bool x, bool y, bfloat16[1] z) {
            v = Neg(a) w = Identity(b) x = OptionalHasElement(c) y = Not(d) z = Identity(e) }""")
    )
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org", "about", 3
    model.metadata_props.add(key="key", value="value")
    fields = "producer_name graph_name domain description graph_description version custom_metadata_map"

    def description(opened):
        arguments = [(each.name, each.type, each.shape) for each in opened.get_inputs() + opened.get_outputs()]
        return arguments, [getattr(opened.get_modelmeta(), name) for name in fields.split()]

    assert description(session(model.SerializeToString())) == description(reference(model.SerializeToString()))


def test_options_have_onnxruntimes_defaults(onnxruntime):
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ostinato, name)(), getattr(onnxruntime, name)()
        settings = [each for each in dir(theirs) if each[0] != "_" and not callable(getattr(theirs, each))]
        for setting in settings:
            value = getattr(theirs, setting)
            assert getattr(ours, setting) == getattr(value, "value", value), setting
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(onnxruntime, name).__members__
        assert getattr(ostinato, name).__members__ == {key: member.value for key, member in members.items()}


def test_a_free_dimension_can_be_fixed(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("N", 3)
    opened = ort.InferenceSession(PAIR, options, providers=[CPU])
    assert opened.get_inputs()[0].shape == [3, 2]
    with raises(ort, "InvalidArgument"):
        opened.run(None, FEED | {"x": normal(4, 2)})


def test_the_optimized_model_can_be_opened(ort, tmp_path):
    options, path = ort.SessionOptions(), tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(mlp()), path, save_as_external_data=True)
    (tmp_path / "other").mkdir()
    for source in (path, mlp()):
        options.optimized_model_filepath = str(tmp_path / "other/optimized.onnx")
        if ort is ostinato or source is not path:
            ort.InferenceSession(source, options, providers=[CPU])
            copy = ort.InferenceSession(options.optimized_model_filepath, providers=[CPU])
            assert_close(copy.run(None, rows(2)), reference(mlp()).run(None, rows(2)))


def test_libraries_find_the_private_attributes(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(PAIR)
    opened = ort.InferenceSession(path, providers=[CPU], provider_options=[{}])
    assert (opened._model_path, opened._providers, opened._provider_options) == (str(path), [CPU], {CPU: {}})
    assert opened.get_provider_options() == {CPU: {}} and opened.end_profiling() == ""


def test_a_missing_provider_warns_and_the_next_is_used(ort):
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not") as caught:
        assert ort.InferenceSession(PAIR, providers=["CoreMLExecutionProvider", CPU]).get_providers() == [CPU]
    assert ort is not ostinato or caught[0].filename == __file__


def test_the_default_provider_is_the_best_real_one():
    available = ostinato.get_available_providers()
    assert available[-1] == CPU and set(available) <= set(ostinato.get_all_providers())
    assert ostinato.InferenceSession(PAIR).get_providers()[0] == available[0]
    assert ostinato.get_device() == ("GPU" if CUDA in available else "CPU")


def test_providers_can_be_changed_or_given_in_the_options(provider):
    options = ostinato.SessionOptions()
    options.add_provider(provider, {"enable_graph_capture": False})
    opened = ostinato.InferenceSession(PAIR, options)
    assert_close(opened.run(None, FEED), ANSWER)
    assert opened.get_providers()[0] == provider and opened.stats()["eager_runs"] == 1
    with pytest.raises(ostinato.InvalidArgument):
        opened.set_providers([(CPU, {"enable_graph_capture": "maybe"})])
    assert pickle.loads(pickle.dumps(opened)).get_providers()[0] == provider
    opened.set_providers([CPU])
    assert_close(opened.run(None, FEED), ANSWER)
    assert opened.get_providers() == [CPU] and opened.stats()["replays"] == 1


def test_tensorrt_names_select_cuda(cuda):
    assert ostinato.InferenceSession(PAIR, providers=["TensorrtExecutionProvider"]).get_providers() == [CUDA, CPU]


def test_each_provider_has_its_own_switch(provider):
    switch = {CPU: "enable_graph_capture", WEBGPU: "enableGraphCapture", CUDA: "enable_cuda_graph"}[provider]
    opened = session(PAIR, provider, **{switch: "0"})
    opened.run(None, FEED, graph_id(5))
    assert (opened.stats()["captures"], opened.stats()["eager_runs"]) == (0, 1)
    with pytest.raises(ostinato.InvalidArgument, match=f'{switch} is \'2\', but it takes "0" or "1"'):
        session(PAIR, provider, **{switch: "2"})


@pytest.mark.parametrize("value", ["", "-2", "one", "1e3", "9" * 5000])
def test_a_bad_number_names_its_option(value):
    with pytest.raises(ostinato.InvalidArgument, match="gpu_graph_id"):
        session(PAIR).run(None, FEED, graph_id(value))
    options = ostinato.SessionOptions()
    options.add_session_config_entry("ostinato.max_records", value)
    with pytest.raises(ostinato.InvalidArgument, match=r"max_records.*1 or more"):
        session(PAIR, sess_options=options)


def test_releasing_an_id_leaves_the_others(provider):
    opened = session(PAIR, provider)
    for key in (0, 1, 2):
        opened.run(None, FEED, graph_id(key))
    opened.release_captured_graph()
    opened.release_captured_graph(9)
    assert_close(opened.run(None, FEED, graph_id(1)), ANSWER)
    assert (opened.stats()["records"], opened.stats()["captures"]) == (2, 3)


def test_terminate_refuses_a_run(ort):
    opened, options = ort.InferenceSession(PAIR, providers=[CPU]), ort.RunOptions()
    options.terminate = True
    with raises(ort, "Fail", "terminate flag"):
        opened.run(None, FEED, options)
    options.terminate = False
    assert_close(opened.run(None, FEED, options), ANSWER)


def test_run_async_calls_back_with_outputs_or_an_error(provider):
    opened, calls = session(PAIR, provider), queue.Queue()
    opened.run_async(None, FEED, lambda *arguments: calls.put((*arguments, threading.current_thread())), "mine")
    outputs, data, error, thread = calls.get(timeout=60)
    assert_close(outputs, ANSWER)
    assert (data, error) == ("mine", "") and thread is not threading.current_thread()
    opened.run_async(["nothing"], FEED, lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "no output 'nothing'" in error


def test_the_seed_chooses_random_numbers():
    def draw(seed):
        ostinato.set_seed(seed)
        return session(build("g () => (float[8] y) { y = RandomNormal<shape = [8]>() }")).run(None, {})[0].tolist()

    assert draw(1) == draw(1) != draw(0)


class Labelled(ostinato.InferenceSession):
    def __init__(self, path, label):
        super().__init__(path, providers=[CPU])
        self.label = label


def test_a_subclass_is_pickled_with_its_state(tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(PAIR)
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(Labelled("model.onnx", "mine"))
    monkeypatch.chdir(tmp_path.parent)
    copy = pickle.loads(pickled)
    assert_close(copy.run(None, FEED), ANSWER)
    assert (type(copy), copy.label, copy.stats()["compiles"]) == (Labelled, "mine", 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_session_survives_a_fork_while_other_threads_run_it():
    options, stop = ostinato.SessionOptions(), threading.Event()
    options.intra_op_num_threads = 2
    opened, expected = session(mlp(), sess_options=options), reference(mlp()).run(None, rows(300))
    opened.run(None, rows(300))

    def keep_running():
        while not stop.is_set():
            opened.run(None, rows(300))

    def child():
        assert_close(opened.run(None, rows(300)), expected)

    (busy := threading.Thread(target=keep_running)).start()
    try:
        for _ in range(5):
            (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
            process.join(60)
            assert process.exitcode == 0
    finally:
        stop.set()
        busy.join()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_gpu_session_is_refused_after_a_fork(webgpu):
    opened = session(PAIR, webgpu)
    opened.run(None, FEED)

    def child():
        with pytest.raises(ostinato.EPFail, match="spawn"):
            opened.run(None, FEED)

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode == 0
    assert_close(opened.run(None, FEED), ANSWER)


def test_all_that_is_public_is_listed():
    script = "import ostinato; print(*[name for name in vars(ostinato) if name[0] != '_'])"
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert set(found) <= set(ostinato.__all__) and all(hasattr(ostinato, name) for name in ostinato.__all__)
    assert Version(ostinato.__version__) >= Version("1.32")
