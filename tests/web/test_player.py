"""The player, in Chromium, through reduced builds."""

import json

import numpy as np
import pytest

from ostinato._cli.application import run_application
from ostinato._web import parts
from tests.formats.archives import VERSIONS, extract
from tests.formats.models import DECODER, decoder_feed
from tests.support import assert_close, build, mlp, normal, reference, rows
from tests.web.harness import RUN_EACH, export
from tests.web.models import CASES, CONTROL, CONTROL_FEEDS, DOUBLES, SUM, control_feed


@pytest.fixture(scope="module")
def sites(root):
    """Gives a model's build, which is exported once."""
    made = {}
    return lambda model: made.get(model) or made.setdefault(model, export(root, model))


def expected(model, feeds):
    return [reference(model).run(None, feed) for feed in feeds]


@pytest.mark.parametrize("case", CASES)
def test_models_agree_with_onnxruntime(tab, sites, web_provider, case):
    model, feeds = CASES[case]
    got = tab.run(sites(model), RUN_EACH, provider=web_provider, feeds=feeds, model=None)
    assert_close(got, expected(model, feeds))


def test_a_record_serves_a_class_of_sizes_and_gives_the_bits_of_an_eager_run(tab, sites, web_provider):
    feeds = [rows(count) for count in (8, 5, 7, 0, 1, 8)]
    replayed, eager, counts = tab.run(
        sites(mlp()),
        """const results = [[], []], counts = [];
        for (const enableGraphCapture of [undefined, false]) {
          const session = await open(provider, { enableGraphCapture });
          for (const feed of feeds) results[counts.length].push([(await session.run(feed)).y]);
          counts.push(session.stats());
        }
        return [...results, counts.map(({ captures, replays, eagerRuns }) => [captures, replays, eagerRuns])];""",
        provider=web_provider,
        feeds=feeds,
    )
    assert_close(replayed, expected(mlp(), feeds))
    assert_close(replayed, eager, 0)
    assert counts == [[3, 6, 0], [0, 0, 6]]


def test_graph_ids_have_their_own_records_and_records_are_bounded(tab, sites, web_provider):
    counts = tab.run(
        sites(mlp()),
        """const session = await open(provider, { extra: { ostinato: { max_records: 2 } } }), counts = [];
        for (const gpu_graph_id of ["-1", 0, "1", 0, 2, 1]) {
          await session.run(feed, { extra: { gpu_graph_id } });
          counts.push([session.stats().captures, session.stats().records]);
        }
        return counts;""",
        provider=web_provider,
        feed=rows(1),
    )
    assert counts == [[0, 0], [1, 1], [2, 2], [2, 2], [3, 2], [4, 2]]


def test_runs_that_overlap_use_their_own_inputs(tab, sites, web_provider):
    feeds = [rows(count, seed) for seed, count in enumerate((1, 8, 8, 5))]
    got, late = tab.run(
        sites(mlp()),
        """const session = await open(provider);
        const runs = feeds.map((feed) => session.run(feed));
        for (const { x } of feeds) x.data.fill(NaN);
        await session.release();
        return [(await Promise.all(runs)).map(({ y }) => [y]), await failure(session.run(feeds[0]))];""",
        provider=web_provider,
        feeds=feeds,
    )
    assert_close(got, expected(mlp(), feeds))
    assert "has been released" in late


def test_a_bad_index_is_refused_and_leaves_nothing_behind(tab, sites, web_provider):
    good = control_feed([1, 2])
    error, kept, after = tab.run(
        sites(CONTROL),
        """const session = await open(provider), y = new Tensor("float32", new Float32Array(8).fill(9), [2, 4]);
        const error = await failure(session.run(bad, { y })), kept = [...y.data];
        const outputs = await session.run(good, { y });
        return [error, kept, [outputs.y === y, Object.keys(outputs), y]];""",
        provider=web_provider,
        bad=control_feed([1, 5]),
        good=good,
    )
    assert error.startswith("InvalidArgument") and "Gather" in error
    assert kept == [9] * 8
    assert after[:2] == [True, ["y"]]
    assert_close(after[2], expected(CONTROL, [good])[0][0])


def test_terminate_stops_a_loop_and_the_session_goes_on(tab, sites, web_provider):
    short = control_feed([1, 2], turns=40)
    error, after = tab.run(
        sites(CONTROL),
        """const session = await open(provider), options = {};
        await session.run(short);
        setTimeout(() => { options.terminate = true; }, 50);
        return [await failure(session.run(endless, null, options)), (await session.run(short, null, {})).y];""",
        provider=web_provider,
        short=short,
        endless=control_feed([1, 2], turns=2**30),
    )
    assert "terminate flag" in error
    assert_close(after, expected(CONTROL, [short])[0][0])


