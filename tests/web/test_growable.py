"""Outputs that append to an input stay in the session's memory, and still belong to the caller."""

import numpy as np
import pytest

from tests.support import assert_close, build, normal, reference
from tests.web.harness import export, in_node

CONCAT = build(
    """g (float[B, 2, N, 3] x, float[B, 2, P, 3] past) => (float[B, 2, S, 3] present, float[B, 2, 3] y) {
        present = Concat<axis = 2>(past, x)
        y = ReduceMax<keepdims = 0>(present, rows) }""",
    rows=np.array([2]),
)
LAST_AXIS = build("g (int8[2, N] x, int8[2, P] past) => (int8[2, S] present) { present = Concat<axis = 1>(past, x) }")
ATTENTION = build(
    """g (float[B, N, 48] x, float[B, 1, P, 16] past, float[B, 1, P, 16] values, int32[B] last, int32 total)
        => (float[B, N, 16] y, float[B, 1, S, 16] present, float[B, 1, S, 16] more) {
        y, present, more = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            x, , , past, values, last, total) }"""
)
# As Optimum merges a decoder's first run with its later ones. The first ignores `past`, and makes `memory`.
MERGED = build(
    """g (float[B, 2, N, 3] x, float[C, 2, P, 3] past, float[A, 64] known, bool[1] is_later)
        => (float[B, 2, S, 3] present, float[D, 64] memory, float[B, 2, 3] y) {
        present, memory, y = If(is_later) <
            then_branch = later () => (float[B, 2, S, 3] longer, float[0, 64] none, float[B, 2, 3] sum) {
                longer = Concat<axis = 2>(past, x)
                none = Constant<value = float[0, 64] {}>()
                most = ReduceMax<keepdims = 0>(longer, rows)
                mean = ReduceMean<keepdims = 0>(known)
                sum = Add(most, mean) },
            else_branch = first () => (float[B, 2, N, 3] anew, float[64, 64] made, float[B, 2, 3] least) {
                anew = Neg(x)
                total = ReduceSum<keepdims = 0>(x)
                made = Mul(table, total)
                least = ReduceMin<keepdims = 0>(x, rows) }> }""",
    rows=np.array([2]),
    table=normal(64, 64),
)
MERGED_ATTENTION = build(
    """g (float[B, N, 48] x, float[B, 1, P, 16] past, float[B, 1, P, 16] values, int32[B] last, int32 total)
        => (float[B, N, 16] y, float[B, 1, S, 16] present, float[B, 1, S, 16] more) {
        length = Shape<start = 2, end = 3>(past)
        is_later = Cast<to = 9>(length)
        y, present, more = If(is_later) <
            then_branch = later () => (float[B, N, 16] a, float[B, 1, S, 16] b, float[B, 1, S, 16] c) {
                a, b, c = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
                    x, , , past, values, last, total) },
            else_branch = first () => (float[B, N, 16] d, float[B, 1, S, 16] e, float[B, 1, S, 16] f) {
                d, e, f = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
                    x, , , past, values, last, total) }> }"""
)
BY_TURNS = """rows = Shape<start = 1>(x)  one = Constant<value = int64[1] {1}>()  is_one = Equal(rows, one)
    present = If(is_one) <then_branch = a () => (float[2, S] longer) { longer = Concat<axis = 1>(past, x) },
        else_branch = b () => (float[2, S] other) { other = Neg(past) }>"""
OPEN = """env.wasm.proxy = place === "proxy";
    const onGpu = { preferredOutputLocation: place };
    const session = await (["wasm", "proxy"].includes(place) ? open("wasm") : open("webgpu", onGpu));"""
# Each step is a feed, and the step whose outputs it takes. No output is read before the session is released.
CHAIN = f"""{OPEN} const results = [];
    for (const [feed, from] of steps) {{
      const {{ present, more }} = results[from] ?? {{}};
      const cache = {{ ...(present && {{ past: present }}), ...(more && {{ values: more }}) }};
      results.push(await session.run({{ ...feed, ...cache }}));
    }}
    await session.release();
    return results;"""
# Counts the bytes that the host copies, and those that it has the GPU copy.
COUNTING = """let copied = 0;
    const counted = [
      [Object.getPrototypeOf(Uint8Array.prototype), "set", (source) => source.byteLength],
      [Object.getPrototypeOf(Uint8Array.prototype), "slice", function () { return this.byteLength; }],
      [GPUCommandEncoder.prototype, "copyBufferToBuffer", (...given) => given[4]],
      [GPUQueue.prototype, "writeBuffer", (buffer, offset, data) => data.byteLength],
    ].map(([owner, name, bytes]) => {
      const original = owner[name];
      owner[name] = function (...given) {
        copied += bytes.apply(this, given) ?? 0;
        return original.apply(this, given);
      };
      return () => { owner[name] = original; };
    });
    const finish = async () => {
      for (const restore of counted) restore();
      await session.release();
      return copied;
    };"""


