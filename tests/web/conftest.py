import functools
import http.server
import shutil
import threading
from pathlib import Path

import pytest

from ostinato._cli.application import run_application
from tests.web.harness import Tab


class _Files(http.server.SimpleHTTPRequestHandler):
    extensions_map = {".mjs": "text/javascript", ".js": "text/javascript"}  # noqa: RUF012

    def end_headers(self):
        """Pages are cross-origin isolated, and so have threads, unless they ask not to be."""
        if not self.path.endswith("?unisolated"):
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """The folder that is served."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "index.html").write_text('<!doctype html><link rel="icon" href="data:,">')
    shutil.copy(Path(__file__).with_name("harness.mjs"), folder)
    return folder


@pytest.fixture(scope="session")
def origin(root):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Files, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def full(root, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OSTINATO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        assert run_application(["export-web", "--full", "-o", str(root / "full")]) == 0
    return root / "full"


@pytest.fixture(scope="module")
def module_tab(browser, origin):
    page = browser.new_page()
    yield Tab(page, origin)
    page.close()


@pytest.fixture
def tab(module_tab):
    """A module's tests share a page, and so its GPU device and its compiler. None may leave an error unhandled."""
    for seen in (module_tab.warnings, module_tab.requests, module_tab.errors):
        seen.clear()
    yield module_tab
    assert not module_tab.errors


@pytest.fixture(params=["wasm", "webgpu"])
def web_provider(request):
    return request.param