def test_random_operators_advance_under_replay_and_repeat_only_with_a_seed(tab, root):
    model = build("""g () => (float[8] unseeded, float[8] seeded) {
        unseeded = RandomUniform<shape = [8]>()  seeded = RandomUniform<shape = [8], seed = 1.0>() }""")
    folder = export(root, model, "--target", "wasm")
    (first, second), (again, _) = (tab.run(folder, RUN_EACH, provider="wasm", feeds=[{}, {}], model=None) for _ in "12")
    assert np.not_equal(first, second).all()
    assert (first[0] != again[0]).all() and (first[1] == again[1]).all()


WRONG = {
    "session.run({})": "lack the input 'x'",
    "session.run({ x, z: x })": "no input 'z'",
    "session.run(x)": "the feeds are an object",
    "session.run({ x: x.data })": "input 'x' is Float32Array, not a tensor",
    "session.run({ x: new Tensor(new Int32Array(64), [1, 64]) })": "input 'x' is int32, but the model takes float32",
    "session.run({ x: x.reshape([64]) })": "input 'x' has rank 1",
    "session.run({ x: x.reshape([2, 32]) })": "input 'x' has size 32 on axis 1",
    "session.run({ x: Object.assign(x.reshape([64]), { dims: [2, 64] }) })": "needs data of length 128",
    "{ const t = x.reshape([1, 64]); t.dispose(); return session.run({ x: t }) }": "input 'x' has been disposed",
    "session.run({ x }, ['z'])": "no output 'z'",
    "session.run({ x }, { y: x })": "output 'y' is float32 of shape [1,8]",
    "session.run({ x }, { extra: { gpu_graph_id: 'a' } })": "gpu_graph_id is a",
    "session.run({ x }, { terminate: true })": "terminate flag",
    "new Tensor('float32', new Float64Array(2))": "takes Float32Array data, but this is Float64Array",
    "new Tensor('float', [1])": "no tensor type 'float'",
    "new Tensor('int64', [1, 2], [-2])": "not negative",
    "open('wasm', { preferredOutputLocation: 'texture' })": "preferredOutputLocation is 'texture'",
    "open('wasm', { freeDimensionOverrides: { N: 3 } }).then((s) => s.run({ x }))": "the model takes [3, 64]",
    "open('webgl')": "webgl: ostinato-model-webgpu-wasm has only webgpu and wasm",
    "open('wasm', {}, new Uint8Array(1 << 20))": "is reduced",
    "open('wasm', {}, Uint8Array.of(8, 10))": "use ostinato-full.mjs",
    "open('wasm', {}, new URL('absent.json', modelUrl))": "absent.json: the server answered 404",
    "open('wasm', {}, new Blob(['{\"format\": 99}']))": "in format 99",
    "open('wasm', {}, new Blob(['{\"form']))": "is damaged",
    "open('wasm', {}, 7)": "as a URL, as bytes or as a Blob",
}


def test_errors_name_their_cause(tab, sites):
    calls = ", ".join(f"await failure(() => {call})" for call in WRONG)
    errors = tab.run(sites(mlp()), f"const session = await open('wasm'); return [{calls}];", x=rows(1)["x"])
    assert [(cause, error) for cause, error in zip(WRONG.values(), errors) if cause not in error] == []


def test_a_session_describes_itself(tab, sites):
    described = tab.run(
        sites(mlp()),
        """const session = await InferenceSession.create(modelUrl, { executionProviders: ["webnn", { name: "cpu" }] });
        const { inputNames, outputMetadata, provider, declined } = session;
        return { inputNames, outputMetadata, provider, declined: Object.keys(declined) };""",
    )
    y = {"name": "y", "isTensor": True, "type": "float32", "shape": ["N", 8]}
    assert described == {"inputNames": ["x"], "outputMetadata": [y], "provider": "wasm", "declined": ["webnn"]}
    assert "runs on wasm, not on webnn" in tab.warnings[0]