@pytest.fixture(params=["wasm", "proxy", "cpu", "gpu-buffer"])
def run(request, root, tab, builds):
    """Runs a script on WebAssembly, here or in a worker, or on WebGPU with its outputs in either place."""

    def running(model, script, **given):
        builds[model] = builds.get(model) or export(root, model)
        return tab.run(builds[model], script, place=request.param, **given)

    return running


@pytest.fixture(scope="module")
def builds():
    return {}


def chained(model, steps):
    peer, results = reference(model), []
    for feed, source in steps:
        earlier = results[source] if source is not None else {}
        fed = {name: earlier[output] for name, output in [("past", "present"), ("values", "more")] if output in earlier}
        results.append(dict(zip([each.name for each in peer.get_outputs()], peer.run(None, feed | fed))))
    return results


def check(run, model, steps):
    assert_close(run(model, CHAIN, steps=steps), chained(model, steps))


def test_outputs_keep_their_values_through_growth_forks_and_new_sequences(run):
    def step(source, rows, batch=1, past=0):
        return {"x": normal(batch, 2, rows, 3, seed=rows), "past": normal(batch, 2, past, 3)}, source

    steps = [step(None, 5), step(0, 1), step(1, 2), step(1, 3), step(3, 40), step(4, 0), step(2, 1)]
    check(run, CONCAT, [*steps, step(None, 1, 3, 9), step(7, 4, 3), step(5, 6)])


def test_any_axis_and_type_may_grow(run):
    rows = np.arange(14, dtype=np.int8).reshape(2, 7)
    check(run, LAST_AXIS, [({"x": rows[:, n : n + 3], "past": rows[:, :1]}, n - 1 if n else None) for n in range(5)])


@pytest.mark.parametrize(
    "body",
    [
        "present = Concat<axis = 1>(past, past, x)  y = Identity(past)",
        "n = Neg(past)  present = Concat<axis = 1>(past, n)  y = Concat<axis = 1>(past, x)",
        "present = Concat<axis = 1>(past, x)  y = Concat<axis = 1>(present, x)",
        "present = Concat<axis = 1>(past, x)  y = Identity(present)",
        "present = Concat<axis = 1>(past, x)  y = Concat<axis = 1>(x, past)",
        "at = NonZero(x)  f = Cast<to = 1>(at)  present = Concat<axis = 1>(past, f)  y = Transpose(present)",
        f"{BY_TURNS}  y = Neg(present)",
        f"{BY_TURNS}  y = Neg(past)",
    ],
    ids=["repeated", "twice", "extended", "renamed", "crossed", "sized by data", "after a branch", "beside a branch"],
)
def test_the_model_may_use_its_cache_in_other_ways(root, body):
    model = build(f"g (float[2, N] x, float[2, P] past) => (float[2, S] present, float[A, B] y) {{ {body} }}")
    steps = [({"x": normal(2, 1 + n % 2, seed=n), "past": normal(2, 4)}, n - 1 if n else None) for n in range(4)]
    got = in_node(export(root, model, "--target", "wasm"), CHAIN, steps=steps, place="wasm")
    assert_close(got, chained(model, steps))


def test_an_arm_that_makes_the_cache_anew_leaves_the_one_that_it_was_fed(run):
    def step(source, rows, is_later, batch=1):
        feed = {"x": normal(batch, 2, rows, 3, seed=rows), "past": normal(1, 2, 1, 3), "known": normal(2, 64)}
        return feed | {"is_later": np.array([is_later])}, source

    steps = [step(None, 5, False), step(0, 1, True), step(1, 2, True), step(2, 3, False), step(2, 4, True)]
    check(run, MERGED, [*steps, step(4, 2, False, batch=3), step(5, 30, True, batch=3), step(3, 1, True)])


@pytest.mark.parametrize("model", [ATTENTION, MERGED_ATTENTION], ids=["plain", "merged"])
def test_a_padded_batch_does_not_overwrite_the_cache_that_it_was_fed(run, model):
    def step(source, rows, total, lasts):
        empty = normal(2, 1, 0, 16)
        feed = {"x": normal(2, rows, 48, seed=total), "past": empty, "values": empty}
        return feed | {"last": np.int32(lasts), "total": np.array(total, np.int32)}, source

    even = [step(None, 5, 5, [4, 4]), step(0, 1, 6, [5, 5]), step(1, 1, 7, [6, 6])]
    steps = [*even, step(2, 1, 8, [7, 2])]
    *got, last = run(model, CHAIN, steps=steps)
    *expected, padded = chained(ATTENTION, steps)
    assert_close(got, expected)
    assert_close([last["y"], last["present"][:, :, :3]], [padded["y"], padded["present"][:, :, :3]])


