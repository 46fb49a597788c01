import json
import math

import numpy as np
import pytest

from ostinato._dtypes import DType
from ostinato._ir.dim import Symbol, maximum, minimum
from ostinato._plan.bundle import Bundle, weight_keys
from ostinato._plan.codec import decode, encode
from ostinato._plan.container import to_json
from ostinato._plan.plan import (
    Assign,
    Branch,
    Check,
    Fetch,
    Held,
    HostCall,
    Loop,
    Origin,
    Plan,
    Program,
    Refusal,
    Segment,
    Slot,
    Step,
    Stored,
    Target,
    Variant,
)

N, M = Symbol("n"), Symbol("m", -5, 9)
SIZE = maximum(N * N * 3 - M, 1) // minimum(N, 7) + 2
ORIGIN = Origin("né\udcff", "Add", ("net",))
VARIANT = Variant(Program("add", "the text", {"warps": 4}), (SIZE, 1), ((N, 64),))
SEGMENT = Segment((Step("add", (VARIANT, VARIANT), (0, "w"), (), (ORIGIN,), SIZE, 8),), (SIZE,), {0: (N,)}, {1: "bad"})
CALL = HostCall(ORIGIN, "f", {"a": (1.5, -math.inf, None, {"dim": True})}, (None, Held("x")), (Held("y", (N,)),))
FETCH = Fetch(Stored("table", DType.int4, ()), {"m": 0})
BODY = (Check("guard", N - 1, ("is ", N)), Branch(M, (Loop(N, (SEGMENT, FETCH)),), (Refusal("Fail", "no"),)), CALL)
PLAN = Plan(Target("cuda", "sm_90", ("tf32",)), {"x": Held("x")}, {}, (Slot("input", 2),), (*BODY, Assign({"k": N})))


def test_a_plan_comes_back_equal():
    loaded = Bundle.from_blobs(Bundle([PLAN], {"w": np.float16([[1], [2]])}, {"k": b"code"}).blobs())
    assert (loaded.plans, loaded.binaries) == ([PLAN], {"k": b"code"})
    assert loaded.weights["w"].view(np.float16).tolist() == [1, 2]


def test_sizes_and_programs_stand_once_and_text_stands_apart():
    document = encode(PLAN)
    assert len(document["dims"]) == len(encode(SIZE)["dims"]) + 1
    assert len(document["programs"]) == 1
    assert b"the text" not in bytes(to_json(document))


def test_a_size_of_any_depth_is_stored():
    size = N
    for depth in range(150):
        size = (size * 3 + 1) // Symbol(f"d{depth}", 1)
        assert size.range
    assert decode(json.loads(bytes(to_json(encode(size))))) is size


def test_weights_are_found_wherever_they_are_used():
    assert set(weight_keys(PLAN)) == {"w", "table"}


def test_only_plain_data_is_stored():
    with pytest.raises(TypeError, match="cannot hold a ndarray"):
        encode({"a": np.zeros(2)})
    with pytest.raises(KeyError):
        decode({"dims": [], "programs": [], "root": {"class": "cached_property"}})