def test_tensors_stay_on_the_gpu(tab, sites):
    x = normal(5)
    got = tab.run(
        sites(build("g (float[N] x) => (float[N] y) { y = Add(x, x) }")),
        """const session = await open("webgpu", { preferredOutputLocation: "gpu-buffer" });
        const { device } = env.webgpu, usage = GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
        const wrap = (size, usage) => Tensor.fromGpuBuffer(device.createBuffer({ size, usage }), { dims: [5] });
        const [mine, filled] = [wrap(20, usage), wrap(20, usage)];
        device.queue.writeBuffer(mine.gpuBuffer, 0, x.data);
        const { y: twice } = await session.run({ x: mine });
        await session.run({ x: twice }, { y: filled });
        const { y: onWasm } = await (await open("wasm")).run({ x: mine });
        const destroyed = wrap(20, usage);
        destroyed.gpuBuffer.destroy();
        const errors = [await failure(() => twice.data)];
        for (const bad of [wrap(16, usage), wrap(20, GPUBufferUsage.STORAGE), destroyed]) {
          errors.push(await failure(session.run({ x: bad })));
        }
        const { y: again } = await session.run({ x: filled });
        await session.release();
        return [twice.location, errors, [twice, filled, onWasm, again]];""",
        x=x,
    )
    assert got[0] == "gpu-buffer"
    for error, cause in zip(got[1], ["getData()", "needs 20 bytes", "COPY_SRC", "destroyed"], strict=True):
        assert cause in error
    assert_close(got[2], [2 * x, 4 * x, 2 * x, 8 * x], 0)


def test_release_destroys_every_buffer_and_has_the_browser_retire_them(tab, sites):
    script = """const { createBuffer } = GPUDevice.prototype, { destroy } = GPUBuffer.prototype;
        const { submit } = GPUQueue.prototype, [made, destroyed, retired] = [[], [], new Set()];
        GPUDevice.prototype.createBuffer = function (options) {
          return made[made.length] = createBuffer.call(this, options);
        };
        GPUBuffer.prototype.destroy = function () { destroyed.push(this); destroy.call(this); };
        GPUQueue.prototype.submit = function (work) {
          for (const buffer of destroyed) retired.add(buffer);
          submit.call(this, work);
        };
        const session = await open("webgpu");
        for (const feed of feeds) await session.run(feed);
        await session.release();
        [GPUDevice.prototype.createBuffer, GPUBuffer.prototype.destroy] = [createBuffer, destroy];
        GPUQueue.prototype.submit = submit;
        return made.map((buffer) => retired.has(buffer));"""
    assert set(tab.run(sites(mlp()), script, feeds=[rows(1), rows(70)])) == {True}


def test_a_scalar_may_be_fed_as_one_element(tab, sites, web_provider):
    model = build(
        "g (float[2] x, float k, int64 n) => (float[N] y) { s = Mul(x, k)  u = Unsqueeze(n, at)  y = Tile(s, u) }",
        at=np.array([0]),
    )
    feed = {"x": np.float32([1, 2]), "k": np.float32([3]), "n": np.array(2)}
    feeds = [feed, {**feed, "n": np.array([[2]])}]
    got = tab.run(sites(model), RUN_EACH, provider=web_provider, feeds=feeds, model=None)
    assert_close(got, expected(model, [feed, feed]), 0)


def test_a_lost_device_is_named_and_the_next_session_gets_another(tab, sites):
    error, y = tab.run(
        sites(mlp()),
        """const session = await open("webgpu");
        await session.run(feed);
        env.webgpu.device.destroy();
        return [await failure(session.run(feed)), (await (await open("webgpu")).run(feed)).y];""",
        feed=rows(1),
    )
    assert error.startswith("EPFail: the WebGPU device was lost")
    assert_close([y], expected(mlp(), [rows(1)])[0])


def test_float64_runs_on_wasm_and_the_session_says_so(tab, sites):
    x = np.array([0.1, 1e-300])
    script = "const s = await open('webgpu'); return [s.provider, s.declined, await s.run({ x })]"
    provider, declined, outputs = tab.run(sites(DOUBLES), script, x=x)
    assert provider == "wasm" and "float64" in declined["webgpu"] and "float64" in tab.warnings[0]
    assert_close(outputs["y"], x + x, 0)


def test_examples_add_plans_and_other_inputs_are_told_of_the_full_build(tab, root):
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    examples = [f"--inputs={json.dumps({'x': x.tolist(), 'axes': [axis]})}" for axis in (0, 1)]
    feeds = [{"x": x, "axes": np.array([axis])} for axis in (1, 0, -1)]
    script = """const session = await open("wasm");
        return [(await session.run(feeds[0])).y, (await session.run(feeds[1])).y,
          await failure(session.run(feeds[2]))]"""
    *sums, error = tab.run(export(root, SUM, "--target=wasm", *examples), script, feeds=feeds)
    assert_close(sums, [x.sum(1), x.sum(0)])
    assert "no Plan for these inputs" in error and "ostinato-full.mjs" in error