def test_a_change_to_an_output_is_seen_when_it_is_fed_back(run):
    script = f"""{OPEN} const {{ present: past }} = await session.run({{ x, past: x }});
        const sevens = new Float32Array(12).fill(7);
        if (place === "gpu-buffer") env.webgpu.device.queue.writeBuffer(past.gpuBuffer, 0, sevens);
        else past.data.set(sevens);
        const filled = new Tensor("float32", new Float32Array(18), [1, 2, 3, 3]);
        await session.run({{ x, past }}, {{ present: filled }});
        past.dispose();
        return [filled, await failure(session.run({{ x, past }}))];"""
    filled, error = run(CONCAT, script, x=(x := normal(1, 2, 1, 3)))
    assert_close([filled], [np.concatenate([np.full((1, 2, 2, 3), 7, np.float32), x], 2)], 0)
    assert "disposed" in error


def test_a_run_takes_an_output_as_it_was_when_the_run_was_called(run):
    script = f"""{OPEN} const {{ memory: known }} = await session.run(first);
        await known.getData();
        const {{ memory: unread }} = await session.run(first);
        const pending = session.run({{ ...later, known: unread }});
        (await unread.getData()).fill(1);
        const runWith = (known) => session.run({{ ...later, known }});
        return [await runWith(known), await pending, await runWith(unread)];"""
    first = {"x": normal(1, 2, 1, 3), "past": normal(1, 2, 1, 3), "known": normal(1, 64), "is_later": np.array([False])}
    later, peer = first | {"is_later": np.array([True])}, reference(MERGED)
    (memory,) = peer.run(["memory"], first)
    expected = [peer.run(["y"], later | {"known": known})[0] for known in (memory, memory, np.ones_like(memory))]
    assert_close([each["y"] for each in run(MERGED, script, first=first, later=later)], expected)


def test_another_session_takes_an_output_that_has_not_been_read(run):
    script = f"""{OPEN} const {{ present: past }} = await session.run({{ x, past: x }}), results = [];
        for (const provider of ["webgpu", "wasm"]) {{
          const other = await open(provider);
          results.push((await other.run({{ x: past, past }})).present);
          await other.release();
        }}
        return [...results, (await session.run({{ x: past, past }})).present];"""
    assert_close(run(CONCAT, script, x=(x := normal(1, 2, 1, 3))), [np.tile(x, (1, 1, 4, 1))] * 3, 0)


def test_the_bytes_copied_grow_no_faster_than_the_sequence(run):
    script = f"""{OPEN} {COUNTING} let past = x;
        for (let step = 0; step < 300; step++) past = (await session.run({{ x, past }})).present;
        return [await finish(), past.dims];"""
    copied, dims = run(CONCAT, script, x=(x := normal(1, 2, 1, 3)))
    assert dims == [1, 2, 301, 3] and 300 * x.nbytes < copied < 30 * 300 * x.nbytes


def test_a_merged_decoder_copies_neither_its_cache_nor_what_it_is_fed_at_every_step(run):
    script = f"""{OPEN} let {{ present: past, memory: known }} = await session.run(first);
        {COUNTING}
        const later = {{ ...first, known, is_later }};
        for (let step = 0; step < 300; step++) past = (await session.run({{ ...later, past }})).present;
        return [await finish(), past.dims];"""
    first = {"x": (x := normal(1, 2, 1, 3)), "past": x, "known": normal(1, 64), "is_later": np.array([False])}
    copied, dims = run(MERGED, script, first=first, is_later=np.array([True]))
    assert dims == [1, 2, 301, 3] and 300 * x.nbytes < copied < 30 * 300 * x.nbytes


def test_a_cache_on_the_gpu_is_freed_with_its_last_output(root, tab):
    script = """const live = new Set(), { createBuffer } = GPUDevice.prototype, { destroy } = GPUBuffer.prototype;
        GPUDevice.prototype.createBuffer = function (given) {
          const buffer = createBuffer.call(this, given);
          return live.add(buffer) && buffer;
        };
        GPUBuffer.prototype.destroy = function () { live.delete(this); destroy.call(this); };
        const session = await open("webgpu", { preferredOutputLocation: "gpu-buffer" }), outputs = [x];
        while (outputs.length < 10) outputs.push((await session.run({ x, past: outputs.at(-1) }, ["present"])).present);
        await session.release();
        const held = live.size;
        for (const output of outputs) output.dispose();
        Object.assign(GPUDevice.prototype, { createBuffer });
        Object.assign(GPUBuffer.prototype, { destroy });
        return [held, live.size];"""
    held, left = tab.run(export(root, CONCAT, "--target", "webgpu"), script, x=normal(1, 2, 1, 3))
    assert held > 0 == left
