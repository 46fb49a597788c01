"""onnxruntime-genai raises RuntimeError throughout, so these are that as well as Ostinato's own classes."""

from collections.abc import Callable
from typing import Any, NoReturn

from ostinato import _errors


class InvalidArgument(_errors.InvalidArgument, RuntimeError):
    pass


class NoSuchFile(_errors.NoSuchFile, RuntimeError):
    pass


class Unsupported(_errors.NotImplemented, RuntimeError):
    pass


def refusal(name: str, subject: str) -> Callable[..., NoReturn]:
    """Stands in for a function or a class of onnxruntime-genai's."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise Unsupported(f"{name} is not supported: ostinato.genai has no {subject}. Use onnxruntime-genai for it.")

    return refuse
