"""Dataclasses that are quick to define. The standard decorator's work was two fifths of the time to import Ostinato."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

__all__ = ["dataclass", "from_template"]


def from_template(template: str, names: Sequence[str], scope: dict[str, Any]) -> FunctionType:
    """The function that a template defines, with these names in the place of `_0`, `_1` and so on.

    Renaming takes a fiftieth of the time of compiling, and few classes differ in more than names.
    """
    code, real = _compiled(template), {f"_{place}": name for place, name in enumerate(names)}
    variables, attributes = (tuple(map(real.get, each, each)) for each in (code.co_varnames, code.co_names))
    return FunctionType(code.replace(co_varnames=variables, co_names=attributes), scope)


@cache
def _compiled(template: str) -> CodeType:
    exec(template, defined := dict[str, Any]())
    return defined.popitem()[1].__code__


if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls=None, /, *, init=True, frozen=False, eq=True, repr=True, **options):
        """The standard one compiles up to six methods for each class.

        `frozen` makes a class hashable, and leaves it to the type checker to refuse assignments.
        """

        def decorate(cls):
            # Without one, the standard decorator would work out a signature.
            cls.__doc__ = cls.__doc__ or cls.__name__
            cls = dataclasses.dataclass(cls, init=False, eq=False, repr=False, **options)
            methods = {"__repr__": _repr} if repr else {}
            if init:
                methods["__init__"] = _initializer(cls)
            if eq:
                methods |= _comparisons([each.name for each in dataclasses.fields(cls) if each.compare], frozen)
            for name in methods.keys() - vars(cls).keys():
                setattr(cls, name, methods[name])
            return cls

        return decorate if cls is None else decorate(cls)

    def _initializer(cls):
        fields, unset = dataclasses.fields(cls), dataclasses.MISSING
        scope, statements, defaults = {"unset": unset}, [], {}
        for place, each in enumerate(fields):
            value = f"_{place}" if each.init else f"default{place}"
            if each.default_factory is not unset:
                value = f"factory{place}()" + f" if {value} is unset else {value}" * each.init
            if each.default is not unset or each.default_factory is not unset:
                defaults[each] = scope[f"default{place}"] = each.default
                scope[f"factory{place}"] = each.default_factory
            if each.init or each in defaults:
                statements.append(f"self._{place} = {value}")
        statements.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
        positional, named = ([each for each in fields if each.init and each.kw_only is kind] for kind in (False, True))
        parameters = [f"_{fields.index(each)}" for each in positional + named]
        parameters[len(positional) : len(positional)] = ["*"] if named else []
        template = f"def __init__(self, {', '.join(parameters)}): {'; '.join(statements)}"
        function = from_template(template, [each.name for each in fields], scope)
        function.__qualname__ = f"{cls.__qualname__}.__init__"
        function.__defaults__ = tuple(defaults[each] for each in positional if each in defaults)
        function.__kwdefaults__ = {each.name: defaults[each] for each in named if each in defaults}
        return function

    def _comparisons(names, is_hashable):
        # With its class, even a single field comes in a tuple, which takes identity for equality.
        key = attrgetter("__class__", *names)

        def equal(self, other):
            return key(self) == key(other) if other.__class__ is self.__class__ else NotImplemented

        return {"__eq__": equal, "__hash__": (lambda self: hash(key(self))) if is_hashable else None}

    def _repr(self):
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in dataclasses.fields(self) if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"
