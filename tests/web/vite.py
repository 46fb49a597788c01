"""Builds a small application that imports a build as its package."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.web.harness import manifest

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers-js"
_VITE = Path(__file__).parents[2] / "node_modules" / "vite" / "bin" / "vite.js"


def require_installed(path):
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{path} is not installed: run `make test`")


def built_with_vite(browser, origin, root, folder, main):
    """The title that the application gives its page."""
    require_installed(_VITE)
    project = Path(tempfile.mkdtemp(dir=root))
    shutil.copytree(folder, project / "node_modules" / manifest(folder)["name"])
    (project / "index.html").write_text('<!doctype html><script type="module" src="./main.js"></script>')
    (project / "main.js").write_text(main)
    done = subprocess.run(["node", _VITE, "build", "--base=./"], cwd=project, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    page = browser.new_page()
    page.add_init_script("onerror = (message) => { document.title = message }")
    page.goto(f"{origin}{project.name}/dist/")
    page.wait_for_function("document.title", timeout=120_000)
    title = page.title()
    page.close()
    return title
