"""Sessions in headless Chromium, driven with NumPy arrays, on files that are served from loopback."""

import base64
import http.server
import math
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_FLAGS = ["--disable-quic", "--enable-unsafe-webgpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
_CALL = "async ([name, ...given]) => (await import('/page.mjs'))[name](...given)"
_PACKED = ("int4", "uint4")


class _Files(http.server.SimpleHTTPRequestHandler):
    extensions_map = dict.fromkeys([".mjs", ".js"], "text/javascript") | {".wasm": "application/wasm"}

    def end_headers(self):
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def copyfile(self, source, _):
        self.server.requested.add(Path(source.name))
        with suppress(ConnectionError):
            self.connection.sendfile(source)

    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    """Yields the server, with its `url` and the files that were `requested`."""
    (folder / "index.html").write_text("<!doctype html>")
    shutil.copy(Path(__file__).with_name("page.mjs"), folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(_Files, directory=folder)) as server:
        server.url, server.requested = f"http://127.0.0.1:{server.server_port}/", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


def installed(package, version, folder):
    """The node_modules that has it, with its dependencies."""
    prefix = folder.resolve() / f"{package.rpartition('/')[2]}-{version}"
    if not (prefix / "node_modules" / package).exists():
        subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", prefix, f"{package}@{version}"], check=True)
    return prefix / "node_modules"


def export_web(*arguments):
    command = [sys.executable, "-m", "ostinato", "export-web", *map(str, arguments)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


class PageSession:
    """A session in a page, which holds one at a time. `model` is a URL or bytes.

    `milliseconds` counts the time that it has spent in the page, from the import of its runtime on.
    """

    def __init__(self, page, bundle, model, provider="wasm", threads=1):
        self.page = page
        source = {"url": model} if isinstance(model, str) else {"bytes": base64.b64encode(model).decode()}
        opened = self._call("open", bundle, source, provider, threads)
        self.milliseconds, self._inputs = opened["milliseconds"], opened["inputs"]

    def get_inputs(self):
        return [SimpleNamespace(name=name) for name in self._inputs]

    def run(self, _names, feed):
        result = self._call("run", _sent(feed))
        self.milliseconds += result["milliseconds"]
        return _received(result["outputs"])

    def burst(self, feed, seconds):
        return self._call("burst", _sent(feed), seconds)

    def stats(self):
        return self._call("stats")

    def _call(self, *arguments):
        return self.page.evaluate(_CALL, list(arguments))


def _sent(value):
    if isinstance(value, dict):
        return {name: _sent(each) for name, each in value.items()}
    if not isinstance(value, np.ndarray):
        return value and list(map(_sent, value))
    if value.dtype.kind in "OU":
        return {"type": "string", "dims": list(value.shape), "data": value.ravel().tolist()}
    data = np.frombuffer(value.tobytes(), np.uint8)
    if value.dtype.name in _PACKED:
        halves = np.pad(data & 15, (0, data.size % 2))
        data = halves[::2] | halves[1::2] << 4
    return {"type": value.dtype.name, "dims": list(value.shape), "data": base64.b64encode(data).decode()}


def _received(value):
    if not isinstance(value, dict):
        return value and list(map(_received, value))
    if value["type"] == "string":
        return np.array(value["data"], object).reshape(value["dims"])
    import ml_dtypes

    data = np.frombuffer(base64.b64decode(value["data"]), np.uint8)
    if value["type"] in _PACKED:
        data = np.stack([data & 15, data >> 4], 1).ravel()[: math.prod(value["dims"])]
    return data.view(getattr(ml_dtypes, value["type"], value["type"])).reshape(value["dims"])
