"""WebAssembly's threads, and `env.wasm.proxy`."""

import numpy as np
import pytest

from ostinato._web.entry import PLAYER
from tests.support import assert_close, build, normal, reference
from tests.web.harness import RUN_EACH, Tab, export, in_node, node
from tests.web.models import CONTROL, CONTROL_FEEDS, control_feed
from tests.web.vite import built_with_vite

# Its kernels have many parts, local memory, a fault, and a sum that is split.
WIDE = build(
    """g (int64[N] ids) => (float[N, 200] y, float total) {
        rows = Gather(table, ids)
        product = MatMul(rows, w)
        y = Softmax(product)
        total = ReduceSum<keepdims = 0>(product) }""",
    table=normal(50, 96),
    w=abs(normal(96, 200)) / 8,
)
FEEDS = [{"ids": np.arange(count) % 50} for count in (700, 1, 0, 37)]


@pytest.fixture(scope="module")
def wide(root):
    return export(root, WIDE, "--target", "wasm")


@pytest.fixture(scope="module")
def control(root):
    return export(root, CONTROL, "--target", "wasm")


@pytest.fixture
def new_tab(browser, origin):
    """One whose `env` and workers are its own."""
    with browser.new_page() as page:
        yield (tab := Tab(page, origin))
        assert not tab.errors


@pytest.mark.parametrize("place", ["page", "node"])
def test_results_have_the_same_bits_on_any_number_of_threads_and_through_the_proxy(new_tab, wide, place):
    script = f"""const all = [];
        for (const [numThreads, proxy] of [[1, false], [2, false], [5, false], [1, true], [3, true]]) {{
          Object.assign(env.wasm, {{ numThreads, proxy }});
          all.push(await (async () => {{ {RUN_EACH} }})());
        }}
        return all;"""
    run = new_tab.run if place == "page" else in_node
    first, *others = run(wide, script, provider="wasm", feeds=FEEDS, model=None)
    assert_close(first, [reference(WIDE).run(None, feed) for feed in FEEDS])
    assert_close(others, [first] * 4, 0)
    assert not new_tab.warnings


def test_each_part_is_done_once_by_threads_that_then_sleep():
    script = """import assert from "node:assert";
        import { Worker } from "node:worker_threads";
        import { Scheduler } from "./wasm/scheduler.mjs";
        // In place of a module, a kernel that counts its calls by part and by thread.
        const counts = new Int32Array(new SharedArrayBuffer(4 * 32));
        const load = (scheduler, counts) => {
          const kernel = (table, part, parts, local) => {
            Atomics.add(counts, part, 1);
            Atomics.add(counts, local, 1);
            // The caller keeps its part until the worker has had one.
            while (table === 1 && !Atomics.load(counts, 31));
            if (table === 2 && part === 1) throw new Error();
          };
          WebAssembly.instantiate = async () => ({ exports: { kernel } });
          return scheduler.add({ locals: [30, 31], first: 0 });
        };
        const scheduler = new Scheduler(0, 2);
        await load(scheduler, counts);
        const source = `import("./wasm/scheduler.mjs").then(async ({ Scheduler }) => {
          const [words, counts] = require("node:worker_threads").workerData, scheduler = new Scheduler(1, 2, words);
          await (${load})(scheduler, counts);
          scheduler.serve(0);
        })`;
        new Worker(source, { eval: true, execArgv: [], workerData: [scheduler.words, counts] });
        for (let turn = 0; turn < 3000; turn++) {
          const parts = 2 + (turn % 20), isWaking = turn % 1000 === 0;
          // Only a sleeping thread can be notified.
          while (isWaking && !scheduler.words.some((_, place) => Atomics.notify(scheduler.words, place)))
            await new Promise((resolve) => setTimeout(resolve, 5));
          counts.fill(0);
          scheduler.launch(0, Number(isWaking), parts);
          assert.deepEqual([...counts.subarray(0, 30)], Array.from({ length: 30 }, (_, part) => Number(part < parts)));
        }
        assert.throws(() => scheduler.launch(0, 2, 8), /trapped/);
        scheduler.launch(0, 0, 8);
        scheduler.interrupt();
        console.log("done");"""
    assert node(script, PLAYER) == "done\n"


def test_sessions_share_workers_which_end_with_the_last_of_them(new_tab, wide):
    alive, results = new_tab.run(
        wide,
        """let workers = 0;
        globalThis.Worker = class extends Worker {
          constructor(...given) { super(...given); workers++; }
          terminate() { super.terminate(); workers--; }
        };
        env.wasm.numThreads = 3;
        const sessions = [await open("wasm"), await open("wasm")], alive = [workers], results = [];
        const settle = async () => alive.push(await new Promise((resolve) => setTimeout(() => resolve(workers), 200)));
        for (const session of sessions) results.push((await session.run(feed)).y);
        await settle();
        await sessions[0].release();
        results.push((await sessions[1].run(feed)).y);
        await settle();
        await sessions[1].release();
        await settle();
        return [alive, results];""",
        feed=FEEDS[0],
    )
    assert alive == [0, 2, 2, 0]
    assert_close(results, results[:1] * 3, 0)


