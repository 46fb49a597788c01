"""Runs the command line in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout

from ostinato._cli.application import run_application


def invoke(*arguments):
    """The exit status, and what went to standard output and standard error."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        status = run_application(list(map(str, arguments)))
    return status, output.getvalue(), errors.getvalue()


def printed(*arguments):
    status, output, errors = invoke(*arguments)
    assert status == 0, errors
    return output


def reported(*arguments):
    return json.loads(printed(*arguments, "--json"), parse_constant=lambda name: 1 / 0)


def refusal(*arguments):
    """The one line that a failure ends with."""
    status, output, errors = invoke(*arguments)
    assert (status, output) == (1, "")
    (line,) = [line for line in errors.splitlines() if not line.endswith("...") and not line.startswith("note: ")]
    return line
