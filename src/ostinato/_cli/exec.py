"""`ostinato exec`."""

import os
import shutil
import subprocess
import sys
from typing import Annotated

import typer

from ostinato._cli import options
from ostinato._compat import worker_environment
from ostinato._storage import trust

# What follows the command is Python's, options too.
EXEC_SETTINGS = {"ignore_unknown_options": True, "allow_interspersed_args": False}


def exec(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="PROGRAM [ARGUMENTS]", help="A script, -m MODULE, or a program on PATH."),
    ],
    trust_engines: options.TrustEngines = False,
    genai: Annotated[bool, typer.Option("--genai", help="Stand in for onnxruntime-genai too.")] = False,
) -> None:
    """Run a Python program, with Ostinato in the place of onnxruntime."""
    command, environment = _command(arguments), os.environ | worker_environment(genai)
    if trust_engines:
        environment[trust.VARIABLE] = "1"
    # Windows has no true exec: its imitation returns to the shell at once.
    if os.name == "nt":
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(command[0], command, environment)


def _command(arguments: list[str]) -> list[str]:
    """What Python can run comes first, so a script is never mistaken for a program of the same name."""
    name = arguments[0]
    is_for_python = name.startswith("-") or os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))
    if not is_for_python and (program := shutil.which(name)):
        return [program, *arguments[1:]]
    return [sys.executable, *arguments]
