"""A chat template comes with a model, and is not trusted.

Jinja's sandbox keeps it from files and from Python, but bounds neither its time nor its memory. So it runs in a process
of its own, which is kept for the next call.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from ostinato._generation.errors import InvalidArgument
from ostinato._locks import after_fork

_MOST_SECONDS = 5
_PROGRAM = Path(__file__).with_name("template_worker.py")


def render(template: str, variables: dict[str, Any]) -> str:
    request = json.dumps([template, variables]).encode()
    # A frozen or zipped application has no interpreter to start, or no file to give it.
    if hasattr(sys, "frozen") or not _PROGRAM.is_file():
        from ostinato._generation.template_worker import reply_to

        reply = reply_to(request)
    else:
        worker = _take_worker()
        reply = worker.reply_to(request)
        _idle[:] = [worker]
    if "error" in reply:
        raise InvalidArgument(f"the chat template failed: {reply['error']}")
    return reply["text"]


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM, str(_MOST_SECONDS)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Ctrl-C in a terminal is not meant for it.
            start_new_session=True,
        )
        weakref.finalize(self, _end, self.process)

    def reply_to(self, request: bytes) -> dict[str, str]:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests and replies
        with suppress(BrokenPipeError):
            requests.write(request + b"\n")
            requests.flush()
        if not (line := replies.readline()):
            raise InvalidArgument(
                f"the chat template failed: its process gave no text within {_MOST_SECONDS} seconds. Mend the "
                "template, or pass another as template_str."
            )
        return json.loads(line)


# A worker is taken out while it is in use. One that is interrupted is never put back, as its reply is still to come.
_idle: list[_Worker] = []
after_fork(_idle.clear)


def _take_worker() -> _Worker:
    with suppress(IndexError):
        if (worker := _idle.pop()).process.poll() is None:
            return worker
    return _Worker()


def _end(process: subprocess.Popen[bytes]) -> None:
    """In a forked child it only closes the pipes, since Popen signals none but its own process's children."""
    with suppress(BrokenPipeError), process:
        process.kill()
