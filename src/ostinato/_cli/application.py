"""Puts the commands together, and turns each failure into one line."""

import importlib.metadata
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from ostinato._cli import terminal
from ostinato._cli.bench import bench
from ostinato._cli.cache import cache
from ostinato._cli.chat import chat
from ostinato._cli.check import check
from ostinato._cli.compile import compile
from ostinato._cli.devices import devices
from ostinato._cli.exec import EXEC_SETTINGS, exec
from ostinato._cli.export_web import export_web
from ostinato._cli.inspect import inspect
from ostinato._cli.profile import profile
from ostinato._cli.run import run
from ostinato._cli.view import view
from ostinato._errors import OstinatoError

application = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (run, chat, bench, inspect, check, devices, compile, profile, view, export_web):
    application.command()(command)
application.command(context_settings=EXEC_SETTINGS)(exec)
application.add_typer(cache, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.say(f"ostinato {importlib.metadata.version('ostinato')}")
        raise typer.Exit


@application.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Run ONNX models, compiled once and replayed."""


def run_application(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 1 for a failure, and 2 for a command line that makes no sense."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.note(message, "warning")
            application(arguments, prog_name="ostinato")
    except SystemExit as done:
        return int(done.code or 0)
    except OstinatoError as error:
        terminal.note(error, type(error).__name__, "bold red")
    except OSError as error:
        terminal.note(f"{error.filename}: {error.strerror}." if error.filename else error, "error", "bold red")
    except MemoryError as error:
        terminal.note(f"out of memory. {error}", "error", "bold red")
    return 1
