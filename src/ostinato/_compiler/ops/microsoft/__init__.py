"""The com.microsoft operators that onnxruntime's quantiser, optimiser and model builder write."""

import functools
from collections.abc import Mapping

from ostinato._compiler.ops import registry
from ostinato._errors import InvalidGraph, Unsupported

lowers = functools.partial(registry.lowers, domain="com.microsoft")


def require_defaults(attributes: Mapping[str, object], **defaults: object) -> None:
    """For attributes that exporters spell out, and of which only the default is supported."""
    for name, value in attributes.items():
        if name not in defaults:
            raise InvalidGraph(f"it has no attribute {name!r}")
        if value != defaults[name]:
            raise Unsupported(f"{name} is {value!r}, but only {defaults[name]!r} is supported")


def refuse_inputs(what: str, *inputs: object) -> None:
    if any(each is not None for each in inputs):
        raise Unsupported(f"{what} is not supported as an input")
