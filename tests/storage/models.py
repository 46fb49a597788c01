"""Models, and ways to compile and to alter them."""

import subprocess
import sys

import numpy as np
import pytest

import ostinato
from ostinato._storage.container import joined, pack, stated_checksum, unpack
from ostinato._storage.context import partition_name
from tests.support import CPU, CUDA, build, normal

changes_open_files = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let an open file change")

LOOKUP = {"i": np.array([0, 4095, 7])}
EQUAL = {"a": normal(3, 4), "b": normal(3, 4, seed=1)}
BROADCAST = {"a": normal(3, 4), "b": normal(1, 4)}


def table(seed=0):
    return normal(4096, 128, seed=seed)


def lookup(seed=0):
    """Large enough to be mapped."""
    return build("lookup (int64[N] i) => (float[N, 128] y) { y = Gather(w, i) }", w=table(seed))


def guarded(columns=4):
    """The first Plan takes the two lengths to be equal, and broadcasting one of them needs a second."""
    text = "guarded (float[N, 4] a, float[M, 4] b) => (float[?, ?] y) { s = Add(a, b) y = MatMul(s, w) }"
    return build(text, w=normal(4, columns))


def compiler(model, provider=CPU, embed=False, **keywords):
    options = ostinato.SessionOptions()
    options.add_provider(provider, {"use_tf32": "0"} if provider == CUDA else {})
    return ostinato.ModelCompiler(options, model, embed, **keywords)


def engine(model, folder, provider=CPU, embed=False, **keywords):
    compiler(model, provider, embed, **keywords).compile_to_file(folder / "model_ctx.onnx")
    return folder / "model_ctx.onnx"


def rewrite(path, change):
    """Changes the blobs of the engine beside a model, and puts the checksums right."""
    (container,) = path.parent.glob("*.bin")
    old = memoryview(container.read_bytes())
    new = joined(pack({name: memoryview(blob) for name, blob in change(dict(unpack(old))).items()}))
    container.write_bytes(new)
    path.write_bytes(
        path.read_bytes().replace(*(partition_name(stated_checksum(each)).encode() for each in (old, new)))
    )


def modules_after_running(path, provider=CPU):
    """What a new process imports to open `mlp` and run it."""
    program = """import sys, numpy, ostinato
options = ostinato.SessionOptions()
options.add_session_config_entry("ostinato.trust_engines", "1")
ostinato.InferenceSession(sys.argv[1], options, providers=sys.argv[2:]).run(None, {"x": numpy.ones((4, 64), "float32")})
print(*sys.modules)"""
    return subprocess.run(
        [sys.executable, "-c", program, path, provider], check=True, capture_output=True
    ).stdout.decode()


COMPILER = r"ostinato\._(ops|passes|codegen|compiler|model\.reader)|\b(triton|onnx)\b"
