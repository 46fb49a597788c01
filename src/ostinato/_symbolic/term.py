"""Immutable, interned trees, and the traversals that sizes, expressions and kernels share."""

from __future__ import annotations

import itertools
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_args

from ostinato._dataclasses import dataclass

T = TypeVar("T")
Leaf = TypeVar("Leaf", bound="Term")
Vertex = TypeVar("Vertex", bound=Hashable)


class _Entry(weakref.ref[Any]):
    """An instance in the table. A WeakValueDictionary, whose methods are Python, takes a tenth of a compile."""

    __slots__ = ("key",)
    key: tuple[object, ...]


_instances: dict[tuple[object, ...], _Entry] = {}
_class_numbers = itertools.count()
# Looking a class up here is several times quicker than `isinstance`, which calls a metaclass.
_term_classes: set[type] = set()


def _forget(entry: _Entry, table: object = _instances, remove: Any = _remove_dead_weakref) -> None:
    """Leaves a live entry that has taken this one's place. The defaults outlast the module's globals at exit."""
    remove(table, entry.key)


@dataclass_transform(eq_default=False)
class Interned(type):
    """Hash-consing: makes a class a dataclass with one instance per value, whose `fields` are a tuple too.

    Equality is then identity, which costs nothing at any depth, and common subexpressions merge as they are built. Each
    class has a `bit` of its own, and its `lineage` is the mask of that bit and those of its bases.
    """

    __match_args__: tuple[str, ...]

    def __init__(cls, *definition: Any) -> None:
        super().__init__(*definition)
        dataclass(eq=False, repr=False)(cls)  # type: ignore[arg-type]
        cls.bit = 1 << next(_class_numbers)
        cls.lineage = sum(base.bit for base in cls.__mro__ if isinstance(base, Interned))

    def __call__(cls, *fields: Any, **named: Any) -> Any:
        if named or len(fields) != len(cls.__match_args__):
            fields = cls._completed(fields, named)
        key = (cls, *fields)
        entry = _instances.get(key)
        if entry is not None and (instance := entry()) is not None:
            return instance
        created: Any = object.__new__(cls)  # type: ignore[arg-type]
        created.fields = fields
        created.__init__(*fields)
        entry = _Entry(created, _forget)
        entry.key = key
        # Both steps are atomic, so threads that race get the same instance.
        while (instance := _instances.setdefault(key, entry)()) is None:
            _forget(entry)
        return instance

    def _completed(cls, fields: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """Adds the fields that are given by name, or have a default."""
        rest = [named.pop(name) if name in named else getattr(cls, name) for name in cls.__match_args__[len(fields) :]]
        if named or len(fields) > len(cls.__match_args__):
            raise TypeError(f"{cls.__name__} has the fields {cls.__match_args__}")
        return *fields, *rest


class Term(metaclass=Interned):
    """A tree whose `children` are the terms in its fields, including those in nested tuples.

    `kinds` is a bit mask of the classes of all the terms in it, so that a search can skip most subtrees.
    """

    is_leaf: ClassVar[bool] = False
    fields: ClassVar[tuple[Any, ...]]
    children: ClassVar[tuple[Term, ...]]
    kinds: ClassVar[int]

    def __init_subclass__(cls) -> None:
        _term_classes.add(cls)

    def __post_init__(self) -> None:
        children, kinds = () if self.is_leaf else tuple(self._operands()), type(self).lineage
        for child in children:
            kinds |= child.kinds
        self.children, self.kinds = children, kinds  # type: ignore[misc]

    def _operands(self) -> list[Term]:
        return terms_in(self.fields)

    def rebuilt(self, changes: Mapping[Term, Any]) -> Any:
        """With some of its children changed."""
        return self.simplified(*_look_up(self.fields, changes))

    @classmethod
    def simplified(cls, *fields: Any) -> Any:
        """Builds a term from changed fields. Subclasses do their constant folding here."""
        return cls(*fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.fields))})"


def terms_in(value: object) -> list[Term]:
    found: list[Term] = []
    for item in value if isinstance(value, tuple) else (value,):
        if (kind := type(item)) in _term_classes:
            found.append(item)
        elif issubclass(kind, tuple) and item:
            found += terms_in(item)
    return found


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
    return _holding(value, Term.bit)


def find(value: object, kind: type[T]) -> list[T]:
    bits = _bits_of(kind)  # type: ignore[arg-type]
    return [term for term in _holding(value, bits) if type(term).lineage & bits]  # type: ignore[misc]


@cache
def _bits_of(kind: Any) -> int:
    return sum(each.bit for each in get_args(kind) or [kind])


def first_leaf(value: object, kind: type[Leaf]) -> Leaf | None:
    """The first that `find` would give, of a class of leaves. It follows only the path there."""
    candidates: Iterable[Any] = (value,) if type(value) in _term_classes else terms_in(value)
    found: Any = None
    while candidates:
        for term in candidates:
            if term.kinds & kind.bit:
                found, candidates = term, term.children
                break
        else:
            break
    return found


def transform(value: T, rule: Callable[[Term], object], kind: Interned | None = None) -> T:
    """Rebuilds from the leaves up, putting `rule(term)` in the place of each rebuilt term.

    If the rule changes only one `kind` of term, naming it spares the parts that hold none.
    """
    changes: dict[Term, object] = {}
    is_kept = changes.keys().isdisjoint
    for term in _holding(value, Term.bit if kind is None else kind.bit):
        rebuilt = term if is_kept(term.children) else term.rebuilt(changes)
        result = rebuilt if rebuilt is not term and _folded_away(term, rebuilt, changes) else rule(rebuilt)
        if result is not term:
            changes[term] = result
    return _look_up(value, changes)


def substitute(value: T, replacements: Mapping[Any, object]) -> T:
    """Makes all the replacements at once. What is put in is not searched again."""
    bits = 0
    for old in replacements:
        if type(old) in _term_classes:
            bits |= type(old).bit
    changes: dict[Term, object] = {}
    is_kept = changes.keys().isdisjoint
    for term in _holding(value, bits, replacements):
        if term in replacements:
            result = replacements[term]
        elif is_kept(term.children):
            continue
        else:
            result = term.rebuilt(changes)
        if result is not term:
            changes[term] = result
    return _look_up(value, changes) if changes else value


def _holding(value: object, bits: int, closed: Container[Term] = ()) -> list[Term]:
    """As `postorder`, for the terms that contain one of the classes in `bits`. It does not enter `closed` terms."""
    if type(value) in _term_classes:
        root: Any = value
        if not root.kinds & bits:
            return []
        if not root.children or root in closed:
            return [root]
        path, terms = [root], iter(root.children)
    else:
        path, terms = [], iter(terms_in(value))
    order: dict[Term, None] = {}
    pending: list[Iterator[Term]] = []
    while True:
        for term in terms:
            # A term is no part of itself, so one that has been met is finished.
            if term.kinds & bits and term not in order:
                if term.children and term not in closed:
                    path.append(term)
                    pending.append(terms)
                    terms = iter(term.children)
                    break
                order[term] = None
        else:
            if path:
                order[path.pop()] = None
            if not pending:
                return [*order]
            terms = pending.pop()


def _folded_away(term: Term, rebuilt: object, changes: Mapping[Term, object]) -> bool:
    """Whether rebuilding simplified a term to another class or to a child, so that the rule must not be applied."""
    return type(rebuilt) is not type(term) or any(rebuilt is changes.get(child, child) for child in term.children)


def _look_up(value: Any, changes: Mapping[Term, object]) -> Any:
    if not isinstance(value, tuple):
        return changes.get(value, value) if type(value) in _term_classes else value
    items = []
    for item in value:
        if (kind := type(item)) in _term_classes:
            item = changes.get(item, item)
        elif issubclass(kind, tuple):
            item = _look_up(item, changes)
        items.append(item)
    return tuple(items)
