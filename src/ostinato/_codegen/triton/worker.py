"""The process that `build` starts. It imports Triton once, and forks a worker for each connection."""

from __future__ import annotations

import os
import pickle
import re
import runpy
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.runtime import cache

from ostinato._codegen.triton.chip import Chip
from ostinato._plan.plan import Program, Target


def _unpacked(ptx: str) -> str:
    """Rewrites packed arithmetic on pairs of 16-bit integers as two scalar operations.

    LLVM packs indices that it knows to be small, and ptxas 12 can drop a constant that is added to such a pair.
    """

    def halves(match: re.Match[str]) -> str:
        operation, result, left, right = match.groups()
        return (
            f"{{ .reg .b32 pair<2>; .reg .b16 half<4>; mov.b32 pair0, {left}; mov.b32 pair1, {right}; "
            "mov.b32 {half0, half1}, pair0; mov.b32 {half2, half3}, pair1; "
            f"{operation} half0, half0, half2; {operation} half1, half1, half3; mov.b32 {result}, {{half0, half1}}; }}"
        )

    return re.sub(r"\b((?:add|sub|min|max)\.[su]16)x2\s+(\S+), (\S+), (\S+);", halves, ptx)


def _make_cubin(backend: CUDABackend, ptx: str, *rest: Any) -> bytes:
    return _assemble(backend, _unpacked(ptx), *rest)


_assemble, CUDABackend.make_cubin = CUDABackend.make_cubin, _make_cubin


def compile_program(program: Program, chip: Chip, folder: Path) -> Any:
    # Triton reads a function's source from its file.
    path = folder / f"{program.key}.py"
    path.write_text(program.source)
    function = runpy.run_path(str(path))[program.name]
    signature = function.fn.__annotations__
    source = ASTSource(function, signature, attrs={(i,): [["tt.divisibility", 16]] for i in range(len(signature))})
    options = {"num_warps": program.options["warps"], "enable_fp_fusion": True, "enable_reflect_ftz": False}
    # Left to itself, the assembler saves registers by putting off loads that should be in flight together.
    options["maxnreg"] = min(program.options.get("registers", 255), 2048 // program.options["warps"])
    target = GPUTarget("cuda", chip.capability, 32)
    # A tile that is too large for tensor memory accumulates in registers instead, with the older instructions.
    for in_registers in "01" if chip.tensor_memory_columns else "0":
        os.environ["DISABLE_MMA_V5"] = in_registers
        for stages in range(program.options["stages"], 0, -1):
            compiled = triton.compile(source, target, options | {"num_stages": stages})
            shared, columns = compiled.metadata.shared, compiled.metadata.tmem_size or 0
            if shared <= chip.shared_bytes and columns <= chip.tensor_memory_columns:
                return compiled
    raise ValueError(f"it needs {shared} bytes of shared memory, and a block can have {chip.shared_bytes}")


def _binary(program: Program, target: Target, folder: Path) -> bytes | str:
    chip = Chip.of(target)
    with tempfile.TemporaryDirectory(dir=folder) as own, triton.knobs.nvidia.scope():
        os.environ["TRITON_CACHE_DIR"] = own
        if chip.capability < 100:
            # Triton 3.9 would assemble for sm_90 with CUDA 13, whose binaries drivers before 580 cannot load.
            os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
        try:
            compiled = compile_program(program, chip, Path(own))
        except Exception as error:
            return f"{error} {error.__cause__ or ''}"[-2000:]
        return compiled.metadata.shared.to_bytes(4, "little") + compiled.kernel


def _work(connection: socket.socket, folder: Path) -> None:
    with connection.makefile("rb") as jobs, suppress(EOFError):
        while True:
            program, target = pickle.load(jobs)
            connection.sendall(pickle.dumps(_binary(program, target, folder)))


def _fork_worker(control: socket.socket, connection: socket.socket, folder: Path) -> None:
    if os.fork():
        return
    try:
        control.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _work(connection, folder)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def main(folder: Path) -> None:
    """The standard input is a socket. When its other end closes, the server and its workers end."""
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    tempfile.tempdir = str(folder)
    # Triton's cache lasts only for one kernel, and its key would take a second to hash the library for.
    cache.triton_key = lambda: triton.__version__
    # This runs the assembler to learn its version, which the workers then inherit.
    triton.knobs.nvidia.ptxas  # noqa: B018
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                _fork_worker(control, connection, folder)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    with suppress(ChildProcessError):
        os.wait()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
