"""The options that the benchmarks share, and the exports that they all start from."""

import argparse
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.runtimes import PROVIDERS, Settings
from benchmarks.workers import Worker


def parser(description):
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = made.add_argument
    add("--device", choices=PROVIDERS, default="cuda" if shutil.which("nvidia-smi") else "cpu", help="where to run")
    add("--threads", type=int, default=0, help="threads on the CPU; with 0, each runtime chooses")
    add("--option", action="append", default=[], metavar="NAME=VALUE", help="an option of Ostinato's provider")
    add("--folder", type=Path, default=Path("build/benchmarks"), help="keeps the exported models")
    add("--rounds", type=int, default=7, help="turns that each runtime takes")
    add("--timeout", type=float, default=600, help="seconds that one export or compile may take")
    add("--json", type=Path, help="writes the results to this file")
    return made


def settings(arguments):
    return Settings(arguments.device, arguments.threads, dict(text.partition("=")[::2] for text in arguments.option))


@contextmanager
def empty_cache():
    """Ostinato compiles afresh, in this process and those it starts, and the user's cache is left alone."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OSTINATO_CACHE_DIR"] = folder
        yield Path(folder)


def _export(case):
    from benchmarks import models

    models.export(case)


def export(case, timeout):
    """Exports a case, unless its folder has it."""
    if not case.expected_path.exists():
        case.folder.mkdir(parents=True, exist_ok=True)
        Worker(_export, case, timeout=timeout, environment={"OMP_NUM_THREADS": "2"}).close()