def test_weights_span_files_and_their_download_is_reported(tab, root, web_provider, monkeypatch):
    monkeypatch.setattr(parts, "MOST_FILE_BYTES", 300_000)
    model = build("g (int64[N] i) => (int8[N, 1001] y) { y = Gather(t, i) }", t=(normal(999, 1001) * 30).astype("i1"))
    folder, feed = export(root, model, "--target", web_provider), {"i": np.array([0, 261, 299, 599, 998])}
    script = """const seen = [], session = await open(provider, { onProgress: (each) => seen.push(each) });
        return [seen.map(({ loaded, total }) => loaded / total), (await session.run(feed)).y];"""
    fractions, y = tab.run(folder, script, provider=web_provider, feed=feed)
    assert sorted(file.stat().st_size for file in folder.glob("*.bin")) == [100_000, *[300_000] * 3]
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0, 1) and len(fractions) > 5
    assert_close([y], expected(model, [feed])[0])


DAMAGE = {
    "its checksum differs": lambda data: data[:99] + bytes([data[99] ^ 128]) + data[100:],
    "it has 100 bytes of": lambda data: data[:100],
    "it has more than": lambda data: data + b"\0",
    "404": None,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_or_missing_file_is_named(tab, root, cause):
    folder = export(root, build("g (float[64] x) => (float[64] y) { y = Add(x, w) }", w=normal(64)))
    (file,) = folder.glob("*.bin")
    file.write_bytes(DAMAGE[cause](file.read_bytes())) if DAMAGE[cause] else file.unlink()
    for error in tab.run(folder, "return [await failure(open('wasm')), await failure(open('webgpu'))]"):
        assert file.name in error and cause in error


def test_a_profile_opens_in_the_viewer(tab, sites, web_provider, tmp_path):
    profile = tab.run(
        sites(mlp()),
        """const session = await open(provider);
        await session.run(feed);
        session.startProfiling();
        for (let run = 0; run < 3; run++) await session.run(feed);
        return session.endProfiling();""",
        provider=web_provider,
        feed=rows(8 if web_provider == "webgpu" else 3000),
    )

    def kernels(frame, path=()):
        path = (*path, frame["frame"]["name"])
        return [each for child in frame["children"] for each in kernels(child, path)] or [(path, frame["metrics"])]

    found = kernels(profile[0])
    assert ("ROOT", "<captured_at>", "net", "first", "MatMul") in [path[:-1] for path, _ in found]
    assert {metrics["count"] for _, metrics in found} == {3}
    assert sum(metrics["time (ns)"] for _, metrics in found) > 0
    assert max(metrics["flops"] for _, metrics in found) >= 3 * 2 * 8 * 64 * 96
    (tmp_path / "web.hatchet").write_text(json.dumps(profile))
    assert run_application(["view", str(tmp_path / "web.hatchet")]) == 0


def test_it_runs_in_a_worker(tab, sites, web_provider):
    folder = sites(mlp())
    (folder / "worker.mjs").write_text(
        """import { InferenceSession, Tensor } from "./ostinato.mjs";
        onmessage = async ({ data: [provider, x] }) => {
          const session = await InferenceSession.create("./model.json", { executionProviders: [provider] });
          postMessage((await session.run({ x: new Tensor(x, [1, 64]) })).y.data);
        };"""
    )
    script = """const worker = new Worker(new URL("worker.mjs", modelUrl), { type: "module" });
        worker.postMessage([provider, x.data]);
        return new Tensor((await new Promise((resolve) => { worker.onmessage = resolve; })).data, [1, 8]);"""
    assert_close([tab.run(folder, script, provider=web_provider, **rows(1))], expected(mlp(), [rows(1)])[0])


@pytest.mark.parametrize("version", VERSIONS)
def test_it_runs_what_earlier_releases_exported(tab, root, sites, web_provider, version):
    extract(version, root / f"format_{version}")
    for name, model, feeds in [("control", CONTROL, CONTROL_FEEDS), ("decoder", DECODER, [decoder_feed(70)])]:
        url = f"{tab.origin}format_{version}/web/{name}/model.json"
        got = tab.run(sites(CONTROL), RUN_EACH, provider=web_provider, feeds=feeds, model=url)
        assert_close(got, expected(model, feeds))
