"""onnxruntime-genai raises RuntimeError throughout, so these are that as well as Ostinato's own classes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

from ostinato import _errors


class InvalidArgument(_errors.InvalidArgument, RuntimeError):
    pass


class NoSuchFile(_errors.NoSuchFile, RuntimeError):
    pass


class Unsupported(_errors.NotImplemented, RuntimeError):
    pass


class Fail(_errors.Fail, RuntimeError):
    pass


@contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Gives the errors of the layers below, such as a damaged file's, the same second base."""
    try:
        yield
    except _errors.OstinatoError as error:
        if isinstance(error, RuntimeError):
            raise
        kind: type = type(error)
        raise _with_runtime_error(kind)(*error.args) from error


@cache
def _with_runtime_error(kind: type) -> type[Exception]:
    return type(kind.__name__, (kind, RuntimeError), {})


def refusal(name: str, subject: str) -> Callable[..., NoReturn]:
    """Stands in for a function or a class of onnxruntime-genai's."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise Unsupported(f"{name} is not supported: ostinato.genai has no {subject}. Use onnxruntime-genai for it.")

    return refuse
