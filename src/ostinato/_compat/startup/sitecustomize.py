"""Python runs this as it starts, when its folder is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: importlib.machinery.ModuleSpec) -> ModuleType:
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    assert spec.loader
    spec.loader.exec_module(module)
    return module


# Importing the package would load NumPy before the program has set the variables that NumPy reads.
if _finder := importlib.util.spec_from_file_location("ostinato._compat.finder", f"{os.path.dirname(_HERE)}/finder.py"):
    _load(_finder).add_finder()

# This file hides any other of its name, which must still run.
if _hidden := importlib.machinery.PathFinder.find_spec(__name__, [path for path in sys.path if path != _HERE]):
    _load(_hidden)
