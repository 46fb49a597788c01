"""Stands in for onnxruntime in programs that import it themselves."""

import os
import sys
import warnings

from ostinato._compat.finder import add_finder

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """Makes `import onnxruntime` give Ostinato, in this process and in the Python processes that it starts."""
    if sys.modules.get("onnxruntime") not in (None, sys.modules["ostinato"]):
        warnings.warn(
            "onnxruntime was imported before ostinato.install(), and the modules that imported it keep it. "
            "Call install() first, or start the program with `ostinato exec`.",
            stacklevel=2,
        )
        for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
            del sys.modules[name]
    add_finder()
    os.environ.update(worker_environment())


def worker_environment() -> dict[str, str]:
    """The variables under which a new Python process starts with the finder in place."""
    inherited = os.environ.get("PYTHONPATH", "")
    others = [path for path in inherited.split(os.pathsep) if path != _STARTUP] if inherited else []
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others])}
