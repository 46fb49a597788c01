"""Makes the engine that stands for the current format, on Linux: `python -m tests.library.kept_engine`.

Once a format is released, its engine is never made again. Every later release must run it as it is.
"""

from pathlib import Path

import numpy as np

import ostinato
from ostinato._plan.container import FORMAT_VERSION
from tests.support import build

FOLDER = Path(__file__).with_name("kept")
TARGETS = ["cpu:sse2", "cpu:neon", "webgpu", "cuda:sm_90"]
TABLE = np.arange(40, dtype=np.float32).reshape(5, 8) / 8

# Kernels with weights and a fault, a sum, a guard, a loop, a branch on a computed value, and a host call.
TEXT = """kept (int64[N] ids, float[M, 8] x, int64 turns, string[N] words) => (float[N, 8] y, string[N] doubled) {
    rows = Gather(table, ids)
    start = Add(rows, x)
    halved = Loop(turns, "", start) <
        body = body (int64 turn, bool go, float[N, 8] last) => (bool go, float[N, 8] next) { next = Mul(last, half) }>
    total = ReduceSum<keepdims = 0>(halved)
    is_large = Greater(total, half)
    y = If(is_large) <
        then_branch = large () => (float[N, 8] negated) { negated = Neg(halved) },
        else_branch = small () => (float[N, 8] halved) {}>
    doubled = StringConcat(words, words) }"""


def main():
    model = build(TEXT, table=TABLE, half=np.float32(0.5))
    compiler = ostinato.ModelCompiler(ostinato.SessionOptions(), model, True, flags=0, targets=TARGETS)
    compiler.compile_to_file(FOLDER / f"format_{FORMAT_VERSION}_ctx.onnx")


if __name__ == "__main__":
    main()
