"""Compiles Triton source to cubins, in other processes. It needs no GPU.

A server imports Triton once, and forks a worker for each connection that it is handed. All sessions share them. They
end when they have been idle for a while, and with this process, however that ends.
"""

from __future__ import annotations

import atexit
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

from ostinato._codegen.pool import stop_pools
from ostinato._errors import BuildFailure
from ostinato._locks import after_fork, new_lock
from ostinato._plan.plan import Program, Target

IS_PARALLEL = True

_IDLE_SECONDS = 30.0


def new_builder(target: Target) -> Callable[[Program], bytes]:
    """Starts the server, which takes about a second to import Triton."""
    with _using_server():
        return partial(_build, target=target)


def _build(program: Program, target: Target) -> bytes:
    """A binary is the bytes of shared memory that a block needs, as a little-endian uint32, and then the cubin."""
    # A worker may have been killed since its last job.
    for _ in range(2):
        with _using_server() as server:
            try:
                result = server.compile(program, target)
                break
            except (OSError, EOFError, pickle.UnpicklingError):
                result = f"its process ended. {server.last_words()}"
    if not isinstance(result, bytes):
        raise BuildFailure(f"Triton could not compile kernel '{program.name}' for {target}: {result}")
    return result


class _Server:
    def __init__(self) -> None:
        self.users = 0
        self.timer: threading.Timer | None = None
        self._idle: list[socket.socket] = []
        self._folder = Path(tempfile.mkdtemp(prefix="ostinato-"))
        self._control, theirs = _socket_pair()
        # A fresh interpreter: forking this one is unsafe with threads, and multiprocessing would import __main__.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(self._folder)]
        with theirs, (self._folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                command, env=_environment(), stdin=theirs.fileno(), stdout=log, stderr=log, start_new_session=True
            )

    def compile(self, program: Program, target: Target) -> bytes | str:
        worker = self._worker()
        try:
            worker.sendall(pickle.dumps((program, target)))
            with worker.makefile("rb") as replies:
                result = pickle.load(replies)
        except BaseException:
            for each in (worker, *self._take_idle()):
                each.close()
            raise
        self._idle.append(worker)
        return result

    def last_words(self) -> str:
        with suppress(OSError):
            return (self._folder / "log").read_bytes()[-2000:].decode(errors="replace")
        return ""

    def end(self) -> None:
        if self.timer:
            self.timer.cancel()
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        for each in (self._control, *self._take_idle()):
            each.close()
        self.process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _worker(self) -> socket.socket:
        with suppress(IndexError):
            return self._idle.pop()
        ours, theirs = _socket_pair()
        with theirs:
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return ours

    def _take_idle(self) -> Iterator[socket.socket]:
        with suppress(IndexError):
            while True:
                yield self._idle.pop()


_server: _Server | None = None
_sockets: WeakSet[socket.socket] = WeakSet()
_lock = new_lock()


@contextmanager
def _using_server() -> Iterator[_Server]:
    global _server
    with _lock:
        if _server and _server.process.poll() is not None:
            _end_server()
        server = _server = _server or _Server()
        server.users += 1
        if server.timer:
            server.timer.cancel()
    try:
        yield server
    finally:
        with _lock:
            server.users -= 1
            if not server.users:
                server.timer = threading.Timer(_IDLE_SECONDS, _end_if_idle, [server])
                server.timer.daemon = True
                with suppress(RuntimeError):
                    server.timer.start()


def _end_if_idle(server: _Server) -> None:
    with _lock:
        if server is _server and not server.users:
            _end_server()


def _end_server() -> None:
    global _server
    with _lock:
        if _server:
            _server.end()
        _server = None


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for each in pair:
        # Whatever default timeout the program has set.
        each.setblocking(True)
        _sockets.add(each)
    return pair


@after_fork
def _forget_server() -> None:
    """A child's copies of the sockets would keep the server alive after its parent had died."""
    global _server
    for each in list(_sockets):
        if (descriptor := each.detach()) >= 0:
            os.close(descriptor)
    if _server:
        # It is no child of this process.
        _server.process.returncode = 0
    _server = None


def _environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
        "TRITON_INTERPRET": "0",
        "TRITON_DISABLE_LINE_INFO": "1",
        "TRITON_STORE_BINARY_ONLY": "1",
    }


@atexit.register
def _end_at_exit() -> None:
    stop_pools()
    _end_server()
