"""The full build. Exporting it needs npm's registry and PyPI."""

import functools
import json

import ml_dtypes
import numpy as np
import onnx
import pytest

from ostinato._web.pyodide import LIBRARIES
from ostinato._web.serving import Preview
from tests.support import assert_close, build, mlp, normal, reference, rows, session
from tests.web.harness import RUN_EACH, Tab, in_node, manifest, node
from tests.web.models import CONTROL, CONTROL_FEEDS, DOUBLES, SUM, TEXT
from tests.web.vite import built_with_vite


@pytest.fixture(scope="session")
def served(root):
    """Gives the URL of a model."""

    @functools.cache
    def serve(model):
        name = f"{serve.cache_info().currsize}.onnx"
        (root / name).write_bytes(model)
        return f"/{name}"

    return serve


def texts(*items):
    return np.array(items, object)


ZIP = build(
    """g (float[N, 2] x) => (seq(map(string, float)) y) {
        p = Softmax(x)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(p) }"""
)
CASES = {
    "control": (CONTROL, CONTROL_FEEDS),
    "guards": (SUM, [{"x": normal(2, 3), "axes": np.array([axis])} for axis in (0, 1, 0)]),
    "strings": (TEXT, [{"x": texts("ré", "", "𝄞")}, {"x": texts()}]),
    "host between kernels": (
        build("g (string[N] x) => (float[N] y) { n = Cast<to = 1>(x)  y = Neg(n) }"),
        [{"x": texts("1.5", "-2e3")}],
    ),
    "maps": (ZIP, [{"x": normal(3, 2)}]),
    "sequences": (
        build("g (seq(float[N]) s, float[N] x) => (seq(float[N]) y) { n = Neg(x)  y = SequenceInsert(s, n) }"),
        [{"s": [normal(2), normal(3)], "x": normal(1)}],
    ),
    "host reads a cache": (
        build(
            """g (float[2, P] past, float[2, 1] x) => (float[2, S] y, seq(float[2, S]) s) {
                y = Concat<axis = 1>(past, x)
                s = SequenceConstruct(y, past) }"""
        ),
        [{"past": normal(2, 2), "x": normal(2, 1)}],
    ),
    "defaults": (
        build("g (float[2] x, float[2] w) => (float[2] y) { y = Sub(x, w) }", w=normal(2, seed=1)),
        [{"x": normal(2)}, {"x": normal(2), "w": normal(2, seed=2)}],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_models_agree_with_onnxruntime(tab, full, served, web_provider, case):
    model, feeds = CASES[case]
    got = tab.run(full, RUN_EACH, provider=web_provider, feeds=feeds, model=served(model))
    assert_close(got, [reference(model).run(None, feed) for feed in feeds])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4"])
def test_weights_may_have_types_that_numpy_lacks(tab, full, served, dtype):
    weights = {name: (normal(size) * 3).astype(getattr(ml_dtypes, dtype)) for name, size in [("few", 1), ("many", 99)]}
    model = build("g () => (float[99] y) { a = Cast<to = 1>(few)  b = Cast<to = 1>(many)  y = Add(a, b) }", **weights)
    got = tab.run(full, RUN_EACH, provider="wasm", feeds=[{}], model=served(model))
    assert_close(got, [session(model).run(None, {})], 0)


def test_four_bit_tensors_are_packed_as_in_onnxruntime(tab, full, served):
    model = build("g (int4[3] x) => (float[3] f, int4[3] y) { f = Cast<to = 1>(x)  n = Neg(f)  y = Cast<to = 22>(n) }")
    script = """const x = new Tensor("int4", Uint8Array.of(0xf1, 0x07), [3]);
        const { f, y } = await (await open("wasm", {}, model)).run({ x });
        return [[...f.data], [...y.data].map((byte) => byte & 255)];"""
    assert tab.run(full, script, model=served(model)) == [[1, -1, 7], [0x1F, 0x09]]


def test_complex_numbers_pass_through_host_nodes(tab, full, served):
    model = build("g (complex64[2] x, int64[1] i) => (complex64[1] y) { y = Gather(x, i) }")
    script = """const x = new Tensor("complex64", [1, 2, 3, 4], [2]), i = new Tensor("int64", [1]);
        return [...(await (await open("wasm", {}, model)).run({ x, i })).y.data];"""
    assert tab.run(full, script, model=served(model)) == [3, 4]


LATE_DOUBLES = build("g (double[N, M] x, int64[1] axes) => (double[K] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
SUM_FEED = {"x": np.array([[0.1, 1e-300]]), "axes": np.array([0])}


@pytest.mark.parametrize(
    "model, feed", [(DOUBLES, {"x": SUM_FEED["x"][0]}), (LATE_DOUBLES, SUM_FEED)], ids=["", "late"]
)
def test_float64_runs_on_wasm_and_the_session_says_so(tab, full, served, model, feed):
    script = """const session = await open("webgpu", {}, model), { y } = await session.run(feed);
        return [session.provider, session.declined, y];"""
    provider, declined, y = tab.run(full, script, model=served(model), feed=feed)
    assert provider == "wasm" and "float64" in declined["webgpu"] and "float64" in tab.warnings[0]
    assert_close([y], reference(model).run(None, feed), 0)


def test_external_data_is_taken_from_the_option(tab, full, root):
    onnx.save(onnx.load_from_string(mlp()), root / "split.onnx", save_as_external_data=True, location="split.data")
    script = """const session = await open("wasm", { externalData: ["./split.data"] }, "./split.onnx");
        return [(await session.run(feed)).y, await failure(open("wasm", {}, "./split.onnx"))];"""
    y, error = tab.run(full, script, feed=rows(2))
    assert_close([y], reference(mlp()).run(None, rows(2)))
    assert "'split.data' was not given" in error


def test_errors_name_their_cause_and_leave_the_compiler_working(tab, full, served):
    models = [b"not a model", build("g (float[2] x) => (float[2] y) { y = Nonesuch(x) }")]
    script = """const errors = [];
        for (const model of models) errors.push(await failure(open("webgpu", {}, model)));
        const session = await open("wasm", {}, parse);
        return [...errors, await failure(session.run({ x })), session.stats().hostNodes];"""
    parse = served(build("g (string[N] x) => (float[N] y) { [parse] y = Cast<to = 1>(x) }"))
    damaged, unknown, host, nodes = tab.run(full, script, models=list(map(served, models)), parse=parse, x=texts("a"))
    assert damaged.startswith("InvalidProtobuf") and ".onnx" in damaged
    assert "Nonesuch" in unknown
    assert host.startswith("InvalidArgument: Cast node 'parse'") and nodes == ["parse"]


def test_a_second_visit_does_not_start_python_unless_the_cache_is_damaged(browser, origin, full, served):
    tab, feeds = Tab(browser.new_page(), origin), [{"x": normal(2, 3), "axes": np.array([1])}]
    weighted = build(
        "g (float[N, 3] x, int64[1] axes) => (float[K] y) { p = Mul(x, w)  y = ReduceSum(p, axes) }", w=normal(99, 1, 3)
    )

    def visit():
        tab.page.reload()
        tab.requests.clear()
        for model, given in [(weighted, feeds), (DOUBLES, [{"x": np.array([0.1])}]), (LATE_DOUBLES, [SUM_FEED])]:
            got = tab.run(full, RUN_EACH, provider="webgpu", feeds=given, model=served(model))
            assert_close(got, [session(model).run(None, given[0])])
        return "pyodide.asm.wasm" in tab.requests

    assert [visit(), visit()] == [True, False]
    tab.page.evaluate(
        """async () => { for (const cache of await Promise.all((await caches.keys()).map((name) => caches.open(name))))
            for (const key of await cache.keys())
              if (key.url.endsWith(".bin")) await cache.put(key, new Response("?")) }"""
    )
    assert [visit(), visit()] == [True, False]
    tab.page.close()


def test_a_session_that_has_been_idle_can_still_compile(tab, full, served):
    script = """const { setTimeout } = globalThis, idle = [];
        globalThis.setTimeout = (action, delay) => (delay < 30000 ? setTimeout(action, delay) : -idle.push(action));
        const session = await open("wasm", { enablePlanCache: false }, model), results = [];
        globalThis.setTimeout = setTimeout;
        await idle.at(-1)();
        for (const feed of feeds) results.push(Object.values(await session.run(feed)));
        return [results, session.stats().compiles];"""
    _, feeds = CASES["guards"]
    got, compiles = tab.run(full, script, model=served(SUM), feeds=feeds)
    assert_close(got, [reference(SUM).run(None, feed) for feed in feeds])
    assert compiles > 1


def test_a_first_visit_fetches_the_compiler_while_the_model_arrives(browser, origin, full):
    tab = Tab(browser.new_page(), origin)
    script = """const { promise: started, resolve } = Promise.withResolvers(), whole = Uint8Array.from(model);
        const { fetch } = globalThis, parts = [whole.slice(0, 9), started.then(() => whole.slice(9))];
        const pull = async (stream) => (parts.length ? stream.enqueue(await parts.shift()) : stream.close());
        globalThis.fetch = (url) => (/slow/.test(url) ? new Response(new ReadableStream({ pull })) : fetch(url));
        const session = await open("wasm", { onProgress: ({ stage }) => stage === "compiler" && resolve() }, "/slow");
        return (await session.run({ x })).y;"""
    assert tab.run(full, script, model=list(DOUBLES), x=np.array([21.0])).tolist() == [42]
    tab.page.close()


def test_a_compiler_that_cannot_be_downloaded_is_named(browser, origin, full, served):
    tab = Tab(browser.new_page(), origin)
    tab.page.route("**/packages.zip", lambda route: route.abort())
    error = tab.run(full, "return failure(open('wasm', {}, model))", model=served(DOUBLES))
    assert "cannot download" in error and "packages.zip" in error
    tab.page.close()


def test_the_served_page_has_the_model_and_its_external_data(full, tmp_path):
    onnx.save(onnx.load_from_string(mlp()), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    with Preview(full, manifest(full), tmp_path / "m.onnx", [rows(1)], 0) as server:
        demo = json.loads(server.files["/demo.json"])
        (external,) = demo["externalData"]
        found = [server.files[address.removeprefix(".")] for address in (demo["model"], external["data"])]
    assert (external["path"], found) == ("m.data", [tmp_path / "m.onnx", tmp_path / "m.data"])


def test_it_runs_in_node(full, tmp_path):
    (tmp_path / "model.onnx").write_bytes(TEXT)
    got = in_node(full, RUN_EACH, provider="wasm", feeds=[{"x": texts("a")}], model=str(tmp_path / "model.onnx"))
    assert_close(got, [[texts("aa")]])


@pytest.mark.parametrize("proxy", [False, True])
def test_kernels_that_are_compiled_later_reach_the_threads(tab, full, served, proxy):
    feeds = [{"x": normal(200, 300), "axes": np.array([axis])} for axis in (0, 1, 0)]
    script = f"""Object.assign(env.wasm, {{ numThreads: 3, proxy }});
        try {{ {RUN_EACH} }} finally {{ Object.assign(env.wasm, {{ numThreads: 0, proxy: false }}); }}"""
    got = tab.run(full, script, provider="wasm", feeds=feeds, model=served(SUM), proxy=proxy)
    assert_close(got, [reference(SUM).run(None, feed) for feed in feeds])
    assert not tab.warnings


def test_python_can_import_what_its_snapshot_lacks(full):
    (player,) = full.glob("player-*")
    python = "import fractions, numpy.lib.recfunctions as r; f'{fractions.Fraction(2, 4)} {r.__file__}'"
    script = f"""import {{ readFileSync as read }} from "node:fs";
        import {{ gunzipSync }} from "node:zlib";
        import {{ loadPyodide }} from "./pyodide.mjs";
        import createModule from "./pyodide.asm.mjs";
        import {{ linkingFirst }} from "./{player.name}/full/linking.mjs";
        const libraries = {json.dumps(LIBRARIES)}.map(([path, name]) => [path, new Uint8Array(read(name))]);
        const _loadSnapshot = new Uint8Array(gunzipSync(read("snapshot.gzip")));
        const createPyodideModule = linkingFirst(createModule, libraries);
        const pyodide = await loadPyodide({{ createPyodideModule, _loadSnapshot }});
        pyodide.FS.writeFile("/packages.zip", read("packages.zip"));
        console.log(pyodide.runPython({json.dumps(python)}));"""
    assert node(script, full).split() == ["1/2", "/packages.zip/numpy/lib/recfunctions.py"]


def test_vite_can_bundle_it(browser, origin, root, full, served):
    main = f"""import {{ InferenceSession, Tensor }} from "ostinato-full";
        const session = await InferenceSession.create("{served(DOUBLES)}");
        document.title = (await session.run({{ x: new Tensor("float64", [21]) }})).y.data[0];"""
    assert built_with_vite(browser, origin, root, full, main) == "42"


def test_the_manifest_lists_what_it_holds(full):
    found = manifest(full)
    assert found["name"] == "ostinato-full"
    assert {"Conv", "StringConcat", "ai.onnx.ml.ZipMap", "com.microsoft.MatMulNBits"} <= set(found["operators"])
    assert {"float64", "string", "int4"} <= set(found["types"])
    assert max(found["files"].values()) <= 24 << 20
