"""Dataclasses that are quick to define. The standard decorator's work was two fifths of the time to import Ostinato."""

import dataclasses
from operator import attrgetter
from typing import TYPE_CHECKING

__all__ = ["dataclass"]

if TYPE_CHECKING:
    from dataclasses import dataclass
else:

    def dataclass(cls=None, /, *, frozen=False, eq=True, repr=True, **options):
        """Compiles only `__init__`, where the standard one compiles up to six methods for each class.

        `frozen` makes a class hashable, and leaves it to the type checker to refuse assignments.
        """

        def decorate(cls):
            # Without one, the standard decorator would work out a signature.
            cls.__doc__ = cls.__doc__ or cls.__name__
            cls = dataclasses.dataclass(cls, eq=False, repr=False, **options)
            methods = {"__repr__": _repr} if repr else {}
            if eq:
                methods |= _comparisons([each.name for each in dataclasses.fields(cls) if each.compare], frozen)
            for name in methods.keys() - vars(cls).keys():
                setattr(cls, name, methods[name])
            return cls

        return decorate if cls is None else decorate(cls)

    def _comparisons(names, is_hashable):
        # With its class, even a single field comes in a tuple, which takes identity for equality.
        key = attrgetter("__class__", *names)

        def equal(self, other):
            return key(self) == key(other) if other.__class__ is self.__class__ else NotImplemented

        return {"__eq__": equal, "__hash__": (lambda self: hash(key(self))) if is_hashable else None}

    def _repr(self):
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in dataclasses.fields(self) if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"
