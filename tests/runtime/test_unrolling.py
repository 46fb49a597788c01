from tests.support import agree, assert_close, build, graph_id, normal

SCAN = """g (float[N] s, float[T, N] xs) => (float[N] last, float[T, N] ys) {
    last, ys = Scan <num_scan_inputs = 1, body = b (float[N] a, float[N] x) => (float[N] c, float[N] y)
        { h = Tanh(a) c = Add(h, x) y = Mul(c, x) }> (s, xs) }"""


def test_a_few_records_serve_a_loop_of_any_length(provider):
    feeds = [{"s": normal(width), "xs": normal(steps, width)} for steps, width in [(383, 4), (300, 3), (383, 4)]]
    ours = agree(build(SCAN), *feeds, provider=provider)
    captures = ours.stats()["captures"]
    for steps in 257, 341, 382:
        feed = {"s": normal(4), "xs": normal(steps, 4)}
        assert_close(ours.run(None, feed), ours.run(None, feed, graph_id(-1)), 0)
    assert ours.stats()["captures"] == captures < 12
    assert ours.stats()["records"] <= 3
