"""Outlining: replaces a kernel's buffers and sizes by parameters, so that kernels with one structure are one term."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from ostinato._ir.kernel import Buffer, Kernel, Size
from ostinato._symbolic.dim import Atom, Axis, Dim
from ostinato._symbolic.term import Term, find, postorder, substitute, terms_in

T = TypeVar("T")


def arguments_of(kernel: Kernel) -> list[Buffer]:
    """A kernel's buffers in an order that follows from its structure alone: those it reads, then those it writes."""
    return sorted(find(kernel.fields[::-1], Buffer), key=lambda buffer: buffer in kernel.written)


def with_parameters(kernel: Kernel, arguments: Sequence[Buffer]) -> Kernel:
    return substitute(kernel, {buffer: replace(buffer, position=place) for place, buffer in enumerate(arguments)})


class SizeTable:
    """The atoms that the host computes for a segment's kernels, each with the entry that stands for it."""

    def __init__(self) -> None:
        self.entries: dict[Dim, Size] = {}
        self._leaves: dict[Term, Term] = {}

    def applied(self, value: T) -> T:
        """Replaces each such atom by its entry, and leaves only sums of products."""
        replacements: dict[Term, Term] = {}
        for part in postorder(terms_in(value), lambda term: () if _is_entry(term) else term.children):
            if part.is_leaf or _is_entry(part):
                if part not in self._leaves:
                    self._leaves[part] = self._tabled(part)
                if self._leaves[part] is not part:
                    replacements[part] = self._leaves[part]
        return substitute(value, replacements)

    def _tabled(self, leaf: Term) -> Term:
        match leaf:
            case Axis(extent, name):
                return Axis(self.applied(extent), name)
            case Buffer(size=size):
                return replace(leaf, size=self.applied(size))
        assert isinstance(leaf, Atom)
        return self.entries.setdefault(leaf, Size(len(self.entries), leaf))


def _is_entry(term: Term) -> bool:
    return isinstance(term, Atom) and not term.varies
