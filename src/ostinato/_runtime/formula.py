"""Dims as Python functions, which evaluate some twenty times faster than their trees."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from ostinato._ir.dim import Dim, Extremum, Polynomial, Quotient, Symbol
from ostinato._ir.term import Term, walk

Values: TypeAlias = Mapping[str, int]
Formula: TypeAlias = Callable[[Values], tuple[int, ...]]


def formula(dims: Iterable[Dim]) -> Formula:
    """A function from the symbols' values to the Dims' values, which computes each shared term once."""
    results = tuple(dims)
    variables = {term: f"t{number}" for number, term in enumerate(walk(results))}

    def spell(dim: Dim) -> str:
        return variables[dim] if isinstance(dim, Term) else f"{dim:d}"

    lines = [f"{variable} = {_expression(term, spell)}" for term, variable in variables.items()]
    lines.append(f"return ({''.join(spell(dim) + ', ' for dim in results)})")
    namespace: dict[str, Any] = {}
    exec("\n    ".join(["def formula(values):", *lines]), namespace)
    return namespace["formula"]


def _expression(term: Term, spell: Callable[[Dim], str]) -> str:
    match term:
        case Symbol(name):
            return f"values[{name!r}]"
        case Quotient(dividend, divisor):
            return f"{spell(dividend)} // {spell(divisor)} if {spell(divisor)} else 0"
        case Extremum(greatest, first, second):
            return f"{spell(first)} if {spell(first)} {'>' if greatest else '<'} {spell(second)} else {spell(second)}"
        case Polynomial(terms):
            return " + ".join(" * ".join([spell(factor), *map(spell, atoms)]) for atoms, factor in terms)
    raise TypeError(f"{term} is not a function of symbols")
