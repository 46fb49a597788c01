"""Chat templates, in the dialect of Jinja that transformers defines. One comes with a model, so it is sandboxed."""

from __future__ import annotations

import json
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ostinato._generation.errors import InvalidArgument


def render(template: str, **variables: Any) -> str:
    try:
        return _compiled(template).render(**variables)
    except Exception as error:
        # A template is a program, and may raise anything.
        raise InvalidArgument(f"the chat template failed: {error}") from None


class _Generation(Extension):
    """`{% generation %}` marks a reply for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    return _environment().from_string(template)


@cache
def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML, and sorts keys."""
        allowed = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
        return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)

    extensions = [loopcontrols, _Generation]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = to_json
    environment.globals |= {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment
