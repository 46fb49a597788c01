"""Immutable, interned trees, and the traversals that sizes, expressions and kernels share."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_args

from ostinato._dataclasses import dataclass, from_template

T = TypeVar("T")
Leaf = TypeVar("Leaf", bound="Term")
Vertex = TypeVar("Vertex", bound=Hashable)


class _Entry(weakref.ref[Any]):
    """An instance in its class's table. A WeakValueDictionary, whose methods are Python, takes a tenth of a compile."""

    __slots__ = ("fields",)
    fields: tuple[object, ...]


# Both `setdefault` and `forget` are atomic, so threads that race get the same instance.
_CONSTRUCTOR = """
def __new__(cls, {parameters}):
    fields = ({parameters})
    if (entry := instances.get(fields)) is not None and (self := entry()) is not None:
        return self
    created = allocate(cls)
    created.fields = ({attributes}) = fields
    created.__post_init__()
    entry = Entry(created, forget)
    entry.fields = fields
    while (self := instances.setdefault(fields, entry)()) is None:
        forget(entry)
    return self
"""

_class_numbers = itertools.count()


@dataclass_transform(eq_default=False)
class Interned:
    """Hash-consing: each subclass is a dataclass with one instance per value, whose `fields` are a tuple too.

    Equality is then identity, which costs nothing at any depth, and common subexpressions merge as they are built. This
    is no metaclass, since one would slow down each `isinstance` and each `match`.
    """

    __match_args__: ClassVar[tuple[str, ...]]
    fields: ClassVar[tuple[Any, ...]]
    _instances: ClassVar[dict[tuple[object, ...], _Entry]]

    def __init_subclass__(cls) -> None:
        dataclass(init=False, eq=False, repr=False)(cls)
        cls._instances = {}
        cls.__new__ = staticmethod(_constructor(cls))  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        """Runs once for each instance."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or one that is unpickled, is interned too."""
        return type(self), self.fields


def _constructor(cls: type[Interned]) -> Callable[..., Any]:
    def forget(entry: _Entry, instances: object = cls._instances, remove: Any = _remove_dead_weakref) -> None:
        """Leaves a live entry that has taken this one's place. The defaults outlast the module's globals at exit."""
        remove(instances, entry.fields)

    names = cls.__match_args__
    parameters, attributes = ("".join(f"{owner}_{k}, " for k in range(len(names))) for owner in ("", "created."))
    scope = {"instances": cls._instances, "allocate": object.__new__, "Entry": _Entry, "forget": forget}
    function = from_template(_CONSTRUCTOR.format(parameters=parameters, attributes=attributes), names, scope)
    function.__qualname__ = cls.__qualname__
    defaults = (each.default for each in dataclasses.fields(cls))  # type: ignore[arg-type]
    function.__defaults__ = tuple(each for each in defaults if each is not dataclasses.MISSING)
    return function


class Term(Interned):
    """A tree whose `children` are the terms in its fields, including those in nested tuples.

    Each class has a `bit` of its own, and its `lineage` is the mask of that bit and those of its bases. `kinds` joins
    the lineages of all the terms in a tree, so that a search can skip most subtrees.
    """

    is_leaf: ClassVar[bool] = False
    bit: ClassVar[int] = 1
    lineage: ClassVar[int] = 1
    children: ClassVar[tuple[Term, ...]]
    kinds: ClassVar[int]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.bit = 2 << next(_class_numbers)
        cls.lineage = sum(base.bit for base in cls.__mro__ if issubclass(base, Term))

    def __post_init__(self) -> None:
        children, kinds = () if self.is_leaf else self._operands(), self.lineage
        for child in children:
            kinds |= child.kinds
        self.children, self.kinds = children, kinds  # type: ignore[misc]

    def _operands(self) -> tuple[Term, ...]:
        return tuple(terms_in(self.fields))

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
        if isinstance(item, Term):
            found.append(item)
        elif isinstance(item, tuple) and item:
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
    return [term for term in _holding(value, bits) if term.lineage & bits]  # type: ignore[misc]


@cache
def _bits_of(kind: Any) -> int:
    return sum(each.bit for each in get_args(kind) or [kind])


def depth(value: object, kind: type[T], counts: Callable[[T], bool] = lambda term: True) -> int:
    """The most terms of a kind that lie one inside another."""
    bits = _bits_of(kind)  # type: ignore[arg-type]
    depths: dict[Term, int] = {}
    for term in _holding(value, bits):
        inner = 0
        for child in term.children:
            if child in depths and depths[child] > inner:
                inner = depths[child]
        depths[term] = inner + 1 if term.lineage & bits and counts(term) else inner  # type: ignore[arg-type]
    return max(depths.values(), default=0)


def first_leaf(value: object, kind: type[Leaf]) -> Leaf | None:
    """The first that `find` would give, of a class of leaves. It follows only the path there."""
    candidates: Iterable[Any] = (value,) if isinstance(value, Term) else terms_in(value)
    found: Any = None
    while candidates:
        for term in candidates:
            if term.kinds & kind.bit:
                found, candidates = term, term.children
                break
        else:
            break
    return found


def transform(value: T, rule: Callable[[Term], object], kind: type[Term] | None = None) -> T:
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
        if isinstance(old, Term):
            bits |= old.bit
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
    if isinstance(value, Term):
        if not value.kinds & bits:
            return []
        if not value.children or value in closed:
            return [value]
        path, terms = [value], iter(value.children)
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
        return changes.get(value, value) if isinstance(value, Term) else value
    items = []
    for item in value:
        if isinstance(item, Term):
            item = changes.get(item, item)
        elif isinstance(item, tuple) and item:
            item = _look_up(item, changes)
        items.append(item)
    return tuple(items)
