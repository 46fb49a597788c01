"""Integer expressions, for sizes and for indices alike.

A `Dim` is an int, or a polynomial over atoms: symbols, loop axes, quotients, minima and maxima. The form is canonical,
so `==` tells whether two are the same expression. There is no remainder atom: `a % b` is `a - b * (a // b)`, and so an
index that a reshape unravels and a dense layout ravels again cancels by plain addition.

A condition is a Dim too, and holds where it is not negative. `minimum` is then "and", and `maximum` is "or".
"""

from __future__ import annotations

import itertools
import math
import operator
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, ClassVar, NoReturn, TypeAlias, TypeVar, Union

from ostinato._lazy import cached_property
from ostinato._symbolic.memo import memoized
from ostinato._symbolic.term import Term, postorder

Dim: TypeAlias = Union[int, "Symbolic"]
Shape: TypeAlias = tuple[Dim, ...]
Range: TypeAlias = tuple[int, int]
Order: TypeAlias = tuple[str, int, int, int]
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
T = TypeVar("T")

MAX_SIZE = 2**31 - 1
_PROOF_STEPS = 10
_LONGEST_TEXT = 400
_serial = itertools.count()
_order_of = operator.attrgetter("order")


class Symbolic(Term):
    """A Dim that is not a constant."""

    __array_ufunc__ = None

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _product(self, other)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if type(other) is int else _difference(self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return _difference(other, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _quotient(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} is not known at compile time")

    @property
    def varies(self) -> bool:
        """Whether it differs between the elements of a kernel, and so cannot be computed on the host."""
        return bool(self.kinds & Position.bit)

    @cached_property
    def range(self) -> Range:
        return self.range_within({})

    def range_within(self, ranges: Mapping[str, Range]) -> Range:
        raise NotImplementedError

    def evaluate(self, values: Mapping[str, int]) -> int:
        raise NotImplementedError


_STRUCTURAL = int, str, Symbolic


class Operation(Symbolic):
    """A Dim that is computed from others.

    A chain of operators makes these into deep DAGs. So ranges, values and text are computed bottom-up by a `Table`,
    which visits each part once and does not recurse.
    """

    @cached_property
    def range(self) -> Range:
        return self.range_from(bounds)

    def range_within(self, ranges: Mapping[str, Range]) -> Range:
        return bounds_within(ranges)(self)

    def evaluate(self, values: Mapping[str, int]) -> int:
        return Table(lambda leaf: evaluate(leaf, values), lambda part, value: part.value_from(value))[self]

    def __repr__(self) -> str:
        return Table(str, lambda part, text: _abridged(part.text_from(text)))[self]

    def range_from(self, range_of: Callable[[Dim], Range]) -> Range:
        raise NotImplementedError

    def value_from(self, value_of: Callable[[Dim], int]) -> int:
        raise NotImplementedError

    def text_from(self, text_of: Callable[[Dim], str]) -> str:
        raise NotImplementedError


class Table(dict[Dim, T]):
    """A memoised function of Dims. `combine` receives an Operation, and this function to apply to its operands."""

    def __init__(self, leaf: Callable[[Dim], T], combine: Callable[[Operation, Callable[[Dim], T]], T]) -> None:
        self._leaf, self._combine = leaf, combine

    def __missing__(self, dim: Dim) -> T:
        if not isinstance(dim, Operation):
            return self._leaf(dim)
        for part in postorder([dim], self._pending):
            self[part] = self._combine(part, self.__getitem__)
        return self[dim]

    def _pending(self, dim: Operation) -> list[Operation]:
        return [part for part in dim.children if isinstance(part, Operation) and part not in self]


class Atom(Symbolic):
    """`order` sorts a polynomial's terms: by name, nesting depth and a hash of the structure.

    It must not depend on what else the process has compiled. Age decides only between atoms with an opaque field.
    """

    order: ClassVar[Order]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.order = self._order()  # type: ignore[misc]

    def _order(self) -> Order:
        depth, structure = 0, list[int]()
        for field in self.fields if all(map(isinstance, self.fields, itertools.repeat(_STRUCTURAL))) else ():
            if isinstance(field, str):
                structure.append(zlib.crc32(field.encode(errors="replace")))
                continue
            for factors, coefficient in terms(field):
                structure.append(coefficient)
                for atom in factors:
                    depth = max(depth, atom.order[1] + 1)
                    structure.append(atom.order[2])
            structure.append(0)
        return getattr(self, "name", "~"), depth, hash(tuple(structure)), next(_serial)


class Symbol(Atom):
    """An integer that is known when a run starts, or when a segment ends."""

    name: str
    low: int = 0
    high: int = MAX_SIZE

    def range_within(self, ranges: Mapping[str, Range]) -> Range:
        return ranges.get(self.name, (self.low, self.high))

    def evaluate(self, values: Mapping[str, int]) -> int:
        return values[self.name]

    def __repr__(self) -> str:
        return self.name


class Position(Atom):
    """An opaque index: all that is known is that it is at least 0 and less than `extent`."""

    extent: Dim

    def range_within(self, ranges: Mapping[str, Range]) -> Range:
        return 0, max(bounds(self.extent, ranges)[1] - 1, 0)


class Axis(Position):
    """A loop variable."""

    is_leaf: ClassVar[bool] = True
    name: str

    def __repr__(self) -> str:
        return self.name


class Quotient(Operation, Atom):
    """Floor division by a divisor that is not negative. Dividing by 0 gives 0."""

    dividend: Dim
    divisor: Dim

    @classmethod
    def simplified(cls, *fields: Any) -> Dim:
        return _quotient(*fields)

    def range_from(self, range_of: Callable[[Dim], Range]) -> Range:
        divisors = range_of(self.divisor)
        corners = [a // max(b, 1) for a in range_of(self.dividend) for b in divisors]
        corners += [0] * (divisors[0] <= 0)
        return min(corners), max(corners)

    def value_from(self, value_of: Callable[[Dim], int]) -> int:
        divisor = value_of(self.divisor)
        return value_of(self.dividend) // divisor if divisor else 0

    def text_from(self, text_of: Callable[[Dim], str]) -> str:
        operands = (f"({text_of(dim)})" if isinstance(dim, Polynomial) else text_of(dim) for dim in self.fields)
        return f"({' // '.join(operands)})"


class Extremum(Operation, Atom):
    """The greater of two Dims if `greatest`, else the lesser."""

    greatest: bool
    first: Dim
    second: Dim

    @classmethod
    def simplified(cls, *fields: Any) -> Dim:
        return _extremum(*fields)

    def range_from(self, range_of: Callable[[Dim], Range]) -> Range:
        low, high = map(max if self.greatest else min, range_of(self.first), range_of(self.second))
        return low, high

    def value_from(self, value_of: Callable[[Dim], int]) -> int:
        return (max if self.greatest else min)(value_of(self.first), value_of(self.second))

    def text_from(self, text_of: Callable[[Dim], str]) -> str:
        return f"{'max' if self.greatest else 'min'}({text_of(self.first)}, {text_of(self.second)})"


class Polynomial(Operation):
    """A sum of products of atoms, each with a coefficient, highest degree first. The empty product is 1."""

    terms: Terms

    @classmethod
    def simplified(cls, *fields: Any) -> Dim:
        return total(product(factors) * coefficient for factors, coefficient in fields[0])

    def _operands(self) -> tuple[Term, ...]:
        atoms: Monomial = ()
        for factors, _ in self.terms:
            atoms += factors
        return atoms

    def rebuilt(self, changes: Mapping[Term, Any]) -> Dim:
        summands: list[tuple[Monomial, int]] = []
        is_kept = changes.keys().isdisjoint
        for factors, coefficient in self.terms:
            if is_kept(factors):
                summands.append((factors, coefficient))
            else:
                changed = changes[factors[0]] if len(factors) == 1 else product(map(changes.get, factors, factors))
                for atoms, c in terms(changed):
                    summands.append((atoms, c * coefficient))
        return _polynomial(summands)

    def range_from(self, range_of: Callable[[Dim], Range]) -> Range:
        low = high = 0
        for factors, coefficient in self.terms:
            least = most = coefficient
            for start, end in map(range_of, factors):
                corners = least * start, least * end, most * start, most * end
                least, most = min(corners), max(corners)
            low, high = low + least, high + most
        return low, high

    def value_from(self, value_of: Callable[[Dim], int]) -> int:
        return sum(math.prod(map(value_of, atoms), start=c) for atoms, c in self.terms)

    def text_from(self, text_of: Callable[[Dim], str]) -> str:
        factors: list[Shape] = [(c, *atoms) if c != 1 or not atoms else atoms for atoms, c in self.terms]
        products = (" * ".join(map(text_of, each)) for each in factors)
        return " + ".join(products).replace("+ -1 * ", "- ").replace("+ -", "- ")


def terms(dim: Dim) -> Terms:
    if type(dim) is Polynomial:
        return dim.terms
    if type(dim) is int:
        return (((), dim),) if dim else ()
    if isinstance(dim, Atom):
        return (((dim,), 1),)
    return (((), operator.index(dim)),) if dim else ()


def without_constant(dim: Dim) -> tuple[Terms, int]:
    """The terms that have factors, and the constant."""
    own = terms(dim)
    return (own[:-1], own[-1][1]) if own and not own[-1][0] else (own, 0)


def evaluate(dim: Dim, values: Mapping[str, int]) -> int:
    return dim if isinstance(dim, int) else dim.evaluate(values)


def bounds(dim: Dim, ranges: Mapping[str, Range] | None = None) -> Range:
    """Limits that a Dim stays within, while its symbols stay within `ranges` or, by default, their own."""
    if isinstance(dim, int):
        return dim, dim
    return dim.range_within(ranges) if ranges else dim.range


def bounds_within(ranges: Mapping[str, Range]) -> Callable[[Dim], Range]:
    """As `bounds`, for many Dims that share parts."""
    return Table(lambda leaf: bounds(leaf, ranges), lambda part, range_of: part.range_from(range_of)).__getitem__


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def total(dims: Iterable[Dim]) -> Dim:
    return _polynomial([term for dim in dims for term in terms(dim)])


def minimum(*dims: Dim) -> Dim:
    return reduce(lambda a, b: _extremum(False, a, b), dims)


def maximum(*dims: Dim) -> Dim:
    return reduce(lambda a, b: _extremum(True, a, b), dims)


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the divisor is a factor whatever the symbols are."""
    whole, rest = _long_division(dividend, divisor)
    return whole if rest == 0 and divisor != 0 else None


def known_factor(dim: Dim) -> int:
    """The greatest constant that is known to divide a Dim. For 0, which all divide, it is 0."""
    return math.gcd(*(coefficient for _, coefficient in terms(dim)))


def at_most(a: Dim, b: Dim) -> Dim:
    return b - a


def less_than(a: Dim, b: Dim) -> Dim:
    return b - a - 1


def same(a: Dim, b: Dim) -> Dim:
    return minimum(a - b, b - a)


def negation(condition: Dim) -> Dim:
    return -1 - condition


def indicator(condition: Dim) -> Dim:
    """1 where the condition holds, and 0 elsewhere."""
    return maximum(minimum(condition + 1, 1), 0)


def always(condition: Dim) -> bool:
    """Whether a condition can be proved. False means only that no proof was found."""
    return _prove(condition, _PROOF_STEPS)


@memoized
def never(condition: Dim) -> bool:
    low, high = bounds(condition)
    return high < 0 or (low < 0 and always(negation(condition)))


@memoized
def _prove(condition: Dim, steps: int) -> bool:
    """Replaces one atom after another by its worst case, until interval arithmetic decides the condition."""
    low, high = bounds(condition)
    if low >= 0 or high < 0 or not steps or _is_range_exact(condition):
        return low >= 0
    atoms = (atom for factors, _ in terms(condition) for atom in factors if not isinstance(atom, Symbol))
    atom = max(atoms, key=_urgency, default=None)
    if atom is None:
        return False
    slope, rest = _long_division(condition, atom)
    rising = _prove(slope, steps // 2)
    if any(atom in factors for factors, _ in terms(slope)) or not (rising or _prove(-slope, steps // 2)):
        return False
    match atom:
        case Extremum(greatest, first, second):
            cases = (_prove(rest + slope * case, steps - 2) for case in (first, second) if steps > 1)
            return steps > 1 and (any if greatest == rising else all)(cases)
        case Position(extent):
            return _prove(rest if rising else rest + slope * (extent - 1), steps - 1)
        case Quotient(dividend, int(divisor)):
            worst = dividend - divisor + 1 if rising else dividend
            if _prove(rest * divisor + slope * worst + divisor - 1, steps - 1):
                return True
    return _prove(rest + slope * atom.range[not rising], steps - 1)


def _is_range_exact(dim: Dim) -> bool:
    """Whether it is linear in atoms that take their values independently."""
    for factors, _ in terms(dim):
        if len(factors) > 1:
            return False
        for atom in factors:
            if isinstance(atom, Operation) or (isinstance(atom, Position) and not isinstance(atom.extent, int)):
                return False
    return True


def _urgency(atom: Atom) -> tuple[bool, bool, bool]:
    """The prover eliminates atoms that contain a Position, then Positions, and then the sizes in their extents."""
    return atom.varies, not isinstance(atom, Position), isinstance(atom, Extremum)


def _polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for factors, coefficient in summands:
        sums[factors] = sums.get(factors, 0) + coefficient
    kept = [term for term in sums.items() if term[1]] if 0 in sums.values() else [*sums.items()]
    if len(kept) > 1:
        kept.sort(key=_rank)
    return of_terms(tuple(kept))


def of_terms(ordered: Terms) -> Dim:
    """The sum of some of a Dim's terms, in their order."""
    if len(ordered) > 1:
        return Polynomial(ordered)
    if not ordered:
        return 0
    ((factors, coefficient),) = ordered
    if not factors:
        return coefficient
    return factors[0] if coefficient == 1 == len(factors) else Polynomial(ordered)


def _rank(term: tuple[Monomial, int]) -> tuple[object, ...]:
    factors = term[0]
    return (-1, factors[0].order) if len(factors) == 1 else (-len(factors), *map(_order_of, factors))


@memoized
def _sum(a: Symbolic, b: Dim) -> Dim:
    if type(b) is not int:
        return _polynomial(terms(a) + terms(b))
    # A constant is the last term, so nothing needs sorting.
    own, constant = without_constant(a)
    return of_terms((*own, ((), constant + b)) if constant + b else own)


@memoized
def _difference(a: Dim, b: Dim) -> Dim:
    return _polynomial([*terms(a), *[(factors, -c) for factors, c in terms(b)]])


@memoized
def _product(a: Symbolic, b: Dim) -> Dim:
    if type(b) is int:
        return of_terms(tuple([(factors, c * b) for factors, c in terms(a)])) if b else 0
    pairs = itertools.product(terms(a), terms(b))
    return _polynomial([(tuple(sorted(x + y, key=_order_of)) if y else x, c * d) for (x, c), (y, d) in pairs])


@memoized
def _long_division(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """`whole` and `rest`, such that `dividend == whole * divisor + rest`, by cancelling leading terms."""
    if not (divisors := terms(divisor)):
        return 0, dividend
    whole, rest = _divided(dividend, *divisors[0])
    if len(divisors) == 1:
        return whole, rest
    step, rest = whole, dividend
    while step != 0:
        rest -= step * divisor
        step = _divided(rest, *divisors[0])[0]
        whole += step
    return whole, rest


def _divided(dividend: Dim, monomial: Monomial, scale: int) -> tuple[Dim, Dim]:
    """The quotient of the terms that one term divides, and the others."""
    whole, rest = [], []
    for term in terms(dividend):
        factors, coefficient = term
        if coefficient % scale == 0 and (left := _without(factors, monomial)) is not None:
            whole.append((left, coefficient // scale))
        else:
            rest.append(term)
    return (_polynomial(whole), of_terms(tuple(rest))) if whole else (0, dividend)


def _without(factors: Monomial, divisor: Monomial) -> Monomial | None:
    for atom in divisor:
        if atom not in factors:
            return None
        place = factors.index(atom)
        factors = factors[:place] + factors[place + 1 :]
    return factors


@memoized
def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if isinstance(divisor, int) and divisor < 0:
        return _quotient(-dividend, -divisor)
    whole, rest = _long_division(dividend, divisor)
    if rest == 0 or _below(rest, divisor):
        return whole
    offset = without_constant(rest)[1]
    if isinstance(divisor, int) and (carry := offset // divisor):
        return whole + carry + _quotient(rest - carry * divisor, divisor)
    if isinstance(inner := rest - offset, Quotient):
        return whole + _quotient(inner.dividend + offset * inner.divisor, inner.divisor * divisor)
    for factor in _shared_factors(rest, divisor):
        coarse, fine = _long_division(rest, factor)
        if fine == 0 or _below(fine, factor):
            return whole + _quotient(coarse, _long_division(divisor, factor)[0])
    return whole + Quotient(rest, divisor)


def _below(index: Dim, limit: Dim) -> bool:
    return always(index) and always(less_than(index, limit))


def _shared_factors(dividend: Dim, divisor: Dim) -> Iterable[Dim]:
    """Factors of the divisor that also divide some term of the dividend."""
    for factors, coefficient in terms(dividend):
        shared = Counter(factors)
        for others, _ in terms(divisor):
            shared &= Counter(others)
        factor = product(atom for atom in shared.elements() if atom.range[0] >= 0)
        factor *= math.gcd(coefficient, known_factor(divisor))
        if factor != 1:
            yield factor


@memoized
def _extremum(greatest: bool, first: Dim, second: Dim) -> Dim:
    if always(at_most(first, second)):
        return second if greatest else first
    if always(at_most(second, first)):
        return first if greatest else second
    first, second = sorted((first, second), key=_sort_key)
    return Extremum(greatest, first, second)


def _sort_key(dim: Dim) -> tuple[bool, list[object]]:
    return isinstance(dim, int), [([atom.order for atom in factors], c) for factors, c in terms(dim)]


def _abridged(text: str) -> str:
    """Spelled out in full, a Dim may be exponentially longer than it is in memory."""
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT // 2]} ... {text[-_LONGEST_TEXT // 4 :]}"
