"""Outputs that append to an input stay in WebAssembly's memory, and still belong to the caller."""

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
# Each step is a feed, and the step whose outputs it takes. No output is read before the session is released.
CHAIN = """env.wasm.proxy = proxy;
    const session = await open("wasm"), results = [];
    for (const [feed, from] of steps) {
      const { present, more } = results[from] ?? {};
      results.push(await session.run({ ...feed, ...(present && { past: present }), ...(more && { values: more }) }));
    }
    await session.release();
    return results;"""


def chained(model, steps):
    peer, results = reference(model), []
    for feed, source in steps:
        earlier = results[source] if source is not None else {}
        fed = {name: earlier[output] for name, output in [("past", "present"), ("values", "more")] if output in earlier}
        results.append(dict(zip([each.name for each in peer.get_outputs()], peer.run(None, feed | fed))))
    return results


def check(folder, model, steps, proxy=False):
    got = in_node(folder, CHAIN, steps=steps, proxy=proxy)
    assert_close([list(each.values()) for each in got], [list(each.values()) for each in chained(model, steps)])


@pytest.fixture(scope="module")
def concat(root):
    return export(root, CONCAT, "--target", "wasm")


@pytest.mark.parametrize("proxy", [False, True])
def test_outputs_keep_their_values_through_growth_forks_and_new_sequences(concat, proxy):
    def step(source, rows, batch=1, past=0):
        return {"x": normal(batch, 2, rows, 3, seed=rows), "past": normal(batch, 2, past, 3)}, source

    steps = [step(None, 5), step(0, 1), step(1, 2), step(1, 3), step(3, 40), step(4, 0), step(2, 1)]
    check(concat, CONCAT, [*steps, step(None, 1, 3, 9), step(7, 4, 3), step(5, 6)], proxy)


def test_any_axis_and_type_may_grow(root):
    rows = np.arange(14, dtype=np.int8).reshape(2, 7)
    steps = [({"x": rows[:, n : n + 3], "past": rows[:, :1]}, n - 1 if n else None) for n in range(5)]
    check(export(root, LAST_AXIS, "--target", "wasm"), LAST_AXIS, steps)


@pytest.mark.parametrize(
    "body",
    [
        "present = Concat<axis = 1>(past, past, x)  y = Identity(past)",
        "n = Neg(past)  present = Concat<axis = 1>(past, n)  y = Concat<axis = 1>(past, x)",
        "present = Concat<axis = 1>(past, x)  y = Concat<axis = 1>(present, x)",
        "present = Concat<axis = 1>(past, x)  y = Identity(present)",
        "present = Concat<axis = 1>(past, x)  y = Concat<axis = 1>(x, past)",
        "at = NonZero(x)  f = Cast<to = 1>(at)  present = Concat<axis = 1>(past, f)  y = Transpose(present)",
    ],
    ids=["repeated", "twice", "extended", "renamed", "crossed", "sized by data"],
)
def test_the_model_may_use_its_cache_in_other_ways(root, body):
    model = build(f"g (float[2, N] x, float[2, P] past) => (float[2, S] present, float[A, B] y) {{ {body} }}")
    steps = [({"x": normal(2, 1 + n % 2, seed=n), "past": normal(2, 4)}, n - 1 if n else None) for n in range(4)]
    check(export(root, model, "--target", "wasm"), model, steps)


def test_a_padded_batch_does_not_overwrite_the_cache_that_it_was_fed(root):
    def step(source, rows, total, lasts):
        empty = normal(2, 1, 0, 16)
        feed = {"x": normal(2, rows, 48, seed=total), "past": empty, "values": empty}
        return feed | {"last": np.int32(lasts), "total": np.array(total, np.int32)}, source

    even = [step(None, 5, 5, [4, 4]), step(0, 1, 6, [5, 5]), step(1, 1, 7, [6, 6])]
    steps = [*even, step(2, 1, 8, [7, 2])]
    got = in_node(export(root, ATTENTION, "--target", "wasm"), CHAIN, steps=steps, proxy=False)
    *expected, padded = chained(ATTENTION, steps)
    assert_close([list(each.values()) for each in got[:3]], [list(each.values()) for each in expected])
    assert_close([got[3]["y"], got[3]["present"][:, :, :3]], [padded["y"], padded["present"][:, :, :3]])


def test_a_change_to_an_output_is_seen_when_it_is_fed_back(concat):
    script = """const session = await open("wasm"), { present: past } = await session.run({ x, past: x });
        past.data.fill(7);
        const filled = new Tensor("float32", new Float32Array(18), [1, 2, 3, 3]);
        await session.run({ x, past }, { present: filled });
        past.dispose();
        return [filled, await failure(session.run({ x, past }))];"""
    filled, error = in_node(concat, script, x=(x := normal(1, 2, 1, 3)))
    assert_close([filled], [np.concatenate([np.full((1, 2, 2, 3), 7, np.float32), x], 2)], 0)
    assert "disposed" in error


def test_the_bytes_copied_grow_no_faster_than_the_sequence(concat):
    script = """const session = await open("wasm"), { set } = Uint8Array.prototype;
        let [past, copied] = [x, 0];
        Uint8Array.prototype.set = function (source, offset) {
          copied += source.length;
          set.call(this, source, offset);
        };
        for (let step = 0; step < 500; step++) past = (await session.run({ x, past })).present;
        return [copied, past.dims];"""
    copied, dims = in_node(concat, script, x=(x := normal(1, 2, 1, 3)))
    assert dims == [1, 2, 501, 3] and 500 * x.nbytes < copied < 20 * 500 * x.nbytes
