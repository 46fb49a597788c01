"""Kernels that do not depend on one another need not wait for one another, and give the same answer in any order."""

import numpy as np
import pytest

from ostinato._heuristics import MAX_IDLE_SLOTS
from tests.compiler.ops.tables import feeds, model
from tests.compiler.oracle import agree_at_every_stage
from tests.support import agree, graph_id


def towers(count, source="x", result="y"):
    """Each is three convolutions of its own sizes, and their results are concatenated."""
    nodes = []
    for n in range(count):
        name, pads = f"{result}{n}", f"<pads = {[n % 3] * 4}, dilations = {[n % 3 or 1] * 2}>"
        window = "3, 3" if n % 3 else "1, 1"
        nodes.append(f"{name}a = Conv{pads}({source}, normal[{8 + n}, 16, {window}]); {name}b = Tanh({name}a)")
        nodes.append(f"{name}c = Conv({name}b, normal[12, {8 + n}, 1, 1]); {name}d = Tanh({name}c)")
        nodes.append(f"{name}e = Conv({name}d, normal[8, 12, 1, 1])")
    parts = ", ".join(f"{result}{n}e" for n in range(count))
    nodes.append(f"{result}z = Concat<axis = 1>({parts}); {result}w = Conv({result}z, normal[16, {8 * count}, 1, 1])")
    return "; ".join([*nodes, f"{result} = Tanh({result}w)"])


def longest_path(program):
    (segment,), depths = program.segments, []
    for after in program.dependencies(segment):
        depths.append(1 + max((depths[number] for number in after), default=0))
    return max(depths)


def compiled(nodes, device="cuda"):
    (feed,) = feeds("1x16x9x9")
    return agree_at_every_stage(model(nodes, feed, fixed=range(4)), device, feed, 1e-3)


def test_neither_slots_nor_a_concatenation_make_branches_wait():
    assert longest_path(compiled(f"{towers(3, result='h')}; {towers(3, 'h')}")) == longest_path(
        compiled(f"{towers(1, result='h')}; {towers(1, 'h')}")
    )


def test_many_branches_take_few_more_slots():
    alone, beside = (len(set(compiled(towers(24), device).slots.values())) for device in ("webgpu", "cuda"))
    assert alone < beside <= alone + MAX_IDLE_SLOTS


def test_a_scatter_into_a_concatenation_follows_the_copy_of_its_base():
    nodes = "a = Softmax(x); b = ScatterND(a, z, w); c = Softmax<axis = 0>(x); d = Concat<axis = 0>(b, c)"
    (feed,) = feeds("5x40,1x40,1x1:int64<5")
    agree_at_every_stage(model(f"{nodes}; MatMul(d, normal[40, 8])", feed, fixed=[0, 1]), "cuda", feed)


@pytest.mark.parametrize("count", [3, 12])
def test_a_replay_of_branches_has_the_bits_of_one_launch_after_another(provider, count):
    small, large = feeds("1x16x9x9 3x16x40x40")
    built = model(f"{towers(count, result='h')}; {towers(3, 'h')}", small, fixed=[1])
    opened = agree(built, small, provider=provider, tolerance=1e-3)
    for feed in small, large:
        (expected,) = opened.run(None, feed, graph_id(-1))
        assert all(np.array_equal(opened.run(None, feed)[0], expected) for _ in range(5))
