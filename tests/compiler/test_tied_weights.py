"""A table that is both looked up and multiplied by is stored once."""

import numpy as np
import pytest

from ostinato._compiler.pipeline import compile_model
from ostinato._onnx.reader import read_model
from ostinato._storage.bundle import weight_keys
from ostinato._web.format import web_target
from tests.compiler.test_fusion import CPU_TARGET
from tests.support import agree, build, normal

# Neither is a multiple of any panel's width.
WORDS, WIDTH = 2085, 96
TABLE = normal(WORDS, WIDTH) / 8
IN_BFLOAT16 = (TABLE.view(np.uint32) & 0xFFFF0000).view(np.float32)
BYTES = np.random.default_rng(0).integers(0, 256, (WORDS, WIDTH), np.uint8)
FEEDS = [{"ids": np.array(ids)} for ids in ([WORDS - 1], [0, 1, 31, 32, 47, 48, -1, 2000, 5])]


def model(body, kind="float", **weights):
    return build(f"g (int64[N] ids) => ({kind}[N, {WIDTH}] x, {kind}[N, {WORDS}] y) {{ {body} }}", **weights)


def transposed(table, kind="float"):
    return model("x = Gather(table, ids)  h = Tanh(x)  t = Transpose(table)  y = MatMul(h, t)", kind, table=table)


def twice(other):
    return model("x = Gather(table, ids)  y = MatMul(x, other)", table=TABLE, other=other.T)


def in_blocks(bits, level):
    codes, blocks = BYTES[:, : WIDTH * bits // 8], f"bits = {bits}, block_size = 32"
    body = f"""table = Reshape(codes, shape)
        x = com.microsoft.GatherBlockQuantized<{blocks}>(table, ids, scales)
        y = com.microsoft.MatMulNBits<K = {WIDTH}, N = {WORDS}, accuracy_level = {level}, {blocks}>(x, codes, scales)"""
    scales = normal(WORDS, WIDTH // 32).astype(np.float16).astype(np.float32)
    return model(body, codes=codes.reshape(WORDS, WIDTH // 32, -1), scales=scales, shape=np.array(codes.shape))


def in_bytes():
    body = """rows = Gather(table, ids)  x = DequantizeLinear(rows, scale)
        t = Transpose(table)  sums = MatMulInteger(rows, t)  y = Cast<to = 1>(sums)"""
    return model(body, table=BYTES, scale=np.float32(0.5))


# Each with the bytes of one copy of its table, and the tolerance of its product.
TIED = {
    "float32": (transposed(TABLE), TABLE.nbytes, 1e-5),
    "float16": (transposed(TABLE.astype(np.float16), "float16"), TABLE.nbytes // 2, 3e-3),
    "exact in bfloat16": (transposed(IN_BFLOAT16), TABLE.nbytes, 1e-5),
    "two initializers": (twice(TABLE), TABLE.nbytes, 1e-5),
    "bytes": (in_bytes(), BYTES.nbytes, 0),
    "4 bits": (in_blocks(4, 0), BYTES.nbytes * 5 // 8, 1e-5),
    "4 bits, rounding": (in_blocks(4, 4), BYTES.nbytes * 5 // 8, 2e-2),
    "8 bits, rounding": (in_blocks(8, 4), BYTES.nbytes * 9 // 8, 2e-2),
}


@pytest.mark.parametrize("target", [CPU_TARGET, web_target("wasm"), web_target("webgpu")], ids=str)
@pytest.mark.parametrize("name", TIED)
def test_a_tied_table_is_stored_once(name, target):
    source, nbytes, _ = TIED[name]
    plan = compile_model(read_model(source), target, weights := {})
    assert sum(weights[key].nbytes for key in set(weight_keys(plan))) < 1.1 * nbytes


@pytest.mark.parametrize("name", TIED)
def test_the_lookup_finds_its_rows_in_the_packed_table(provider, name):
    source, _, tolerance = TIED[name]
    agree(source, *FEEDS, provider=provider, tolerance=tolerance)


def test_a_table_that_differs_in_one_element_is_kept(provider):
    other = TABLE.copy()
    other[-1, -1] += 1
    agree(twice(other), *FEEDS, provider=provider, tolerance=1e-5)