@pytest.mark.parametrize("proxy", [False, True])
def test_a_fault_is_reported_and_node_exits_without_a_release(wide, proxy):
    script = """Object.assign(env.wasm, { numThreads: 2, proxy });
        const session = await open("wasm");
        return [await failure(session.run(bad)), (await session.run(good)).y];"""
    error, y = in_node(wide, script, proxy=proxy, bad={"ids": np.array([0] * 699 + [50])}, good=FEEDS[0])
    assert "InvalidArgument" in error and "Gather" in error
    assert_close(y, reference(WIDE).run(None, FEEDS[0])[0])


@pytest.mark.parametrize("number", [-1, 1.5, "many", 1000])
def test_a_bad_number_of_threads_is_refused(tab, wide, number):
    script = """env.wasm.numThreads = number;
        return failure(open("wasm").finally(() => delete env.wasm.numThreads));"""
    assert f"InvalidArgument: env.wasm.numThreads is {number}" in tab.run(wide, script, number=number)


def test_a_page_that_is_not_isolated_has_one_thread_and_is_told_why(new_tab, wide):
    new_tab.page.goto(f"{new_tab.origin}?unisolated")
    script = """Object.assign(env.wasm, { numThreads: 2, proxy: true });
        return [(await (await open("wasm")).run(feed)).y, env.wasm.numThreads];"""
    y, threads = new_tab.run(wide, script, feed=FEEDS[0])
    assert_close(y, reference(WIDE).run(None, FEEDS[0])[0])
    (warning,) = new_tab.warnings
    assert threads == 1 and "Cross-Origin-Embedder-Policy" in warning


def test_a_page_that_cannot_load_workers_runs_the_model_itself(new_tab, wide):
    new_tab.page.route("**/*worker.mjs", lambda route: route.fulfill(status=404))
    script = f"Object.assign(env.wasm, {{ numThreads: 2, proxy: true }}); {RUN_EACH}"
    got = new_tab.run(wide, script, provider="wasm", feeds=FEEDS, model=None)
    assert_close(got, [reference(WIDE).run(None, feed) for feed in FEEDS])
    assert "in spite of env.wasm.proxy" in new_tab.warnings[0] and "one thread, not 2" in new_tab.warnings[1]


def test_the_proxy_runs_control_flow_and_profiles_with_no_kernel_in_the_page(new_tab, control):
    results, profile, stopped = new_tab.run(
        control,
        """env.wasm.proxy = true;
        WebAssembly.compile = WebAssembly.instantiate = null;
        const session = await open("wasm", { enableProfiling: true }), options = {};
        const results = await Promise.all(feeds.map(async (feed) => Object.values(await session.run(feed))));
        const profile = JSON.stringify(session.endProfiling());
        setTimeout(() => (options.terminate = true), 20);
        return [results, profile, await failure(session.run(endless, options))];""",
        feeds=CONTROL_FEEDS,
        endless=control_feed([1], turns=2**30),
    )
    assert_close(results, [reference(CONTROL).run(None, feed) for feed in CONTROL_FEEDS])
    assert '"operator":"Gather"' in profile and "terminate" in stopped


def test_the_proxy_reports_a_lack_of_memory_and_goes_on(tmp_path):
    model = build("g (int64[2] shape, float k) => (float s) { a = Expand(k, shape) b = CumSum(a, one) "
        "s = ReduceMax<keepdims = 0>(b) }", one=np.array(1))  # fmt: skip
    script = """env.wasm.proxy = true;
        const session = await open("wasm");
        return [await failure(session.run(large)), (await session.run(small)).s];"""
    large, small = ({"shape": np.array([rows, 2**15]), "k": np.array(1, np.float32)} for rows in (2**15, 2))
    error, total = in_node(export(tmp_path, model, "--target", "wasm"), script, large=large, small=small)
    assert "EPFail: WebAssembly is out of memory" in error and total == 2**15


def test_vite_bundles_the_workers(browser, origin, root, wide):
    main = """import { env, InferenceSession, Tensor, modelUrl } from "ostinato-model-wasm";
        console.warn = (text) => (document.title = text);
        const ids = new Tensor("int64", new BigInt64Array(700)), totals = new Set();
        for (const proxy of [false, true]) {
          Object.assign(env.wasm, { numThreads: 2, proxy });
          totals.add((await (await InferenceSession.create(modelUrl)).run({ ids })).total.data[0]);
        }
        document.title ||= [...totals];"""
    _, total = reference(WIDE).run(None, {"ids": np.zeros(700, np.int64)})
    assert float(built_with_vite(browser, origin, root, wide, main)) == pytest.approx(total, 1e-4)
