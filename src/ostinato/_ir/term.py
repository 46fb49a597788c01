"""Immutable, interned trees, and the traversals that sizes, expressions and kernels share."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform
from weakref import WeakValueDictionary

T = TypeVar("T")
Vertex = TypeVar("Vertex", bound=Hashable)

_instances: WeakValueDictionary[tuple[object, ...], object] = WeakValueDictionary()
_instances_lock = threading.RLock()


@dataclass_transform(eq_default=False)
class Interned(type):
    """Makes a class a frozen dataclass with one instance per value.

    Equality is then identity, which costs nothing at any depth, and common subexpressions merge as they are built.
    """

    __match_args__: tuple[str, ...]

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)  # type: ignore[arg-type]

    def __call__(cls, *fields: Any, **named: Any) -> Any:
        if named or len(fields) != len(cls.__match_args__):
            draft = super().__call__(*fields, **named)
            fields = tuple(getattr(draft, name) for name in cls.__match_args__)
        key = (cls, *fields)
        instance = _instances.get(key)
        if instance is None:
            with _instances_lock:
                instance = _instances.setdefault(key, super().__call__(*fields))
        return instance


class Term(metaclass=Interned):
    """A tree whose children are the terms in its fields, however deep in tuples they stand."""

    is_leaf: ClassVar[bool] = False

    @property
    def fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in type(self).__match_args__)

    @cached_property
    def children(self) -> tuple[Term, ...]:
        return () if self.is_leaf else tuple(terms_in(self.fields))

    @classmethod
    def simplified(cls, *fields: Any) -> Any:
        """Builds a term from changed fields. A subclass folds here whatever the change has made constant."""
        return cls(*fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.fields))})"


def terms_in(value: object) -> Iterator[Term]:
    if isinstance(value, Term):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from terms_in(item)


def postorder(roots: Iterable[Vertex], children: Callable[[Vertex], Iterable[Vertex]]) -> list[Vertex]:
    """Everything that the roots reach, once each, children first. It does not recurse, so any depth will do."""
    order: list[Vertex] = []
    seen: set[Vertex] = set()
    path: list[Vertex] = []
    pending = [iter(roots)]
    while pending:
        for vertex in pending[-1]:
            if vertex not in seen:
                seen.add(vertex)
                path.append(vertex)
                pending.append(iter(children(vertex)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def walk(value: object) -> list[Term]:
    """The terms in a term or a tuple, children first."""
    return postorder(terms_in(value), lambda term: term.children)


def find(value: object, kind: type[T]) -> list[T]:
    return [term for term in walk(value) if isinstance(term, kind)]


def transform(value: T, rule: Callable[[Term], object]) -> T:
    """Rebuilds from the leaves up, putting `rule(term)` in the place of each rebuilt term."""
    results: dict[Term, object] = {}
    for term in walk(value):
        rebuilt = _rebuild(term, results)
        results[term] = rebuilt if _folded_away(term, rebuilt, results) else rule(rebuilt)
    return _look_up(value, results)


def substitute(value: T, replacements: Mapping[Any, object]) -> T:
    """Makes all the replacements at once. What is put in is not searched again."""
    if not replacements:
        return value
    results: dict[Term, object] = {}
    for term in postorder(terms_in(value), lambda term: () if term in replacements else term.children):
        results[term] = replacements[term] if term in replacements else _rebuild(term, results)
    return _look_up(value, results)


def _rebuild(term: Term, results: Mapping[Term, object]) -> Any:
    if all(results[child] is child for child in term.children):
        return term
    return term.simplified(*_look_up(term.fields, results))


def _folded_away(term: Term, rebuilt: object, results: Mapping[Term, object]) -> bool:
    """Whether a term became something that the rule has no business with, or has already seen."""
    return type(rebuilt) is not type(term) or any(rebuilt is results[child] for child in term.children)


def _look_up(value: Any, results: Mapping[Term, object]) -> Any:
    if isinstance(value, Term):
        return results[value]
    if isinstance(value, tuple):
        return tuple([_look_up(item, results) for item in value])
    return value
