"""Renders chat templates, in the dialect of Jinja that transformers defines. `templates` runs this as a program.

A request is a line of JSON, and so is its reply. The module imports nothing of Ostinato's, so that it starts quickly.
"""

from __future__ import annotations

import faulthandler
import json
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import SandboxedEnvironment

_MOST_MEMORY = 1 << 30
# A text may be so many times as long as its request, with this to spare.
_MOST_GROWTH, _SPARE = 16, 1 << 20


def reply_to(request: bytes) -> dict[str, str]:
    """It has a "text" or an "error"."""
    try:
        template, variables = json.loads(request)
        text = _compiled(template).render(variables)
    except Exception as error:
        # A template is a program, and may raise anything.
        return {"error": str(error) or type(error).__name__}
    if len(text) > _MOST_GROWTH * len(request) + _SPARE:
        return {"error": f"it wrote {len(text)} characters, far more than it was given"}
    return {"text": text}


def serve(seconds: float) -> None:
    if sys.platform != "win32":
        import resource

        # macOS refuses, and so does a process whose limit is lower already.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY, _MOST_MEMORY))
    for request in sys.stdin.buffer:
        # This timer needs no GIL, so it also ends one long operation, such as a huge power.
        faulthandler.dump_traceback_later(seconds, exit=True)
        reply = json.dumps(reply_to(request))
        faulthandler.cancel_dump_traceback_later()
        print(reply, flush=True)


class _Generation(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, {"raise_exception": _raise_exception, "strftime_now": _strftime_now})


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML, and sorts keys."""
    allowed = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
