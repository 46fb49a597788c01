"""Stands in for onnxruntime in programs that import it themselves."""

import os
import sys
import warnings

from ostinato._compat.finder import GENAI, GENAI_VARIABLE, add_finder

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install(genai: bool = False) -> None:
    """Makes `import onnxruntime` give Ostinato, in this process and in the Python processes that it starts.

    With `genai`, `import onnxruntime_genai` gives `ostinato.genai` too.
    """
    _forget("onnxruntime", "ostinato")
    if genai:
        _forget(GENAI, "ostinato.genai")
    add_finder()
    os.environ.update(worker_environment(genai))


def _forget(package: str, stand_in: str) -> None:
    if sys.modules.get(package) not in (None, sys.modules.get(stand_in)):
        warnings.warn(
            f"{package} was imported before ostinato.install(), and the modules that imported it keep it. "
            "Call install() first, or start the program with `ostinato exec`.",
            stacklevel=3,
        )
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


def worker_environment(genai: bool = False) -> dict[str, str]:
    """The variables under which a new Python process starts with the finder in place."""
    inherited = os.environ.get("PYTHONPATH", "")
    others = [path for path in inherited.split(os.pathsep) if path != _STARTUP] if inherited else []
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others])} | ({GENAI_VARIABLE: "1"} if genai else {})
