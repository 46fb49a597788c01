"""The full build: the player, and the compiler in Pyodide."""

from __future__ import annotations

from ostinato._compiler.ops import registry
from ostinato._dtypes import DType
from ostinato._storage.cache import Cache
from ostinato._web import pyodide
from ostinato._web.entry import PROVIDERS
from ostinato._web.format import Json
from ostinato._web.parts import write_file
from ostinato._web.site import Site, operator_name


def export_full(site: Site) -> Json:
    """It returns the manifest."""
    files = pyodide.python_files(Cache.of_user())
    described = {name: write_file(name, data, site.write) for name, data in files.items()}
    # The worker imports the scripts, and is handed the rest.
    handed = [file for name, file in described.items() if not name.endswith(".mjs")]
    holds = {
        "providers": list(PROVIDERS),
        "operators": sorted(operator_name(*key) for key in registry.LOWERINGS),
        "types": sorted(dtype.name for dtype in DType),
        "pyodide": pyodide.PYODIDE,
        "numpy": pyodide.NUMPY,
    }
    compiler = {"fingerprint": pyodide.fingerprint(), "files": handed, "libraries": pyodide.LIBRARIES}
    return site.publish("ostinato-full", "full", holds, list(site.sizes), {"compiler": compiler})
